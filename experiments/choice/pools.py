"""The sets of checkpoints to choose from, each with its shared experience and its real returns."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal

import gymnasium
import numpy as np
import torch

from experiments.choice import lander, planners
from experiments.choice.experience import Array, save_rows
from experiments.choice.rehearsal import CONTEXT, HORIZON, STARTS, Rehearsal, rehearse
from experiments.faults.training import read_index
from worldlemma._core.errors import InputError
from worldlemma.dreamer.loaded import LoadedAgent
from worldlemma.protocols import Checkpoint, Clips, Replay
from worldlemma.runs import load_frames, open_run

Family = Literal["planners", "actors", "across", "public"]

HELD_OUT = (3, 4)
"""The seeds that the score is not fitted to."""
PLANNER_SEEDS = range(6)
_ACTOR_EPISODES, _PIXEL_STARTS, _FEWEST_RUNS = 32, 40, 5
_OTHER_UNITS = ("large-rewards", "small-rewards", "offset-rewards")


@dataclass(frozen=True)
class Pool:
    """The checkpoints of one run in order, or for the family "across" the last of several runs."""

    name: str
    family: Family
    checkpoints: Sequence[Checkpoint]
    returns: Array
    """(checkpoints, episodes). A column's episodes share their seed."""
    clips: Clips


@dataclass(frozen=True)
class Store:
    """What has been measured so far, filed by the bytes that it was measured from."""

    folder: Path

    def returns(self, checkpoint: Checkpoint, play: Callable[[Any], Array]) -> Array:
        """What `play` gives for the checkpoint's model."""
        return self._kept(checkpoint, b"", lambda model: {"returns": play(model)})["returns"]

    def rehearsal(self, checkpoint: Checkpoint, clips: Clips) -> Rehearsal:
        """The checkpoint's, on these clips."""
        given = b"".join(x.tobytes() for x in (clips.observations, clips.actions, clips.rewards))
        return Rehearsal(**self._kept(checkpoint, given, lambda m: asdict(rehearse(m, clips))))

    def _kept(
        self, checkpoint: Checkpoint, given: bytes, measure: Callable[[Any], dict[str, Array]]
    ) -> dict[str, Array]:
        key = hashlib.sha256(checkpoint.path.read_bytes() + given).hexdigest()[:24]
        path = self.folder / f"{key}.npz"
        if not path.exists():
            save_rows(path, measure(checkpoint.load()))
        with np.load(path) as kept:
            return dict(kept)


def starts(replay: Replay | None, count: int = STARTS) -> Clips:
    """The clips that every checkpoint of a pool rehearses on."""
    assert replay is not None
    return replay.sample(count, CONTEXT + HORIZON, 0)


def lander_checkpoints(folder: Path, pattern: str) -> list[Checkpoint]:
    """The files whose names end on their step, in order."""
    steps = {int(path.stem.rpartition("_")[2]): path for path in folder.glob(pattern)}
    return [
        Checkpoint(step, steps[step], partial(lander.load, steps[step])) for step in sorted(steps)
    ]


def planner_pools(out: Path, store: Store, held_out: bool) -> Iterator[Pool]:
    """The small planning runs, each trained in `out` unless it is there."""
    for seed in PLANNER_SEEDS:
        if (seed in HELD_OUT) != held_out:
            continue
        folder = out / f"planner-{seed}"
        if not (folder / "episodes.npz").exists():
            planners.train(folder, seed)
        checkpoints = lander_checkpoints(folder, "step_*.pt")
        returns = np.array([store.returns(c, planners.planned_returns) for c in checkpoints])
        clips = starts(load_frames(folder / "episodes.npz"))
        yield Pool(folder.name, "planners", checkpoints, returns, clips)


def actor_pools(runs: Path, store: Store, held_out: bool) -> Iterator[Pool]:
    """The fault study's healthy CartPole runs whose return falls, less their untrained start."""
    for entry in _entries(runs, held_out):
        if entry["task"] == "cartpole" and not entry["parts"]:
            run = open_run(runs / "faults" / entry["folder"])
            checkpoints = run.checkpoints[1:]
            returns = np.array([store.returns(c, _actor_returns) for c in checkpoints])
            if falls(returns):
                yield Pool(entry["folder"], "actors", checkpoints, returns, starts(run.replay))


def across_pools(runs: Path, held_out: bool) -> Iterator[Pool]:
    """The failed and healthy runs of one task and seed, on the experience of a healthy one."""
    groups: dict[str, list[tuple[Path, dict[str, Any]]]] = {}
    for entry in _entries(runs, held_out):
        if entry["kind"] not in _OTHER_UNITS:
            name = f"{entry['task']}-{entry['seed']}"
            groups.setdefault(name, []).append((runs / "faults" / entry["folder"], entry))
    for name, members in groups.items():
        if len(members) >= _FEWEST_RUNS:
            opened = [open_run(folder) for folder, _ in members]
            healthy = opened[[entry["kind"] for _, entry in members].index("healthy")]
            clips = starts(healthy.replay, _PIXEL_STARTS if name.startswith("catch") else STARTS)
            returns = np.array([[entry["final_return"]] for _, entry in members])
            yield Pool(name, "across", [run.checkpoints[-1] for run in opened], returns, clips)


def falls(returns: Array) -> bool:
    """Whether some checkpoint earns less than an earlier one, by three standard errors."""
    drops = (returns[:, None] - returns)[np.triu_indices(len(returns), 1)]
    return bool((drops.mean(1) > 3 * drops.std(1, ddof=1) / np.sqrt(drops.shape[1])).any())


def _entries(runs: Path, held_out: bool) -> list[dict[str, Any]]:
    entries = read_index(runs / "faults")
    if not entries:
        raise InputError(f"{runs} has no runs. Make them with experiments.faults.training.")
    return [entry for entry in entries if (entry["seed"] in HELD_OUT) == held_out]


@torch.no_grad()
def _actor_returns(agent: LoadedAgent) -> Array:
    """Of the first episode in each of several CartPoles, acting as in training."""
    envs = gymnasium.make_vec("CartPole-v1", _ACTOR_EPISODES)
    seen, _ = envs.reset(seed=0)
    generator = torch.manual_seed(0)
    state, action = agent.rssm.initial(_ACTOR_EPISODES), torch.zeros(_ACTOR_EPISODES, 2)
    going, earned = np.ones(_ACTOR_EPISODES, bool), np.zeros(_ACTOR_EPISODES)
    first = torch.zeros(_ACTOR_EPISODES, dtype=torch.bool)  # the state starts out reset
    while going.any():
        embedding = agent.encode(torch.tensor(seen))
        state, _ = agent.rssm.observe(state, action, embedding, first, generator)
        policy = agent.policy(state.features)
        assert policy is not None
        chosen = policy.sample()
        action = torch.eye(2)[chosen]
        seen, rewards, terminal, truncated, _ = envs.step(chosen.numpy())
        earned += going * rewards
        going &= ~(terminal | truncated)
    return earned
