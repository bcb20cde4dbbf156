"""The probes, the Jacobian's norms and the fitted symmetry, on encoders with known derivatives."""

import math
from contextlib import nullcontext

import numpy as np
import pytest
import torch
from scipy import ndimage, stats

from properties.product.audit.encoders import gaussian, images, linear
from worldlemma.audit.measures import estimate
from worldlemma.audit.measures.encoder import jacobian, probes, symmetry, transforms
from worldlemma.audit.measures.encoder.checked import CheckedEncoder
from worldlemma.audit.measures.encoder.transforms import Transform
from worldlemma.audit.measures.inputs import Inputs

DOUBLE = torch.float64


def checked(function, x, calls=None):
    """`calls` collects what the encoder is given once its latents are known."""
    given = []

    def encode(points, rows):
        given.append((points.detach().clone(), rows))
        return function(points)

    encoder = CheckedEncoder(encode, Inputs(x), torch.device("cpu"), x.dtype)
    assert len(encoder.latents) == len(x)
    given = [] if calls is None else calls
    return encoder


def seeded():
    return torch.Generator().manual_seed(0)


def probed(function, x, *, fast):
    """The result, the inputs that were probed, and the steps taken from each."""
    calls, order = [], torch.arange(len(x)).flip(0)
    found = probes.probe(checked(function, x, calls), order, seeded(), fast=fast)
    points, rows = (torch.cat(column) for column in zip(*calls, strict=True))
    steps = (points - x[rows]).unflatten(0, (-1, 128))
    assert torch.equal(rows, order[: len(steps)].repeat_interleave(128))
    return found, x[order[: len(steps)]], steps


def assert_are_the_means(figures, gains):
    """Of the gains (inputs, sets, 128)."""
    low, high = gains.aminmax(dim=-1)
    for name, values in zip(probes.NAMES, (high / (low + 1e-8), high, low), strict=True):
        expected = estimate.mean(values.mean(1))
        found = figures[name].value, *figures[name].interval
        assert found == pytest.approx((expected.value, *expected.interval), rel=1e-6), name


@pytest.mark.parametrize("shape", [(5,), (2, 3, 4)])
def test_the_papers_probes_are_fresh_uniform_steps_of_a_thousandth(shape):
    def faint(x):
        return 1e-7 * x.flatten(1)[:, :4].exp()

    found, x, steps = probed(faint, gaussian(4, *shape, dtype=DOUBLE), fast=False)
    assert len(x) == 4
    torch.testing.assert_close(steps.flatten(2).norm(dim=2), torch.full((4, 128), 1e-3).double())
    assert len(steps.flatten(0, 1).unique(dim=0)) == 512
    assert abs(stats.zmap(0, steps.flatten()).item()) < 4 / math.sqrt(steps.numel())
    moved = faint((x[:, None] + steps).flatten(0, 1)).view(4, 128, -1) - faint(x)[:, None]
    gains = moved.norm(dim=2) / 1e-3
    assert_are_the_means(found.figures, gains[:, None])
    np.testing.assert_allclose(found.mean_squares, gains.square().mean(1), rtol=1e-6)


@pytest.mark.parametrize(("size", "units"), [(30, 20), (140, 130)])
def test_rotated_probes_are_what_a_linear_encoder_would_answer(size, units, monkeypatch):
    matrix, drawn = gaussian(units, size, dtype=DOUBLE), []
    rotated, turns = probes._Prober.rotated, probes._rotations()
    monkeypatch.setattr(probes._Prober, "rotated", lambda *a: drawn.append(a[1]) or rotated(*a))
    found, x, _ = probed(linear(matrix), gaussian(20, size, dtype=DOUBLE), fast=True)
    assert len(x) == 8 if units > 100 else 8 <= len(x) <= 16
    assert found.figures["kappa"].is_within(0.015) or len(x) == 16
    others = turns @ torch.stack(drawn)[:, None]
    assert_are_the_means(found.figures, (others @ matrix.T).norm(dim=-1) / others.norm(dim=-1))
    torch.testing.assert_close(turns @ turns.mT, torch.eye(128).double().expand(16, -1, -1))
    torch.testing.assert_close(turns.sum(-1), torch.ones(16, 128).double())
    traces = torch.einsum("aij,bij->ab", turns, turns).triu(1)  # N(1, 1), if they are independent
    assert traces.abs().max() < 6
    assert turns.diagonal(0, 1, 2).sum(1).abs().max() < 6


