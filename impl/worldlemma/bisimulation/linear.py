"""Solving x = b + c M x, where M is sparse and non-negative with row sums of at most one.

Three methods are tried in order of cost. Gauss-Seidel sweeps suffice for moderate c. A Krylov
method removes the few slow modes of a chain that mixes well. A chain with many slow modes is
made of long paths and cycles, which is when a sparse factorisation has little fill.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from worldlemma._core.compilation import compiled
from worldlemma.bisimulation.checks import Floats, Integers

_SWEEPS = 60
_KRYLOV_STEPS = 20
_KRYLOV_RESTARTS = 3


class SparseRows(NamedTuple):
    """A square matrix in compressed rows. Repeated entries add up."""

    start: Integers
    column: NDArray[np.uint32]
    value: Floats


def solve_discounted(matrix: SparseRows, c: float, b: Floats, target: float) -> Floats:
    """An x whose residual aims at `target` in every entry. The caller checks the outcome."""
    x = np.zeros_like(b)
    for _ in range(_SWEEPS):  # one call each, so that Ctrl-C is heard between them
        if _sweep(*matrix, c, b, x) <= target:
            return x
    return _accelerate(matrix, c, b, x, target)


def _accelerate(matrix: SparseRows, c: float, b: Floats, x: Floats, target: float) -> Floats:
    from scipy import sparse
    from scipy.sparse import linalg

    shape = (len(b), len(b))
    chain = sparse.csr_array((matrix.value, matrix.column, matrix.start), shape=shape)
    system = sparse.eye_array(len(b), format="csr") - c * chain

    def one_sweep(residual: Floats) -> Floats:
        correction = np.zeros_like(b)
        _sweep(*matrix, c, np.ascontiguousarray(residual), correction)
        return correction

    def error(x: Floats) -> float:
        return float(np.abs(b - system @ x).max())

    def refine(x: Floats, precondition: Callable[[Floats], Floats]) -> Floats:
        operator = linalg.LinearOperator(shape, lambda y: system @ precondition(y), dtype=float)
        for _ in range(_KRYLOV_RESTARTS):
            if (now := error(x)) <= target:
                break
            y, _ = linalg.gmres(
                operator, b - system @ x, rtol=target / now / 4, restart=_KRYLOV_STEPS, maxiter=1
            )
            x = x + precondition(y)
        return x

    refined = refine(x, one_sweep)
    if error(refined) > target:
        factors = linalg.spilu(system.tocsc(), drop_tol=1e-8, fill_factor=10, diag_pivot_thresh=0)
        refined = refine(refined, factors.solve)
    return refined if error(refined) < error(x) else x


@compiled
def _sweep(
    start: Integers, column: NDArray[np.uint32], value: Floats, c: float, b: Floats, x: Floats
) -> float:
    """One Gauss-Seidel sweep, in place. Returns its largest change: a bound on the residual."""
    change = 0.0
    for row in range(len(b)):
        total, stay = 0.0, 0.0
        for entry in range(np.uint64(start[row]), np.uint64(start[row + 1])):
            if column[entry] == row:
                stay += value[entry]
            else:
                total += value[entry] * x[column[entry]]
        new = (b[row] + c * total) / (1 - c * stay)
        change, x[row] = max(change, abs(new - x[row])), new
    return change
