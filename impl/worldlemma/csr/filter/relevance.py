"""Which channels a filter's state depends on: as numbers, as a table and as a drawing.

Shape letters: D channels, K kept sources.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from worldlemma._core.errors import InputError
from worldlemma._core.wording import counted, joined
from worldlemma.csr.checks import Array
from worldlemma.csr.episodes import Episode
from worldlemma.csr.filter.focus import Focus, spread
from worldlemma.csr.filter.model import Model
from worldlemma.csr.filter.replaying import replay_episodes
from worldlemma.csr.relevance.selection import Reason

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_ROWS, _ROWS_AT_ONCE = 1000, 50_000
_UNTESTED: tuple[Reason, ...] = ("untested",)
_WORDS: dict[Reason, str] = {
    "reward": "rewards or endings depend on it",
    "action": "actions move it or follow it",
    "linked": "linked to a kept channel",
    "untested": "not judged, so kept",
    "dropped": "dropped",
}


@dataclass(frozen=True)
class Relevance:
    """What the features are built from. But for `basis`, a field has one entry to a channel."""

    basis: Array
    """(K, D): orthonormal rows that span what is kept. Channels that are mixed are in units of
    their stated noise, or else of their spread."""
    reasons: tuple[Reason, ...]
    """The first test that kept it, or "untested", or "dropped"."""
    delays: tuple[tuple[int, ...], ...]
    """The steps for which its readings are held as cues."""
    influence: Array | None
    """The share of the features' variance that goes with it: half their mean squared change when
    it alone is given its readings of another time. Channels that act together each count in full,
    so the sum can pass 1. None if there were no episodes to try."""

    @property
    def kept(self) -> Array:
        """(D,): 1 if kept and 0 if dropped, or of a mixed channel the share within `basis`."""
        return np.asarray(np.square(self.basis).sum(0))

    @property
    def mixed(self) -> bool:
        """Whether what is kept is a combination of channels, and not a choice among them."""
        return not np.isin(self.kept, (0, 1)).all()

    @property
    def summary(self) -> str:
        count, channels = len(self.basis), counted(len(self.kept), "channel")
        if self.mixed:
            return f"The state depends on {counted(count, 'combination')} of the {channels}"
        return f"The state depends on {count} of the {channels}"

    def explanation(self, channel: int) -> str:
        """The channel's reason and delays, in words."""
        words = _WORDS[self.reasons[channel]]
        if self.mixed and 0 < self.kept[channel] < 0.99 and self.reasons[channel] != "dropped":
            words = "partly a distractor"
        if delays := self.delays[channel]:
            words += f"; recalled from {joined([str(each) for each in delays])} steps back"
        return words

    def labels(self, names: Sequence[str] | None = None) -> list[str]:
        """`names`, checked; by default the channels' indices."""
        if names is not None and len(names) != len(self.kept):
            raise InputError(f"There are {len(names)} names for {len(self.kept)} channels.")
        return [str(each) for each in (range(len(self.kept)) if names is None else names)]

    def table(self, names: Sequence[str] | None = None) -> str:
        """One line to a channel."""
        labels = self.labels(names)
        width = max(len("Channel"), *map(len, labels))
        lines = [f"{self.summary}.", f"{'Channel':<{width}}  Kept     Influence  Why"]
        for index, label in enumerate(labels):
            influence = "not measured" if self.influence is None else f"{self.influence[index]:.1%}"
            kept, why = self.kept[index], self.explanation(index)
            lines.append(f"{label:<{width}}  {kept:>4.0%}  {influence:>12}  {why}")
        return "\n".join(lines)

    def plot(self, names: Sequence[str] | None = None) -> Figure:
        """A graph like the CSR-ADM paper's Figure 1, with an arrow from each channel in use."""
        from worldlemma.csr.filter.drawing import draw

        return draw(self, self.labels(names))

    def __str__(self) -> str:
        return self.table()


def relevance_of(focus: Focus, episodes: Sequence[Episode]) -> Relevance:
    """What `focus` has found, with the influences measured on checked `episodes`, if any."""
    found, channels = focus.findings, range(focus.settings.obs_dim)
    return Relevance(
        focus.basis.copy(),
        found.reasons or _UNTESTED * len(channels),
        tuple(tuple(sorted(d for c, d in found.cues if c == channel)) for channel in channels),
        influence(focus.model, spread(episodes, _ROWS)) if episodes else None,
    )


def influence(model: Model, episodes: Sequence[Episode]) -> Array | None:
    """(D,): Σ_f E[(x_f - x'_f)²] / (2 Σ_f Var x_f), or None if no feature x_f varies.

    x' is found with one channel's readings moved on by half of all the rows. For independent
    channels this is Sobol's total index.
    """
    seen = np.concatenate([each.observations for each in episodes])
    ends = np.cumsum([len(each.observations) for each in episodes])[:-1]
    moved, size = np.roll(seen, len(seen) // 2, 0), seen.shape[1]

    def features(versions: Sequence[Array]) -> Array:
        tried = [
            episode._replace(observations=rows)
            for version in versions
            for episode, rows in zip(episodes, np.split(version, ends), strict=True)
        ]
        found = np.concatenate([each.features for each in replay_episodes(model, tried)])
        return found.reshape(len(versions), len(seen), -1).astype(float)

    (usual,) = features([seen])
    if not (variance := usual.var(0).sum()):
        return None
    changes = []
    for group in np.array_split(np.arange(size), min(size, 1 + seen.size // _ROWS_AT_ONCE)):
        swapped = features([np.where(np.arange(size) == each, moved, seen) for each in group])
        changes.append(np.square(swapped - usual).sum(2).mean(1))
    return np.asarray(np.concatenate(changes) / (2 * variance))
