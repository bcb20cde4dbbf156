"""The project's bisimulation solver, called on the spec's MDPs."""

from hypothesis import strategies as st

from worldlemma import bisimulation
from worldlemma_spec.csr.reference import EXACT
from worldlemma_spec.transport import euclidean_distances

orders = st.sampled_from([1, 2, 3, 1.5])
reward_weights = st.sampled_from([0.25, 0.005, 1.0, 3.0])
transition_weights = st.sampled_from([0.5, 0.25, 0.9, 0.99])


def far_sighted(mdp):
    """Weights c_t >= gamma. Equality, where the value bounds are sharpest, comes first."""
    return st.sampled_from([mdp.gamma, (1 + mdp.gamma) / 2])


def as_mdp(mdp):
    if mdp.reward_probs is None:
        return bisimulation.as_mdp(mdp.transitions, mdp.rewards)
    return bisimulation.as_mdp(mdp.transitions, mdp.reward_probs, reward_values=mdp.reward_values)


def metric(mdp, **options):
    return bisimulation.bisimulation_metric(as_mdp(mdp), tolerance=EXACT / 2, **options)


def operator(mdp, x, **options):
    return bisimulation.bisimulation_operator(x, as_mdp(mdp), **options)


def law_distance(first, second, *, p=1):
    ground = euclidean_distances(first.points, second.points)
    return bisimulation.wasserstein(first.masses, second.masses, ground, p=p)