@pytest.mark.parametrize(("count", "budget"), [(40, 16), (1500, 19)])
def test_an_encoder_that_is_not_linear_over_a_step_keeps_its_direct_probes(count, budget):
    def cubic(x):
        """About whole numbers. Its second output makes κ differ from one input to the next."""
        offsets = 1e3 * (x - x.round())
        return offsets**3 * torch.stack([x[:, 0] * 0 + 1, 1 + x[:, 0].round() % 7], 1)

    x = torch.arange(count).double()[:, None].expand(-1, 2).clone()
    found, x, steps = probed(cubic, x, fast=True)
    assert len(x) == budget
    gains = cubic((x[:, None] + steps).flatten(0, 1)).norm(dim=1) / 1e-3
    assert_are_the_means(found.figures, gains.view(budget, 1, 128))


@pytest.mark.parametrize(("error", "limit"), [(0.01, 0.0401), (0.1, 0.2501)])
def test_rotations_stand_in_within_four_standard_errors_and_a_quarter(error, limit):
    rotated, scatter = np.array([1.0, 3, 9]), error * math.sqrt(3) * np.array([-1, 0, 1])

    def consistent(offset, count=3):
        direct = np.expm1(np.log1p(rotated) + offset + scatter)
        return probes._consistent(direct[:count], rotated[:count])

    assert [consistent(k * limit) for k in (-1.001, -0.999, 0.999, 1.001)] == [0, 1, 1, 0]
    assert [consistent(0, count) for count in (1, 2)] == [False, True]


def jacobians_measures(function, x, mean_squares=()):
    return jacobian.measure_jacobian(
        checked(function, x), torch.arange(len(x)), np.array(mean_squares), seeded()
    )


class Exp(torch.autograd.Function):
    """exp, with `factor` times its gradient and no second derivative."""

    @staticmethod
    def forward(ctx, x, factor):
        ctx.save_for_backward(factor * x.exp())
        return x.exp()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx, slope):
        return slope * ctx.saved_tensors[0], None


def in_numpy(function):
    return lambda x: torch.from_numpy(function(np.array(x.tolist(), str(x.dtype)[6:])))


@pytest.mark.parametrize(
    ("exp", "notes"),
    [
        (torch.exp, []),
        (lambda x: x.detach().exp(), []),
        (lambda x: Exp.apply(x, 1), ["twice"]),
        (in_numpy(np.exp), ["twice", "no gradient flows"]),
        (lambda x: Exp.apply(x, 0.6), ["twice", "surrogate"]),
        (lambda x: Exp.apply(x, math.inf), ["twice", "not finite"]),
    ],
)
@pytest.mark.parametrize("size", [4, 20])
def test_the_jacobians_measures_do_not_depend_on_what_autograd_can_do(exp, notes, size):
    x = gaussian(40, size, dtype=DOUBLE) / 3
    x[:, 2] += 1.5
    figures, found = jacobians_measures(exp, x)
    assert len(found) == len(notes)
    assert all(words in note for words, note in zip(notes, found, strict=True))
    gains = x[:32].exp().numpy()  # the Jacobian is diagonal
    directions = np.linalg.svd((x - x.mean(0)).numpy()).Vh[:16]
    values = np.linalg.svdvals(gains[:, None] * directions)
    condition = stats.gmean(values[:, 0] / values[:, -1])
    assert figures["condition"].value == pytest.approx(condition, rel=1e-4)  # differences at 0.01
    assert figures["sigma_max"].value == pytest.approx(gains.max(1).mean(), rel=1e-4)
    ranks = (gains**2).sum(1) / gains.max(1) ** 2
    sampled = size > 16 and len(notes) < 2  # 192 draws of what is left beside the leading direction
    assert figures["stable_rank"].value == pytest.approx(
        ranks.mean(), rel=0.06 if sampled else 1e-4
    )


@pytest.mark.parametrize(("scale", "offset"), [(1e-6, 0), (1, 0), (1, 1e4)])
def test_the_step_of_a_difference_suits_the_size_of_the_inputs(scale, offset):
    x = offset + scale * gaussian(20, 3).clamp(-2, 2)
    width = scale * (1 + offset / 100)
    figures, _ = jacobians_measures(in_numpy(lambda x: np.sin((x - offset) / width)), x)
    expected = ((x - offset) / width).cos().abs().amax(1).mean().item() / width
    assert figures["sigma_max"].value == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize("scale", [1e-15, 1e12])
