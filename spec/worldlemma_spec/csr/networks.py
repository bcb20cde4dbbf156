"""Approximation by ReLU networks

The rate of Theorem 3 balances how well a network of size N can fit the score against how much
data it needs. Most of these lemmas say that some network exists, with unknown constants, which
no finite test can refute. What can be checked is the algebra, one integral, and the estimate
behind the covering number.

Notation:
    n, N         the number of training points, and the size of the network
    L, W, P      its layers, their width, and its number of non-zero parameters
    κ, R         the largest parameter, and the largest input
    D            the dimension of data and condition together, the paper's d + d_y
    b, B         the smoothness of the density, and its Hölder norm
    k₀, K, σ_k   the first step, the last, and the noise's deviation at step k
    N(ϱ)         the covering number at the radius ϱ
"""

from __future__ import annotations

from itertools import combinations

import numpy as np

from worldlemma_spec.outcome import Array, Outcome, identities
from worldlemma_spec.statement import Grade, Status, claim, uncheckable
from worldlemma_spec.transport import euclidean_distances


@claim(
    "csr.lemma-7-printed",
    source="Lemma 7",
    status=Status.REFUTED,
    repair="csr.lemma-7",
    grade=Grade.SLIP,
    uses=("csr.eq-5-printed", "csr.lemma-9", "csr.lemma-10", "csr.lemma-11"),
)
def network_size_printed(n: float, *, b: float, dimension: int) -> Outcome:
    """With a network of the stated size, the proof's two errors meet the stated rate.

        max( N / n, N^(−2b/D) ) ≤ n^(−2b / (D + 2b))    with    N = n^(1 / (D + 2b))

    Lemma 9 does not give that rate for so small a network, whenever D > 1. The proof itself uses
    N = n^(D / (D + 2b)).
    """
    size = n ** (1 / (dimension + 2 * b))
    return Outcome(
        hypotheses={"n > 1": n > 1},
        lhs=max(size / n, size ** (-2 * b / dimension)),
        rhs=n ** (-2 * b / (dimension + 2 * b)),
    )


@network_size_printed.counterexample
def too_small_in_two_dimensions() -> Outcome:
    """With b = 1 and D = 2 the error is n^(−1/4), against a stated n^(−1/2)."""
    return network_size_printed(1e8, b=1, dimension=2)


@claim(
    "csr.lemma-7",
    source="Lemma 7, Eq. 77-80",
    status=Status.ASYMPTOTIC,
    uses=("csr.lemma-9", "csr.lemma-10", "csr.lemma-11"),
)
def network_size(n: float, *, b: float, dimension: int) -> Outcome:
    """The score's risk is of order n^(−2b / (D + 2b)), up to logarithms.

        N = n^(D / (D + 2b))    gives    N / n = N^(−2b/D) = n^(−2b / (D + 2b))

    Only this balance of estimation against approximation has a finite check. The lemma also
    assumes that the clean score minimises the loss (Eq. 68), which is false of the printed loss,
    and Eq. 79 and 80 draw two different rates from one assumption.
    """
    size = n ** (dimension / (dimension + 2 * b))
    return Outcome(
        hypotheses={"n > 1": n > 1},
        lhs=[size / n, size ** (-2 * b / dimension)],
        relation="==",
        rhs=n ** (-2 * b / (dimension + 2 * b)),
        tol=0,
    )


@network_size.proof("only the algebra of the exponents")
def the_balance_has_one_solution() -> Outcome:
    """With N = n^x, the two errors have exponents x − 1 and −2bx/D."""
    import sympy as sp

    x, b, dimension = sp.symbols("x b D", positive=True)
    (size,) = sp.solve(x - 1 + 2 * b * x / dimension, x)
    m = dimension + 2 * b
    return identities({"the size": (size, dimension / m), "the rate": (size - 1, -2 * b / m)})


@uncheckable(
    "csr.lemma-12", source="Lemma 12", status=Status.ASYMPTOTIC, uses=("csr.assumption-2",)
)
def score_approximation() -> None:
    """Some ReLU network of size N fits the score, away from step 0.

        E|φ − ∇ log p_k|² = O( B² σ_k⁻² N^(−2b/D) (log N)^(b+1) )    for N^(−C_σ) ≤ k ≤ K

    There is no finite check: it holds for "sufficiently large N" with an unknown constant. The
    paper cites it without proof.
    """


