"""The solver against independent values, on awkward input, and on bad input."""

import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import worldlemma as wl
from properties.mathematics.bisimulation.instances import (
    ABSORBING,
    garnet,
    golden,
    pot_operator,
    with_copies,
)
from worldlemma import bisimulation as bi
from worldlemma.bisimulation import metric


@golden("bisimulation")
def test_matches_the_golden_metric_and_values(case):
    inputs, expected = case["inputs"], case["expected"]
    P, R, gamma = inputs["P"], inputs["R"], inputs["gamma"]
    options = {name: inputs[name] for name in ("c_r", "c_t", "p")}
    found = {
        "d": wl.bisimulation_metric(P, R, **options, tolerance=case["atol"] / 2),
        "v_star": bi.optimal_values(P, R, gamma=gamma),
    }
    if "policy" in inputs:
        found["d_pi"] = wl.bisimulation_metric(P, R, **options, policy=inputs["policy"])
        found["v_pi"] = bi.policy_values(P, R, policy=inputs["policy"], gamma=gamma)
    if "classes" in expected:
        found["classes"] = bi.aggregate(found["d"], 0.0)
    assert found.keys() == expected.keys()
    for name, value in found.items():
        np.testing.assert_allclose(value, expected[name], rtol=0, atol=case["atol"])

    default = bi.solve_bisimulation(P, R, **options)
    assert np.abs(default.distances - expected["d"]).max() <= default.error_bound + 1e-11 <= 1e-6


@golden("bisimulation_reward_laws")
def test_reward_laws_are_finer_than_their_means(case):
    inputs = case["inputs"]
    mdp = bi.as_mdp(inputs["P"], inputs["reward_probs"], reward_values=inputs["reward_values"])
    by_law = wl.bisimulation_metric(mdp)
    by_mean = wl.bisimulation_metric(mdp.transitions, mdp.rewards)
    np.testing.assert_allclose(by_law, case["expected"]["d"], atol=case["atol"])
    np.testing.assert_allclose(by_mean, case["expected"]["d_mean_rewards"], atol=case["atol"])


@pytest.mark.parametrize("p", [1, 3])
def test_certain_rewards_give_the_same_metric_as_laws(p):
    P, R = garnet(6, 2, 3)
    laws = np.eye(R.size).reshape(*R.shape, -1)
    as_laws = wl.bisimulation_metric(P, laws, p=p, reward_values=R.ravel())
    np.testing.assert_allclose(as_laws, wl.bisimulation_metric(P, R, p=p), atol=2e-6)


def test_a_policy_mixes_reward_laws():
    # State 0 tosses between sure rewards 0 and 1; state 1 pays their mean. W_2 is 1/2.
    laws = np.eye(3)[[[0, 2], [1, 1]]]
    P, policy = np.repeat(ABSORBING[0], 2, axis=1), np.full((2, 2), 0.5)
    d = wl.bisimulation_metric(P, laws, p=2, reward_values=[0, 0.5, 1], policy=policy)
    assert d[0, 1] == pytest.approx(0.5, abs=1e-6)


@st.composite
def tied_mdps(draw):
    """Small whole-number weights and rewards, so that ties and degenerate plans abound."""
    states, actions = draw(st.integers(2, 7)), draw(st.integers(1, 3))
    rng = np.random.default_rng(draw(st.integers(0, 2**32)))
    counts = rng.multinomial(draw(st.integers(1, 12)), np.ones(states) / states, (states, actions))
    return counts / counts.sum(axis=-1, keepdims=True), rng.integers(0, 3, (states, actions))


@given(tied_mdps(), st.sampled_from([0.0, 0.5, 0.9, 0.999]))
def test_an_independent_operator_confirms_the_certificate(mdp, c_t):
    solution = bi.solve_bisimulation(*mdp, c_t=c_t)
    residual = np.abs(pot_operator(solution.distances, *mdp, 0.1, c_t) - solution.distances).max()
    assert solution.error_bound <= 1e-6
    assert residual <= solution.error_bound * (1 - c_t) + 1e-12  # POT's own rounding


@pytest.mark.parametrize(("states", "branching", "p"), [(8, 3, 1), (24, 24, 1), (9, 5, 2.5)])
def test_the_operator_matches_pot_on_distances_that_are_no_metric(states, branching, p):
    P, R = garnet(states, 2, branching)
    d = np.triu(np.random.default_rng(1).random((states, states)), 1)
    d += d.T
    expected = pot_operator(d, P, R, 0.3, 0.7, p)
    np.testing.assert_allclose(bi.bisimulation_operator(d, P, R, 0.3, 0.7, p), expected, atol=1e-12)


