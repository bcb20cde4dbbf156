"""The return lost by planning over a trained encoder's latents (the auditing paper, Theorem 2.5).

An agent steps left or right round a ring of eight places, and is paid most at the top. Each place
comes in two tints, which change the moves by 0.004 and say which action earns 0.02 more. An
encoder that predicts rewards under weight decay keeps the place and drops the tint, so at the top
and the bottom, where the actions tie, its policy loses a little.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from worldlemma import audit_encoder, bisimulation
from worldlemma_spec.abstraction import Abstraction
from worldlemma_spec.audit import stability, value
from worldlemma_spec.encoders import Network
from worldlemma_spec.mdp import FiniteMDP, cell_laws
from worldlemma_spec.outcome import Array
from worldlemma_spec.transport import euclidean_distances

GAMMA = 0.9
_PLACES, _LATENTS = 8, 4
_PLACE, _TINT = np.divmod(np.arange(2 * _PLACES), 2)
_ANGLE = 2 * np.pi * _PLACE / _PLACES
OBSERVATIONS = np.stack([np.cos(_ANGLE), np.sin(_ANGLE), 2.0 * _TINT - 1], axis=1)


def ring() -> FiniteMDP:
    """The next tint is a fair coin."""
    stays = (_PLACE[:, None] == _PLACE) / 2
    succeeds = (0.8 + 0.004 * _TINT)[:, None]
    moves = [succeeds * np.roll(stays, 2 * way, 1) + (1 - succeeds) * stays for way in (-1, 1)]
    rewards = 0.49 * (1 + np.cos(_ANGLE))[:, None] + 0.02 * np.eye(2)[_TINT]
    return FiniteMDP(np.stack(moves, axis=1), rewards, GAMMA)


def train(seed: int, updates: int = 300) -> Network:
    """A tanh network, from whose latent a linear head predicts the rewards of two steps."""
    mdp, inputs = ring(), torch.tensor(OBSERVATIONS)
    later = mdp.transitions @ mdp.rewards.mean(axis=1)
    targets = torch.tensor(np.hstack([mdp.rewards, later]))
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        first, second, head = nn.Linear(3, 16), nn.Linear(16, _LATENTS), nn.Linear(_LATENTS, 4)
    model = nn.Sequential(first, nn.Tanh(), second, head).double()
    optimiser = torch.optim.Adam(model.parameters(), lr=0.02, weight_decay=1e-4, fused=True)
    for _ in range(updates):
        optimiser.zero_grad()
        (model(inputs) - targets).square().mean().backward()
        optimiser.step()
    weights = (layer.weight.detach().numpy() for layer in (first, second))
    biases = (layer.bias.detach().numpy() for layer in (first, second))
    return Network(tuple(weights), tuple(biases))


def turn(observations: Tensor, angle: float) -> Tensor:
    """The ring's symmetry."""
    cos, sin = np.cos(angle), np.sin(angle)
    return observations @ observations.new_tensor([[cos, sin, 0], [-sin, cos, 0], [0, 0, 1]])


@dataclass(frozen=True)
class Audited:
    """The arguments of Theorem 2.5, for one encoder."""

    case: Abstraction
    policy: Array
    proxies: stability.Proxies
    bridges: stability.Bridges


def audit(encoder: Network) -> Audited:
    """Merge the latents into eight cells, measure the channels, and fit the least constants."""
    latents = encoder(OBSERVATIONS)
    distances = euclidean_distances(latents)
    cuts = (bisimulation.aggregate(distances, width) for width in np.unique(distances))
    labels = next(cut for cut in cuts if cut.max() < _PLACES)
    case = Abstraction.averaged(ring(), labels, cell_laws(labels, 1) @ latents)

    rotation = {"rotation": (turn, float(np.radians(5)))}
    measured = audit_encoder(encoder, torch.tensor(OBSERVATIONS), "paper", transforms=rotation)
    kappa, tc, lee = measured.kappa, measured.tc, measured.lee
    assert kappa is not None and tc is not None and lee is not None  # noqa: PT018
    # The printed LEE takes the latent action to be trivial, and so must the defect.
    defect = float(distances[_TINT[:, None] == _TINT].max())
    # Eq. 5 is cheapest when κ and LEE pay for the transition error at the same rate.
    rate = case.transition_error / (kappa + lee)
    bridges = stability.Bridges(
        a_tc=case.reward_error / abs(tc), a_lee=defect / lee, c_kappa=rate, c_f=rate * lee / defect
    )
    return Audited(case, case.optimal_lift(), stability.Proxies(kappa, tc, lee, defect), bridges)


def measure(audited: Audited) -> dict[str, float | None]:
    """The channels, the true gap and each bound on it. None where Eq. 3 has no constant."""
    case, policy, proxies = audited.case, audited.policy, audited.proxies
    true = bisimulation.as_mdp(case.mdp.transitions, case.mdp.rewards)
    best, lifted = (
        bisimulation.certify_values(true, case.latent_values[case.labels], gamma=GAMMA, policy=each)
        for each in (None, policy)
    )
    printed, corrected = (
        theorem(case, policy, proxies, audited.bridges)
        for theorem in (stability.printed_stability_bound, stability.stability_bound)
    )
    return {
        "κ": proxies.kappa,
        "TC": proxies.tc,
        "LEE": proxies.lee,
        "True gap": case.gap(policy),
        "Trivial": best.trivial,
        "Theorem 2.5, as printed": None if printed.unmet else printed.worst()[1],
        "Theorem 2.5, corrected": None if corrected.unmet else corrected.worst()[1],
        "2e / (1 − γ)": value.value_gap(case, policy).worst()[1],
        "Certificate": float((best.upper - lifted.lower).max()),
    }