@uncheckable(
    "csr.corollary-2",
    source="Corollary 2",
    status=Status.ASYMPTOTIC,
    uses=("csr.lemma-12", "csr.lemma-13"),
)
def approximation_above_delta() -> None:
    """The bound of Lemma 12 holds for the steps from δ to K.

    There is no finite check, as for Lemma 12. The step that leads here, that the noisy law again
    meets Assumption 2, is checked as csr.lemma-13.
    """


@uncheckable(
    "csr.corollary-3",
    source="Corollary 3",
    status=Status.ASYMPTOTIC,
    uses=("csr.lemma-12", "csr.eq-87"),
)
def approximation_from_zero() -> None:
    """The bound of Lemma 12 holds for the steps from 0 to K, starting from x̂⁰.

    There is no finite check. At k = 0 the bound is infinite, as σ₀ = 0. It concerns the law of
    Eq. 3's estimate, which is not the clean law (csr.eq-87).
    """


@uncheckable(
    "csr.lemma-9",
    source="Lemma 9",
    status=Status.ASYMPTOTIC,
    uses=("csr.corollary-2", "csr.corollary-3"),
)
def approximation_of_both_terms() -> None:
    """One network meets the bound of Lemma 12 for both terms of the loss.

    There is no finite check. The proof adds Corollaries 2 and 3, which give two networks for the
    scores of two different laws; it does not show that one network can be near both.
    """


@claim("csr.lemma-10", source="Lemma 10", status=Status.ASYMPTOTIC)
def loss_is_bounded(early_stop: float, horizon: float) -> Outcome:
    """Stopping early keeps the loss bounded, by a logarithm.

        M = ∫_{k₀}^K (1 − ᾱ_k)⁻¹ dk = log( (exp(K) − 1) / (exp(k₀) − 1) )

    This is O(log(1/k₀)) for K = O(log n); the lemma writes O(log k₀), with the wrong sign. The
    integral is checked. The constant that relates it to the loss is unknown.
    """
    from scipy.integrate import quad

    def integrand(log_k: float) -> float:
        return float(np.exp(log_k) / -np.expm1(-np.exp(log_k)))

    return Outcome(
        hypotheses={"k_0 <= K": early_stop <= horizon},
        lhs=quad(integrand, np.log(early_stop), np.log(horizon))[0],
        relation="==",
        rhs=np.log(np.expm1(horizon) / np.expm1(early_stop)),
    )


@loss_is_bounded.example
def a_typical_range() -> Outcome:
    """From k₀ = 0.001 to K = 10, M is 16.907."""
    return loss_is_bounded(1e-3, 10)


@loss_is_bounded.proof("only the integral and its growth")
def antiderivative_and_growth() -> Outcome:
    """log(exp(k) − 1) is an antiderivative, and near zero it is log k."""
    import sympy as sp

    k = sp.Symbol("k", positive=True)
    antiderivative = sp.log(sp.exp(k) - 1)
    return identities(
        {
            "derivative": (antiderivative.diff(k), 1 / (1 - sp.exp(-k))),
            "growth": (sp.limit(-antiderivative / sp.log(1 / k), k, 0), 1),
        }
    )


def covering_number(distances: Array, radius: float) -> int:
    """The fewest members of a small finite class whose balls cover it, by trying every set."""
    members = range(len(distances))
    sets = (list(chosen) for size in members for chosen in combinations(members, size + 1))
    return next(len(chosen) for chosen in sets if distances[chosen].min(axis=0).max() <= radius)


@claim("csr.definition-6", source="Definition 6", status=Status.AS_PRINTED)
def covering_and_packing(distances: Array, radius: float) -> Outcome:
    """The covering number N(ϱ) is the fewest members within ϱ of every member.

        size of a 2ϱ-separated set ≤ N(ϱ) ≤ size of a maximal ϱ-separated set

    One ball cannot hold two members more than 2ϱ apart, and a maximal separated set is a cover.
    In particular N(ϱ) ≥ 1.
    """

    def separated(gap: float) -> int:
        chosen: list[int] = []
        for member in range(len(distances)):
            if (distances[member, chosen] > gap).all():
                chosen.append(member)
        return len(chosen)

    count = covering_number(distances, radius)
    return Outcome(lhs=[separated(2 * radius), count], rhs=[count, separated(radius)])


