"""audit_encoder takes any torch callable, and leaves it and its inputs as it found them."""

import copy

import pytest
import torch
from torch import nn

import worldlemma as wl
from properties.product.audit.encoders import gaussian, images, seeded, small_cnn
from worldlemma.audit.measures.encoder.transforms import ROTATION_STEP, rotate


def training_network():
    network = seeded(
        lambda: nn.Sequential(nn.Conv2d(3, 4, 4, 4), nn.BatchNorm2d(4), nn.Dropout(), nn.Tanh())
    )
    network[3].eval()
    return network


@pytest.mark.parametrize(
    "wrap",
    [lambda n: n, lambda n: n.forward, lambda n: lambda x: n(x)],
    ids=["module", "method", "closure"],
)
def test_modes_statistics_and_gradients_are_left_alone(wrap):
    network = training_network()
    before, random_state = copy.deepcopy(network), torch.get_rng_state()
    m = wl.audit_encoder(wrap(network), images())
    assert [part.training for part in network.modules()] == [True, True, True, True, False]
    torch.testing.assert_close(network.state_dict(), before.state_dict(), rtol=0, atol=0)
    assert all(weight.grad is None for weight in network.parameters())
    assert torch.equal(torch.get_rng_state(), random_state)
    assert m == wl.audit_encoder(before.eval(), images())


def test_the_model_is_given_back_after_a_refusal():
    network = training_network().half()
    with pytest.raises(ValueError, match="fails on inputs of shape"):
        wl.audit_encoder(network, gaussian(8, 5))
    assert network.training
    assert network[0].weight.dtype == network[1].running_mean.dtype == torch.float16


def test_an_encoder_that_works_in_place_changes_neither_inputs_nor_figures():
    network, x = small_cnn(), images()
    in_place = wl.audit_encoder(lambda x: network(x.sub_(0.5)), x)
    assert torch.equal(x, images())
    assert in_place == wl.audit_encoder(lambda x: network(x - 0.5), x)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_is_probed_in_float32(dtype):
    network, x = small_cnn().to(dtype), images().to(dtype)
    with torch.autocast("cpu", dtype=torch.bfloat16):
        m = wl.audit_encoder(network, x)
    assert network[0].weight.dtype == dtype
    assert m == wl.audit_encoder(network.float(), x.float())


def test_the_callers_inference_mode_does_not_hide_the_jacobian():
    network = small_cnn()
    with torch.inference_mode():
        m = wl.audit_encoder(network, images())
    assert m == wl.audit_encoder(network, images())


def test_an_encoder_that_calls_view_is_measured():
    layer = seeded(lambda: nn.Conv2d(3, 4, 4, 4))
    viewed = wl.audit_encoder(lambda x: layer(x).view(len(x), -1), images())
    assert viewed.kappa == pytest.approx(wl.audit_encoder(layer, images()).kappa, rel=0.01)


def test_a_model_with_an_encode_method_is_measured_through_it():
    class Model:
        def encode(self, inputs):
            return 3 * inputs

    assert wl.audit_encoder(Model(), gaussian(20, 4)).sigma_max == pytest.approx(3)


def dense_sigma_max(encode, x):
    """The mean largest singular value of the whole Jacobians."""
    dense = [torch.autograd.functional.jacobian(encode, row[None])[0].flatten(1) for row in x]
    return float(torch.linalg.matrix_norm(torch.stack(dense), ord=2).mean())


@pytest.mark.parametrize("layer", [nn.LSTM, nn.GRU, nn.GRUCell])
def test_a_recurrent_encoder_has_a_jacobian(layer, device):
    network, x = seeded(lambda: layer(3, 5)), gaussian(4, 6)

    def encode(x):
        steps = x.view(-1, 2, 3).transpose(0, 1)
        if layer is nn.GRUCell:
            return network(steps[1], network(steps[0]))
        return network(steps)[0][-1]

    expected = dense_sigma_max(encode, x)
    network.to(device)
    m = wl.audit_encoder(encode, x, device=device)
    assert m.sigma_max == pytest.approx(expected, rel=2e-3)  # Lanczos stops at a residual of 1%


class LikeCudnnInEvalMode(torch.autograd.Function):
    """Doubles, and has no backward pass if cuDNN was on during the forward one."""

    @staticmethod
    def forward(context, x):
        context.fused = torch.backends.cudnn.enabled
        return 2 * x

    @staticmethod
    def backward(context, gradient):
        if context.fused:
            raise RuntimeError("no backward pass in eval mode")
        return 2 * gradient


def test_derivatives_are_taken_without_cudnn_which_is_then_on_again():
    m = wl.audit_encoder(LikeCudnnInEvalMode.apply, gaussian(4, 2000))
    assert (m.sigma_max, m.notes) == (pytest.approx(2), ())
    assert torch.backends.cudnn.enabled


