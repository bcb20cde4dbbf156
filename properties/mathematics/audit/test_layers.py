"""What the audit says of an encoder's weights, and its picture of a rotation."""

import itertools
import math

import numpy as np
import pytest
import torch
from scipy import stats
from torch import nn

from properties.mathematics.audit.test_derivatives import checked
from properties.product.audit.encoders import gaussian, images
from worldlemma.audit.measures.encoder import layers
from worldlemma.audit.measures.encoder.picture import lee_picture
from worldlemma.audit.measures.encoder.transforms import rotate
from worldlemma.audit.measures.png import as_png


def holding(weight):
    module = nn.Module()
    module.weight = nn.Parameter(weight)
    return module


def described(weight):
    (layer,) = layers.inspect_layers([holding(weight)], None)
    return layer


@pytest.mark.parametrize("inputs", [4, 12])
def test_dead_filters_and_copies_are_counted_and_left_out_of_the_rank(inputs):
    """Row 4 is faint but alive, and row 5 points as row 0 does but is no copy."""
    own = 30 * gaussian(6, inputs, dtype=torch.float64)
    own[5] = 2 * own[0]
    weight = torch.cat([own, own[[1, 1, 3]], 0 * own[:1]])
    weight[4] = weight[9] = 0
    weight[[4, 9], 0] = (
        torch.tensor([1.1e-3, 0.9e-3]).double() * weight.square().sum(1).mean() ** 0.5
    )
    rank = math.exp(stats.entropy(np.linalg.svdvals(weight[:6])))
    expected = {"dead": 0.1, "copied": 0.5, "rank": rank, "full_rank": min(6, inputs)}
    found = described(weight)
    assert {name: getattr(found, name) for name in expected} == pytest.approx(expected, rel=1e-6)
    assert (found.name, found.roughness) == ("layer 1", None)


def test_a_zero_layer_has_no_rank_and_a_wide_one_is_sampled_evenly():
    layer = described(torch.zeros(4, 3, 3, 3))
    assert (layer.dead, layer.copied, layer.rank, layer.roughness) == (1, 0, 0, None)
    assert described(gaussian(1024, 2) * (torch.arange(1024) % 4 > 0)[:, None]).dead == 0.5
    assert described(torch.ones(1, 3)).rank == pytest.approx(1)


@pytest.mark.parametrize(
    ("shape", "has_one"),
    [((2, 2, 5, 5), True), ((9, 1, 3, 4), True), ((1, 11, 3, 3), False), ((9, 9, 2, 9), False)],
)
def test_roughness_is_one_less_the_correlation_of_neighbouring_taps(shape, has_one):
    w = gaussian(*shape).cumsum(3)
    steps = [np.mean(np.diff(w, axis=axis) ** 2) for axis in (2, 3)]
    expected = pytest.approx(np.mean(steps) / (2 * np.mean(w.numpy() ** 2)), rel=1e-5)
    assert described(w).roughness == (expected if has_one else None)


def test_only_finite_matrices_are_described_in_the_order_of_use():
    model = nn.Sequential(nn.Linear(3, 3), nn.LayerNorm(3), nn.Linear(3, 3), nn.Linear(3, 3))
    model[3].weight.data[0, 0], outside = np.nan, nn.Linear(3, 3)
    order = [model[2], model[1], outside, model[3], model[0], model[2]]
    used = layers.modules_used(lambda: [module(torch.zeros(3)) for module in order])
    assert used == order[:-1]
    assert [layer.name for layer in layers.inspect_layers(used, model)] == ["2", "layer 2", "0"]
    outside.requires_grad_(False)
    cases = [outside], [outside, model], used, [model]  # `model` has no weights of its own
    assert [layers.are_frozen(case) for case in cases] == [True, True, False, False]


@pytest.mark.parametrize("width", [2, 5])
def test_the_picture_projects_latents_and_their_moves_on_the_principal_plane(width):
    x = images(96).double()
    x[0], matrix = 0, gaussian(x[0].numel(), width, dtype=torch.float64)

    def encode(inputs):
        return 3 + inputs.flatten(1) @ matrix

    found, turn = lee_picture(checked(encode, x)), math.radians(5)
    before, after = encode(x[::2]).numpy(), encode(rotate(x[::2], turn)).numpy()
    cloud = np.vstack([before, after])
    plane = np.linalg.eigh(np.cov(cloud.T))[1][:, [-1, -2]]
    expected = np.vstack([before - cloud.mean(0), after - before]) @ plane
    shown = np.vstack([found.points, found.displacements])
    np.testing.assert_allclose(shown * np.sign(shown[0] * expected[0]), expected, atol=1e-8)
    moves = [move / np.linalg.norm(move) for move in (after - before)[1:]]  # the blank one stays
    cosines = [a @ b for a, b in itertools.combinations(moves, 2)]
    assert found.mean_cosine == pytest.approx(np.mean(cosines))
    assert found.frames == [as_png(rotate(x[[48]], angle)[0]) for angle in (-turn, 0, turn)]


@pytest.mark.parametrize(("moving", "width", "drawn"), [(2, 2, True), (1, 2, False), (2, 1, False)])
def test_a_picture_needs_two_moves_and_two_units(moving, width, drawn):
    x = 1e-2 * images(4) * (torch.arange(4) < moving)[:, None, None, None]
    found = lee_picture(checked(lambda inputs: inputs.flatten(1)[:, 50 : 50 + width], x))
    assert (found is not None) == drawn
    assert lee_picture(checked(lambda inputs: inputs, gaussian(4, 3))) is None
