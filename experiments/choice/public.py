"""Reading a copy of nsmoly/LunarLander_RSSM: its checkpoints, its episodes and its returns."""

from __future__ import annotations

import re
from pathlib import Path

import numpy as np

from experiments.choice.decision import PUBLIC_EPISODES
from experiments.choice.experience import Array, Episode, as_rows, save_rows
from experiments.choice.lander import ACTIONS
from experiments.choice.pools import Pool, lander_checkpoints, starts
from worldlemma._core.errors import InputError
from worldlemma.runs import load_frames
from worldlemma.tables import write_table

CHECKPOINTS, EPISODES, LOG = (
    "wm_checkpoints",
    "lunarlander_val_dataset.npz",
    "logs/mpc_eval_logs.txt",
)


def public_pool(repository: Path, out: Path) -> Pool:
    """The run. It also writes episodes.npz and returns.csv in `out`, for `worldlemma audit`."""
    for name in (CHECKPOINTS, EPISODES, LOG):
        if not (repository / name).exists():
            raise InputError(
                f"{repository} has no {name}. Give a clone of nsmoly/LunarLander_RSSM."
            )
    checkpoints = lander_checkpoints(repository / CHECKPOINTS, "world_model_*_epoch_*.pt")
    logged = read_returns(repository / LOG)
    for checkpoint in checkpoints:
        if (count := len(logged.get(checkpoint.step, ()))) != PUBLIC_EPISODES:
            raise InputError(
                f"{repository / LOG} has {count} returns for epoch {checkpoint.step}, not "
                f"{PUBLIC_EPISODES}. Restore the file."
            )
    returns = np.array([logged[checkpoint.step] for checkpoint in checkpoints])
    rows = [(checkpoint.step, x) for checkpoint in checkpoints for x in logged[checkpoint.step]]
    write_table(out / "returns.csv", ("step", "return"), rows)
    save_rows(out / "episodes.npz", as_rows(read_episodes(repository / EPISODES), ACTIONS))
    clips = starts(load_frames(out / "episodes.npz"))
    return Pool("LunarLander_RSSM", "public", checkpoints, returns, clips)


def read_returns(log: Path) -> dict[int, list[float]]:
    """The planner's returns at each epoch, in the order of their seeds."""
    _, *parts = re.split(r"\] Epoch (\d+) -- ", log.read_text("utf-8"))
    return {
        int(epoch): [float(x) for x in re.findall(r"\[Episode \d+\] return=([-+.\d]+)", text)]
        for epoch, text in zip(parts[::2], parts[1::2], strict=True)
    }


def read_episodes(path: Path) -> list[Episode]:
    """From rows of (observation, action, reward, next observation, done)."""
    with np.load(path) as file:
        data: dict[str, Array] = dict(file)
    order = np.lexsort((data["step_index"], data["ep_index"]))
    return [
        Episode(
            np.vstack([data["obs"][rows], data["next_obs"][rows[-1]]]),
            data["actions"][rows],
            data["rewards"][rows],
            bool(data["dones"][rows[-1]]),
        )
        for rows in np.split(order, np.flatnonzero(np.diff(data["ep_index"][order])) + 1)
    ]
