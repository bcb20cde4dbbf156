"""Saved filters resume exactly, old ones keep opening, and damaged ones are refused."""

import json
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from hypothesis import given
from hypothesis import strategies as st

from properties.product.csr.systems import episodes, trained
from worldlemma import CausalStateFilter, Denoiser, InputError
from worldlemma.csr import Episode, saving

pytestmark = pytest.mark.filterwarnings("ignore::worldlemma.csr.CollapseWarning")

SAMPLES = Path(__file__).parents[2] / "samples" / "format-1" / "csr"
REPLAY = [Episode(*parts) for parts in zip(*episodes(seed=1), strict=True)]


@pytest.mark.parametrize("options", [{"reward_noise_std": 0.2}, {"variant": "paper"}], ids=str)
def test_training_resumes_exactly(options, tmp_path):
    original = trained(**options)
    original.learn(REPLAY, updates=2)
    original.save(tmp_path / "new folder" / "filter.safetensors")
    resumed = CausalStateFilter.load(tmp_path / "new folder" / "filter.safetensors")
    assert resumed.learn(REPLAY, updates=2, fresh=1) == original.learn(REPLAY, updates=2, fresh=1)
    assert resumed.to_bytes() == original.to_bytes()
    assert resumed.revision == 7


def test_format_1_still_opens_and_gives_what_it_gave():
    stored = json.loads((SAMPLES / "format-1.json").read_text())
    model = CausalStateFilter.load(SAMPLES / "filter-format-1.safetensors")
    features = model.encode([stored["observations"]], [stored["actions"]])[0]
    np.testing.assert_allclose(features, stored["features"], atol=1e-5)
    denoised = Denoiser.load(SAMPLES / "denoiser-format-1.safetensors").denoise(
        stored["observations"]
    )
    np.testing.assert_allclose(denoised, stored["denoised"], atol=1e-5)


def test_a_format_1_filter_keeps_its_features_when_saved_again_and_takes_missing_readings():
    stored = json.loads((SAMPLES / "format-1.json").read_text())
    old = CausalStateFilter.load(SAMPLES / "filter-format-1.safetensors")
    model, observations = (
        CausalStateFilter.from_bytes(old.to_bytes()),
        np.array([stored["observations"]]),
    )
    observations[:, -1, 0] = np.nan
    features = model.encode(observations, [stored["actions"]])[0]
    np.testing.assert_allclose(features[:-1], stored["features"][:-1], atol=1e-5)
    assert np.isfinite(features).all()


@given(st.floats(0, 1, exclude_max=True))
def test_a_truncated_file_is_refused(share):
    content = (SAMPLES / "filter-format-1.safetensors").read_bytes()
    with pytest.raises(InputError, match="Cannot load"):
        CausalStateFilter.from_bytes(content[: int(share * len(content))])


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda about, _: about.update(format=saving.FORMAT + 1), "Upgrade"),
        (lambda about, _: about.update(kind="Denoiser"), "holds a Denoiser"),
        (lambda about, _: about["settings"].update(memory_dim=10**9), "memory_dim"),
        (lambda about, _: about["settings"].update(obs_dim=3, noise_std=1), "size mismatch"),
        (lambda about, _: about.update(settings=[]), "Cannot load"),
        (lambda _, tensors: tensors.pop("generator"), "missing"),
        (lambda _, tensors: tensors["model.lstm.bias_ih_l0"].fill_(torch.nan), "not finite"),
        (lambda _, tensors: tensors["model.observation_denoiser.step"].fill_(999), "delta is 999"),
        (lambda _, tensors: tensors["model.sensors.kinds"].fill_(9), "unknown kind"),
        (lambda _, tensors: tensors["model.action_units.scale"].zero_(), "not positive"),
        (lambda _, t: t.update({"optimiser.lstm.bias_ih_l0.exp_avg": torch.ones(1)}), "shape"),
    ],
)
def test_an_altered_file_is_refused(damage, message):
    with saving.unpacked(trained().to_bytes(), "CausalStateFilter", "") as (about, tensors):
        damage(about, tensors)
    with pytest.raises(InputError, match=message):
        CausalStateFilter.from_bytes(
            safetensors.torch.save(tensors, {"worldlemma": json.dumps(about)})
        )


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(("kind", "name"), [(CausalStateFilter, "filter"), (Denoiser, "denoiser")])
@given(share=st.floats(0, 1, exclude_max=True), byte=st.integers(0, 255), header=st.booleans())
def test_a_changed_byte_gives_finite_results_or_a_refusal(
    tmp_path_factory, kind, name, share, byte, header
):
    content = bytearray((SAMPLES / f"{name}-format-1.safetensors").read_bytes())
    reach = 8 + int.from_bytes(content[:8], "little") if header else len(content)
    content[int(share * reach)] = byte
    path = tmp_path_factory.getbasetemp() / "changed.safetensors"
    path.write_bytes(content)
    stored = json.loads((SAMPLES / "format-1.json").read_text())
    actions = [[stored["actions"]]] if kind is CausalStateFilter else []
    with suppress(InputError):
        assert np.isfinite(kind.load(path).denoise([stored["observations"]], *actions)).all()


def test_other_files_are_refused(tmp_path):
    safetensors.torch.save_file({"weight": torch.ones(1)}, tmp_path / "other")
    torch.save({"weight": torch.ones(1)}, tmp_path / "pickle")
    for name in ("other", "pickle", "absent", "."):
        with pytest.raises(InputError, match=tmp_path.name):
            CausalStateFilter.load(tmp_path / name)
