"""The audit's speed on 5,000 Crafter frames, beside the paper's batched probes.

Each baseline's cost is the same for every frame, so it is timed on some frames and scaled up.
"""

import itertools
import time

import numpy as np
import pytest
import torch

import worldlemma as wl
from numerics.verdicts import assert_audit_holds
from worldlemma.audit.measures.inputs import as_float, as_tensor
from worldlemma.envs.crafter import CrafterEnv

FRAMES = 5000


class ChannelNorm(torch.nn.LayerNorm):
    def forward(self, x):
        return super().forward(x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)


@pytest.fixture(scope="module")
def frames():
    env, rng = CrafterEnv(), np.random.default_rng(0)
    seen = [env.reset(seed=0)[0]]
    while len(seen) < FRAMES:
        frame, _, terminated, truncated, _ = env.step(int(rng.integers(17)))
        seen.append(env.reset()[0] if terminated or truncated else frame)
    return as_float(as_tensor(np.stack(seen))).contiguous()


@pytest.fixture
def encoder():
    """dreamerv3-torch's default: four strided stages from depth 32, giving 4,096 features.

    The seed also holds for what the test draws, on any device.
    """
    widths, layers = [3, 32, 64, 128, 256], []
    with torch.random.fork_rng():
        torch.manual_seed(0)
        for narrow, wide in itertools.pairwise(widths):
            convolution = torch.nn.Conv2d(narrow, wide, 4, 2, 1, bias=False)
            layers += [convolution, ChannelNorm(wide, eps=1e-3), torch.nn.SiLU()]
        yield torch.nn.Sequential(*layers, torch.nn.Flatten()).eval()


@pytest.fixture(autouse=True)
def full_precision():
    """In TF32 the baseline's finite differences would be rounding error."""
    kernels = torch.backends.cudnn.conv
    before, kernels.fp32_precision = kernels.fp32_precision, "ieee"
    yield
    kernels.fp32_precision = before


def between_halves(work, x, subject):
    """Run subject() between two halves of the baseline, so that a drifting load affects both.

    Gives its result, and the mean time and value of work(frame). That returns a float, and so
    waits for the device.
    """
    seconds, values = 0.0, []
    for half in (0, 1):
        start = time.perf_counter()
        with torch.no_grad():
            values += [work(frame[None]) for frame in x[half::2]]
        seconds += time.perf_counter() - start
        if half == 0:
            result = subject()
    return result, seconds / len(x), float(np.mean(values))


def test_fast_protocol(benchmark, encoder, frames, device):
    encoder.to(device)

    def batched_probes(frame):
        v = torch.randn(128, *frame.shape[1:], device=device)
        v /= v.flatten(1).norm(dim=1)[:, None, None, None]
        z = encoder(torch.cat([frame, frame + 1e-3 * v]).to(memory_format=torch.channels_last))
        gains = (z[1:] - z[0]).norm(dim=1) / 1e-3
        return float(gains.max() / (gains.min() + 1e-8))

    # 200 frames fix the reference κ to about 0.6%, and 5,000 would take minutes.
    wl.audit_encoder(encoder, frames[:8])
    fast, each, kappa = between_halves(
        batched_probes,
        frames[::25].to(device),
        lambda: benchmark.pedantic(wl.audit_encoder, (encoder, frames), rounds=2),
    )
    speedup = FRAMES * each / benchmark.stats["median"]

    assert_audit_holds(encoder, frames.to(device), fast.tc)
    lee = wl.audit_encoder(encoder, frames[::25], protocol="paper").lee
    errors = {"kappa": fast.kappa / kappa - 1, "lee": fast.lee / lee - 1}
    benchmark.extra_info.update(speedup=speedup, **errors)
    print(f"\nfast protocol on {device}: {speedup:.0f}x the batched probes; errors {errors}")

    assert abs(errors["kappa"]) < 0.02
    assert abs(errors["lee"]) < 0.02
    assert not fast.unmeasured
    if device == "cpu":  # the ratio has not been measured on CUDA
        assert speedup >= 50


def test_paper_protocol(benchmark, encoder, frames, device):
    encoder.to(device)
    x = frames[::10].to(device)  # on fewer, the corrected figures, a fixed cost, would stand out
    # A frame needs its own latent, 128 probes and 8 transforms.
    batch = x[:137].to(memory_format=torch.channels_last)
    wl.audit_encoder(encoder, x[:8])
    paper, each, _ = between_halves(
        lambda _frame: float(encoder(batch)[0, 0]),
        x,
        lambda: benchmark.pedantic(wl.audit_encoder, (encoder, x, "paper")),
    )
    overhead = benchmark.stats["median"] / (len(x) * each)
    benchmark.extra_info.update(overhead=overhead)
    print(f"\npaper protocol on {device}: {overhead:.2f}x bare forward passes")

    assert_audit_holds(encoder, x, paper.tc, "paper")
    assert paper.kappa == pytest.approx(wl.audit_encoder(encoder, x).kappa, rel=0.02)
    if device == "cpu":
        assert overhead <= 1.2