@pytest.mark.parametrize("p", [1, 2, 8, 50, 1000])
def test_copies_of_a_state_are_at_zero_although_their_masses_round_differently(p):
    P, R = garnet(6, 2, 3)
    d = wl.bisimulation_metric(*with_copies(P, R, 3), p=p)
    np.testing.assert_allclose(d, np.tile(wl.bisimulation_metric(P, R, p=p), (3, 3)), atol=2e-6)
    assert bi.aggregate(d, 0.0).tolist() == list(range(6)) * 3


def test_the_metric_grows_with_p_up_to_the_diameter_bound():
    P, R = garnet(12, 3, 4)
    metrics = [wl.bisimulation_metric(P, R, c_t=0.99, p=p) for p in (1, 2, 10, 100, 1e4, 1e8)]
    assert np.diff(metrics, axis=0).min() >= -2e-6
    assert metrics[0].max() < metrics[-1].max() <= 0.1 * np.ptp(R) / 0.01


@pytest.mark.parametrize("p", [1, 2, 8])
def test_a_rare_transition_counts(p):
    # State 2 is state 0, but for a chance q of falling into state 1, which is 1 away from both.
    q = 1e-9
    d = wl.bisimulation_metric(
        [[[1, 0, 0]], [[0, 1, 0]], [[1 - q, q, 0]]], [[0], [1], [0]], p=p, tolerance=1e-12
    )
    assert d[0, 2] == pytest.approx(0.9 * q ** (1 / p), rel=1e-5)


@pytest.mark.parametrize("scale", [1e-200, 1e-9, 1e12, 1e200])
@pytest.mark.parametrize("p", [1, 4])
def test_rescaled_rewards_keep_six_digits(scale, p):
    P, R = garnet(10, 2, 3)
    rescaled = wl.bisimulation_metric(P, scale * R, p=p) / scale
    np.testing.assert_allclose(rescaled, wl.bisimulation_metric(P, R, p=p), atol=2e-6)


def test_long_cycles_are_solved_at_a_long_horizon():
    rng, c_t = np.random.default_rng(0), 0.9999
    cycle, R = rng.permutation(101), rng.random((101, 1))
    P = np.zeros((101, 1, 101))
    P[cycle, 0, np.roll(cycle, -1)] = 1
    gaps = np.abs(R[cycle, 0] - R[np.roll(cycle, -7), 0])
    exact = 0.1 * gaps @ c_t ** np.arange(101) / (1 - c_t**101)
    d = wl.bisimulation_metric(P, R, c_t=c_t)
    assert d[cycle[0], cycle[7]] == pytest.approx(exact, abs=1e-6)


@pytest.mark.parametrize("p", [1, 3])
def test_the_safe_iteration_reaches_the_same_metric(monkeypatch, p):
    P, R = garnet(15, 3, 3)
    newton = wl.bisimulation_metric(P, R, c_t=0.99, p=p)
    monkeypatch.setattr(metric, "_NEWTON_ROUNDS", 0)
    np.testing.assert_allclose(wl.bisimulation_metric(P, R, c_t=0.99, p=p), newton, atol=2e-6)


def test_trivial_mdps_have_the_zero_metric():
    P, R = garnet(4, 2, 2)
    assert wl.bisimulation_metric([[[1]]], [[5]]).tolist() == [[0]]
    assert wl.bisimulation_metric([[[1]]], [[[1]]], reward_values=[5]).tolist() == [[0]]
    assert not wl.bisimulation_metric(P, np.ones_like(R)).any()
    assert not wl.bisimulation_metric(P, R, c_r=0).any()


def test_any_array_layout_is_read_and_left_unchanged():
    P, R = garnet(5, 2, 3)
    frozen = np.asfortranarray(P * (1 + 1e-7))
    frozen.flags.writeable = False
    expected = wl.bisimulation_metric(P, R)
    np.testing.assert_allclose(wl.bisimulation_metric(frozen, R.tolist()), expected, atol=2e-6)


@pytest.mark.parametrize("options", [{"tolerance": 1e-18}, {"c_t": 1 - 1e-12}])
def test_an_accuracy_beyond_float64_is_refused(options):
    with pytest.raises(bi.ConvergenceError, match="float64 can certify"):
        wl.bisimulation_metric(*garnet(6, 2, 3), **options)


def test_a_solver_that_makes_no_progress_raises(monkeypatch):
    monkeypatch.setattr(metric, "solve_discounted", lambda matrix, c, b, target: 0 * b)
    with pytest.raises(bi.ConvergenceError, match="still uncertain"):
        wl.bisimulation_metric(*ABSORBING)


