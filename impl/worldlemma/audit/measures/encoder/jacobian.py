"""The encoder's Jacobian: its largest singular value, stable rank and condition number."""

from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext, suppress

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from worldlemma.audit.measures import estimate
from worldlemma.audit.measures.encoder.checked import CheckedEncoder, EncoderError
from worldlemma.audit.measures.encoder.graphs import WholeGraph, recording
from worldlemma.audit.measures.estimate import Figures, Unmeasured

NAMES = ("sigma_max", "stable_rank", "condition")

_STEP = 1e-2  # of central differences, whose error is second order
_DENSE_LIMIT = 1024  # inputs this small can have their whole Jacobian taken by differences
_FEW_ENTRIES = 16  # and for these it is cheaper than Lanczos
_FEWEST_STEPS, _MOST_STEPS = 10, 100
_RESIDUAL = 1e-2
_TRACE_SAMPLES = 6


class Jacobians:
    """The Jacobians J_b at a batch of inputs, as products with flat vectors.

    Jᵀu comes from reverse mode, and Jv from differentiating that in u. Forward mode is not
    used: it is slower, and many layers lack it. Where the second pass is missing or wrong, Jv
    comes from central differences.

    Args:
        mode: What the forward pass is recorded under. None records nothing, and leaves Jv alone.

    Raises:
        RuntimeError: If autograd fails, or gives something other than the derivative.
    """

    def __init__(
        self,
        encoder: CheckedEncoder,
        rows: Tensor,
        generator: torch.Generator,
        mode: AbstractContextManager[object] | None,
    ) -> None:
        self._encoder, self._rows, self._generator = encoder, rows, generator
        self._x = encoder.take(rows).requires_grad_()
        self.start = torch.randn(len(rows), encoder.inputs.size, generator=generator).to(self._x)
        self.has_transpose, self.is_exact = mode is not None, False
        self.scales = torch.ones_like(self.start[:, :1])
        """(B, 1): a power of two near each Jacobian's size, to keep its powers within range."""
        if mode is None:
            return
        with recording(), mode:
            self._z = encoder(self._x, rows)
        if not self._z.requires_grad:
            raise RuntimeError("no gradient flows through it")
        u = torch.randn(self._z.shape, generator=generator).to(self._z)
        pulled = self.pull(u)
        if not pulled.isfinite().all():
            raise RuntimeError("its gradient is not finite, as that of a root at zero")
        self.scales = self.scales.ldexp(pulled.abs().amax(1, keepdim=True).frexp().exponent)
        with torch.enable_grad(), suppress(RuntimeError):  # a layer has no second derivative
            self._u = u.clone().requires_grad_()
            self._pulled = _pull_back(self._z, self._x, self._u, create_graph=True)
            pushed = self._push_exactly(self.start)
            mismatch = (pushed * u).sum(1) - (pulled * self.start).sum(1)
            self.is_exact = bool(mismatch.norm() <= 1e-3 * pulled.norm())
        if self._contradicts_differences(u, pulled):
            raise RuntimeError("its gradient is not its derivative, as with a surrogate gradient")

    def _contradicts_differences(self, u: Tensor, pulled: Tensor) -> bool:
        """Whether at most inputs the encoder is straight over a short step, at another slope."""
        x, z = self._x.detach(), self._z.detach()
        step = _step_length(x) / 10 * torch.nn.functional.normalize(self.start)
        try:
            ahead, behind = (self._encoder(x + s.view(x.shape), self._rows) for s in (step, -step))
        except EncoderError:  # it is not defined on both sides
            return False
        first, second = ahead - behind, ahead + behind - 2 * z
        straight = second.norm(dim=1) <= 0.05 * first.norm(dim=1)
        missed = ((first * u).sum(1) - 2 * (pulled * step).sum(1)).abs()  # about ‖first − 2 J step‖
        ulp = torch.finfo(x.dtype).eps
        rounding = 32 * ulp * (z.norm(dim=1) + (pulled * x.flatten(1)).norm(dim=1))
        return bool((straight & (missed > 0.1 * first.norm(dim=1) + rounding)).sum() > len(x) / 2)

    def pull(self, u: Tensor) -> Tensor:
        """Jᵀu: (B, E) to (B, n)."""
        return _pull_back(self._z, self._x, u).flatten(1)

    def pull_noise(self) -> Tensor:
        """Jᵀu for a new Gaussian u."""
        return self.pull(torch.randn(self._z.shape, generator=self._generator).to(self._z))

    def push(self, v: Tensor) -> Tensor:
        """Jv for unit vectors v: (B, n) to (B, E)."""
        if self.is_exact:
            return self._push_exactly(v)
        return self._difference(v, _step_length(self._x.detach()))

    def jumps(self) -> bool:
        """Whether differences change with their step, as they do across a discontinuity."""
        v, length = torch.nn.functional.normalize(self.start), _step_length(self._x.detach())
        long, short = (self._difference(v, h).norm() for h in (length, length / 4))
        return bool(max(long, short) > 1.5 * min(long, short))

    def _difference(self, v: Tensor, length: float) -> Tensor:
        x = self._x.detach()
        step = length * v.reshape(x.shape)
        ahead, behind = self._encoder(x + step, self._rows), self._encoder(x - step, self._rows)
        return (ahead - behind) / (2 * length)

    def push_all(self, directions: Tensor) -> Tensor:
        """J U for directions (k, n) shared by the batch: (B, k, E), in float64."""
        shared = directions.to(self.start)[:, None].expand(-1, len(self.start), -1)
        return torch.stack([self.push(v) for v in shared], dim=1).double()

    def _push_exactly(self, v: Tensor) -> Tensor:
        shaped = v.reshape(self._x.shape).contiguous(memory_format=self._encoder.layout)
        return _pull_back(self._pulled, self._u, shaped)


