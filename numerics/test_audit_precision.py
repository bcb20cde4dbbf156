"""The audit's figures across precisions, devices and protocols, and its intervals' coverage."""

import copy
import dataclasses
import math

import numpy as np
import pytest
import torch

import worldlemma as wl
from properties.product.audit.encoders import gaussian, images, linear, small_cnn
from worldlemma.audit.measures.encoder.dependence import measure_dependence
from worldlemma.audit.measures.encoder.scatter import Scatter


def test_float32_on_the_device_agrees_with_float64_on_the_cpu(device):
    network, x = small_cnn(), images(160)
    exact = dataclasses.asdict(wl.audit_encoder(copy.deepcopy(network).double(), x.double()))
    single = dataclasses.asdict(wl.audit_encoder(network, x, device=device))
    assert network[0].weight.device.type == "cpu"
    assert exact["intervals"].keys() > {"kappa", "condition", "tc_score", "lee"}
    for name in exact["intervals"]:
        # A float32 difference at 1e-3 keeps about three digits; everything else keeps more.
        assert single[name] == pytest.approx(exact[name], rel=5e-3), name


def pooled_cnn():
    network = small_cnn()
    return torch.nn.Sequential(network[0], torch.nn.ReLU(), torch.nn.MaxPool2d(2))


@pytest.mark.parametrize(
    ("encoder", "x"),
    [
        (small_cnn(), images(300)),
        (pooled_cnn(), images(300).round()),  # flat patches: ties in the pool, and kinks
        (linear(gaussian(6, 432)), images(300)),
    ],
    ids=["smooth", "ties", "low rank"],
)
def test_the_fast_protocol_estimates_the_papers_kappa(encoder, x, device):
    """Two 95% intervals of one mean fail to overlap less than 1% of the time."""
    fast, paper = (wl.audit_encoder(encoder, x, p, device=device) for p in ("fast", "paper"))
    for name in ("kappa", "lee"):
        (a, b), (c, d) = fast.intervals[name], paper.intervals[name]
        assert max(a, c) <= min(b, d), name
    assert fast.tc == paper.tc


def test_kappa_follows_the_participation_ratio(device):
    """‖Jv‖² is about χ² with 64 degrees of freedom for a projection onto 64 of 1,000 axes."""
    draws = np.sqrt(np.random.default_rng(0).beta(32, (1000 - 64) / 2, (20_000, 128)))
    m = wl.audit_encoder(lambda x: x[:, :64], gaussian(100, 1000).double(), device=device)
    assert m.kappa == pytest.approx((draws.max(1) / draws.min(1)).mean(), rel=0.02)


@pytest.mark.parametrize("correlation", [0.0, 0.6])
def test_debiased_tc_is_unbiased_and_its_interval_covers(correlation):
    """At true 95% coverage, fewer than 52 of 60 intervals cover in 0.3% of seeds."""
    rng, pairs = np.random.default_rng(0), 20
    truth = -pairs / 2 * math.log(1 - correlation**2)
    results = []
    for _ in range(60):
        a, b = rng.standard_normal((2, 200, pairs))
        z = np.hstack([a, correlation * a + math.sqrt(1 - correlation**2) * b])
        results.append(measure_dependence(Scatter(torch.tensor(z)), rng)["tc_debiased"])
    values = np.array([result.value for result in results])
    assert abs(values.mean() - truth) < 3 * values.std() / math.sqrt(60)
    assert sum(low <= truth <= high for low, high in (r.interval for r in results)) >= 52
    assert np.mean([np.diff(r.interval) for r in results]) < 2 * (2 * 1.96 * values.std())
