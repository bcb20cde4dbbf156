"""Ask a public trainer's own code what its agents compute, for the loaders to be compared with.

    python properties/golden/trainers/probe_jax.py dreamerv3 CHECKOUT RUNS --tiny OUT
    python properties/golden/trainers/probe_torch.py sheeprl CHECKOUT RUNS --tiny OUT
    python -m properties.product.runs.reference OUT/*

Run a probe where the trainer's packages are installed; it does not import worldlemma. For each
of the layout's runs in RUNS it writes NAME.json beside this file: the outputs of the heads, and
one imagined step, at some of the states in the run's reference.npz. With --tiny it also builds
small agents with other observations, actions and settings, gives every weight a random value, and
saves each as a run folder with a reference.npz of its own. The last command compares those.

    danijar/dreamerv3        8fa35f8 (2023), 251910d (2024), e3f0224; jax 0.4.33, tfp 0.24
    NM512/dreamerv3-torch    6ef8646
    Eclectic-Sheep/sheeprl   33b6366; lightning 2.5
"""

import argparse
import json
import sys
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

ROWS = [1, 4, 8]
"""The rows of a run's reference.npz at which its agent is probed."""
DRAWS = 20_000
IS_FIRST = np.array([True, False, False, True, False, False])


@dataclass(frozen=True)
class Space:
    """Frames if it has three axes, integers if it has `classes`, and otherwise floats."""

    shape: tuple = ()
    classes: int = 0

    def draw(self, random):
        shape = (len(IS_FIRST), *self.shape)
        if len(self.shape) == 3:
            return random.integers(256, size=shape, dtype=np.uint8)
        if self.classes:
            return random.integers(self.classes, size=shape, dtype=np.int32)
        return 2 * random.normal(size=shape).astype(np.float32)

    def coded(self, values):
        """(T, ·) floats, with integers made one-hot."""
        values = np.eye(self.classes, dtype=np.float32)[values] if self.classes else values
        return values.reshape(len(values), -1)


@dataclass(frozen=True)
class Case:
    """An environment, and changes to the trainer's settings."""

    observations: dict
    actions: dict
    changes: dict = field(default_factory=dict)
    assume: dict = field(default_factory=dict)
    """What a user would have to tell worldlemma."""


CRAFTER = Case({"image": Space((64, 64, 3))}, {"action": Space((), 17)})


def randomised(name, weight, random):
    """Nothing is left at zero or one. A head over bins is kept from the extreme ones."""
    weight = weight + 0.2 * random.normal(size=weight.shape)
    if name.endswith("bias") and weight.shape in ((255,), (256,)):
        weight[:255] -= 2 * np.abs(np.linspace(-20, 20, 255) - 1)
    return weight.astype(np.float32)


def joined(parts):
    """The outputs for each part of an action, side by side under their names."""
    names = {name for part in parts for name in part}
    rows = {name: [np.asarray(part[name]) for part in parts if name in part] for name in names}
    return {name: np.hstack([x.reshape(len(x), -1) for x in rows[name]]) for name in names}


def main(layouts):
    """`layouts` gives for each name its probe's class, its runs' names and its tiny cases."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("layout", choices=layouts)
    parser.add_argument("checkout", type=Path)
    parser.add_argument("runs", type=Path)
    parser.add_argument("--tiny", type=Path)
    arguments = parser.parse_args()
    sys.path.insert(0, str(arguments.checkout))
    probe, runs, cases = layouts[arguments.layout]
    for name in runs:
        reference = np.load(arguments.runs / name / "reference.npz")
        agent = probe(arguments.checkout, arguments.runs / name)
        agent.load(arguments.runs / name / str(reference["checkpoint"]))
        deter, stoch, action = (reference[key][ROWS] for key in ("deter", "stoch", "prev_action"))
        found = agent.read(deter, stoch, {"action": action.astype(np.int32)})
        short = {
            key: np.char.mod("%.7g", found[key]).astype(float).tolist() for key in sorted(found)
        }
        Path(__file__).with_name(f"{name}.json").write_text(
            json.dumps({"rows": ROWS} | short) + "\n"
        )
    for name, case in cases.items() if arguments.tiny else ():
        agent = probe(arguments.checkout, arguments.runs / runs[0], case)
        _save_tiny(agent, case, arguments.tiny / f"{arguments.layout}-{name}")


def _save_tiny(agent, case, folder):
    random = np.random.default_rng(0)
    seen = {key: space.draw(random) for key, space in case.observations.items()}
    seen |= {"reward": Space().draw(random), "is_first": IS_FIRST}
    seen |= {"is_last": np.roll(IS_FIRST, -1), "is_terminal": np.roll(IS_FIRST, -1)}
    actions = {key: space.draw(random) for key, space in case.actions.items()}
    found = agent.randomise_and_observe(seen, actions, random)
    found |= agent.read(found["deter"], found["stoch"], actions)
    found["action"] = np.hstack([case.actions[key].coded(actions[key]) for key in sorted(actions)])
    folder.mkdir(parents=True, exist_ok=True)
    agent.save(folder, seen, actions)
    np.savez(folder / "reference.npz", **found, assume=json.dumps(case.assume))