def _pull_back(y: Tensor, x: Tensor, u: Tensor, *, create_graph: bool = False) -> Tensor:
    """uᵀ ∂y/∂x. Passed to torch as the output's gradient, u would make it import sympy."""
    with torch.enable_grad():
        total = (y * u).sum()
    return torch.autograd.grad(total, x, retain_graph=True, create_graph=create_graph)[0]


def _step_length(x: Tensor) -> float:
    """The usual step, unless it would dwarf the inputs or be lost in their rounding."""
    largest = float(x.abs().max())
    if 0 < largest < 10 * _STEP:
        return _STEP * largest
    return max(_STEP, 1e3 * torch.finfo(x.dtype).eps * largest)


def leading_singular_pair(jacobians: Jacobians) -> tuple[Tensor, Tensor] | None:
    """σ_max (B,) of each Jacobian and its input direction (B, n), by Lanczos on JᵀJ.

    Ritz values rise towards σ_max² and may rest on the way, so the stopping rule is the
    residual ‖JᵀJy − θy‖ ≤ θ/100. None if 100 steps do not reach it.
    """
    q = torch.nn.functional.normalize(jacobians.start)
    (count, size), scales = q.shape, jacobians.scales
    steps = min(_MOST_STEPS, size)
    basis = q.new_empty(count, steps, size)
    tridiagonal = torch.zeros(count, steps + 1, steps + 1, dtype=torch.float64)
    for k in range(steps):
        basis[:, k] = q
        w = jacobians.pull(jacobians.push(q) / scales) / scales
        tridiagonal[:, k, k] = (w * q).sum(1).cpu()
        before = w.norm(dim=1, keepdim=True)
        for _ in range(2):  # once leaves rounding along the basis when w nearly vanishes
            w = w - (w[:, None] @ basis[:, : k + 1].mT @ basis[:, : k + 1])[:, 0]
        beta = w.norm(dim=1, keepdim=True)
        alive = beta > 1e-6 * before  # otherwise the Krylov space is complete
        q = torch.where(alive, w / beta, 0)
        tridiagonal[:, k + 1, k] = (beta * alive)[:, 0].cpu()
        values, vectors = torch.linalg.eigh(tridiagonal[:, : k + 1, : k + 1])
        top = values[:, -1].clamp(min=0)
        residual = tridiagonal[:, k + 1, k] * vectors[:, -1, -1].abs()
        converged = k + 1 >= _FEWEST_STEPS and (residual <= _RESIDUAL * top).all()
        if converged or k + 1 == size or not alive.any():
            sigma = top.sqrt() * scales[:, 0].cpu()
            return sigma, (vectors[:, None, :, -1].to(basis) @ basis[:, : k + 1])[:, 0]
    return None


