"""What a dreamerv3-torch checkpoint shows of its run, without a model being built."""

from __future__ import annotations

from typing import Any

import numpy as np

from worldlemma._core.errors import InputError
from worldlemma._core.json_lines import is_number
from worldlemma.runs.formats.arrays import StoredArray
from worldlemma.runs.formats.checkpoint_file import CheckpointFile
from worldlemma.runs.trainer import optimiser_steps

_OPTIMISERS = {"model_lr": "_model_opt", "actor.lr": "_actor_opt", "critic.lr": "_value_opt"}


def world_model(file: CheckpointFile) -> dict[str, StoredArray]:
    """The world model's weights, from a whole checkpoint or from the agent's state alone."""
    stored = file.module_state(file.section("agent_state_dict") or file.contents)
    return {n.removeprefix("_wm."): a for n, a in stored.items() if n.startswith("_wm.")}


def parameters(file: CheckpointFile) -> dict[str, StoredArray]:
    if weights := world_model(file):
        return weights
    raise InputError(f"{file.path} holds no dreamerv3-torch world model. Move it elsewhere.")


def _optimiser(file: CheckpointFile, label: str = "_model_opt") -> dict[str, Any]:
    """The saved state of one optimiser; empty if there is none."""
    optimisers = file.section("optims_state_dict")
    for name, state in optimisers.items() if isinstance(optimisers, dict) else ():
        if label in str(name) and "_expl" not in str(name) and isinstance(state, dict):
            return state
    return {}


def updates(file: CheckpointFile) -> int | None:
    return optimiser_steps(file, _optimiser(file))


def learning_rates(file: CheckpointFile) -> dict[str, float]:
    groups = {name: _optimiser(file, key).get("param_groups") for name, key in _OPTIMISERS.items()}
    rates = {name: group[0]["lr"] for name, group in groups.items() if group}
    return {name: rate for name, rate in rates.items() if is_number(rate)}


def latent_size(file: CheckpointFile) -> int:
    (size,) = parameters(file)["dynamics._obs_stat_layer.bias"].shape
    return max(size, 1)


def is_gaussian(file: CheckpointFile) -> bool:
    """Whether the posterior gives a mean and a spread for each entry of the latent."""
    stored = parameters(file)
    deter = stored["dynamics._cell.layers.GRU_linear.weight"].shape[0] // 3
    features = stored["heads.reward.layers.Reward_linear0.weight"].shape[1]
    return latent_size(file) == 2 * (features - deter)


def classes_from_momentum(file: CheckpointFile) -> int:
    """Read the grouping off Adam's momentum.

    A softmax ignores a shift of its logits, so their bias's gradient sums to zero over each
    group, and so does the running mean of that gradient. No smaller group has that property.
    """
    size = latent_size(file)
    stored = (file.array(entry.get("exp_avg")) for entry in _optimiser(file)["state"].values())
    momenta = [array.read() for array in stored if array and array.shape == (size,)]
    for classes in (n for n in range(2, min(size, 4096) + 1) if size % n == 0):
        for momentum in momenta:
            sums = np.abs(momentum.reshape(-1, classes).sum(1)).sum()
            # Unrelated entries leave about 1 / sqrt(classes); float16 rounding leaves 1e-3.
            if classes < size and sums < 0.01 * np.abs(momentum).sum():
                return classes
    raise ValueError("its optimiser does not show the latent's groups")
