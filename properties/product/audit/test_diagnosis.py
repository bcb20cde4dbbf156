"""Each part of an exact agent is broken in turn, and the audit must name that part first."""

import dataclasses
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.distributions import Normal

import worldlemma as wl
from properties.product.audit import drift
from worldlemma.audit.findings.catalogue import KINDS, parse_kinds
from worldlemma.audit.measures.catalogue import METRICS
from worldlemma.audit.measures.metric import PARTS
from worldlemma.protocols import Returns, Series, Setting, Traits

ARRAYS = drift.experience()
STEPS = np.arange(0, 1000, 10)
FLAT = Returns(STEPS, np.sin(STEPS), "a test")
RISING = Returns(STEPS, STEPS / 100 + np.sin(STEPS), "a test")


@pytest.fixture
def audit(tmp_path):
    def run(*agents, arrays=None, **fields):
        made = drift.run_of(tmp_path, *agents, arrays=ARRAYS | (arrays or {}), **fields)
        return wl.audit_run(made, frame_count=256, device="cpu")

    return run


def kinds(result):
    return [finding["kind"] for finding in result["findings"]]


def status(result):
    return {entry["part"]: entry["status"] for entry in result["parts"]}


def zero(state):
    return 0 * state[:, 0]


def test_the_exact_agent_is_sound_in_every_part(audit):
    result = audit(drift.agent(), returns=RISING)
    assert (kinds(result), status(result)) == ([], dict.fromkeys(PARTS, "sound"))
    assert result["verdict"].startswith("Every part of the agent is sound. The return has risen")


BROKEN = {
    "not_finite": {"policy": lambda s: Normal(s[:, :1] * np.nan, 1.0)},
    "exploding": {"imagine": lambda s, a: 1e4 * s},
    "collapse": {"encode": lambda x: 1 + 7e-9 * x},
    "starved_latent": {"blur": 50.0},
    "untrained_decoder": {"decode": lambda s: s + 3},
    "weak_decoder": {"decode": lambda s: torch.tensor([0.0, 0.96]).expand_as(s)},
    "ignored_actions": {"imagine": lambda s, a: drift.exact_step(s, -s)},
    "no_dynamics": {"imagine": lambda s, a: drift.exact_step(-s, 0.2 * a) + 1},
    "no_reward_skill": {"predict_reward": lambda s: zero(s) - 0.12},
    "wrong_endings": {"predict_continuation": lambda s: zero(s) + 1 - drift.END},
    "wrong_values": {"value": zero},
    "stuck_actor": {"policy": lambda s: torch.ones(len(s), 1), "value": None},
    "blind_actor": {
        "policy": lambda s: torch.distributions.Uniform(zero(s)[:, None] - 3, 3.0),
        "value": None,
    },
    "harmful_actor": {"policy": lambda s: Normal(s[:, :1].sign(), 0.1), "value": None},
}


@pytest.mark.parametrize("kind", BROKEN)
def test_a_broken_part_is_named_first(audit, kind):
    result = audit(drift.agent(**BROKEN[kind]))
    first, part = result["findings"][0], KINDS[kind].part
    assert (first["kind"], first["part"], first["consequence_of"]) == (kind, part, None)
    assert status(result)[part] == "faulty"
    assert result["verdict"].startswith(f"The fault is in the {part}")


def rolled(name, by):
    return {name: np.roll(ARRAYS[name], by, axis=0)}


def frozen():
    starts = np.maximum.accumulate(np.arange(len(ARRAYS["reward"])) * ARRAYS["is_first"])
    return {"observation": ARRAYS["observation"][starts]}


