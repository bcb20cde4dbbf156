"""Train the study's runs.

    python -m experiments.faults.training runs --seeds 0 2 3 4

Each run goes in runs/faults/TASK-KIND-SEED, or under runs/unseen if its kind is held out. The
index.json beside the runs lists those that have finished, and starting again skips them.
"""

from __future__ import annotations

import argparse
import shutil
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from gymnasium.wrappers import RecordEpisodeStatistics

from experiments.faults.kinds import CARTPOLE, CATCH, FAULTS, HEALTHY, Kind
from experiments.faults.unseen import UNSEEN
from worldlemma._core.settings import apply_overrides
from worldlemma._core.storage import read_json, write_json
from worldlemma.dreamer.config import PRESETS, DreamerConfig
from worldlemma.dreamer.experience import Player, Rows, stack_rows
from worldlemma.dreamer.training import Diverged, Trainer

TASKS = {CATCH: replace(PRESETS[CATCH], steps=5_040), CARTPOLE: PRESETS[CARTPOLE]}
TEST_SEEDS = (2, 3, 4)
"""The held-out kinds run only on these. The audit's rules may be fixed on any other."""

_FORMAT = 1
_FINAL_EPISODES = 2  # for each environment
_RANDOM_EPISODES = 400


def read_index(folder: Path) -> list[dict[str, Any]]:
    """The finished runs in `folder`, each as `train_kind` describes it."""
    path = folder / "index.json"
    return read_json(path, newest_format=_FORMAT)["runs"] if path.exists() else []


def train_kind(kind: Kind, config: DreamerConfig, out: Path) -> dict[str, Any]:
    """Train one run from the start, and give its outcome.

    `final_return` is the mean over new episodes played by the last weights. It counts the task's
    own rewards, whatever the agent was given.
    """
    started, diverged = time.process_time(), False
    with closing(Trainer(apply_overrides(config, kind.settings))) as trainer:
        _count_true_returns(trainer.players)
        if kind.change:
            kind.change(trainer)
        try:
            trainer.run(out)
        except Diverged:
            diverged = True
        final = _mean_return(trainer.players, trainer.agent.act, _FINAL_EPISODES)
    return {
        "final_return": final,
        "diverged": diverged,
        "cpu_seconds": round(time.process_time() - started, 1),
    }


@cache
def random_return(env: str) -> float:
    """The mean return of uniformly random actions."""
    random = np.random.default_rng(0)
    with closing(Player(env, seed=[0])) as player:
        _count_true_returns([player])
        return _mean_return(
            [player], lambda _: [int(random.integers(player.actions))], _RANDOM_EPISODES
        )


def _count_true_returns(players: Sequence[Player]) -> None:
    for player in players:
        player.env = RecordEpisodeStatistics(player.env)


def _mean_return(
    players: Sequence[Player], act: Callable[[Rows], list[int]], episodes: int
) -> float:
    """Over each player's next `episodes`: a fixed number, so that short ones count no more."""
    returns: list[list[float]] = [[] for _ in players]
    rows = [player.begin_episode() for player in players]
    while min(map(len, returns)) < episodes:
        actions = act(stack_rows(rows))
        rows = [player.advance(action) for player, action in zip(players, actions, strict=True)]
        for player, earned in zip(players, returns, strict=True):
            if player.row["is_last"]:
                earned.append(player.info["episode"]["r"])
    return float(np.mean([earned[:episodes] for earned in returns]))


def _plan(seeds: Sequence[int]) -> Iterator[tuple[str, Kind, str, int]]:
    """The folder, kind, task and seed of each run, a seed at a time."""
    for seed in seeds:
        for kind in (HEALTHY[0], *FAULTS, *HEALTHY[1:]):
            yield from (("faults", kind, task, seed) for task in kind.tasks)
        for kind in UNSEEN if seed in TEST_SEEDS else ():
            yield from (("unseen", kind, task, seed) for task in kind.tasks)


def train_study(
    root: Path, seeds: Sequence[int], kinds: Sequence[str] = (), tasks: Sequence[str] = ()
) -> None:
    """Train every run under `root` that has not finished, or only those of `kinds` and `tasks`."""
    for group, kind, task, seed in _plan(seeds):
        folder, name = root / group, f"{task}-{kind.name}-{seed}"
        wanted = kind.name in (kinds or [kind.name]) and task in (tasks or [task])
        if not wanted or any(run["folder"] == name for run in read_index(folder)):
            continue
        if (folder / name).exists():  # a fault's own state is not saved, so it cannot continue
            shutil.rmtree(folder / name)
        config = replace(TASKS[task], seed=seed, device="cpu")
        if kind.parts:  # only a healthy run's early checkpoints are scored
            config = replace(config, checkpoint_every=config.steps // 3)
        run = {"folder": name, "task": task, "kind": kind.name, "seed": seed}
        outcome = train_kind(kind, config, folder / name)
        outcome |= {"where": kind.where, "parts": kind.parts}
        outcome["random_return"] = random_return(config.env)
        runs = [*read_index(folder), run | outcome]
        write_json(folder / "index.json", {"format": _FORMAT, "runs": runs})
        print(f"{group}: {len(runs)} runs finished", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description="Train the fault study's runs.")
    parser.add_argument("root", type=Path)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, *TEST_SEEDS])
    names = [kind.name for kind in (*HEALTHY, *FAULTS, *UNSEEN)]
    parser.add_argument("--kinds", nargs="+", default=[], choices=names, metavar="KIND")
    parser.add_argument("--tasks", nargs="+", default=[], choices=TASKS)
    torch.set_num_threads(1)
    train_study(**vars(parser.parse_args()))


if __name__ == "__main__":
    main()
