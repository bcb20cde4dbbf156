"""What `worldlemma denoise` does with a file's data, and what it says and draws of the result."""

from __future__ import annotations

import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from worldlemma._core.errors import InputError
from worldlemma._core.progress import Progress
from worldlemma._core.wording import counted
from worldlemma.cli._datafiles import Array, DataFile
from worldlemma.csr import (
    CausalStateFilter,
    Channel,
    CollapseWarning,
    Denoiser,
    UnclearNoiseWarning,
)
from worldlemma.csr.sensors import exact, faults

# A long sequence is filtered in stretches side by side, each begun early so that it has settled.
_STRETCH, _RUN_UP = 2000, 300
_PANELS, _POINTS = 8, 1500


@dataclass(frozen=True)
class Result:
    """Arrays have the shape (N, D) of the data."""

    estimates: Array
    std: Array | None
    accepted: Array
    """False where a reading was missing, a marker or a spike."""
    channels: Sequence[Channel]


def noise_levels(data: DataFile, levels: list[float] | None) -> list[float] | None:
    """One level for each channel. Those given may skip the flags, labels and identifiers."""
    if levels is None or len(levels) in (1, len(data.names)):
        return levels
    columns = [column[faults.usable(column)] for column in data.values.T]
    varied = np.array([not (exact.is_label(c) or exact.is_held(np.diff(c))) for c in columns])
    for meant in (varied, varied & [np.any(c % 1) for c in columns]):
        if len(levels) == meant.sum():
            spread = np.zeros(len(meant))
            spread[meant] = levels
            return list(spread)
    raise InputError(
        f"--noise-std has {len(levels)} values for {len(data.names)} channels "
        f"({', '.join(data.names[:20])}). Give one, or one for each, with decimal points."
    )


def denoise_rows(
    data: DataFile, options: dict[str, Any], updates: int | None, progress: Progress, *, std: bool
) -> Result:
    if updates is not None:
        options = {**options, "updates": updates}
    denoiser = Denoiser(**options)
    denoiser.fit(data.values, progress=progress)
    estimates = denoiser.denoise(data.values)
    spreads = denoiser.denoise_with_std(data.values)[1] if std else None
    channels = [Channel("noisy" if level else "noise-free", level) for level in denoiser.noise_std]
    return Result(estimates, spreads, ~denoiser.missing(data.values), channels)


def filter_sequences(
    data: DataFile, options: dict[str, Any], updates: int | None, progress: Progress
) -> Result:
    def inputs(episodes: Sequence[Array]) -> dict[str, Any]:
        columns = {"observations": data.values, "actions": data.actions, "times": data.times}
        return {
            k: None if v is None else [v[rows] for rows in episodes] for k, v in columns.items()
        }

    model = CausalStateFilter(
        data.values.shape[1], data.actions.shape[1], bisimulation=False, **options
    )
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", UnclearNoiseWarning)  # the summary says it, with names
        warnings.simplefilter("ignore", CollapseWarning)  # of features, which are not written
        model.fit(**inputs(data.episodes), rewards=None, updates=updates, progress=progress)
    stretches = [
        (rows[max(start - _RUN_UP, 0) : start + _STRETCH], min(start, _RUN_UP))
        for rows in data.episodes
        for start in range(0, len(rows), _STRETCH)
    ]
    estimates, std = np.empty((2, *data.values.shape))
    accepted = np.empty(data.values.shape, bool)
    replayed = model.estimate(**inputs([rows for rows, _ in stretches]))
    for (rows, skipped), found in zip(stretches, replayed, strict=True):
        estimates[rows[skipped:]] = found.denoised[skipped:]
        accepted[rows[skipped:]] = found.accepted[skipped:]
        if found.std is not None:
            std[rows[skipped:]] = found.std[skipped:]
    assert model.noise_std is not None
    channels = model.channels or [Channel("noisy", level) for level in model.noise_std]
    for rows in data.episodes:
        _hold(data.values, estimates, accepted, rows, [c.kind == "discrete" for c in channels])
    # Mostly empty, such a column is a list of events, and not a signal with gaps.
    events = np.array([c.kind == "discrete" for c in channels]) & (accepted.mean(0) < 0.5)
    empty = events & ~accepted
    estimates[empty], std[empty], accepted[empty] = data.values[empty], np.nan, True
    return Result(estimates, std if model.channels else None, accepted, channels)