@pytest.mark.parametrize(
    ("arrays", "kind", "words"),
    [
        (frozen(), "frozen_frames", "changes at 0%"),
        (rolled("prev_action", 1), "shifted_actions", "1 step late"),
        (rolled("prev_action", -1), "shifted_actions", "1 step early"),
        (rolled("reward", -1), "shifted_rewards", "1 step early"),
        (rolled("reward", 1), "shifted_rewards", "1 step late"),
        (rolled("is_terminal", 1), "wrong_flags", "disagree"),
        ({"is_terminal": np.zeros_like(ARRAYS["is_first"])}, "wrong_flags", "none is marked"),
        ({"reward": 0 * ARRAYS["reward"]}, "no_reward", "is 0"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_agent_is_not_blamed_for_its_experience(audit, arrays, kind, words):
    first, *others = audit(drift.agent(), arrays=arrays)["findings"]
    assert first["kind"] == kind
    assert words in first["evidence"][0]
    assert all(finding["consequence_of"] for finding in others if finding["part"] != "experience")


@pytest.mark.parametrize("scale", [1e-5, 1e5])
def test_the_scale_of_the_rewards_changes_no_judgement(audit, scale):
    exact = drift.agent()
    scaled = drift.agent(
        predict_reward=lambda s: scale * exact.predict_reward(s),
        value=lambda s: scale * exact.value(s),
    )
    result = audit(scaled, arrays={"reward": np.float32(scale) * ARRAYS["reward"]})
    assert status(result) == dict.fromkeys(PARTS, "sound")


def test_what_follows_from_a_fault_is_listed_as_its_consequence(audit):
    result = audit(drift.agent(**BROKEN["no_reward_skill"], value=zero))
    assert [(f["part"], f["consequence_of"]) for f in result["findings"]] == [
        ("reward", None),
        ("critic", "no_reward_skill"),
    ]


@pytest.mark.parametrize(
    ("absent", "unjudged"),
    [
        (["decode"], {"decoder"}),
        (["policy", "value"], {"actor", "critic"}),
        (
            ["imagine", "predict_reward", "predict_continuation"],
            {"dynamics", "reward", "continuation"},
        ),
        (["traits"], {"critic"}),
    ],
)
def test_an_agent_gets_the_parts_that_it_offers_and_no_credit_for_others(audit, absent, unjudged):
    result = audit(drift.agent(**dict.fromkeys(absent)))
    assert status(result) == {p: "not judged" if p in unjudged else "sound" for p in PARTS}
    lacks = absent != ["traits"]  # without them it has a critic, whose discount is not known
    sound, rest = result["verdict"].split("Absent:" if lacks else "Not judged:")
    assert all(part in rest and part not in sound for part in unjudged)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"value": lambda s: s}, "critic gives shape"),
        ({"value": lambda s: s.numpy()[:, 0]}, "critic gives ndarray"),
        ({"value": lambda s: 1 / 0}, "ZeroDivisionError"),
    ],
)
def test_a_part_that_cannot_be_called_is_not_judged_and_costs_no_other(audit, change, reason):
    result = audit(drift.agent(**change))
    assert [entry for entry in result["parts"] if entry["status"] != "sound"] == [
        result["parts"][-2]
    ]
    assert reason in result["parts"][-2]["reason"]


def test_too_early_is_told_from_broken(audit):
    unskilled, rate = (
        drift.agent(**BROKEN["no_reward_skill"]),
        {"learning_rate": Setting("lr", 1e-4, 1e-4)},
    )
    young = audit(unskilled, updates=500, settings=rate)
    assert (kinds(young), status(young)["reward"]) == ([], "not judged")
    assert young["verdict"].startswith("It is too early to say: after 500 updates")
    assert kinds(audit(unskilled, updates=50_000, settings=rate))[0] == "no_reward_skill"
    assert kinds(audit(drift.agent(**BROKEN["not_finite"]), updates=0)) == ["not_finite"]


def test_one_young_part_does_not_make_it_too_early_for_an_agent_that_plays_well(audit):
    result = audit(drift.agent(**BROKEN["wrong_values"]), updates=500)
    assert result["verdict"].startswith("Of the agent's parts, the numerics")
    assert "and actor are sound. It is too early to judge the critic." in result["verdict"]


def test_a_skill_that_comes_later_is_no_fault_and_one_that_is_lost_is(audit):
    unskilled = drift.agent(**BROKEN["no_reward_skill"])
    result = audit(unskilled, drift.agent(), unskilled)
    assert {finding["step"] for finding in result["findings"]} == {3000}


def test_the_remedy_names_the_setting_that_is_off(audit):
    settings = {"reward_weight": Setting("loss_scales.rew", 0.0, 1.0)}
    result = audit(drift.agent(**BROKEN["no_reward_skill"]), settings=settings, returns=FLAT)
    assert result["findings"][0]["remedy"].startswith("Bring `loss_scales.rew` from 0 back")
    assert "The return has not risen" in result["verdict"]


@pytest.mark.parametrize(
    ("tail", "found"),
    [
        ([np.nan] * 3, ["not_finite"]),
        ([np.inf, 1, 1], []),
        ([1e5] * 3, ["exploding"]),
        ([9] * 3, []),
    ],
)
def test_the_logged_losses_are_read(audit, tail, found):
    losses = {
        "model_loss": Series(STEPS[:20], np.array([2.0] * 17 + tail)),
        "never_defined": Series(STEPS[:20], np.full(20, np.nan)),
    }
    assert kinds(audit(drift.agent(), losses=losses)) == found


def test_a_good_policy_that_did_not_play_is_noticed(audit):
    random = np.random.default_rng(1)
    arrays = drift.experience(policy=lambda _x: random.normal())
    assert kinds(audit(drift.agent(), arrays=arrays, returns=FLAT)) == ["actor_not_acting"]


def test_an_actor_without_a_model_is_sound_only_if_it_played_and_the_return_rose(audit):
    assert status(audit(drift.agent(imagine=None), returns=FLAT))["actor"] == "not judged"
    contrary = drift.agent(imagine=None, policy=lambda s: Normal(s[:, :1], 0.1))
    assert kinds(audit(contrary, returns=RISING)) == ["actor_not_acting"]


def test_a_lone_checkpoint_without_a_step_is_not_taken_for_untrained(tmp_path):
    run = drift.run_of(tmp_path, drift.agent(**BROKEN["no_reward_skill"]), arrays=ARRAYS)
    lone = (dataclasses.replace(run.checkpoints[0], step=0),)
    result = wl.audit_run(dataclasses.replace(run, checkpoints=lone), frame_count=128)
    assert kinds(result)[0] == "no_reward_skill"


