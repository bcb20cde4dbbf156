"""Train dreamerv3-torch on CartPole, healthy and with faults set through its own settings.

    python -m experiments.faults.public CHECKOUT --out FOLDER

CHECKOUT is a copy of https://github.com/NM512/dreamerv3-torch at commit 6ef8646. Its files are
left as they are: this module gives it an environment, and lets it run without a GPU.
"""

from __future__ import annotations

import argparse
import contextlib
import importlib
import json
import shutil
import statistics
import sys
import time
import uuid
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import gymnasium
import numpy as np
import torch
import typer
import yaml

from worldlemma._core.errors import InputError
from worldlemma._core.storage import write_json
from worldlemma.cli._terminal import new_app, run_app

app = new_app("Train dreamerv3-torch on CartPole, healthy and with known faults.")

_CODER = {"mlp_keys": "state", "cnn_keys": "$^", "mlp_layers": 1, "mlp_units": 64}
# A model small enough to learn in a CPU-minute or two. The trainer does not save its settings,
# so those that its weights cannot show (activation, unimix, discount) keep their defaults.
# It trains until `eval_every` steps past `steps`, so to step 3,600.
SETTINGS: dict[str, Any] = {
    **{"device": "cpu", "compile": False, "video_pred_log": False, "eval_episode_num": 0},
    **{"task": "gym_CartPole-v1", "envs": 4, "action_repeat": 1},
    **{"steps": 2_300, "eval_every": 1_300, "log_every": 200, "prefill": 1_000, "pretrain": 100},
    **{"dyn_hidden": 64, "dyn_deter": 64, "dyn_stoch": 8, "dyn_discrete": 8, "units": 64},
    **{"batch_size": 16, "batch_length": 12, "train_ratio": 24, "imag_horizon": 10},
    **{"model_lr": 4e-3, "imag_gradient": "reinforce"},
    "encoder": _CODER,
    "decoder": _CODER,
    "actor": {"layers": 1, "dist": "onehot", "std": "none", "lr": 1e-3, "entropy": 1e-2},
    "critic": {"layers": 1, "lr": 3e-3},
    "reward_head": {"layers": 1},
    "cont_head": {"layers": 1},
}


@dataclass(frozen=True)
class Kind:
    """A change of settings, and the part that it was expected to break before any run was made."""

    changes: Mapping[str, Any]
    part: str | None
    seeds: int = 2


KINDS = {
    "healthy": Kind({}, None, seeds=3),
    "no-continuation-loss": Kind({"cont_head": {"loss_scale": 0.0}}, "continuation"),
    "huge-entropy": Kind({"actor": {"entropy": 100.0}}, "actor"),
    "heavy-kl": Kind({"rep_scale": 100.0, "kl_free": 0.0}, "latent"),
    "no-reward-loss": Kind({"reward_head": {"loss_scale": 0.0}}, "reward"),
}
_LAST_EPISODES = 10


class CartPole:
    """CartPole-v1 as the trainer wants an environment: dictionaries, and one-hot actions."""

    def __init__(self, seed: int) -> None:
        self._env = gymnasium.make("CartPole-v1")
        self._env.reset(seed=seed)
        self.observation_space = gymnasium.spaces.Dict({"state": self._env.observation_space})
        self.action_space = argparse.Namespace(shape=(2,), discrete=True)

    def reset(self) -> dict[str, Any]:
        self.id = f"{time.strftime('%Y%m%dT%H%M%S')}-{uuid.uuid4().hex}"  # names the episode's file
        return self._observation(self._env.reset()[0], first=True)

    def step(self, action: Mapping[str, Any]) -> tuple[dict[str, Any], float, bool, dict[str, Any]]:
        state, reward, fell, timed_out, _ = self._env.step(int(action["action"].argmax()))
        last = fell or timed_out
        info = {"discount": np.float32(not fell)}
        return self._observation(state, last=last, terminal=fell), float(reward), last, info

    @staticmethod
    def _observation(
        state: Any, *, first: bool = False, last: bool = False, terminal: bool = False
    ) -> dict[str, Any]:
        flags = {"is_first": first, "is_last": last, "is_terminal": terminal}
        # The trainer insists on an image, even where its encoder reads none.
        return {"state": state, "image": np.zeros((1, 1, 3), np.uint8), **flags}


def import_trainer(checkout: Path) -> Any:
    """The trainer's main module, ready for CartPole on a CPU."""
    if not (checkout / "dreamer.py").is_file():
        raise InputError(f"{checkout} has no dreamer.py. Give a checkout of dreamerv3-torch.")
    sys.path.insert(0, str(checkout))
    sys.modules.setdefault("gym", gymnasium)  # only its wrappers import gym, and none is used
    trainer: Any = importlib.import_module("dreamer")
    trainer.make_env = lambda config, _mode, index: CartPole(1000 * config.seed + index)
    build = importlib.import_module("networks").MLP.__init__  # its callers leave device="cuda"
    build.__defaults__ = tuple("cpu" if value == "cuda" else value for value in build.__defaults__)
    return trainer


def configure(checkout: Path, *changes: Mapping[str, Any]) -> argparse.Namespace:
    """The trainer's defaults, with each of `changes` in turn."""
    text = (checkout / "configs.yaml").read_text()
    config = _with_numbers(yaml.safe_load(text)["defaults"])
    for change in changes:
        for name, value in change.items():
            config[name] = config[name] | value if isinstance(value, dict) else value
    return argparse.Namespace(**config)


def _with_numbers(value: Any) -> Any:
    """PyYAML reads 1e-3 as text."""
    if isinstance(value, dict):
        return {name: _with_numbers(item) for name, item in value.items()}
    with contextlib.suppress(ValueError):
        return float(value) if isinstance(value, str) else value
    return value


def train(checkout: Path, folder: Path, *changes: Mapping[str, Any]) -> float:
    """Make one run from the start, and give the mean return of its last episodes."""
    trainer = import_trainer(checkout)
    shutil.rmtree(folder, ignore_errors=True)  # the trainer would resume an interrupted run
    torch.distributions.Distribution.set_default_validate_args(False)  # only for speed
    torch.set_flush_denormal(True)
    with contextlib.redirect_stdout(None), warnings.catch_warnings(action="ignore"):
        trainer.main(configure(checkout, SETTINGS, *changes, {"logdir": folder}))
    rows = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    returns = [row["train_return"] for row in rows if "train_return" in row]
    return float(statistics.fmean(returns[-_LAST_EPISODES:]))


@app.command()
def run(
    checkout: Annotated[Path, typer.Argument(help="The folder of dreamerv3-torch's code.")],
    out: Annotated[Path, typer.Option(help="For the runs, and index.json, which lists them.")],
) -> None:
    """Make the runs that index.json does not list yet."""
    index = out / "index.json"
    rows = json.loads(index.read_text()) if index.exists() else []
    for seed in range(max(kind.seeds for kind in KINDS.values())):
        for name, kind in KINDS.items():
            folder = out / f"{name}-{seed}"
            if seed >= kind.seeds or any(row["folder"] == folder.name for row in rows):
                continue
            final = train(checkout, folder, kind.changes, {"seed": seed})
            row = {"folder": folder.name, "kind": name, "seed": seed, "part": kind.part}
            rows.append(row | {"changes": kind.changes, "final_return": final})
            write_json(index, rows)
            print(f"{folder.name}: final return {final:.1f}", flush=True)


if __name__ == "__main__":
    run_app(app, "python -m experiments.faults.public")