def test_plans_too_large_for_memory_are_refused(monkeypatch):
    monkeypatch.setattr("worldlemma.bisimulation.memory._limits", lambda: [1e5])
    with pytest.raises(wl.InputError, match="Drop negligible probabilities"):
        wl.bisimulation_metric(*garnet(20, 2, 20))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"P": [[[1, 0]], [[0.4, 0.5]]]}, r"P\[1, 0\] sums to 0.9"),
        ({"P": [[[1, 0]], [[0, 0]]]}, "terminal state lead to itself"),
        ({"P": [[[1, 0]], [[-0.1, 1.1]]]}, r"P\[1, 0, 0\] is -0.1"),
        ({"P": [[[1, 0]], [[np.nan, 1]]]}, r"P\[1, 0, 0\] is nan"),
        ({"P": [[[1, 0], [0, 1]]]}, "transpose"),
        ({"P": [[[1, 0]], [[1]]]}, "not a rectangular array"),
        ({"P": np.eye(2)}, r"must have shape \(S, A, S\)"),
        ({"P": np.zeros((0, 1, 0))}, "no empty axis"),
        ({"P": "FrozenLake-v1"}, "real numbers"),
        ({"R": [[0], [np.inf]]}, r"R\[1, 0\] is inf"),
        ({"R": [[0, 1]]}, r"must be \(2, 1\)"),
        ({"R": [[-1e308], [1e308]]}, "overflow"),
        ({"R": None}, "R is missing"),
        ({"R": [[[1, 0]], [[1, 1]]], "reward_values": [0, 1]}, r"R\[1, 0\] sums to 2"),
        ({"c_t": 1}, "c_t is 1.*below 1"),
        ({"c_t": np.nan}, "c_t is nan"),
        ({"c_r": -1}, "c_r is -1"),
        ({"p": 0.5}, "p is 0.5"),
        ({"p": np.inf}, "p is inf"),
        ({"tolerance": -1}, "tolerance is -1"),
        ({"policy": [0, 1]}, "takes action 1"),
        ({"policy": [[1], [0.5]]}, r"policy\[1\] sums to 0.5"),
    ],
)
def test_bad_input_is_named(change, message):
    with pytest.raises(wl.InputError, match=message):
        wl.bisimulation_metric(**{"P": ABSORBING[0], "R": ABSORBING[1], **change})


@pytest.mark.parametrize(
    ("d", "message"),
    [([[0, 1], [2, 0]], "symmetric"), (np.ones((2, 2)), "diagonal"), ([[0]], r"\(2, 2\)")],
)
def test_the_operator_needs_a_distance_matrix(d, message):
    with pytest.raises(wl.InputError, match=message):
        bi.bisimulation_operator(d, *ABSORBING)


def test_a_new_process_reuses_the_compiled_code_and_needs_no_torch():
    wl.bisimulation_metric(*ABSORBING)
    script = (
        "import sys, worldlemma as wl; from worldlemma.bisimulation.simplex import maximise;"
        "wl.bisimulation_metric([[[1, 0]], [[0, 1]]], [[0], [1]]);"
        "print(len(maximise.stats.cache_hits), len(maximise.stats.cache_misses),"
        "'torch' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", script]).split() == [b"1", b"0", b"False"]


def beside_a_trap(P, R, penalty):
    """The MDP behind a new first state, which absorbs, pays `penalty` and is never entered."""
    transitions = np.pad(P, ((1, 0), (0, 0), (1, 0)))
    transitions[0, :, 0] = 1
    return transitions, np.pad(R, ((1, 0), (0, 0)), constant_values=penalty)


@pytest.mark.parametrize("penalty", [-1e9, -1e14, -1e32, 1e200])
@pytest.mark.parametrize(("p", "c_t"), [(1, 0.9), (2, 0.9), (1, 0.999)])
def test_one_huge_reward_does_not_blur_the_other_distances(penalty, p, c_t):
    P, R = garnet(8, 2, 3)
    plain = wl.bisimulation_metric(P, R, c_t=c_t, p=p)
    trapped = wl.bisimulation_metric(*beside_a_trap(P, R, penalty), c_t=c_t, p=p)
    np.testing.assert_allclose(trapped[1:, 1:], plain, rtol=0, atol=2e-6)
    np.testing.assert_allclose(trapped[0, 1:], 0.1 * abs(penalty) / (1 - c_t), rtol=1e-6)


@pytest.mark.parametrize("penalty", [-1e14, -1e32])
def test_one_huge_reward_does_not_blur_the_other_values(penalty):
    P, R = garnet(8, 2, 3)
    trapped = beside_a_trap(P, R, penalty)
    # A third action leads into the trap, so the trap is part of every state's choice.
    tempted = np.concatenate([trapped[0], trapped[0][[0] * 9, :1]], 1), trapped[1][:, [0, 1, 1]]
    tempted[1][1:, 2] = 5
    for mdp in (trapped, tempted):
        for solve in (bi.optimal_values, bi.optimal_policy):
            np.testing.assert_allclose(solve(*mdp, gamma=0.99)[1:], solve(P, R, gamma=0.99))
