"""SAC's return on Pendulum-P at noise 0.1, with and without distractors."""

from __future__ import annotations

from dataclasses import asdict
from pathlib import Path
from typing import Any

from worldlemma import agents
from worldlemma.agents.causal import CausalFrontEnd

TASK, STEPS = "Pendulum-P", 16_000
_APPENDED = ("distractors.slow=8", "distractors.periodic=8")
_MIXED = (*_APPENDED, "distractors.mixed=true")

ARMS = {
    "plain": (),
    "true-state": ("task=Pendulum", "method=raw", "noise=0"),
    "appended": _APPENDED,
    "mixed": _MIXED,
    "appended-no-bisimulation": (*_APPENDED, "method=no-bisimulation"),
    "appended-memory": (*_APPENDED, "method=memory"),
    "appended-metric": (*_APPENDED, "filter.drop_distractors=false", "filter.metric_loss=true"),
}
"""What each arm passes to `worldlemma train --set`."""


def configuration(arm: str, seed: int) -> agents.TrainConfig:
    """The seed also chooses the distractors' periods and rotation."""
    overrides = [*ARMS[arm], *[f"distractors.seed={seed}"] * (_APPENDED[0] in ARMS[arm])]
    return agents.configure(TASK, steps=STEPS, seed=seed, overrides=overrides)


def measure(arm: str, seed: int, folder: Path) -> dict[str, Any]:
    """Train in `folder`, or continue there."""
    result = agents.train(configuration(arm, seed), folder, device="cpu")
    front_end = agents.load_policy(folder).front_end
    return {
        "steps": result.steps,
        "returns": [round(each, 1) for each in result.returns],
        "sources": len(front_end.filter.relevance().basis)
        if isinstance(front_end, CausalFrontEnd)
        else front_end.feature_dim,
        "cpu_seconds": round(result.cpu_seconds),
        "config": asdict(result.config),
    }