def test_warps_need_no_forward_derivative_in_the_audit_or_in_the_encoder():
    x, weights = images(6, size=8).double(), gaussian(7, 192, dtype=torch.float64)

    def encode(x):
        return rotate(x, 0.3).flatten(1) @ weights.T

    m = wl.audit_encoder(encode, x, protocol="paper")
    # The encoder is linear, so it is its own derivative along the images' tangent.
    tangent = (rotate(x, ROTATION_STEP) - rotate(x, -ROTATION_STEP)) / (2 * ROTATION_STEP)
    assert m.lee_rotation == pytest.approx(float(encode(tangent).norm(dim=1).mean()))
    assert m.sigma_max == pytest.approx(dense_sigma_max(encode, x), rel=2e-3)


class DifferentiableOnce(torch.autograd.Function):
    @staticmethod
    def forward(_context, x):
        return 2 * x

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(_context, gradient):
        return 2 * gradient


@pytest.mark.parametrize(
    "encoder", [DifferentiableOnce.apply, lambda x: torch.from_numpy(2 * x.detach().numpy())]
)
def test_missing_derivatives_fall_back_on_differences_and_say_so(encoder):
    m = wl.audit_encoder(encoder, gaussian(20, 4))
    assert (m.sigma_max, m.condition) == pytest.approx((2, 1), rel=1e-3)
    assert "central differences" in m.notes[0]


def test_sigma_max_of_a_large_encoder_without_gradients_is_unmeasured():
    m = wl.audit_encoder(
        lambda x: torch.from_numpy(x.detach().numpy()[..., ::8, ::8]), images(size=32)
    )
    assert m.sigma_max is None
    assert "no gradient" in m.unmeasured["sigma_max"]


@pytest.mark.parametrize("sharpness", [1, 7])
def test_an_encoder_that_samples_a_one_hot_is_refused_and_its_probabilities_are_not(sharpness):
    # At 7, one draw in 500 is not the likeliest class, so the first few answers all agree.
    x = torch.eye(3).repeat(10, 1) + 0.01 * gaussian(30, 3)

    def classes(x):
        return torch.distributions.OneHotCategorical(logits=sharpness * x)

    def discards_its_sample(x):
        return classes(x).probs + 0 * classes(x).sample()

    with torch.random.fork_rng():
        torch.manual_seed(0)
        with pytest.raises(wl.InputError, match="probabilities in place of a sample"):
            wl.audit_encoder(lambda x: classes(x).sample(), x)
    expected = wl.audit_encoder(lambda x: classes(x).probs, x)
    assert wl.audit_encoder(discards_its_sample, x) == expected


def test_a_seed_fixes_the_result():
    first, again, other = (wl.audit_encoder(small_cnn(), images(), seed=s) for s in (1, 1, 2))
    assert first == again
    assert first.kappa != other.kappa


@pytest.mark.parametrize(
    ("encoder", "inputs", "message"),
    [
        (lambda x: x + torch.randn_like(x), gaussian(8, 3), "probabilities in place of a sample"),
        (lambda x: torch.bernoulli(x.sigmoid()), gaussian(8, 3), "two different answers"),
        (lambda x: x - x.mean(0), gaussian(8, 3), "rest of its batch"),
        (lambda x: x.log(), gaussian(8, 3), "NaN or infinity"),
        (lambda x: x.argmax(1), gaussian(8, 3), "before any cast, argmax"),
        (lambda x: {"a": x, "b": x}, gaussian(8, 3), "a dict of 'a', 'b'"),
        (lambda x: x.sum(), gaussian(8, 3), "a row for each input"),
        ("encoder", gaussian(8, 3), "torch callable"),
        (lambda x: x, gaussian(8, 3, 3), r"\(B, C, H, W\)"),
        (lambda x: x, gaussian(1, 3), "at least two"),
        (lambda x: x, gaussian(8, 3).log(), "inputs hold NaN"),
        (small_cnn(), torch.zeros(8, 3, 4, 4, dtype=torch.uint8), "/ 255"),
    ],
)
def test_what_cannot_be_measured_is_refused_with_a_remedy(encoder, inputs, message):
    with pytest.raises(ValueError, match=message):
        wl.audit_encoder(encoder, inputs)


@pytest.mark.parametrize(
    "options",
    [
        {"protocol": "quick"},
        {"device": "tpu"},
        {"region": (99, 4)},
        {"transforms": {"t": (abs, 0)}},
    ],
)
def test_bad_options_are_refused(options):
    with pytest.raises(wl.InputError):
        wl.audit_encoder(small_cnn(), images(), **options)
