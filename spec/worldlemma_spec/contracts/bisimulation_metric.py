"""The bisimulation metric

The solver is given transitions P (S, A, S) and rewards R (S, A), and returns the fixed point of

    d(s, t) = max_a [ c_r |R[s, a] − R[t, a]| + c_t W₁(d)(P[s, a], P[t, a]) ]

within 1e-5, which a solver that aims at 1e-6 meets with room to spare. The MDPs are small and
c_t is at most 0.9, so plain iteration finishes in seconds. Always c_r + c_t < 1, as in the paper.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np
from hypothesis import strategies as st

from worldlemma_spec.contract import Contract, within
from worldlemma_spec.csr import bisimulation, contraction, values
from worldlemma_spec.csr.instances import C_R, C_T, absorbing
from worldlemma_spec.csr.reference import law_gaps, reference_metric, reference_operator
from worldlemma_spec.mdp import FiniteMDP, deterministic_mdp
from worldlemma_spec.outcome import Array, Outcome
from worldlemma_spec.strategies.mdps import duplicated_mdps, finite_mdps
from worldlemma_spec.subject import Subject

ERROR = 1e-5

contract = Contract(
    "bisimulation_metric",
    "solver(P, R, c_r=, c_t=) -> (S, S) distances, for P of shape (S, A, S) and R of shape (S, A)",
    alike=within(ERROR / 2),
)

_C_R = st.sampled_from([0.25, 0.1])
_C_T = st.sampled_from([0.5, 0.25, 0.7])


def _solve(solver: Subject, mdp: FiniteMDP, c_r: float, c_t: float) -> Array:
    answer = solver(mdp.transitions, mdp.rewards, c_r=c_r, c_t=c_t)
    return answer.array((mdp.states, mdp.states))


def _dense_mdp(states: int, actions: int) -> FiniteMDP:
    """Every move is possible and no two numbers tie, so only exact transport gets it right."""
    rng = np.random.default_rng(0)
    transitions = rng.dirichlet(np.full(states, 0.5), size=(states, actions))
    return FiniteMDP(transitions, rng.random((states, actions)), 0.5)


def _corridor(length: int) -> FiniteMDP:
    """Only the last state pays, and the first two differ only `length − 2` steps ahead."""
    ahead = np.minimum(np.arange(length) + 1, length - 1)
    return deterministic_mdp(ahead[:, None], np.eye(length)[:, -1:], 0.9)


@contract.clause(
    mdp=finite_mdps(dyadic=False),
    c_r=_C_R,
    c_t=_C_T,
    pinned=[
        {"mdp": _corridor(6), "c_r": C_R, "c_t": C_T},
        {"mdp": _dense_mdp(3, 2), "c_r": C_R, "c_t": C_T},
        {"mdp": _dense_mdp(8, 4), "c_r": 0.25, "c_t": 0.5},
    ],
)
def is_the_fixed_point(solver: Subject, mdp: FiniteMDP, c_r: float, c_t: float) -> Outcome:
    """Every distance is within 1e-5 of the solution of the defining equation."""
    d = _solve(solver, mdp, c_r, c_t)
    return contraction.unique_metric(mdp, d, c_r=c_r, c_t=c_t, error=ERROR).about("the distance")


@contract.clause(
    mdp=finite_mdps(max_states=4, max_actions=2, max_gamma=0.7, dyadic=False),
    c_r=_C_R,
    pinned=[{"mdp": absorbing(0, 1), "c_r": C_R}],
    effort=0.25,
)
def bounds_the_value_gap(solver: Subject, mdp: FiniteMDP, c_r: float) -> Iterator[Outcome]:
    """With c_t = γ, it is a pseudometric that lies between the value gap and the diameter bound."""
    d = _solve(solver, mdp, c_r, mdp.gamma)
    weights = {"c_r": c_r, "c_t": mdp.gamma, "error": ERROR}
    yield values.value_gap(mdp, d, **weights).about("the distance", yours="rhs")
    yield bisimulation.bounded_diameter(mdp, d, **weights).about("the distance")
    yield bisimulation.pseudometric(d, error=ERROR).about("|d(s, u) − d(t, u)|, against d(s, t)")


@contract.clause(mdp=duplicated_mdps(max_states=5).map(lambda case: case.mdp), effort=0.25)
def merges_bisimilar_states(solver: Subject, mdp: FiniteMDP) -> Outcome:
    """Copies of a state are at distance zero, though their next-state laws differ."""
    d = _solve(solver, mdp, 0.25, 0.5)
    return bisimulation.bisimilar_states_coincide(mdp, d, error=ERROR).about("the distance")


@contract.clause(
    mdp=finite_mdps(max_states=3, max_actions=2),
    factor=st.sampled_from([2.0, -1.0, 8.0]),
    shift=st.sampled_from([0.0, -0.5, 3.0]),
    pinned=[{"mdp": absorbing(0, 1), "factor": 8.0, "shift": -3.0}],
    effort=0.15,
)
def scales_with_the_rewards(
    solver: Subject, mdp: FiniteMDP, factor: float, shift: float
) -> Outcome:
    """Rewards may be negative or above one: scaling them scales d, and shifting does nothing."""
    rescaled = replace(mdp, rewards=factor * mdp.rewards + shift)
    d, scaled = _solve(solver, mdp, 0.25, 0.5), _solve(solver, rescaled, 0.25, 0.5)
    outcome = bisimulation.linear_in_reward(d, scaled, factor=factor, error=ERROR)
    return outcome.about("the distance under the changed rewards")


def _metric(p: Array, r: Array, *, order: float = 1, **weights: float) -> Array:
    return reference_metric(FiniteMDP(p, r, 0), p=order, **weights)


def _iterated(step: Callable[[Array], Array], states: int) -> Array:
    """The fixed point of a contraction, to a tenth of the contract's tolerance."""
    d, previous = step(np.zeros((states, states))), np.zeros((states, states))
    while np.abs(d - previous).max() > ERROR / 100:
        d, previous = step(d), d
    return d


