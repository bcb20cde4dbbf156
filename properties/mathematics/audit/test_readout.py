"""What stands in for the frames of an agent without a decoder, against its formula written out."""

import numpy as np
import pytest
import torch
from torch.distributions import Normal, OneHotCategorical

from properties.mathematics.audit.arbitrary import (
    MOVE,
    PUSH,
    SEE,
    agent,
    clips,
    examine,
    refusal,
    scored,
    states,
)
from worldlemma.audit.measures import dynamics, latent
from worldlemma.audit.measures.encoder import measure_encoder
from worldlemma.audit.measures.inputs import Inputs
from worldlemma.audit.measures.readout import Readout
from worldlemma.audit.measures.representation import readings_of
from worldlemma.protocols import Trace, Traits

CLIPS = clips()
ERRORS = ("open_loop_error", "held_state_error", "wrong_action_error")


def ridge_maps(state, targets, counted):
    """(N, S + 1, K): each clip's map, fitted on the clips that leave another remainder by 4.

    The penalty is a thousandth of the rows' sum of squares per column, and spares the constant.
    """
    rows, clip = state[counted], np.nonzero(counted)[0]
    penalty = 1e-3 * np.square(rows - rows.mean(0)).sum() / rows.shape[1]
    x = np.c_[rows, np.ones(len(rows))]
    shrunk = np.sqrt(penalty) * np.eye(rows.shape[1], x.shape[1])
    y, zeros = targets[counted], np.zeros((len(shrunk), targets.shape[-1]))
    others = [clip % 4 != n % 4 for n in range(len(state))]
    return np.stack([np.linalg.lstsq(np.r_[x[o], shrunk], np.r_[y[o], zeros])[0] for o in others])


def mapped(maps, state):
    return np.einsum("nd,ndk->nk", np.c_[state, np.ones(len(state))], maps)


def gaussian(state):
    return {"beliefs": (Normal(state[..., :2], 0.5), Normal(state[..., 2:], 1.0))}


def categorical(state):
    belief = OneHotCategorical(logits=state[..., None, :2])
    return {"beliefs": (belief, belief)}


def numbers(figures, names):
    return np.array([(figures[name].value, *figures[name].interval) for name in names])


def test_each_clip_is_read_by_a_ridge_regression_on_the_others():
    """All directions share one penalty, so that a quiet one is not magnified."""
    random, counted = np.random.default_rng(0), scored(CLIPS)
    state = 3 + random.normal(size=(21, 15, 5)) * [8, 1, 1, 0.1, 0.01]
    features = 2 + np.tanh(state @ random.normal(size=(5, 3))) + state[..., 3:4]
    readout = Readout.fit(*map(torch.tensor, (state, features, counted)))
    targets, elsewhere = features - features.mean((0, 1)), random.normal(size=(21, 5))
    assert readout.targets.numpy() == pytest.approx(targets, abs=1e-5)
    expected = mapped(ridge_maps(state, targets, counted), elsewhere)
    assert readout(torch.tensor(elsewhere)).numpy() == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(("count", "directions"), [(8, 16), (64, 96)])
def test_it_reads_a_direction_for_every_eight_steps_up_to_96_and_gives_32(count, directions):
    generator = torch.Generator().manual_seed(0)
    state, features = torch.randn(2, count, 16, 120, generator=generator).double()
    state[..., :directions] *= 1000
    readout = Readout.fit(state, features, torch.ones(count, 16, dtype=torch.bool))
    assert readout.targets.shape == (count, 16, 32)
    zero = readout(torch.zeros(count, 120))
    gains = [(readout(unit.expand(count, -1)) - zero).norm() for unit in torch.eye(120)]
    assert min(gains[:directions]) > 30 * max(gains[directions:])


@pytest.mark.parametrize("beliefs", [gaussian, categorical])
def test_the_errors_are_those_of_an_agent_whose_decoder_is_the_readout(beliefs, monkeypatch):
    made = agent(decode=None, traced=beliefs)
    found, state = dynamics.measure(examine(made, CLIPS)), states(made, CLIPS)
    targets = state - state.mean((0, 1))
    maps = ridge_maps(state, targets, scored(CLIPS))
    space = dynamics._Space(
        "feature",
        lambda s: torch.tensor(mapped(maps, s.numpy())),
        lambda t: torch.tensor(targets[:, t]),
        torch.zeros(4),
    )
    plain = dynamics.measure(examine(agent(decode=None), CLIPS))
    monkeypatch.setattr(dynamics, "_space", lambda _: space)
    expected = dynamics.measure(examine(agent(decode=None), CLIPS))
    read = numbers(found.figures, [f"readout_{name}" for name in ERRORS])
    assert read == pytest.approx(numbers(expected.figures, ERRORS), rel=1e-4)
    assert numbers(found.figures, ERRORS) == pytest.approx(numbers(plain.figures, ERRORS))
    assert found.exhibits["horizons"]["space"] == "feature"


