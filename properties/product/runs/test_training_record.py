"""What a run tells of its training: losses, settings and counts of updates."""

import json
import math
import shutil
from pathlib import Path

import numpy as np
import pytest
import yaml

from properties.product.runs import writers
from worldlemma import open_run
from worldlemma.protocols import Setting

SAMPLES = Path(__file__).parents[2] / "samples" / "format-1"


@pytest.mark.parametrize(
    ("trainer", "losses", "others"),
    [
        ("dreamerv3", ["train/loss/rew", "train/opt/grad_norm"], ["report/loss/rew"]),
        ("dreamerv3-2024", ["train/dyn_loss", "train/opt_loss"], ["train/constats/neg_loss"]),
        ("dreamerv3-2023", ["train/rep_loss_mean"], ["train/cont_pos_loss", "train/rep_loss_std"]),
        ("dreamerv3-torch", ["model_loss", "actor_grad_norm"], ["kl", "log_life_loss"]),
    ],
)
def test_losses_keep_nan_and_infinity(tmp_path, trainer, losses, others):
    writers.WRITERS[trainer](tmp_path)
    values = [2.0, math.inf, math.nan]
    rows = [{"step": 300 * i} | dict.fromkeys(losses + others, v) for i, v in enumerate(values)]
    writers.write_rows(tmp_path / "metrics.jsonl", [*rows, {"step": 650, losses[0]: "n/a"}])
    found = open_run(tmp_path).losses
    assert list(found) == losses
    np.testing.assert_array_equal(
        [found[losses[0]].steps, found[losses[0]].values], [[0, 300, 600], values]
    )


def test_a_torch_log_with_no_update_to_average_has_no_nan_loss(tmp_path):
    writers.write_torch(tmp_path)
    rows = [{"step": s, "model_loss": v, "update_count": v} for s, v in ((9, 1), (10, math.nan))]
    writers.write_rows(tmp_path / "metrics.jsonl", rows)
    assert open_run(tmp_path).losses["model_loss"].values.tolist() == [1]


def test_our_own_runs_tell_theirs(tmp_path):
    folder = shutil.copytree(SAMPLES / "dreamer-run", tmp_path / "run")
    with (folder / "metrics.jsonl").open("a") as log:
        log.write('{"step": 385, "train/critic": "-inf"}\n{"step": 386, "train/critic": null}\n')
    run, config = open_run(folder), json.loads((folder / "run.json").read_text())["config"]
    np.testing.assert_array_equal(run.losses["train/critic"].values[-2:], [-math.inf, math.nan])
    assert "train/cpu_seconds" not in run.losses
    assert run.settings["latent_groups"] == Setting("model.groups", 2, 8)
    replayed = (384 - config["prefill"]) * config["train_ratio"]
    updates = replayed // (config["batch"] * config["length"])
    assert [checkpoint.updates for checkpoint in run.checkpoints] == [0, updates]

    sac = open_run(SAMPLES / "sac-run")  # warmed up for 250 steps, then one update a step
    assert [checkpoint.updates for checkpoint in sac.checkpoints] == [300 - 250, 400 - 250]
    assert sac.settings["actor_learning_rate"] == Setting("sac.learning_rate", 1e-3, 1e-3)


def test_sac_runs_that_differ_only_after_their_first_row_have_different_origins(tmp_path):
    folder, origins = shutil.copytree(SAMPLES / "sac-run", tmp_path / "run"), []
    for losses in ([1], [1, 3], [2]):
        rows = [{"step": 300 + i, "sac/critic_loss": loss} for i, loss in enumerate(losses)]
        writers.write_rows(folder / "metrics.jsonl", [{"step": 250, "filter/loss": 1}, *rows])
        origins.append(open_run(folder).origin)
    assert origins[0] == origins[1] != origins[2]


def test_our_dreamers_clips_span_the_chunks_of_one_environment(tmp_path):
    folder = shutil.copytree(SAMPLES / "dreamer-run", tmp_path / "run")
    rows = dict(np.load(folder / "replay" / "chunk_000000.npz"))
    for number in (0, 1, 2, 3, 5):  # two environments, and chunk 4 is lost
        tagged = {key: array[:3] for key, array in rows.items()} | {"reward": np.full(3, number)}
        writers.write_chunk(folder / "replay" / f"chunk_{number:06d}.npz", **tagged)
    clips = open_run(folder).replay.sample(9, 6, 0)
    assert clips.rewards[:, ::3].tolist() == [[0, 2], [1, 3]]


def test_a_setting_has_the_trainers_name_and_is_none_where_it_is_not_saved(tmp_path):
    writers.write_2024(tmp_path)
    config = yaml.safe_load((tmp_path / "config.yaml").read_text())
    config |= {"separate_lrs": True, "lrs": {"actor": "1e-3"}}
    (tmp_path / "config.yaml").write_text(yaml.safe_dump(config))
    settings = open_run(tmp_path).settings
    assert settings["actor_learning_rate"] == Setting("lrs.actor", 1e-3, 3e-5)
    assert settings["entropy"] == Setting("actent", None, 3e-4)


@pytest.mark.parametrize("trainer", writers.WRITERS)
def test_the_trainers_own_runs_have_every_setting_that_is_named(real_runs, trainer):
    run = open_run(real_runs / trainer)
    unsaved = [setting.name for setting in run.settings.values() if setting.value is None]
    assert trainer == "dreamerv3-torch" or not unsaved
    assert run.settings["learning_rate"].value == 3e-3
    assert run.settings["free_bits"].value == 1
    # One update for every 4 steps, once the replay holds a batch.
    last = run.checkpoints[-1]
    assert last.updates == pytest.approx(last.step / 4, rel=0.12)
    assert all(np.isfinite(series.values).all() for series in run.losses.values())
    assert len(run.losses) >= 10
    events = run.replay.sample_events(4, 8, 0)
    assert events.is_terminal[:, -1].any()
    assert events.is_last[events.is_terminal].all()
