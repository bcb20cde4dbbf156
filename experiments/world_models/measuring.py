"""The study's second stage: auditing the runs, and measuring what a random policy earns."""

from __future__ import annotations

from collections import Counter
from contextlib import closing
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from experiments.world_models.prediction import mean_and_margin
from experiments.world_models.presets import Arm, Study
from experiments.world_models.results import write_results
from experiments.world_models.training import gate_records
from worldlemma import audit_run, open_run
from worldlemma._core.json_lines import read_rows
from worldlemma._core.progress import Progress
from worldlemma._core.run_folder import METRICS, RETURN_KEY
from worldlemma._core.storage import read_json, write_json
from worldlemma.dreamer.experience import Player
from worldlemma.envs.crafter import ACHIEVEMENTS, achievement_score

_FINAL_SHARE = 0.1


def measure(
    study: Study,
    runs: Path,
    out: Path,
    record: dict[str, Any],
    device: str | None,
    progress: Progress,
) -> None:
    """Audit every run into `runs`/audits, and write the result files, with `record`, to `out`.

    An audit measures only what it has not measured before.
    """
    arms = []
    rows: dict[str, list[Any]] = {}
    for arm in study.arms:
        audits = {
            name: audit_run(
                open_run(runs / name),
                out=runs / "audits" / name,
                frame_count=study.frames,
                protocol=study.protocol,
                window=arm.window,
                device=device,
                progress=progress,
            )
            for name in arm.runs()
        }
        rows |= {name: audit["checkpoints"] for name, audit in audits.items()}
        arms.append(_describe_arm(arm, audits, runs))
    environments = dict.fromkeys(arm.config.env for arm in study.arms)
    floors = {env: _stored_floor(env, study.floor_episodes, runs) for env in environments}
    how = {"protocol": study.protocol, "frames": study.frames}
    write_results(out, record | how | {"floors": floors, "arms": arms}, rows)


def _describe_arm(arm: Arm, audits: dict[str, Any], runs: Path) -> dict[str, Any]:
    first = next(iter(audits.values()))
    return {
        "name": arm.name,
        "config": asdict(arm.config),
        "window": arm.window,
        "control_of": arm.control_of,
        "lee_picture": None if arm.control_of else first["lee_picture"],
        "runs": {
            name: _describe_training(runs / name, arm.config.steps)
            | {"findings": Counter(finding["kind"] for finding in audit["findings"])}
            for name, audit in audits.items()
        },
    }


def _describe_training(folder: Path, steps: int) -> dict[str, Any]:
    rows = list(read_rows(folder / METRICS))
    episodes = [row for row in rows if RETURN_KEY in row]
    final = [row[RETURN_KEY] for row in episodes if row["step"] > (1 - _FINAL_SHARE) * steps]
    earned = [
        {name: row[f"achievement/{name}"] for name in ACHIEVEMENTS}
        for row in episodes
        if f"achievement/{ACHIEVEMENTS[0]}" in row
    ]
    model = open_run(folder).checkpoints[-1].load()
    return {
        "gates": gate_records(folder),
        "cpu_seconds": max(row.get("train/cpu_seconds", 0) for row in rows),
        "parameters": sum(weight.numel() for weight in model.parameters()),
        "final_return": mean_and_margin(final),
        "score": achievement_score(earned) if earned else None,
    }


def random_floor(env: str, episodes: int) -> dict[str, Any]:
    """A uniformly random policy's mean return with its 95% margin, and its Crafter score."""
    random, earned = np.random.default_rng(0), []
    returns: list[float] = []
    with closing(Player(env, seed=[0])) as player:
        while len(returns) < episodes:
            if player.advance(int(random.integers(player.actions)))["is_last"]:
                returns.append(player.score)
                earned.append(player.info.get("achievements", {}))
    score = achievement_score(earned) if earned[0] else None
    return {"episodes": episodes, "return": mean_and_margin(returns), "score": score}


def _stored_floor(env: str, episodes: int, runs: Path) -> dict[str, Any]:
    path = runs / "floors" / f"{env}-{episodes}.json"
    if not path.exists():
        write_json(path, {"format": 1, **random_floor(env, episodes)})
    return read_json(path, newest_format=1)