def test_a_memory_that_foresees_only_itself_gets_no_credit():
    """Its latent stands still in imagination, beside a large memory of the last action."""

    def trace(inputs, actions, _rewards, _is_first):
        seen = inputs @ SEE
        beliefs = Normal(seen, 0.1), Normal(seen, 1.0)
        state = torch.cat([seen, 50 * actions @ PUSH], -1)
        return Trace(state, seen, seen, state=state, beliefs=beliefs)

    made = agent(
        decode=None,
        encode=lambda inputs: inputs @ SEE,
        imagine=lambda s, a: torch.cat([s[:, :4], 50 * a @ PUSH], -1),
    )
    made.trace = trace
    found = dynamics.measure(examine(made, clips(64))).figures
    assert found["held_state_error"].value < 0.01
    assert found["readout_held_state_error"].value == pytest.approx(1, abs=0.05)
    assert found["readout_wrong_action_error"].value == pytest.approx(1, abs=0.05)


def whole(state):
    belief = Normal(state, 0.5)
    return {"posterior": state, "prior": state, "beliefs": (belief, belief)}


@pytest.mark.parametrize(
    "changes", [{"traced": gaussian}, {"decode": None}, {"decode": None, "traced": whole}]
)
def test_nothing_is_read_out_beside_a_decoder_or_without_beliefs_or_without_a_memory(changes):
    examination = examine(agent(**changes), CLIPS)
    assert not refusal(dynamics, examination, "open_loop_error")
    for name in ERRORS:
        assert "recurrent" in refusal(dynamics, examination, f"readout_{name}")


def test_an_encoder_that_fails_alone_costs_only_the_readout():
    made = agent(decode=None, traced=gaussian)
    examination = examine(made, CLIPS)
    examination.along_clips()
    made.encode = lambda _: 1 / 0
    assert "ZeroDivisionError" in refusal(dynamics, examination, "readout_open_loop_error")
    assert not refusal(dynamics, examination, "open_loop_error")


@pytest.mark.parametrize("carried", [1, 2])
def test_entries_that_only_carry_an_output_change_no_measure_of_the_state(carried):
    """Here they hold the observation, which would lift the probe, and are imagined wrongly."""
    narrow = agent(decode=None, encode=lambda inputs: (inputs[..., 2:] @ MOVE[:1]).tanh())
    extra = torch.tensor(CLIPS.observations[..., :carried])
    wide = agent(
        decode=None,
        encode=narrow.encode,
        imagine=lambda s, a: torch.cat([narrow.imagine(s[:, :4], a), 9 + s[:, 4:]], 1),
        traced=lambda state: {"state": torch.cat([state, extra], -1)},
        traits=Traits(carried=carried),
    )
    for family, names in ((dynamics, ERRORS), (latent, ["state_r2"])):
        found, expected = (family.measure(examine(x, CLIPS)).figures for x in (wide, narrow))
        assert numbers(found, names) == pytest.approx(numbers(expected, names))


@pytest.mark.parametrize("stated", [False, True])
def test_a_latent_of_probabilities_has_no_total_correlation_if_its_agent_says_so(stated):
    made = agent(traits=Traits(simplex_latent=stated))
    rows = torch.randn(256, 3, generator=torch.Generator().manual_seed(0))
    measured = measure_encoder(
        lambda x, _rows: (x @ SEE).softmax(-1),
        Inputs(rows),
        torch.device("cpu"),
        protocol="fast",
        seed=0,
        root=made,
        uses_rows=False,
    )
    found = readings_of(measured, made)
    changed = {name for name, figure in found.figures.items() if figure != measured.figures[name]}
    assert (changed, found.simplex_latent) == ({"tc_debiased"} if stated else set(), stated)
    assert (found.value("tc_debiased") is None) == stated
