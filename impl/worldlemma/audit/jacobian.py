"""The encoder's Jacobian: its largest singular value, stable rank and condition number."""

from __future__ import annotations

from contextlib import suppress

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from worldlemma.audit import estimate
from worldlemma.audit.estimate import Figures, Unmeasured, unmeasured
from worldlemma.audit.subject import Subject

_STEP = 1e-2  # of central differences, whose error is second order
_DENSE_LIMIT = 1024  # inputs this small can have their whole Jacobian taken by differences
_FEWEST_STEPS, _MOST_STEPS = 10, 100
_RESIDUAL = 1e-2


class Jacobians:
    """The Jacobians J_b at a batch of inputs, as products with flat vectors.

    Jᵀu comes from reverse mode, and Jv from differentiating that in u. Forward mode is not
    used: it is slower, and many layers lack it. Where the second pass is missing or wrong, Jv
    comes from central differences.
    """

    def __init__(self, subject: Subject, rows: Tensor, generator: torch.Generator) -> None:
        self._subject, self._rows = subject, rows
        self._x = subject.take(rows).requires_grad_()
        self.start = torch.randn(len(rows), subject.inputs.size, generator=generator).to(self._x)
        self.has_transpose = self.is_exact = False
        # cuDNN's recurrent kernels have no backward pass in eval mode; they raise, as other
        # layers without a derivative do.
        with torch.enable_grad(), suppress(RuntimeError):
            self._z = subject(self._x, rows)
            u = torch.randn(self._z.shape, generator=generator).to(self._z)
            pulled = self.pull(u)
            self.has_transpose = True
            self._u = u.clone().requires_grad_()
            (self._pulled,) = torch.autograd.grad(self._z, self._x, self._u, create_graph=True)
            pushed = self._push_exactly(self.start)
            mismatch = (pushed * u).sum(1) - (pulled * self.start).sum(1)
            self.is_exact = bool(mismatch.norm() <= 1e-3 * pulled.norm())

    def pull(self, u: Tensor) -> Tensor:
        """Jᵀu: (B, E) to (B, n)."""
        return torch.autograd.grad(self._z, self._x, u, retain_graph=True)[0].flatten(1)

    def push(self, v: Tensor) -> Tensor:
        """Jv for unit vectors v: (B, n) to (B, E)."""
        if self.is_exact:
            return self._push_exactly(v)
        x, step = self._x.detach(), _STEP * v.reshape(self._x.shape)
        ahead, behind = self._subject(x + step, self._rows), self._subject(x - step, self._rows)
        return (ahead - behind) / (2 * _STEP)

    def push_all(self, directions: Tensor) -> Tensor:
        """J U for directions (k, n) shared by the batch: (B, k, E), in float64."""
        shared = directions.to(self.start)[:, None].expand(-1, len(self.start), -1)
        return torch.stack([self.push(v) for v in shared], dim=1).double()

    def _push_exactly(self, v: Tensor) -> Tensor:
        shaped = v.reshape(self._x.shape).contiguous(memory_format=self._subject.layout)
        return torch.autograd.grad(self._pulled, self._u, shaped, retain_graph=True)[0]


def largest_singular_values(jacobians: Jacobians) -> Tensor | None:
    """σ_max of each Jacobian, by Lanczos on JᵀJ with full reorthogonalisation.

    Ritz values rise towards σ_max² and may rest on the way, so the stopping rule is the
    residual ‖JᵀJy − θy‖ ≤ θ/100. None if 100 steps do not reach it.
    """
    q = torch.nn.functional.normalize(jacobians.start)
    count, size = q.shape
    steps = min(_MOST_STEPS, size)
    basis = q.new_empty(count, steps, size)
    tridiagonal = torch.zeros(count, steps + 1, steps + 1, dtype=torch.float64)
    for k in range(steps):
        basis[:, k] = q
        w = jacobians.pull(jacobians.push(q))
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
            return torch.sqrt(top)
    return None


def measure_jacobian(
    subject: Subject, order: Tensor, mean_squares: NDArray[np.float64], generator: torch.Generator
) -> tuple[Figures, list[str]]:
    """σ_max, stable rank and condition number at the first inputs of `order`, with notes.

    The stable rank ‖J‖_F²/σ_max² reuses the probes, since ‖J‖_F² = n E‖Jv‖² for unit v in n
    dimensions. `mean_squares` holds that expectation for the first inputs of `order`.
    """
    size = subject.inputs.size
    rows = order[: 32 if size <= _DENSE_LIMIT else 8]
    subject.progress("Jacobian", 0, 1)
    jacobians = Jacobians(subject, rows, generator)
    notes = [] if jacobians.is_exact else [_BY_DIFFERENCES]
    figures: Figures = {"condition": _condition(subject, jacobians)}

    if jacobians.has_transpose:
        sigma = largest_singular_values(jacobians)
    elif size <= _DENSE_LIMIT:
        sigma = torch.linalg.matrix_norm(jacobians.push_all(torch.eye(size)), ord=2)
    else:
        return figures | unmeasured(_NO_GRADIENT, "sigma_max", "stable_rank"), notes
    if sigma is None:
        reason = f"Lanczos did not converge in {_MOST_STEPS} steps."
        return figures | unmeasured(reason, "sigma_max", "stable_rank"), notes

    largest = sigma.cpu().numpy()
    figures["sigma_max"] = estimate.mean(largest)
    pairs = zip(mean_squares, largest, strict=False)
    ranks = [size * square / top**2 for square, top in pairs if top > 0]
    figures["stable_rank"] = estimate.mean(ranks) if ranks else Unmeasured(_ZERO)
    return figures, notes


def _condition(subject: Subject, jacobians: Jacobians) -> estimate.Estimate | Unmeasured:
    """The condition number of J U, with U the inputs' leading principal directions.

    Over all input directions it would be infinite for any encoder that compresses. For the same
    reason U has no more directions than the latent has units. It varies by orders of magnitude
    between inputs, so they are averaged geometrically.
    """
    directions = subject.inputs.principal_directions[: subject.latents.shape[1]]
    if len(directions) == 0:
        return Unmeasured("All inputs are the same, so they have no principal directions.")
    values = torch.linalg.svdvals(jacobians.push_all(directions.flatten(1)).mT)
    largest, smallest = values[:, 0], values[:, -1]
    if not largest.any():
        return Unmeasured(_ZERO)
    resolved = smallest > 2 * torch.finfo(subject.dtype).eps * largest
    return estimate.geometric_mean(torch.where(resolved, largest / smallest, torch.inf).cpu())


_ZERO = "The Jacobian is zero: the encoder does not respond to small changes of its input."
_NO_GRADIENT = (
    "No gradient flows through the encoder. Remove detach() and no_grad() from it to measure this."
)
_BY_DIFFERENCES = (
    "The encoder cannot be differentiated twice, so Jacobian products are central differences."
)
