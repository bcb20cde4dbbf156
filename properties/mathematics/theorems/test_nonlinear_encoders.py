"""Grönwall's bound and the condition-number trade-off, with the auditor's own measurements."""

import numpy as np
import pytest
import torch
from hypothesis import strategies as st
from torch.func import jacrev, vmap

from experiments.bounds import encoding
from properties.mathematics.theorems.auditor import audit_around
from worldlemma import audit_encoder
from worldlemma_spec import for_all, strategies
from worldlemma_spec.actions import Field, Permutation, Symmetry
from worldlemma_spec.audit import geometry, gronwall
from worldlemma_spec.encoders import Network

TURN = torch.tensor(geometry.QUARTER_TURN)


def lee_along(curve, field, start, length, device="cpu"):
    """The auditor's LEE on a path. A second input, t, lets the encoder undo the latent action."""
    action = torch.tensor(field.matrix, device=device)

    def undone(rows):
        flows = torch.matrix_exp(-rows[:, 1, None, None] * action)
        return (flows @ curve(rows[:, 0])[..., None])[..., 0]

    path = start + length * (np.arange(64) + 0.5) / 64
    rows = torch.tensor(np.stack([path, 0 * path], axis=1), device=device)
    return audit_encoder(undone, rows, "paper", transforms={"flow": (lambda x, t: x + t, 1e-4)}).lee


@st.composite
def bent_curves(draw):
    """s ↦ (s, 0) plus a tanh network of s, and a weak action that it is far from following."""
    numbers = np.random.default_rng(draw(st.integers(0, 1000))).standard_normal((4, 4))
    network = Network((2 * numbers[0, :, None], numbers[1:3]), (numbers[3], np.ones(2)))
    return (lambda s: network(s[:, None])), Field(draw(strategies.fields(2)).matrix / 2)


@for_all(case=bent_curves(), length=st.sampled_from([0.5, 0.1, 1.0]), effort=0.2, min_useful=0.7)
def test_the_measured_lee_on_a_path_bounds_its_defect(case, length, device):
    lee = lee_along(*case, -0.3, length, device)
    assert lee == pytest.approx(Symmetry(*case).lee(-0.3 + length * np.arange(1, 128, 2) / 128))
    return gronwall.defect_by_path_mean(Symmetry(*case), -0.3, length, lee=lee)


def test_the_measured_lee_attains_the_bound_where_the_printed_lemma_fails():
    bump = gronwall.NARROW_BUMP
    lee = lee_along(lambda s: torch.tanh(s / 0.01)[:, None], bump.field, -0.05, 0.1)
    gronwall.defect_by_path_mean(bump, -0.05, 0.1, lee=lee).assert_tight()


def test_the_bound_holds_for_a_trained_encoder_under_its_best_linear_action():
    encoder = encoding.train(0)

    def curve(s):
        maths = torch if torch.is_tensor(s) else np
        return encoder(maths.stack([maths.cos(s), maths.sin(s), 0 * s + 1], 1))

    angles = np.linspace(0, 2 * np.pi, 64, endpoint=False)
    velocities = Symmetry(curve, Field(np.zeros((4, 4)))).residual(angles)
    field = Field(np.linalg.lstsq(curve(angles), velocities, rcond=0.05)[0].T)
    for start in (0.0, 2.0):
        lee = lee_along(curve, field, start, np.pi / 4)
        gronwall.defect_by_path_mean(
            Symmetry(curve, field), start, np.pi / 4, lee=lee
        ).assert_holds()


class Shear:
    """φ(x, y) = (x, stretch · y + bend · tanh x). It is equivariant for g = φ⁻¹ ∘ turn ∘ φ."""

    def __init__(self, stretch, bend):
        self.stretch, self.bend = stretch, bend

    def __call__(self, states):
        x, y = states.unbind(-1)
        return torch.stack([x, self.stretch * y + self.bend * x.tanh()], -1)

    def inverse(self, latents):
        u, v = latents.unbind(-1)
        return torch.stack([u, (v - self.bend * u.tanh()) / self.stretch], -1)

    def g(self, states):
        return self.inverse(self(states) @ TURN.T)

    def orbits(self):
        """Eight orbits of four states. g sends row i to row i + 8."""
        seeds = torch.tensor(np.random.default_rng(0).uniform(-1.5, 1.5, (8, 2)))
        return self.inverse(torch.cat([seeds @ TURN.matrix_power(k).T for k in range(4)]))


@for_all(
    stretch=st.sampled_from([2.0, 1.0, 0.25]),
    bend=st.sampled_from([1.0, 3.0, -0.5]),
    effort=0.2,
    min_useful=1,
)
def test_a_bent_encoder_pays_for_equivariance_in_its_measured_condition(stretch, bend, device):
    encoder = Shear(stretch, bend)
    states = encoder.orbits()
    measured = audit_encoder(encoder, states.to(device)).condition
    exact = torch.linalg.cond(vmap(jacrev(encoder))(states)).log().mean().exp()
    assert measured == pytest.approx(exact.item(), rel=1e-6)
    moves = vmap(jacrev(encoder.g))(states).numpy()
    yield geometry.local_trade_off(moves, geometry.QUARTER_TURN, condition=measured)

    # J has a constant determinant and is steepest at x = 0, so both L and L′ are found there.
    worst = audit_around(encoder, np.zeros(2), device).condition
    action = Permutation(states.numpy(), encoder(states).numpy(), tuple(np.roll(range(32), -8)))
    yield geometry.condition_trade_off(action, condition=worst)
