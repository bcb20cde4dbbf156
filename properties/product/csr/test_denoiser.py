"""What `Denoiser` accepts, returns and refuses. numerics/ measures how well it does."""

import numpy as np
import pytest
import torch

from properties.product.csr.systems import episodes, two_modes
from worldlemma import Denoiser, InputError
from worldlemma.csr.diffusion.process import Schedule

CLEAN, NOISY = two_modes()
KINDS = [
    {},
    {"loss": "two-term"},
    {"score": "mlp"},
    {"score": "unet"},
    {"variant": "paper"},
    {"variant": "paper", "score": "mixture"},
]


@pytest.fixture(scope="module")
def fitted():
    return Denoiser(noise_std=0.5).fit(NOISY)


def test_results_take_the_shape_and_precision_of_the_input(fitted):
    for noisy in (NOISY, NOISY.astype(np.float32), NOISY[0], NOISY[:0], NOISY.reshape(4, -1, 2)):
        result = fitted.denoise(noisy)
        assert (result.shape, result.dtype) == (noisy.shape, noisy.dtype)
    np.testing.assert_array_equal(fitted.denoise(torch.tensor(NOISY)), fitted.denoise(NOISY))
    assert fitted.sample(7).shape == (7, 2)
    assert Denoiser(0.5).fit(NOISY[:, 0]).denoise(NOISY[:, 0]).shape == (len(NOISY),)


def test_the_result_does_not_depend_on_the_units(fitted):
    scale, shift = np.array([1e-6, 1e4]), np.array([3.0, -1e9])
    moved = Denoiser(noise_std=0.5 * scale).fit(NOISY * scale + shift)
    restored = (moved.denoise(NOISY * scale + shift) - shift) / scale
    np.testing.assert_allclose(restored, fitted.denoise(NOISY), atol=1e-4)
    np.testing.assert_allclose(moved.noise_std, 0.5 * scale)
    assert moved.delta == fitted.delta


def test_delta_follows_from_the_noise_or_replaces_it():
    assert Denoiser(0.5).fit(NOISY / NOISY.std(0)).delta == 104
    assert Denoiser(0.5, variant="paper", score="mlp", updates=1).fit(NOISY).delta == 104
    assert Denoiser(variant="paper", score="mlp", updates=1).fit(NOISY).delta == 2
    given = Denoiser(0.5, delta=20).fit(NOISY)
    assert given.delta == 20
    np.testing.assert_allclose(given.noise_std, Schedule().std(20))


@pytest.mark.parametrize("noisy", [np.full((50, 2), 7.0), np.eye(2), np.eye(3, 60)])
def test_degenerate_data_gives_finite_results_within_its_range(noisy):
    result = Denoiser(0.5).fit(noisy).denoise(noisy)
    assert noisy.min() - 1e-3 <= result.min() <= result.max() <= noisy.max() + 1e-3


def test_noise_is_estimated_from_sequences_only():
    np.testing.assert_allclose(Denoiser().fit(episodes(40)[0]).noise_std, 0.3, rtol=0.25)
    with pytest.raises(InputError, match="Give noise_std"):
        Denoiser().fit(NOISY)


@pytest.mark.parametrize("options", KINDS, ids=str)
def test_a_saved_denoiser_carries_on_exactly(options, tmp_path):
    labels, before = CLEAN[:60, :1] > 0, torch.get_rng_state()
    first, again = (
        Denoiser([0.5, 0.4], updates=2, early_stop=495, **options).fit(NOISY[:60], labels)
        for _ in range(2)
    )
    again.save(tmp_path / "denoiser.safetensors")
    loaded = Denoiser.load(tmp_path / "denoiser.safetensors")
    np.testing.assert_array_equal(loaded.denoise(NOISY, [1]), first.denoise(NOISY, [1]))
    np.testing.assert_array_equal(*(d.sample(3, [1], guidance=2) for d in (loaded, first)))
    assert torch.equal(torch.get_rng_state(), before)


def test_draws_differ_between_calls_and_seeds():
    first, second = (Denoiser(0.5, seed=seed).fit(NOISY[:50]) for seed in (0, 1))
    assert len({float(each.sample(1)[0, 0]) for each in (first, first, second)}) == 3


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda _: Denoiser(0, variant="paper"), "must be positive"),
        (lambda _: Denoiser([0.5, -1]), "must be positive"),
        (lambda _: Denoiser(float("nan")), "nan"),
        (lambda _: Denoiser(0.5, score="resnet"), "mixture, mlp, unet"),
        (lambda _: Denoiser(0.5, score="mlp", loss="likelihood"), "two-term"),
        (lambda _: Denoiser(0.5, delta=500), "at most 499"),
        (lambda _: Denoiser([1, 2, 3]).fit(NOISY), "2 channels"),
        (lambda _: Denoiser(variant="paper").fit([[0, 1], [2, np.nan]]), "is missing"),
        (lambda _: Denoiser(0.5).fit([[0, 1], [2]]), "rectangular"),
        (lambda _: Denoiser(0.5).fit([["a"], ["b"]]), "real numbers"),
        (lambda _: Denoiser(0.5).fit(NOISY[:1]), "two samples"),
        (lambda _: Denoiser(0.5).fit(np.ones((2, 2, 2, 2))), "flatten"),
        (lambda _: Denoiser(0.5).fit(NOISY, np.ones(3)), "one row for each"),
        (lambda _: Denoiser(0.5).denoise(NOISY), "fit first"),
        (lambda fitted: fitted.denoise(np.ones((4, 3))), "2 channels"),
        (lambda fitted: fitted.sample(-1), "count"),
        (lambda fitted: fitted.sample(1, guidance=2), "needs a condition"),
    ],
)
def test_bad_input_is_explained(fitted, attempt, message):
    with pytest.raises(InputError, match=message):
        attempt(fitted)


FILL_VALUE = 9.97e36  # netCDF's mark for a missing reading


def test_fill_values_and_masked_entries_are_missing_readings(fitted):
    wanted = fitted.denoise([[np.nan, 1]])
    np.testing.assert_array_equal(fitted.denoise([[FILL_VALUE, 1]]), wanted)
    np.testing.assert_array_equal(fitted.denoise(np.ma.masked_equal([[-999, 1]], -999)), wanted)
    assert wanted[0, 0] == pytest.approx(1, abs=0.15)


def test_bfloat16_is_read_as_float32(fitted):
    noisy = torch.tensor(NOISY).bfloat16()
    np.testing.assert_array_equal(fitted.denoise(noisy), fitted.denoise(noisy.float()))


def test_it_trains_where_the_caller_has_turned_gradients_off():
    with torch.inference_mode():
        inside = Denoiser(0.5, score="mlp", updates=2).fit(NOISY)
    outside = Denoiser(0.5, score="mlp", updates=2).fit(NOISY)
    np.testing.assert_array_equal(inside.denoise(NOISY), outside.denoise(NOISY))
