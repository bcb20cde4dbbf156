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
from worldlemma.csr.diffusion.deconvolution import MAX_COMPONENTS, deconvolve
from worldlemma.csr.diffusion.networks import MixtureScore, score_network, seeded_weights
from worldlemma.csr.diffusion.settings import DenoiserSettings
from worldlemma.csr.linear.noise import estimate_noise
from worldlemma.csr.training import Descent, annealed, learning
from worldlemma.csr.units import Units

_BATCH = 256
_HIDDEN = 64
_VALUES_AT_ONCE = 2**16


class Denoiser:
    """Denoises, and samples the clean law of, data with additive Gaussian noise.

    It never needs clean data, and the data need not be centred or of unit scale. Rows are taken
    as independent: `CausalStateFilter` does far better on sequences.

    Args:
        noise_std: The noise's standard deviation, one value or one per channel. If None, `fit`
            needs sequences (N, T, D), and estimates it from them.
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
        self.settings = DenoiserSettings(noise_std=noise_std, **options)
        self.device = resolve_device(device)
        self._generator = torch.Generator().manual_seed(self.settings.seed)
        self._model: _Model | None = None

    @property
    def noise_std(self) -> Array:
        """The noise (D,) in use: given, estimated or set by δ."""
        return self._fitted.diffusion.noise_std.cpu().numpy()

    @property
    def delta(self) -> int:
        """The step of the forward process at which the data, as scaled internally, stands."""
        return self._fitted.diffusion.delta

    def fit(self, noisy: Any, condition: Any = None, *, progress: Progress = silent) -> Self:
        """Learn afresh from noisy samples (N, D), values (N,) or sequences (N, T, D).

        `condition` (N, C) holds noise-free side information, such as one-hot labels.
        """
        data = checks.finite_array(noisy, "noisy")
        rows = _rows(data)
        if len(rows) < 2:
            raise InputError(f"noisy has shape {data.shape}. Give at least two samples, as rows.")
        given = _condition_rows(condition, len(rows))
        noise_std = self._noise_of(data, rows.shape[1])
        self._generator.manual_seed(self.settings.seed)
        by_em = self.settings.network == "mixture" and self.settings.variant != "paper"
        with learning():
            model = self._build(rows.shape[1], given.shape[1], components=1)
            self._calibrate(model, rows, given, noise_std)
            if by_em:
                model = self._fit_mixture(model, rows, given, noise_std, progress)
            model.to(self.device)
            if not by_em or given.size or self.settings.objective != "likelihood":
                self._train(model, rows, given, progress)
        self._model = model
        return self

    def denoise(self, noisy: Any, condition: Any = None, *, guidance: float = 1.0) -> Array:
        """The posterior mean of each clean sample, shaped like `noisy`. One Tweedie step."""
        data, diffusion = checks.finite_array(noisy, "noisy"), self._fitted.diffusion
        dim = len(diffusion.centre)
        rows = _rows(data[None] if data.shape == (dim,) else data)
        if rows.shape[1] != dim:
            raise InputError(f"noisy has shape {data.shape}, but the fit had {dim} channels.")
        conditions = self._conditions(condition, len(rows), guidance)
        clean = self._in_chunks(
            len(rows),
            lambda part: diffusion.denoise(self._tensor(rows[part]), conditions[part], guidance),
        )
        return checks.float_like(clean, data).reshape(data.shape)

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
            loaded = cls(**about["settings"], device=device)
            weights = saving.under("model.", tensors)
            dim, condition_dim = len(weights["diffusion.centre"]), len(weights["units.centre"])
            components = 1
            if loaded.settings.network == "mixture":
                components = weights["diffusion.network.axes"].numel() // dim**2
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
        return _Model(diffusion, Units(condition_dim))

    def _calibrate(self, model: _Model, rows: Array, given: Array, noise_std: Array) -> None:
        model.units.calibrate(given)
        if self.settings.variant == "paper":
            model.diffusion.set_delta(SCHEDULE.delta(float(noise_std.mean())))
        else:
            data, noise = torch.from_numpy(rows), torch.from_numpy(noise_std)
            model.diffusion.calibrate(data, noise, self.settings.delta)

    def _fit_mixture(
        self, blank: _Model, rows: Array, given: Array, noise_std: Array, progress: Progress
    ) -> _Model:
        """A model that starts from the mixture that EM finds, ignoring any condition."""
        whitened = (rows - blank.diffusion.centre.numpy()) / noise_std
        found = deconvolve(whitened, np.random.default_rng(self.settings.seed), progress)
        model = self._build(rows.shape[1], given.shape[1], len(found.weights))
        self._calibrate(model, rows, given, noise_std)
        level = SCHEDULE.std(model.diffusion.delta)
        values, axes = np.linalg.eigh(found.covariances)
        clean = found.weights, level * found.means, level**2 * np.maximum(values - 1, 0), axes
        assert isinstance(model.diffusion.network, MixtureScore)
        model.diffusion.network.start_from(*map(torch.from_numpy, clean))
        return model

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
    """The diffusion model, and the units of its condition."""

    def __init__(self, diffusion: AsynchronousDiffusion, units: Units) -> None:
        super().__init__()
        self.diffusion, self.units = diffusion, units

    def condition(self, given: Tensor) -> Tensor:
        return with_flag(self.units(given)) if given.shape[1] else given.float()


def _rows(data: Array) -> Array:
    """A float64 copy of shape (N, D)."""
    if not 1 <= data.ndim <= 3 or (data.ndim > 1 and not data.shape[-1]):
        raise InputError(
            f"noisy has shape {data.shape}. Give (samples,), (samples, channels) or "
            "(episodes, steps, channels); flatten images to vectors first."
        )
    return np.array(data, np.float64).reshape(-1, data.shape[-1] if data.ndim > 1 else 1)


def _condition_rows(condition: Any, count: int) -> Array:
    if condition is None:
        return np.zeros((count, 0))
    given = checks.finite_array(condition, "condition")
    given = given[:, None] if given.ndim == 1 else given
    if not given.ndim or math.prod(given.shape[:-1]) != count:
        raise InputError(f"condition has shape {given.shape}. Give one row for each of {count}.")
    return np.array(given, np.float64).reshape(count, given.shape[-1])
