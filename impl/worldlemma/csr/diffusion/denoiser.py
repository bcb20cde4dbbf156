"""Asynchronous diffusion on its own: learn a clean law from noisy samples of it."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import asdict
from os import PathLike
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from worldlemma._core.devices import resolve_device
from worldlemma._core.errors import InputError
from worldlemma._core.progress import Progress, silent
from worldlemma._core.storage import write_file
from worldlemma.csr import checks, saving
from worldlemma.csr.checks import Array
from worldlemma.csr.diffusion.asynchronous import (
    PAPER_DELTA,
    SCHEDULE,
    AsynchronousDiffusion,
    with_flag,
)
from worldlemma.csr.diffusion.deconvolution import MAX_COMPONENTS, NoisyMixture
from worldlemma.csr.diffusion.gaps import Completion, deconvolve_with_gaps
from worldlemma.csr.diffusion.networks import MixtureScore, score_network, seeded_weights
from worldlemma.csr.diffusion.settings import DenoiserSettings
from worldlemma.csr.sensors import faults
from worldlemma.csr.sensors.samples import examine, guarded_changes
from worldlemma.csr.sensors.survey import estimate_noise
from worldlemma.csr.training import Descent, annealed, learning
from worldlemma.csr.units import Units, centre_and_scale

_BATCH = 256
_HIDDEN = 64
_VALUES_AT_ONCE = 2**16
_NOMINAL_NOISE = 0.1  # of an exact channel, over its spread: the mixture needs some


class Denoiser:
    """Denoises, and samples the clean law of, data with additive Gaussian noise.

    It never needs clean data, and the data need not be centred or of unit scale. Rows are taken
    as independent: `CausalStateFilter` does far better on sequences. NaN is a missing reading.

    Args:
        noise_std: The noise's standard deviation, one value or one per channel; 0 if exact. If
            None, `fit` needs sequences (N, T, D), and estimates it from them.
        device: Where the score network lives: the CPU by default, even beside a GPU. None
            picks CUDA when present. EM always runs on the CPU.
        options: Any of `DenoiserSettings`, which documents them.
    """

    def __init__(
        self,
        noise_std: float | Sequence[float] | Array | None = None,
        *,
        device: str | torch.device | None = "cpu",
        **options: Any,
    ) -> None:
        options["noise_std"] = noise_std
        self.settings = DenoiserSettings(**options)
        self.device = resolve_device(device)
        self._generator = torch.Generator().manual_seed(self.settings.seed)
        self._model: _Model | None = None

    @property
    def noise_std(self) -> Array:
        """The noise (D,) in use: given, estimated or set by δ. 0 where a channel is exact."""
        completion = self._fitted.completion
        noisy = True if completion is None else completion.noisy.cpu().numpy()
        return np.asarray(self._fitted.diffusion.noise_std.cpu().numpy() * noisy)

    @property
    def delta(self) -> int:
        """The step of the forward process at which the data, as scaled internally, stands."""
        return self._fitted.diffusion.delta

    def fit(self, noisy: Any, condition: Any = None, *, progress: Progress = silent) -> Self:
        """Learn afresh from noisy samples (N, D), values (N,) or sequences (N, T, D).

        `condition` (N, C) holds noise-free side information, such as one-hot labels.
        """
        data = checks.real_array(noisy, "noisy")
        rows, guarded = _rows(data), self.settings.has_guard
        if len(rows) < 2:
            raise InputError(f"noisy has shape {data.shape}. Give at least two samples, as rows.")
        given = _condition_rows(condition, len(rows))
        noise_std = self._noise_of(data, rows.shape[1])
        self._generator.manual_seed(self.settings.seed)
        by_em = self.settings.network == "mixture" and self.settings.variant != "paper"
        channels = examine(rows, noise_std) if guarded else []
        self._require_complete(rows, unless=guarded)
        centre, scale = centre_and_scale(rows)
        if guarded:
            stated = np.array([channel.noise_std for channel in channels])
            noise_std = np.where(stated > 0, stated, _NOMINAL_NOISE * scale)
        law = None
        if by_em or guarded:
            generator = np.random.default_rng(self.settings.seed)
            law, drawn = deconvolve_with_gaps((rows - centre) / noise_std, generator, progress)
            rows = np.where(np.isnan(rows), centre + drawn * noise_std, rows)
            law = law._replace(means=law.means + (centre - rows.mean(0)) / noise_std)
        with learning():
            model = self._build(rows.shape[1], given.shape[1], len(law.weights) if law else 1)
            self._calibrate(model, rows, given, noise_std)
            if law and by_em:
                _start_from(model.diffusion, law)
            if law and model.completion is not None:
                model.completion.adopt(law, channels)
            model.to(self.device)
            if not by_em or given.size or self.settings.objective != "likelihood":
                self._train(model, rows, given, progress)
        self._model = model
        return self

    def denoise(self, noisy: Any, condition: Any = None, *, guidance: float = 1.0) -> Array:
        """The posterior mean of each clean sample, shaped like `noisy`. One Tweedie step.

        A row with missing readings is estimated from its other channels, without its condition.
        """
        data, rows = self._read(noisy)
        diffusion, completion = self._fitted.diffusion, self._fitted.completion
        conditions = self._conditions(condition, len(rows), guidance)
        whole = ~np.isnan(rows).any(1)
        conditions = conditions[torch.from_numpy(whole).to(self.device)]

        def changes(points: Array) -> Array:
            return (
                self._in_chunks(
                    len(points),
                    lambda part: diffusion.denoise(
                        self._tensor(points[part]), conditions[part], guidance
                    ),
                )
                - points
            )

        clean, noise = rows.copy(), diffusion.noise_std.cpu().numpy()
        clean[whole] += (
            changes(rows[whole])
            if completion is None
            else guarded_changes(changes, rows[whole], noise)
        )
        if completion is not None:
            clean[~whole] = self._posterior(rows[~whole], completion)[0]
            clean = np.where(np.isnan(rows) | (self.noise_std > 0), clean, rows)
        return checks.float_like(clean, data).reshape(data.shape)

    def denoise_with_std(self, noisy: Any) -> tuple[Array, Array]:
        """What `denoise` gives without a condition, and the standard deviation of each estimate."""
        if (completion := self._fitted.completion) is None:
            raise InputError("Standard deviations need the guard. Fit again with the defaults.")
        (data, rows), clean = self._read(noisy), self.denoise(noisy)
        mean, std = self._posterior(rows, completion)
        std = np.hypot(std, clean.reshape(rows.shape) - mean) * (
            np.isnan(rows) | (self.noise_std > 0)
        )
        return clean, checks.float_like(std, data).reshape(data.shape)

    def missing(self, noisy: Any) -> Array:
        """Which of these values count as missing: NaN, infinity, or a marker found by `fit`."""
        data, rows = self._read(noisy)
        return np.isnan(rows).reshape(data.shape)

    def sample(self, count: int, condition: Any = None, *, guidance: float = 1.0) -> Array:
        """`count` draws (count, D) from the clean law, given one condition or one for each.

        `guidance` 0 ignores the condition, 1 obeys it, and more exaggerates it.
        """
        diffusion, count = self._fitted.diffusion, checks.whole_number(count, "count", 0)
        conditions = self._conditions(condition, count, guidance)
        return self._in_chunks(
            count, lambda part: diffusion.sample(conditions[part], guidance, self._generator)
        )

    def save(self, path: str | PathLike[str]) -> None:
        """Write one safetensors file."""
        tensors = saving.prefixed("model.", self._fitted.state_dict())
        tensors["generator"] = self._generator.get_state()
        write_file(
            Path(path), saving.pack("Denoiser", {"settings": asdict(self.settings)}, tensors)
        )

    @classmethod
    def load(cls, path: str | PathLike[str], *, device: str | torch.device | None = "cpu") -> Self:
        """Read a file that `save` wrote."""
        device = resolve_device(device)
        with saving.unpacked(saving.read(Path(path)), "Denoiser", str(path)) as (about, tensors):
            options = {"guarded": False} | about["settings"]  # format 1 had no guard
            loaded = cls(**options, device=device)
            saving.require_finite(tensors)
            weights = saving.under("model.", tensors)
            dim, condition_dim = len(weights["diffusion.centre"]), len(weights["units.centre"])
            components = 1
            if loaded.settings.network == "mixture":
                components = weights["diffusion.network.axes"].numel() // dim**2
            elif loaded.settings.has_guard:
                components = len(weights["completion.weights"])
            loaded._model = loaded._build(dim, condition_dim, components)
            saving.restore(loaded._model.to(device), weights)
            loaded._generator.set_state(tensors["generator"].clone())
        return loaded

    @property
    def _fitted(self) -> _Model:
        if self._model is None:
            raise InputError("The denoiser has not learned anything yet. Call fit first.")
        return self._model

    def _noise_of(self, data: Array, dim: int) -> Array:
        delta, noise_std = self.settings.delta, self.settings.noise_std
        if delta is None and noise_std is not None:
            return checks.per_channel(noise_std, dim)
        if delta is not None or self.settings.variant == "paper":
            return np.full(dim, SCHEDULE.std(delta or PAPER_DELTA))
        if data.ndim != 3:
            raise InputError(
                "Give noise_std: in independent samples, noise cannot be told from spread. "
                "It is estimated only from sequences, of shape (episodes, steps, channels)."
            )
        return estimate_noise(data)

    def _build(self, dim: int, condition_dim: int, components: int) -> _Model:
        options = self.settings
        checks.whole_number(dim, "The number of channels", 1, checks.MAX_CHANNELS)
        checks.whole_number(condition_dim, "The length of a condition", 0, checks.MAX_CHANNELS)
        checks.whole_number(components, "The number of components", 1, MAX_COMPONENTS)
        flagged = condition_dim + 1 if condition_dim else 0
        with seeded_weights(options.seed):
            network = score_network(
                options.network, dim, flagged, hidden=_HIDDEN, components=components, rotated=True
            )
        diffusion = AsynchronousDiffusion(
            network,
            loss=options.objective,
            masking=options.masking if condition_dim else 0.0,
            early_stop=options.early_stop,
        )
        completion = Completion(dim, components) if options.has_guard else None
        return _Model(diffusion, Units(condition_dim), completion)

    def _calibrate(self, model: _Model, rows: Array, given: Array, noise_std: Array) -> None:
        model.units.calibrate(given)
        if self.settings.variant == "paper":
            model.diffusion.set_delta(SCHEDULE.delta(float(noise_std.mean())))
        else:
            data, noise = torch.from_numpy(rows), torch.from_numpy(noise_std)
            model.diffusion.calibrate(data, noise, self.settings.delta)

    def _read(self, noisy: Any) -> tuple[Array, Array]:
        """The data as given, and as rows with NaN for all that is missing."""
        data, completion = checks.real_array(noisy, "noisy"), self._fitted.completion
        dim = len(self._fitted.diffusion.centre)
        rows = _rows(data[None] if data.shape == (dim,) else data)
        if rows.shape[1] != dim:
            raise InputError(f"noisy has shape {data.shape}, but the fit had {dim} channels.")
        if completion is not None:
            rows[~faults.usable(rows, completion.markers.cpu().numpy())] = np.nan
        self._require_complete(rows, unless=completion is not None)
        return data, rows

    def _require_complete(self, rows: Array, *, unless: bool) -> None:
        if not unless and np.isnan(rows).any():
            raise InputError(
                "A reading is missing. Only the corrected, guarded denoiser fills that in, so fit "
                "one with the defaults."
            )

    def _posterior(self, rows: Array, completion: Completion) -> tuple[Array, Array]:
        diffusion = self._fitted.diffusion
        centre, noise = diffusion.centre.cpu().numpy(), diffusion.noise_std.cpu().numpy()
        mean, variance = completion.posterior((rows - centre) / noise)
        return centre + mean * noise, np.sqrt(variance) * noise

    def _train(self, model: _Model, rows: Array, given: Array, progress: Progress) -> None:
        updates, paper = self.settings.updates, self.settings.variant == "paper"
        data, conditions = self._tensor(rows), model.condition(self._tensor(given))
        descent = Descent(model)
        for update in range(updates):
            batch = torch.randint(len(data), (_BATCH,), generator=self._generator)
            loss = model.diffusion.loss(data[batch], conditions[batch], self._generator)
            descent.step(loss, 3e-4 if paper else annealed(5e-3, update, updates))
            progress("Training the score network", update + 1, updates)

    def _conditions(self, condition: Any, count: int, guidance: float) -> Tensor:
        """The network's condition for each of `count` rows; the empty one for None."""
        checks.at_least(guidance, "guidance", 0)
        width = len(self._fitted.units.centre)
        if width and not self.settings.masking and (condition is None or guidance != 1):
            raise InputError("With masking=0 no unconditional law was learned. Fit with masking.")
        if condition is None:
            if guidance != 1:
                raise InputError("Guidance needs a condition. Give one, or leave guidance at 1.")
            return self._tensor(np.zeros((count, width + 1 if width else 0))).float()
        given = checks.finite_array(condition, "condition")
        if given.ndim < 2 and given.size == width:
            given = np.broadcast_to(given, (count, width))
        given = _condition_rows(given, count)
        if given.shape[1] != width:
            raise InputError(f"A condition has {given.shape[1]} values, but the fit had {width}.")
        return self._fitted.condition(self._tensor(given))

    def _tensor(self, values: Array) -> Tensor:
        return torch.from_numpy(values).to(self.device)

    @torch.no_grad()
    def _in_chunks(self, count: int, compute: Callable[[slice], Tensor]) -> Array:
        result = np.empty((count, len(self._fitted.diffusion.centre)))
        size = max(1, _VALUES_AT_ONCE // result.shape[1])
        for start in range(0, count, size):
            result[start : start + size] = compute(slice(start, start + size)).cpu().numpy()
        checks.no_overflow(result)
        return result


class _Model(torch.nn.Module):
    """The diffusion model, the units of its condition, and with the guard what fills gaps."""

    def __init__(
        self, diffusion: AsynchronousDiffusion, units: Units, completion: Completion | None
    ) -> None:
        super().__init__()
        self.diffusion, self.units, self.completion = diffusion, units, completion

    def condition(self, given: Tensor) -> Tensor:
        return with_flag(self.units(given)) if given.shape[1] else given.float()


def _start_from(diffusion: AsynchronousDiffusion, law: NoisyMixture) -> None:
    """Start the network at the mixture that EM found, which ignores any condition."""
    level = SCHEDULE.std(diffusion.delta)
    values, axes = np.linalg.eigh(law.covariances)
    clean = law.weights, level * law.means, level**2 * np.maximum(values - 1, 0), axes
    assert isinstance(diffusion.network, MixtureScore)
    diffusion.network.start_from(*map(torch.from_numpy, clean))


def _rows(data: Array) -> Array:
    """A float64 copy of shape (N, D), with NaN for what is not a usable number."""
    if not 1 <= data.ndim <= 3 or (data.ndim > 1 and not data.shape[-1]):
        raise InputError(
            f"noisy has shape {data.shape}. Give (samples,), (samples, channels) or "
            "(episodes, steps, channels); flatten images to vectors first."
        )
    rows = np.array(data, np.float64).reshape(-1, data.shape[-1] if data.ndim > 1 else 1)
    return np.where(faults.usable(rows), rows, np.nan)


def _condition_rows(condition: Any, count: int) -> Array:
    if condition is None:
        return np.zeros((count, 0))
    given = checks.finite_array(condition, "condition")
    given = given[:, None] if given.ndim == 1 else given
    if not given.ndim or math.prod(given.shape[:-1]) != count:
        raise InputError(f"condition has shape {given.shape}. Give one row for each of {count}.")
    return np.array(given, np.float64).reshape(count, given.shape[-1])
