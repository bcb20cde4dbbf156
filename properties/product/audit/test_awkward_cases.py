"""Encoders, scales and names that are out of the ordinary, but that users have."""

import warnings

import mpmath
import pytest
import torch
from torch import nn

import worldlemma as wl
from properties.mathematics.theorems.auditor import paper_total_correlation
from properties.product.audit.encoders import gaussian, images, small_cnn
from worldlemma.audit.custom import open_custom

X = images(16, size=8)


@pytest.mark.parametrize("scale", [1e-12, 1e13])
def test_the_jacobian_is_right_at_any_scale(scale):
    network = small_cnn()
    usual, scaled = (wl.audit_encoder(f, X) for f in (network, lambda x: scale * network(x)))
    assert scaled.sigma_max / scale == pytest.approx(usual.sigma_max, rel=1e-3)
    assert scaled.stable_rank == pytest.approx(usual.stable_rank, rel=1e-3)


def test_the_printed_tc_of_large_latents_is_finite():
    z = 1e7 * gaussian(4, 6, dtype=torch.float64).numpy()
    with mpmath.workdps(60):
        centred = (mpmath.eye(4) - mpmath.ones(4) / 4) * mpmath.matrix(z.tolist())
        covariance = centred.T * centred / 3
        marginals = sum(mpmath.log(covariance[j, j]) for j in range(6))
        expected = marginals - mpmath.log(mpmath.det(covariance + mpmath.eye(6) / 1000))
    assert paper_total_correlation(z) == pytest.approx(float(expected))


def test_a_gradient_that_is_nan_gives_way_to_differences():
    m = wl.audit_encoder(lambda x: torch.where(x > 100, x.sqrt(), 2 * x), gaussian(16, 4))
    assert m.sigma_max == pytest.approx(2, rel=1e-3)


@pytest.mark.parametrize("size", [1e-4, 1e6])
def test_differences_suit_the_inputs_scale(size):
    def squash(x):
        return torch.tanh(x / size)

    x = size * gaussian(16, 3)
    exact, by_differences = (
        wl.audit_encoder(f, x) for f in (squash, lambda x: torch.tensor(squash(x).tolist()))
    )
    assert by_differences.sigma_max / exact.sigma_max == pytest.approx(1, rel=0.01)


def test_an_encoder_may_reuse_its_output_buffer():
    buffer = torch.empty(4096, 3)
    m = wl.audit_encoder(lambda x: buffer[: len(x)].copy_(2 * x.detach()), gaussian(16, 3))
    assert m.sigma_max == pytest.approx(2, rel=1e-3)


def test_an_encoder_may_squeeze_a_last_batch_of_one():
    x = gaussian(4097, 3)
    assert wl.audit_encoder(lambda x: x.squeeze(), x) == wl.audit_encoder(lambda x: x, x)


def test_a_frozen_script_is_measured():
    with warnings.catch_warnings(action="ignore"):  # TorchScript is deprecated
        frozen = torch.jit.freeze(torch.jit.script(small_cnn().eval()))
    expected = wl.audit_encoder(small_cnn(), X).sigma_max
    assert wl.audit_encoder(frozen, X).sigma_max == pytest.approx(expected, rel=1e-3)


def test_a_compiled_module_is_measured_without_compiling_it():
    graphs = []
    compiled = torch.compile(small_cnn(), backend=lambda graph, _: graphs.append(graph) or graph)
    with warnings.catch_warnings(action="error"):
        assert wl.audit_encoder(compiled, X) == wl.audit_encoder(small_cnn(), X)
    assert not graphs


@pytest.mark.parametrize(
    ("encoder", "options", "message"),
    [
        (lambda x: x.reshape(8, 192), {}, "any batch size"),
        (nn.InstanceNorm1d(3), {}, "fails on inputs of shape"),
        (nn.LazyConv2d(3, 4), {}, "no weights yet"),
        (lambda x: 1e30 * x, {}, "diverged"),
        (torch.tanh, {"seed": -1}, "seed"),
        (torch.tanh, {"transforms": {"shift": torch.add}}, "positive step"),
    ],
)
def test_what_goes_wrong_is_bad_input(encoder, options, message):
    with pytest.raises(wl.InputError, match=message):
        wl.audit_encoder(encoder, X, **options)


@pytest.mark.parametrize(
    ("name", "step"),
    [
        ("model_50K.pt", 50_000),
        ("model_1.5M.pt", 1_500_000),
        ("model_1e6.pt", 1_000_000),
        ("model_1_250_000.pt", 1_250_000),
        ("seed_1_500.pt", 500),
        ("epoch=3-step=500-v1.ckpt", 500),
        ("step_5000_loss_0.12.pt", 5000),
        ("rl_model_2000_steps.zip", 2000),
        ("resnet18.300.pth", 300),
    ],
)
def test_steps_are_read_from_names_as_people_write_them(tmp_path, name, step):
    (tmp_path / name).touch()
    assert open_custom(tmp_path, "torch:load").checkpoints[0].step == step


@pytest.mark.parametrize("prefix", ["rl_model", "replay_study"])
def test_what_a_trainer_saves_beside_its_models_is_left_out(tmp_path, prefix):
    for step in (500, 1000):
        (tmp_path / f"{prefix}_{step}_steps.zip").touch()
        (tmp_path / f"{prefix}_vecnormalize_{step}_steps.pkl").touch()
    (tmp_path / f"{prefix}_replay_buffer_1500_steps.pkl").touch()
    run = open_custom(tmp_path, "torch:load")
    assert [(c.step, c.path.suffix) for c in run.checkpoints] == [(500, ".zip"), (1000, ".zip")]
    assert "3 files" in run.notes[1]


def test_two_models_at_one_step_are_named(tmp_path):
    (tmp_path / "actor_5.pt").touch()
    (tmp_path / "critic_5.pt").touch()
    with pytest.raises(wl.InputError, match=r"actor_5.pt and .*critic_5.pt both"):
        open_custom(tmp_path, "torch:load")