def test_lanczos_finds_the_leading_pair_at_any_scale(scale):
    matrix, x = gaussian(50, 60), gaussian(3, 60)
    found = jacobian.Jacobians(
        checked(linear(scale * matrix), x), torch.arange(3), seeded(), nullcontext()
    )
    sigma, direction = jacobian.leading_singular_pair(found)
    _, values, axes = torch.linalg.svd(matrix)
    assert (sigma / scale).tolist() == pytest.approx([values[0].item()] * 3, rel=1e-3)
    gram = matrix.T @ matrix / values[0] ** 2
    assert (direction @ gram - direction).norm(dim=1).max() < 0.0101  # the stopping rule
    assert (direction @ axes[0]).abs().tolist() == pytest.approx([1] * 3, abs=0.01)


def test_what_differences_cannot_give_is_not_measured():
    figures, notes = jacobians_measures(in_numpy(lambda x: np.round(20 * x)), gaussian(40, 3))
    assert all("jumps" in figures[name].reason for name in jacobian.NAMES)
    assert notes == []
    wide, _ = jacobians_measures(in_numpy(lambda x: 2 * x), gaussian(9, 1025, dtype=DOUBLE))
    assert wide["condition"].value == pytest.approx(1)
    assert all("no gradient" in wide[name].reason for name in ("sigma_max", "stable_rank"))
    flat, _ = jacobians_measures(lambda x: x[:, [0, 1, 0]], gaussian(9, 3))
    assert flat["condition"].value == math.inf
    same, _ = jacobians_measures(torch.exp, torch.ones(9, 3))
    assert "no principal directions" in same["condition"].reason
    assert same["stable_rank"].interval == pytest.approx((3, 3))


@pytest.mark.parametrize("excess", [3.9, 4.1])
def test_probes_are_called_noisy_at_twice_the_true_gain(excess):
    _, notes = jacobians_measures(lambda x: 3 * x, gaussian(9, 5), [excess * 9] * 4)
    assert bool(notes) == (excess > 4)


def held_out_errors(z, velocities):
    """Of ridge regressions on three quarters of the rows, each at its best leave-one-out ridge."""

    def fit(x, y, ridge, new):
        inputs = x - x.mean(0)
        left, values, right = np.linalg.svd(inputs, full_matrices=False)
        weights = right.T * (values / (values**2 + ridge)) @ left.T @ (y - y.mean(0))
        return y.mean(0) + (new - x.mean(0)) @ weights

    def risk(x, y, ridge):
        rest = ~np.eye(len(x), dtype=bool)
        return sum(np.sum((fit(x[k], y[k], ridge, x[~k]) - y[~k]) ** 2) for k in rest)

    errors = []
    for held in np.arange(len(z)) * 4 // len(z) == np.arange(4)[:, None]:
        x, y = z[~held], velocities[~held]
        ridge = min(x.var(0).sum() * len(x) * np.logspace(-11, 2, 14), key=lambda r: risk(x, y, r))
        errors += list(((fit(x, y, ridge, z[held]) - velocities[held]) ** 2).sum(1))
    return np.array(errors)


def measured_symmetry(function, x, family=None, *, fast=False, region=None, calls=None):
    order = torch.arange(len(x)).flip(0)
    return symmetry.measure_symmetry(
        checked(function, x, calls), order, fast=fast, transforms=family, region=region
    )


def test_the_residual_weighs_each_group_of_transforms_alike():
    x, matrix = images(14, size=4).double(), gaussian(5, 48, dtype=DOUBLE)
    encode, found = linear(matrix), measured_symmetry(linear(matrix), x)
    weights, z = np.array([2, 1, 1, 2]) / 6, encode(x).numpy()
    ahead, behind = (
        np.array(
            [encode(t.apply(x, sign * t.epsilon)) for t in transforms.IMAGE_TRANSFORMS.values()]
        )
        for sign in (1, -1)
    )
    velocities = (ahead - behind) / np.reshape([math.radians(10), 2, 2, 0.1], (4, 1, 1))
    squares, errors = (velocities**2).sum(-1), [held_out_errors(z, v) for v in velocities]
    shares = weights / squares.mean(1)
    differences = [((d[1:3]) ** 2).sum((0, 2)) for d in (ahead + behind - 2 * z, ahead - behind)]
    for name, expected in {
        "equivariance_speed": estimate.mean(weights @ squares),
        "equivariance_residual": estimate.ratio(shares @ errors, shares @ squares),
        "aliasing": estimate.ratio(*differences),
    }.items():
        roots = np.sqrt([expected.value, *expected.interval])
        assert (found[name].value, *found[name].interval) == pytest.approx(tuple(roots)), name
    assert "at least 12" in measured_symmetry(encode, x[:11])["equivariance_residual"].reason
    assert measured_symmetry(encode, x[:12])["equivariance_residual"].value > 0