def measure_jacobian(
    encoder: CheckedEncoder,
    order: Tensor,
    mean_squares: NDArray[np.float64],
    generator: torch.Generator,
) -> tuple[Figures, list[str]]:
    """σ_max, stable rank ‖J‖_F²/σ_max² and condition number at the first inputs of `order`.

    Args:
        mean_squares: The probes' mean ‖Jv‖² at the first inputs of `order`. It should be
            ‖J‖_F²/n in n dimensions; the notes say so if it is not.
    """
    rows = order[: 32 if encoder.inputs.size <= _DENSE_LIMIT else 8]
    encoder.progress("Jacobian", 0, 1)
    start = generator.get_state()
    for mode in (WholeGraph(), nullcontext()):
        try:
            return _measure(encoder, Jacobians(encoder, rows, generator, mode), mean_squares)
        except (RuntimeError, MemoryError, EncoderError) as error:
            cause = " ".join(str(error.__cause__ or error).split()).rstrip(".")
            failure = f"Autograd fails on the encoder: {cause or type(error).__name__}."
            generator.set_state(start)
    by_differences = Jacobians(encoder, rows, generator, None)
    if by_differences.jumps():
        return estimate.unmeasured(_JUMPS, *NAMES), []
    figures, notes = _measure(encoder, by_differences, mean_squares)
    return estimate.unmeasured(failure, *NAMES) | figures, [*notes, failure]


def _measure(
    encoder: CheckedEncoder, jacobians: Jacobians, mean_squares: NDArray[np.float64]
) -> tuple[Figures, list[str]]:
    """Without Jᵀu, only the condition number is given for large inputs."""
    size = encoder.inputs.size
    notes = [] if jacobians.is_exact else [_BY_DIFFERENCES]
    figures: Figures = {"condition": _condition(encoder, jacobians)}
    if size > _DENSE_LIMIT and not jacobians.has_transpose:
        return figures, notes

    norms = _norms(jacobians, size)
    if isinstance(norms, Unmeasured):
        return figures | {"sigma_max": norms, "stable_rank": norms}, notes
    spectral, frobenius = (norm.double().cpu().numpy() for norm in norms)
    ranks = (frobenius[spectral > 0] / spectral[spectral > 0]) ** 2
    figures["sigma_max"] = estimate.mean(spectral)
    figures["stable_rank"] = (
        estimate.mean(ranks).clipped(1, size) if len(ranks) else Unmeasured(_ZERO)
    )
    shared = min(len(frobenius), len(mean_squares))
    if size * mean_squares[:shared].sum() > 4 * np.square(frobenius[:shared]).sum():
        notes.append(_NOISY_PROBES)
    return figures, notes


def _norms(jacobians: Jacobians, size: int) -> tuple[Tensor, Tensor] | Unmeasured:
    """The spectral and the Frobenius norm of each Jacobian."""
    if size <= _FEW_ENTRIES or not jacobians.has_transpose:
        dense = jacobians.push_all(torch.eye(size))
        return torch.linalg.matrix_norm(dense, ord=2), torch.linalg.matrix_norm(dense)
    if (top := leading_singular_pair(jacobians)) is None:
        return Unmeasured(f"Lanczos did not converge in {_MOST_STEPS} steps.")
    # ‖J‖_F² = E‖Jᵀu‖² for Gaussian u. The leading direction is known, and is the noisiest part.
    sigma, direction = top
    pulled = torch.stack([jacobians.pull_noise() for _ in range(_TRACE_SAMPLES)])
    rest = (pulled - (pulled * direction).sum(-1, keepdim=True) * direction).double()
    return sigma, (sigma.square() + rest.square().sum(-1).mean(0).cpu()).sqrt()


def _condition(encoder: CheckedEncoder, jacobians: Jacobians) -> estimate.Estimate | Unmeasured:
    """The condition number of J U, with U the inputs' leading principal directions.

    Over all input directions it would be infinite for any encoder that compresses. For the same
    reason U has no more directions than the latent has units. It varies by orders of magnitude
    between inputs, so they are averaged geometrically.
    """
    directions = encoder.inputs.principal_directions[: encoder.latents.shape[1]]
    if len(directions) == 0:
        return Unmeasured("All inputs are the same, so they have no principal directions.")
    values = torch.linalg.svdvals(jacobians.push_all(directions.flatten(1)).mT)
    largest, smallest = values[:, 0], values[:, -1]
    if not largest.any():
        return Unmeasured(_ZERO)
    resolved = smallest > 2 * torch.finfo(encoder.dtype).eps * largest
    return estimate.geometric_mean(torch.where(resolved, largest / smallest, torch.inf).cpu())


_ZERO = "The Jacobian is zero: the encoder does not respond to small changes of its input."
_JUMPS = "The encoder moves in jumps, as if it rounded its inputs, so it has no derivative."
_NOISY_PROBES = (
    "At some checkpoint the paper's finite differences far exceed the true derivative, so its "
    "printed κ reflects rounding error or kinks."
)
_BY_DIFFERENCES = (
    "The encoder cannot be differentiated twice, so Jacobian products are central differences."
)
