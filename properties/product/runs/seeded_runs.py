"""Run folders of r2dreamer and TD-MPC2, rebuilt from what their own code gave the probe.

As a program, it compares the folders that properties/golden/trainers/probe_seeded.py saved.
"""

import json
import sys
from functools import cache
from pathlib import Path

import torch
import yaml

from properties.golden.trainers import seeded
from properties.product.runs import reference
from worldlemma import open_run

LAYOUTS = ("r2dreamer", "tdmpc2", "tdmpc2-2023")


@cache
def golden():
    """Each agent, by LAYOUT.CASE."""
    files = {name: Path(seeded.__file__).with_name(f"{name}.json") for name in LAYOUTS}
    return {
        f"{layout}.{name}": case
        for layout, path in files.items()
        for name, case in json.loads(path.read_text()).items()
    }


def state_of(name):
    case = golden()[name]
    state = {key: seeded.weight(key, shape) for key, shape in case["shapes"].items()}
    return {key: torch.tensor(x) for key, x in (state | case.get("scalars", {})).items()}


def write_settings(path, settings):
    """From dotted names."""
    nested = {}
    for name, value in settings.items():
        *sections, last = name.split(".")
        inner = nested
        for section in sections:
            inner = inner.setdefault(section, {})
        inner[last] = value
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(yaml.safe_dump(nested))


def save(path, name, state=None, updates=None):
    """A checkpoint, as the trainer of the agent `name` lays it out."""
    state = state or state_of(name)
    path.parent.mkdir(parents=True, exist_ok=True)
    if not name.startswith("r2dreamer"):
        return torch.save({"model": state}, path)
    frozen = {f"_frozen_{key}": weight for key, weight in state.items()}
    optimisers = {} if updates is None else {"_optimizer": {"state": {0: {"step": updates}}}}
    return torch.save({"agent_state_dict": state | frozen, "optims_state_dict": optimisers}, path)


def write(folder, name, settings=(), **options):
    write_settings(folder / ".hydra/config.yaml", golden()[name]["settings"] | dict(settings))
    weights = "latest.pt" if name.startswith("r2dreamer") else "models/final.pt"
    save(folder / weights, name, **options)
    return folder


def deviations(folder, name, **assume):
    """The largest difference from the trainer for each output, relative where it exceeds 1."""
    case = golden()[name]
    model = open_run(folder, assume=case.get("assume", {}) | assume).checkpoints[-1].load()
    compare = _of_r2dreamer if name.startswith("r2dreamer") else _of_tdmpc2
    found = compare(model, case["outputs"])
    assert found.keys() == case["outputs"].keys() - {"stoch"}
    return found


def _of_r2dreamer(model, outputs):
    a = model.architecture
    given = {"is_first": seeded.IS_FIRST, "prev_action": seeded.vectors("action", a.actions)}
    given |= {"image": seeded.frames("image", a.image)} if a.image else {}
    given |= {"vector": seeded.vectors("vector", a.vector)} if a.vector else {}
    return reference.deviations(model, outputs | given)


def tdmpc2_inputs(model):
    """Observations (T, ...) as `encode` takes them, and the action (T, A) taken after each."""
    shape = model.traits.interface.observation
    given = seeded.frames("image", shape) / 255 if shape[1:] else seeded.vectors("vector", *shape)
    actions = torch.tensor(seeded.vectors("action", 2)).tanh()
    return torch.tensor(given).movedim(-1, 1).float(), actions


def _of_tdmpc2(model, outputs):
    inputs, actions = tdmpc2_inputs(model)
    state, _ = model.observe(None, 0 * actions, inputs)
    imagined, policy = model.imagine(state, actions), model.policy(state)
    going_on = model.predict_continuation(state)
    assert (going_on is None) == ("termination" not in outputs)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        drawn = policy.sample()
    found = {
        "latent": model.encode(inputs),
        "imagined": imagined[:, :-1],
        "reward": model.predict_reward(imagined),
        "value": model.value(state),
        "median_action": policy.normal.loc.tanh(),
        "log_deviation": policy.normal.scale.log(),
        "drawn_action": drawn,
        "termination": None if going_on is None else 1 - going_on,
    }
    return reference.compared(found, outputs)


if __name__ == "__main__":
    for path in map(Path, sys.argv[1:]):
        worst = deviations(path, path.name)
        print(path.name, *(f"{key} {worst[key]:.0e}" for key in sorted(worst)), sep=", ")
