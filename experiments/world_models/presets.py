"""Which runs the study trains, and how it audits them."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Literal

from worldlemma.dreamer.config import PRESETS, DreamerConfig


@dataclass(frozen=True)
class Arm:
    """One configuration, trained from each of the seeds 0, 1, ..."""

    name: str
    config: DreamerConfig
    seeds: int
    window: tuple[int, int]
    """The first and last step to calibrate on. Later checkpoints are held out."""
    control_of: str | None = None
    """The arm that this one repeats with a TC penalty."""

    def runs(self) -> dict[str, DreamerConfig]:
        """Each run's configuration, by the name of its folder."""
        return {f"{self.name}-{n}": replace(self.config, seed=n) for n in range(self.seeds)}


@dataclass(frozen=True)
class Study:
    """All the runs of a preset."""

    arms: tuple[Arm, ...]
    protocol: Literal["fast", "paper"]
    floor_episodes: int
    """Episodes of a random policy in each environment."""


def _first_half(name: str, config: DreamerConfig, seeds: int) -> Arm:
    """Like the paper, calibrate from the first trained checkpoint on."""
    return Arm(name, config, seeds, (config.checkpoint_every, config.steps // 2))


def _controls(arm: Arm, seeds: int) -> tuple[Arm, ...]:
    """Appendix C.1 has a medium and a high penalty, and does not give their weights."""
    penalties = {
        "tc-medium": replace(arm.config, tc_weight=0.03),
        "tc-high": replace(arm.config, tc_weight=1.0),
        "tc-corrected": replace(arm.config, tc_weight=1.0, tc_form="corrected"),
    }
    return tuple(
        Arm(f"{arm.name}-{name}", config, seeds, arm.window, control_of=arm.name)
        for name, config in penalties.items()
    )


# At the preset's ratio Catch is solved inside the window, which leaves no later gap to predict.
_CATCH = _first_half("catch", replace(PRESETS["catch"], train_ratio=8.0), seeds=8)
_PAPER_WINDOW = (50_000, 500_000)
_PAPER_CRAFTER = Arm("crafter", PRESETS["crafter-paper"], 1, _PAPER_WINDOW)
_DEBUG = _first_half("catch", replace(PRESETS["debug"], steps=1120, checkpoint_every=140), seeds=2)

STUDIES = {
    "cpu": Study(
        arms=(
            _first_half("crafter", PRESETS["crafter"], seeds=1),
            _CATCH,
            _first_half("pong", PRESETS["pong"], seeds=1),
            *_controls(_CATCH, seeds=3),
        ),
        protocol="fast",
        floor_episodes=100,
    ),
    "paper": Study(
        arms=(
            _PAPER_CRAFTER,
            Arm("pong", PRESETS["pong-paper"], 1, _PAPER_WINDOW),
            *_controls(_PAPER_CRAFTER, seeds=1),
        ),
        protocol="paper",
        floor_episodes=100,
    ),
    "debug": Study((_DEBUG, _controls(_DEBUG, seeds=1)[1]), protocol="fast", floor_episodes=5),
}
