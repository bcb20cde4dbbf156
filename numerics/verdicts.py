"""The spec's verdicts on what the benchmarks compute, on the device that computes it."""

import numpy as np
import torch

import worldlemma as wl
import worldlemma_spec as spec
from properties.mathematics.spec import test_learner_contracts as adapters
from worldlemma_spec.audit import dependence, probes
from worldlemma_spec.contracts import kalman
from worldlemma_spec.contracts.denoiser import SLACK
from worldlemma_spec.csr.diffusion import near_least_risk


def assert_audit_holds(encode, frames, tc, protocol="fast"):
    """`tc` is the printed formula on these frames, and σ_max that of a dense Jacobian.

    The Jacobian is of 32 of the units, at one frame: the whole would take minutes to decompose.
    """
    with torch.no_grad():
        z = torch.cat([encode(batch) for batch in frames.split(100)]).cpu().double().numpy()
    expected = dependence.printed_tc(z)
    spec.Outcome(lhs=tc, relation="==", rhs=expected, rtol=1e-3).assert_holds()  # float32 latents

    def some_units(x):
        return encode(x)[:, :: max(1, z.shape[1] // 32)]

    frame = frames[:1].clone().requires_grad_()
    rows = [torch.autograd.grad(unit, frame, retain_graph=True)[0] for unit in some_units(frame)[0]]
    found = wl.audit_encoder(some_units, frames[[0, 0]], protocol).sigma_max
    jacobian = torch.stack(rows).flatten(1).cpu().double().numpy()
    probes.local_lipschitz(jacobian, found, rtol=4e-3).assert_holds()  # as the contract allows


def driven_system(count, steps, seed):
    """Clean and noisy readings of x′ = 0.9 x + (0.5, −0.2) a + N(0, 0.1²), and the actions."""
    random = np.random.default_rng(seed)
    clean, actions = random.normal(size=(count, steps, 2)), random.uniform(-1, 1, (count, steps, 1))
    for t in range(1, steps):
        clean[:, t] = 0.9 * clean[:, t - 1] + actions[:, t - 1] * [0.5, -0.2] + 0.1 * clean[:, t]
    return clean, random.normal(clean, 0.3), actions


def assert_filters_nearly_optimally(model):
    """Step a filter of `driven_system` through new episodes, beside the spec's Kalman filter."""
    clean, noisy, actions = driven_system(count=30, steps=12, seed=1)
    state, stepped, pushed = model.initial_state(len(noisy)), [], np.zeros_like(clean)
    for t in range(noisy.shape[1]):
        _, denoised, state = model.step(state, noisy[:, t], actions[:, t - 1])
        stepped.append(denoised)
        pushed[:, t] = t and 0.9 * pushed[:, t - 1] + actions[:, t - 1] * [0.5, -0.2]
    one = np.eye(2)
    systems = (
        kalman.System(y, 0.9 * one, 0.01 * one, one, 0.09 * one, one[0] * 0, one)
        for y in noisy - pushed
    )
    best = pushed + [kalman.posteriors(system)["means"] for system in systems]
    near_least_risk(np.stack(stepped, 1), best, clean, slack=SLACK).assert_holds()


def assert_conforms(device, function, contract, **options):
    """Whatever tensors `function` makes are made on the device."""

    def on_device(*arguments, **keywords):
        with torch.device(device):
            return function(*arguments, **keywords)

    spec.check(on_device, contract=contract, cases=8, **options).assert_passed()


def assert_dreamers_targets_conform(device):
    assert_conforms(device, adapters.dreamer_returns, "lambda_returns")
    assert_conforms(device, adapters.kl_balancing, "kl_balancing")
    assert_conforms(device, adapters.symlog, "symlog")
    assert_conforms(device, adapters.two_hot, "two_hot", clauses=adapters.EVEN_BINS)