@contract.mistake("stops iterating too early")
def _stops_early(p: Array, r: Array, *, c_r: float, c_t: float) -> Iterator[Array]:
    """The answer is one of the iterates from zero, whose error can be c_t / (1 − c_t) times the
    last step. Iterate until that product is below the tolerance.
    """
    mdp, d, exact = FiniteMDP(p, r, 0), np.zeros((len(r),) * 2), _metric(p, r, c_r=c_r, c_t=c_t)
    while True:
        yield (d := reference_operator(mdp, d, c_r=c_r, c_t=c_t))
        if np.abs(d - exact).max() < ERROR / 10:
            return


@contract.mistake("takes a maximum over actions for each term")
def _two_maxima(p: Array, r: Array, *, c_r: float, c_t: float) -> Array:
    """Add the two terms for each action, and then take one maximum."""
    rewards = c_r * np.abs(r[:, None] - r).max(axis=-1)
    return _iterated(lambda d: rewards + c_t * law_gaps(p, d).max(axis=-1), len(r))


@contract.mistake("couples the next states independently")
def _independent(p: Array, r: Array, *, c_r: float, c_t: float) -> Iterator[Array]:
    """That is MICo's distance, which is larger. W₁ takes the cheapest coupling."""

    def step(d: Array) -> Array:
        moves = np.einsum("sai,taj,ij->sta", p, p, d)
        return np.asarray((c_r * np.abs(r[:, None] - r) + c_t * moves).max(axis=-1))

    yield _iterated(step, len(r))
    yield _iterated(lambda d: step(d) * (1 - np.eye(len(r))), len(r))


@contract.mistake("averages the actions")
def _on_policy(p: Array, r: Array, **weights: float) -> Array:
    """That is the uniform policy's own metric. This one takes the worst action."""
    return _metric(p.mean(axis=1, keepdims=True), r.mean(axis=1, keepdims=True), **weights)


@contract.mistake("weighs the rewards by 1 − c_t or by 1")
def _tied_weights(p: Array, r: Array, *, c_r: float, c_t: float) -> Iterator[Array]:
    """Those are other papers' conventions. Use c_r."""
    unit = _metric(p, r, c_r=1, c_t=c_t)
    yield from ((1 - c_t) * unit, unit)


@contract.mistake("uses W₂ in place of W₁")
def _second_order(p: Array, r: Array, **weights: float) -> Array:
    """Transport with the distances themselves as costs, and take no root."""
    return _metric(p, r, order=2, **weights)
