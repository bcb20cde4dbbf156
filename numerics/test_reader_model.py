"""The rebuilt models' derivatives, and their agreement across devices."""

import numpy as np
import pytest
import torch

from properties.product.runs import writers
from properties.product.runs.reference import deviations
from worldlemma import open_run


@pytest.fixture
def full_precision(monkeypatch):
    """CUDA convolves in TF32 by default, which keeps only three digits."""
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


@pytest.mark.usefixtures("full_precision")
@pytest.mark.parametrize("trainer", writers.WRITERS)
def test_each_layout_gives_its_reference_and_one_trace_on_any_device(tmp_path, device, trainer):
    reference = writers.WRITERS[trainer](tmp_path, writers.Shape(vectors={"speed": 2}))
    run = open_run(tmp_path)
    model = run.checkpoints[0].load()
    assert max(deviations(model, reference, device).values()) < 1e-4

    clips = run.replay.sample(1, 5, 0)
    inputs = np.moveaxis(clips.observations, -1, 2) / np.float32(255)
    given = (inputs, clips.actions, clips.rewards, clips.is_first, clips.extras)
    trace = model.trace(*(torch.as_tensor(part, device=device) for part in given))
    exact = model.cpu().double()
    doubles = (torch.as_tensor(p if p.dtype == bool else p.astype(float)) for p in given)
    assert torch.allclose(
        trace.posterior.cpu().double(), exact.trace(*doubles).posterior, atol=1e-5
    )


@pytest.mark.parametrize(
    "name",
    [
        *("dreamerv3", "dreamerv3-strided", "dreamerv3-2023", "dreamerv3-2024"),
        *("dreamerv3-torch", "sheeprl"),
    ],
)
def test_the_encoders_jacobian_has_the_trainers_singular_values(real_runs, name):
    reference = np.load(real_runs / name / "reference.npz")
    model = open_run(real_runs / name).checkpoints[-1].load()
    frame = torch.tensor(reference["image"][:1]).permute(0, 3, 1, 2) / 255
    jacobian = torch.autograd.functional.jacobian(model.encode, frame).flatten(2)[0].double()
    found = torch.linalg.eigvalsh(jacobian @ jacobian.T).flip(0).clamp(min=0).sqrt().numpy()
    expected = reference["jac_singular_values"][: len(found)]
    # Flat regions tie in a max pool, and rounding decides which near-ties count as ties.
    tolerance = 1e-2 if name == "dreamerv3" else 1e-4
    assert np.abs(found - expected).max() < tolerance * expected[0]