@pytest.mark.parametrize(
    ("count", "units", "variety", "fast", "used"),
    [
        (150, 2, 1.0, False, 150),
        (400, 2, 0.0, True, 96),
        (400, 60, 0.0, True, 120),
        (400, 128, 0.0, True, 256),
        (400, 129, 0.0, True, 96),
        (400, 2, 1.0, True, 256),
        (1200, 2, 1.0, True, 300),
    ],
)
def test_lee_takes_inputs_in_order_until_it_is_precise_or_its_budget_is_spent(
    count, units, variety, fast, used, monkeypatch
):
    monkeypatch.setattr(symmetry, "_corrected", lambda *_: {})
    x, calls = 1 + (variety + 0.01) * gaussian(count, units, dtype=DOUBLE), []
    growth = {"growth": Transform(lambda x, t: x + 3 * t * x, 0.1)}
    found = measured_symmetry(lambda x: x, x, growth, fast=fast, calls=calls)
    assert sum(len(rows) for _, rows in calls) == 2 * used
    assert found["lee"].value == pytest.approx(3 * x[-used:].norm(dim=1).mean())
    assert "own transforms" in found["lee_scale"].reason


def test_each_transform_moves_a_point_as_it_says():
    x = torch.zeros(1, 1, 5, 7)
    x[..., 2, 5] = 1

    def centre(image):
        return pytest.approx(list(ndimage.center_of_mass(image[0, 0].numpy())), abs=1e-5)

    assert centre(transforms.shift_x(x, -2)) == [2, 3]
    assert centre(transforms.shift_y(x, 1)) == [3, 5]
    assert centre(transforms.scale(x, -0.5)) == [2, 4]
    assert centre(transforms.rotate(x, math.pi / 2)) == [0, 3]
    x[..., 0, 0] = 2
    inside = transforms.within(Transform(transforms.shift_x, 0.3), (3, 4))
    assert inside.apply(x, 1).nonzero()[:, 2:].tolist() == [[0, 1], [2, 5]]
    assert (inside.epsilon, x[0, 0, 0, 0]) == (0.3, 2)


def test_each_call_tells_the_encoder_its_rows_and_an_edge_of_its_domain_does_no_harm():
    """A posterior's encoder looks up each row's context."""
    x, gains = gaussian(9, 3, dtype=DOUBLE).abs(), torch.arange(1.0, 10).double()[:, None]

    def encode(points, rows):
        return gains[rows] * Exp.apply(points, 1)

    encoder = CheckedEncoder(encode, Inputs(x), torch.device("cpu"), DOUBLE)
    figures, _ = jacobian.measure_jacobian(encoder, torch.arange(9).flip(0), np.empty(0), seeded())
    expected = (gains * x.exp()).amax(1).mean().item()
    assert figures["sigma_max"].value == pytest.approx(expected, rel=1e-4)
    x[0] = 0
    figures, notes = jacobians_measures(lambda x: 2 * x + 0 * x.detach().sqrt(), x)
    assert (figures["sigma_max"].value, notes) == (pytest.approx(2), [])


def test_norms_are_withheld_if_lanczos_does_not_converge(monkeypatch):
    monkeypatch.setattr(jacobian, "_MOST_STEPS", 2)
    figures, _ = jacobians_measures(linear(gaussian(50, 60)), gaussian(9, 60))
    assert all("converge" in figures[name].reason for name in ("sigma_max", "stable_rank"))
    assert figures["condition"].value > 1


@pytest.mark.parametrize(("error", "exact"), [(1e-5, True), (0.02, False)])
def test_a_second_derivative_is_trusted_only_if_it_is_the_transpose_of_the_first(error, exact):
    """This identity's backward pass is right, and the derivative of that pass is off by `error`."""

    class Slanted(torch.autograd.Function):
        forward = staticmethod(lambda _, x: x.clone())
        backward = staticmethod(lambda _, slope: slope + error * (slope - slope.detach()))

    before = torch.get_rng_state()
    _, notes = jacobians_measures(Slanted.apply, gaussian(9, 20, dtype=DOUBLE))
    assert bool(notes) != exact
    assert torch.equal(torch.get_rng_state(), before)  # every draw is from the measure's generator