def _hold(values: Array, estimates: Array, accepted: Array, rows: Array, held: list[bool]) -> None:
    """Fill gaps in flags and labels with a value that they really took, to the last digit."""
    for column in np.flatnonzero(held):
        if len(known := np.flatnonzero(accepted[rows, column])):
            latest = np.searchsorted(known, np.arange(len(rows)), "right") - 1
            estimates[rows, column] = values[rows[known[np.maximum(latest, 0)]], column]


def summary(data: DataFile, result: Result, levels: list[float] | None) -> Iterator[str]:
    """A line for each channel."""
    stated = np.resize(levels or [np.nan], len(data.names))
    for index, (name, channel) in enumerate(zip(data.names, result.channels, strict=True)):
        raw, accepted = data.values[:, index], result.accepted[:, index]
        if channel.kind == "noisy":
            change = np.sqrt(np.mean((raw - result.estimates[:, index])[accepted] ** 2))
            origin = (
                "estimated"
                if result.std is not None and channel.noise_std != stated[index]
                else "used"
            )
            line = f"noise {channel.noise_std:.4g} {origin}, root mean square change {change:.4g}"
        else:
            line = f"left unchanged, as {channel.reason}"
        empty = ~faults.usable(raw) & ~accepted
        marked = np.isin(raw, channel.markers) if data.sequential else ~accepted & ~empty
        marks = ", ".join(f"{mark:g}" for mark in np.unique(raw[marked]))
        repairs = {
            counted(int(empty.sum()), "missing reading"): empty,
            f"{counted(int(marked.sum()), 'marker')} ({marks})": marked,
            counted(int((spikes := ~(accepted | empty | marked)).sum()), "spike"): spikes,
        }
        filled = ", ".join(text for text, places in repairs.items() if places.any())
        yield f"  {name}: {line}{f'; filled in {filled}' if filled else ''}"


def draw(data: DataFile, result: Result, path: Path) -> None:
    """Before and after, for the channels that changed most: in time, or else as histograms."""
    from matplotlib.figure import Figure

    from worldlemma._core import plot_style

    changed = np.mean((result.estimates != data.values) & ~np.isnan(result.estimates), 0)
    shown = sorted(np.argsort(-changed.round(1), kind="stable")[:_PANELS])
    figure = Figure(figsize=(8, 0.8 + 1.5 * len(shown)), layout="constrained")
    panels = figure.subplots(len(shown), squeeze=False, sharex=data.sequential)[:, 0]
    rows = max(data.episodes, key=len)[:_POINTS] if data.sequential else np.arange(len(data.values))
    x = np.arange(len(rows)) if data.times is None else data.times[rows] - data.times[rows[0]]
    for axes, index in zip(map(plot_style.style_axes, panels), shown, strict=True):
        raw, clean, kept = (
            each[rows, index] for each in (data.values, result.estimates, result.accepted)
        )
        axes.set_title(
            data.names[index], loc="left", fontsize=plot_style.FONT_SIZE, parse_math=False
        )
        if not data.sequential:
            bins = np.histogram_bin_edges(np.append(raw[kept], clean), 60).tolist()
            axes.hist(raw[kept], bins, color=plot_style.RULE, label="before")
            axes.hist(clean, bins, histtype="step", color=plot_style.CORRECTED, label="after")
            continue
        axes.plot(x[kept], raw[kept], ".", color=plot_style.MUTED, ms=2, alpha=0.5, label="before")
        axes.plot(x, clean, color=plot_style.CORRECTED, lw=1, label="after")
        if result.std is not None:
            reach = 1.645 * result.std[rows, index]
            band = {"color": plot_style.CORRECTED, "alpha": 0.2, "lw": 0, "label": "90% interval"}
            axes.fill_between(x, clean - reach, clean + reach, **band)  # type: ignore[arg-type]
        axes.plot(x[~kept], clean[~kept], "x", color=plot_style.ALERT, ms=3, label="filled in")
    if data.sequential:
        part = (
            "" if len(rows) == len(data.values) else f" ({len(rows)} rows of the longest sequence)"
        )
        panels[-1].set_xlabel(("Step" if data.times is None else "Time") + part)
    handles, labels = panels[0].get_legend_handles_labels()
    figure.legend(
        handles,
        labels,
        loc="outside upper right",
        ncols=4,
        frameon=False,
        fontsize=plot_style.FONT_SIZE,
    )
    plot_style.save_figure(figure, path)