@covering_and_packing.tight
def two_clusters() -> Outcome:
    """The constants 0, 1, 5 and 6, at radius 1: all three numbers are 2."""
    return covering_and_packing(euclidean_distances([0, 1, 5, 6]), 1)


@claim(
    "csr.lemma-14-printed",
    source="Lemma 14",
    status=Status.REFUTED,
    repair="csr.lemma-14",
    grade=Grade.MISSING_HYPOTHESIS,
)
def covering_bound_printed(
    count: int, radius: float, *, depth: int, width: int, size: int, kappa: float, reach: float
) -> Outcome:
    """The covering number of ReLU networks is bounded at every radius.

        N(ϱ) ≤ ( 2 L² (W R + 2) κ^L W^(L+1) / ϱ )^P

    It needs a small radius: the bound falls below 1, and no cover is empty. The paper uses it
    only as ϱ → 0, so nothing else is affected.
    """
    cells = 2 * depth**2 * (width * reach + 2) * kappa**depth * width ** (depth + 1) / radius
    return Outcome(hypotheses={"radius > 0": radius > 0}, lhs=count, rhs=cells**size)


@covering_bound_printed.counterexample
def a_radius_of_ten() -> Outcome:
    """With L = W = P = κ = R = 1, all networks are within 2 of each other; the bound is 0.6."""
    count = covering_number(euclidean_distances([-1, 0, 1]), 10)
    return covering_bound_printed(count, 10, depth=1, width=1, size=1, kappa=1, reach=1)


def relu_network(parameters: Array, x: Array) -> Array:
    """The output for an input (W,). `parameters` has shape (L, W, W + 1), biases last."""
    for layer in parameters[:-1]:
        x = np.maximum(layer @ np.append(x, 1), 0)
    return np.asarray(parameters[-1] @ np.append(x, 1))


@claim("csr.lemma-14", source="Lemma 14", status=Status.REPAIRED)
def close_parameters_close_outputs(
    first: Array, second: Array, x: Array, *, kappa: float
) -> Outcome:
    """Networks with close parameters have close outputs, so a grid of parameters is a cover.

        |f(x) − g(x)|∞ ≤ h L (W R + 2) (κ W)^(L−1)    if parameters differ by at most h

    A grid of spacing h, on each choice of P parameters, gives the printed count for small ϱ.
    The bound is never tight, but deep networks of equal weights come within 3% of it. It needs
    κ W ≥ 2, or the biases pile up faster than it allows.
    """
    depth, width, _ = first.shape
    h, reach = np.abs(first - second).max(), np.abs(x).max()
    return Outcome(
        hypotheses={
            "parameters are at most kappa": np.abs([first, second]).max() <= kappa,
            "kappa W >= 2": kappa * width >= 2,
        },
        lhs=np.abs(relu_network(first, x) - relu_network(second, x)),
        rhs=h * depth * (width * reach + 2) * (kappa * width) ** (depth - 1),
    )


@close_parameters_close_outputs.example
def equal_weights_come_close() -> Outcome:
    """Eight layers of width 2, all parameters 1, against all 1 − 1e-6, at R = 3."""
    ones = np.ones((8, 2, 3))
    return close_parameters_close_outputs(ones, ones - 1e-6, np.full(2, 3.0), kappa=1)


@uncheckable(
    "csr.lemma-11",
    source="Lemma 11",
    status=Status.ASYMPTOTIC,
    uses=("csr.definition-6", "csr.lemma-14"),
)
def covering_of_the_losses() -> None:
    """The class of losses has a covering number like that of the networks.

        N(ϱ) ≲ ( 2 L² (W max(R, K) + 2) κ^L W^(L+1) log N / ϱ )^(2P)

    There is no finite check: the constant is unknown. Its finite ingredient is csr.lemma-14.
    """
