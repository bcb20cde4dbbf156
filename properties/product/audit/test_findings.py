"""The rules on the encoder's geometry, on made-up histories."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from worldlemma.audit.findings.diagnosis import diagnose
from worldlemma.audit.findings.rule import Snapshot
from worldlemma.audit.findings.training import Training
from worldlemma.audit.findings.verdict import verdict
from worldlemma.audit.measures.encoder.layers import Layer, inspect_layers, modules_used
from worldlemma.audit.measures.estimate import Estimate
from worldlemma.audit.measures.family import Readings
from worldlemma.protocols import Returns

LAYER = {
    "name": "conv",
    "dead": 0.0,
    "copied": 0.0,
    "rank": 30.0,
    "full_rank": 32,
    "roughness": 0.9,
}
HEALTHY = {
    "units": 256,
    "spread": 5.0,
    "condition": 100.0,
    "effective_rank": 40.0,
    "sigma_max": 1.0,
    "dormant": 0.02,
    "duplicated": 0.0,
    "tc_score": 0.5,
    "aliasing": 0.8,
    "layers": [LAYER],
}


def run_of(*changes):
    return [snapshot(step, **HEALTHY | change) for step, change in enumerate(changes, start=1)]


def snapshot(step, units, layers, **values):
    figures = {name: Estimate(value) for name, value in values.items() if value is not None}
    layers = tuple(Layer(**layer) for layer in layers)
    return Snapshot(
        Readings(figures, units=units, layers=layers, input_rank=16),
        Training(step=step, updates=None if step else 0),
    )


def found(*changes, **options):
    """The position and the kind of each finding."""
    return [
        (f.step - 1, f.kind)
        for f in sorted(diagnose(run_of(*changes), **options).findings, key=lambda f: f.step)
    ]


@pytest.mark.parametrize(
    ("change", "kind"),
    [
        ({"spread": 0.5}, "collapse"),
        ({"condition": 5e3}, "collapse"),
        ({"effective_rank": 5.0}, "collapse"),
        ({"sigma_max": 10.0}, "stretch"),
        ({"dormant": 0.25}, "dead_units"),
        ({"duplicated": 0.25}, "entanglement"),
        ({"tc_score": 1.2}, "entanglement"),
        ({"aliasing": 1.6}, "symmetry"),
        ({"layers": [LAYER | {"rank": 8.0}]}, "collapse"),
        ({"layers": [LAYER | {"dead": 0.25}]}, "dead_units"),
        ({"layers": [LAYER | {"copied": 0.25}]}, "entanglement"),
    ],
)
def test_two_checkpoints_show_what_one_cannot(change, kind):
    assert found({}, change) == [(1, kind)]
    assert found(change) == []


@pytest.mark.parametrize(
    ("change", "kind"),
    [
        ({"relative_spread": 7e-9, "effective_rank": None, "condition": None}, "collapse"),
        ({"condition": float("inf")}, "collapse"),
        ({"effective_rank": 1.1}, "collapse"),
        ({"dormant": 0.6}, "dead_units"),
        ({"duplicated": 0.9}, "entanglement"),
        ({"aliasing": 3.0}, "symmetry"),
        ({"layers": [LAYER | {"rank": 2.0}]}, "collapse"),
        ({"layers": [LAYER | {"rank": 2.0, "roughness": 1.9}]}, "symmetry"),
    ],
)
def test_a_gross_fault_needs_no_history(change, kind):
    assert found(change) == [(0, kind)]


def test_a_lasting_fault_is_found_each_time_and_recovery_is_no_fault():
    muted = {"spread": 0.05, "sigma_max": 0.01}
    rows = run_of({}, muted, muted, {})
    assert found({}, muted, muted, {}) == [(1, "collapse"), (2, "collapse")]
    assert "from 5 at step 1 to 0.05" in diagnose(rows).findings[0].evidence[0]
    assert "Earlier there was collapse, at steps 2 and 3" in verdict(
        diagnose(rows), rows[-1].training
    )


def test_a_slow_decline_adds_up():
    assert found(*({"spread": 5 / 2**k} for k in range(4))) == [(3, "collapse")]


def test_a_fault_from_the_start_does_not_hide_a_later_one():
    idle = {"dormant": 0.6}
    assert (1, "stretch") in found(idle, idle | {"sigma_max": 50.0})


def test_stretch_leads_when_the_whole_latent_is_magnified():
    magnified = {"sigma_max": 50.0, "spread": 250.0, "dormant": 0.3}
    assert found({}, magnified) == [(1, "stretch"), (1, "dead_units")]


@pytest.mark.parametrize(("sign", "roughness"), [(1, 0), (-1, 2)])
def test_roughness_runs_from_flat_filters_to_checkerboards(sign, roughness):
    layer, taps = torch.nn.Conv2d(3, 4, 4), torch.tensor([1.0, sign, 1, sign])
    layer.weight.data[:] = taps.outer(taps)
    assert inspect_layers([layer], None)[0].roughness == roughness


def test_what_learning_does_to_an_untrained_relu_network_is_no_fault():
    untrained, learned = snapshot(0, **HEALTHY), HEALTHY | {"dormant": 0.3, "sigma_max": 8.0}
    assert diagnose([untrained, snapshot(1, **learned), snapshot(2, **learned)]).findings == []
    (finding,) = diagnose([untrained, snapshot(1, **HEALTHY | {"sigma_max": 50.0})]).findings
    assert finding.kind == "stretch"


@pytest.mark.parametrize(
    ("fit", "recall", "updates", "kinds"),
    [
        (0.0, 0.01, 5000, []),
        (0.8, 0.01, 5000, ["no_reward_skill"]),
        (0.0, 0.0, 5000, ["no_reward_skill"]),
        (0.0, 0.01, 50_000, ["no_reward_skill"]),
    ],
    ids=["a rich scene", "a plain one", "a constant head", "a long time"],
)
def test_a_reward_head_gets_longer_in_a_rich_scene(fit, recall, updates, kinds):
    values = {"reward_fit": fit, "reward_r2": 0.0, "reward_recall": recall}
    readings = Readings({name: Estimate(value) for name, value in values.items()})
    diagnosis = diagnose([Snapshot(readings, Training(step=1, updates=updates))])
    assert [finding.kind for finding in diagnosis.findings] == kinds


def test_early_learning_is_no_collapse():
    assert found({}, {"effective_rank": 5.0, "spread": 30.0}) == []


def test_unmeasured_figures_are_no_evidence():
    blank = dict.fromkeys(("condition", "sigma_max", "duplicated", "tc_score", "aliasing"))
    assert found(blank, {}, blank) == []


def test_probabilities_are_judged_on_history_alone():
    assert found({"dormant": 0.6}, {"dormant": 0.9}, nulls=False) == [(1, "dead_units")]


def test_layers_are_described_without_their_zero_and_copied_filters():
    network = torch.nn.ModuleDict({"used": torch.nn.Linear(6, 8), "idle": torch.nn.Linear(6, 8)})
    network["used"].weight.data = torch.eye(6)[[0, 1, 2, 3, 3, 0, 0, 0]]
    network["used"].weight.data[5:] = 0
    layers = inspect_layers(modules_used(lambda: network["used"](torch.ones(6))), network)
    assert [vars(layer) for layer in layers] == [
        {
            "name": "used",
            "dead": 3 / 8,
            "copied": 2 / 8,
            "rank": pytest.approx(4),
            "full_rank": 4,
            "roughness": None,
        }
    ]


@pytest.mark.parametrize("change", [{"dormant": 0.6}, {"duplicated": 0.6}])
def test_probabilities_may_be_idle_or_alike_but_may_not_collapse(change):
    def kinds(simplex, *changes):
        run = run_of(*changes)
        marked = [replace(s, readings=replace(s.readings, simplex_latent=simplex)) for s in run]
        return [finding.kind for finding in diagnose(marked).findings]

    assert kinds(False, {}, change)
    assert not kinds(True, {}, change)
    assert kinds(True, {}, {"spread": 0.5}) == ["collapse"]


@pytest.mark.parametrize(
    ("recall", "elsewhere", "blamed"),
    [(0.07, 0.003, False), (0.07, 0.04, True), (0.01, 0.0001, True), (0.9, 0.25, True)],
)
def test_a_head_that_faintly_but_clearly_senses_an_end_is_not_blamed(recall, elsewhere, blamed):
    """The first is an r2dreamer that balances CartPole for all 500 steps."""
    run = run_of({"terminal_recall": recall, "false_endings": elsewhere})
    assert [finding.kind for finding in diagnose(run).findings] == ["wrong_endings"] * blamed


@pytest.mark.parametrize(
    ("plans", "logged", "blamed"),
    [(False, -120, True), (True, -120, False), (True, -1200, True), (True, None, True)],
)
def test_a_weak_policy_is_no_fault_while_its_planner_gains(plans, logged, blamed):
    """The second is a TD-MPC2 that has just learned to swing up a pendulum."""
    imagined = {"imagined_return": -77, "random_return": -71, "actor_edge": -2}
    (played,) = run_of({"real_return": -1500, "real_random_return": -1150} | imagined)
    returns = logged and Returns(np.array([0, 1, 2]), np.array([-1300, logged, 0]), "a log")
    played = replace(played, training=replace(played.training, returns=returns, plans=plans))
    diagnosis = diagnose([played])
    assert [finding.kind for finding in diagnosis.findings] == ["harmful_actor"] * blamed
    assert ("planner gains" in diagnosis.parts[-1].reason) != blamed
