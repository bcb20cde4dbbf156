"""Few frames, few columns and dead encoders give reasons, and never a misleading number."""

import pytest
import torch
from torch import nn

import worldlemma as wl
from properties.product.audit.encoders import gaussian, images, linear, seeded, small_cnn
from worldlemma.audit.measures.encoder import NAMES, measure_encoder
from worldlemma.audit.measures.estimate import Unmeasured
from worldlemma.audit.measures.inputs import Inputs
from worldlemma.audit.measures.measuring_mode import measuring_mode

CPU = torch.device("cpu")


def measured(network, x):
    with measuring_mode(network, CPU, torch.float32):
        return measure_encoder(lambda x, _: network(x), Inputs(x), CPU, uses_rows=False)


def test_a_dependence_score_is_withheld_or_near_its_value_on_many_inputs():
    encoder, x = linear(gaussian(64, 16, seed=1)), gaussian(2048, 16)
    scores = {n: wl.audit_encoder(encoder, x[:n]).tc_score for n in (64, 255, 256, 2048)}
    assert scores[64] is scores[255] is None
    assert scores[256] == pytest.approx(scores[2048], rel=0.3)


def test_few_inputs_say_nothing_of_how_the_latents_are_distributed():
    m = wl.audit_encoder(lambda x: x, gaussian(32, 4).cumsum(0))
    for name in ("spread", "duplicated", "effective_rank", "tc_debiased", "tc_score"):
        assert m.unmeasured[name] == "It needs at least 64 inputs here, and got 32."
    low, high = wl.audit_encoder(lambda x: x, gaussian(16, 4)).intervals["spread"]
    assert low < 2 < high  # independent inputs tell it sooner
    assert m.sigma_max == pytest.approx(1)


def test_a_short_stretch_of_frames_gives_no_intervals_and_as_many_independent_ones_do():
    independent, stretch = (
        wl.audit_encoder(torch.sin, x) for x in (gaussian(64, 4), gaussian(64, 4).cumsum(0) / 4)
    )
    assert "sigma_max" in independent.intervals
    assert not stretch.intervals
    assert "follow one another" in stretch.notes[0]


def test_the_condition_number_needs_inputs_that_span_its_directions():
    assert wl.audit_encoder(lambda x: x, gaussian(4, 4)).condition is None
    assert wl.audit_encoder(lambda x: x, gaussian(5, 4)).condition == pytest.approx(1)


def test_a_rank_that_the_number_of_inputs_limits_is_withheld():
    assert wl.audit_encoder(lambda x: x, gaussian(128, 100)).effective_rank is None


def test_one_long_stretch_of_like_inputs_gives_no_score():
    m = wl.audit_encoder(lambda x: x, gaussian(512, 128).cumsum(0))
    assert "so alike" in m.unmeasured["tc_score"]


@pytest.mark.parametrize(
    "x",
    [
        gaussian(300, 1),
        torch.cat([gaussian(300, 2), torch.ones(300, 3)], dim=1),
        torch.eye(2).repeat(150, 1),
        torch.eye(3).repeat(100, 1),
    ],
    ids=["one column", "constant columns", "a flag", "one-hot"],
)
def test_a_sound_encoder_of_few_directions_has_no_copies_and_is_well_conditioned(x):
    found = measured(seeded(lambda: nn.Sequential(nn.Linear(x.shape[1], 256), nn.SiLU())), x)
    copies = found.figures["duplicated"]
    assert isinstance(copies, Unmeasured) or copies.value <= 0.05
    assert found.figures["condition"].value < 1.5
    assert found.input_rank <= 2


def test_inputs_that_never_change_are_not_held_against_the_encoder():
    m = wl.audit_encoder(torch.tanh, torch.ones(100, 3))
    assert m.unmeasured["relative_spread"] == m.unmeasured["dormant"] == "All inputs are the same."


@pytest.mark.parametrize("weight", [torch.nan, torch.inf, 0.0])
def test_an_encoder_of_nan_or_zeros_gives_reasons_and_no_exception(weight):
    network = small_cnn()
    for parameter in network.parameters():
        nn.init.constant_(parameter, weight)
    network[3] = nn.Identity()  # tanh would make infinity finite
    found = measured(network, images(16))
    assert found.figures.keys() == set(NAMES)
    assert found.not_finite == (weight != 0)
    assert isinstance(found.figures["condition"], Unmeasured)
    if weight == 0:
        assert found.figures["relative_spread"].value == 0
        assert [layer.dead for layer in found.layers] == [1, 1]


def test_an_encoder_is_frozen_if_no_weight_that_it_uses_asks_for_a_gradient():
    network, x = small_cnn(), images(2)
    network[0].requires_grad_(False)
    assert not measured(network, x).frozen
    assert measured(lambda x: network[0](x), x).frozen
    assert not measured(torch.tanh, x).frozen


def test_equal_inputs_are_encoded_once_unless_their_rows_matter():
    x = Inputs(torch.eye(4).repeat(16, 1))
    with measuring_mode(None, CPU, torch.float32):
        by_row = measure_encoder(lambda x, rows: 0 * x + rows[:, None] // 32, x, CPU)
        once, each = (measure_encoder(lambda x, _: x, x, CPU, uses_rows=u) for u in (False, True))
    assert by_row.figures["spread"].value == pytest.approx((64 / 63) ** 0.5)
    assert once == each