def test_a_file_of_gymnasiums_transitions_is_read_in_its_own_order(tmp_path):
    kept = ~ARRAYS["is_terminal"][:-1]
    steps = {"actions": "prev_action", "rewards": "reward", "dones": "is_terminal"}
    arrays = {name: ARRAYS[ours][1:][kept] for name, ours in steps.items()}
    arrays["observations"] = ARRAYS["observation"][:-1][kept]
    result = wl.audit_run(drift.run_of(tmp_path, drift.agent(), arrays=arrays), frame_count=256)
    (row,) = result["checkpoints"]
    assert (kinds(result), row["action_shift"], row["reward_shift"]) == ([], 0, 0)
    assert status(result)["reward"] == "sound"


@pytest.mark.parametrize("flags", ["one frame each", "lost lives"])
def test_odd_episodes_are_no_fault(audit, flags):
    first, terminal = ARRAYS["is_first"], ARRAYS["is_terminal"]
    if flags == "one frame each":
        arrays = {"is_first": np.ones_like(first), "is_terminal": np.zeros_like(first)}
    else:
        arrays = {"is_last": terminal, "is_terminal": terminal | (np.arange(len(first)) % 50 == 25)}
    assert "experience" not in [f["part"] for f in audit(drift.agent(), arrays=arrays)["findings"]]


def test_little_experience_gives_no_finding_and_no_clean_bill(audit):
    short = {name: array[:32] for name, array in ARRAYS.items()}
    result = audit(drift.agent(**BROKEN["no_reward_skill"]), arrays=short)
    assert (kinds(result), status(result)["reward"]) == ([], "not judged")


def test_a_frozen_encoder_gets_no_training_advice(audit):
    settings = {"learning_rate": Setting("model_lr", 1.0, 1e-4)}
    for frozen_encoder in (False, True):
        made = drift.agent(**BROKEN["collapse"], traits=Traits(frozen_encoder=frozen_encoder))
        remedy = audit(made, settings=settings)["findings"][0]["remedy"]
        assert ("model_lr" in remedy) != frozen_encoder == ("frozen" in remedy)


def test_audit_encoder_names_faults():
    layer = torch.nn.Linear(8, 16)
    inputs = torch.randn(300, 8, generator=torch.Generator().manual_seed(0))
    assert wl.audit_encoder(layer, inputs).findings == ()
    layer.weight.data[:10] = 0
    (finding, *_) = wl.audit_encoder(layer, inputs).findings
    assert (finding.part, finding.kind) == ("encoder", "dead_units")
    assert "learning rate" not in finding.remedy


def test_fail_on_takes_parts_and_kinds():
    assert parse_kinds(["critic,dead-units"]) == {"wrong_values", "dead_units"}
    assert parse_kinds(["any"]) == set(KINDS)
    assert {rule.part for rule in KINDS.values()} == set(PARTS)


def test_a_dead_encoder_of_the_vectors_beside_the_frames_is_found(tmp_path):
    run = drift.run_of(tmp_path, drift.agent(trace=None, posterior=None, encode_extras=zero))
    frames = run.replay

    def sample(count, length, seed):
        clips = frames.sample(count, length, seed)
        return dataclasses.replace(clips, extras=clips.observations)

    result = wl.audit_run(
        dataclasses.replace(run, replay=SimpleNamespace(sample=sample)), frame_count=256
    )
    assert result["checkpoints"][0]["extras_encoder"]["spread"] == 0
    assert kinds(result) == ["collapse"]
    assert "vectors beside the frames" in result["findings"][0]["evidence"][0]


def test_the_manual_has_every_kind_and_every_measure():
    pages = Path(__file__).parents[3] / "docs/reference"
    rules, parts = ((pages / name).read_text("utf-8") for name in ("findings.md", "parts.md"))
    assert [kind for kind in KINDS if f"`{kind}`" not in rules] == []
    assert [name for name, m in METRICS.items() if not m.track and f"`{name}`" not in parts] == []


@pytest.mark.parametrize(("share", "faulty"), [(1, False), (0, True), (-1, True), (6, True)])
def test_a_critic_without_a_model_is_not_blamed_for_ends_that_come_by_chance(
    tmp_path, monkeypatch, share, faulty
):
    monkeypatch.setattr(drift, "END", 0.025)
    arrays = drift.experience(20_000)
    arrays["reward"] = np.float32(~arrays["is_first"])
    truth = 1 / (1 - 0.999 * (1 - drift.END))
    made = drift.agent(
        imagine=None,
        value=lambda state: share * truth * state[:, 1],
        predict_reward=None,
        traits=Traits(discount=0.999),
    )
    result = wl.audit_run(drift.run_of(tmp_path, made, arrays=arrays), frame_count=256)
    assert result["checkpoints"][0]["recorded_critic_error"] > 0.95
    assert ("wrong_values" in [finding["kind"] for finding in result["findings"]]) == faulty
