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
    frames: int
    """How many frames of its own replay each run is audited on."""
    floor_episodes: int
    """Episodes of a random policy in each environment."""


def _early_window(name: str, config: DreamerConfig, seeds: int) -> Arm:
    """Like the paper, calibrate from the first trained checkpoint. The last third is held out."""
    return Arm(name, config, seeds, (config.checkpoint_every, config.steps * 2 // 3))


def _controls(arm: Arm, seeds: int) -> tuple[Arm, ...]:
    """Appendix C.1 has a medium and a high penalty, and does not give their weights."""
    penalties = {
        "tc-medium": replace(arm.config, tc_weight=0.001),
        "tc-high": replace(arm.config, tc_weight=1.0),
        "tc-corrected": replace(arm.config, tc_weight=1.0, tc_form="corrected"),
    }
    return tuple(
        Arm(f"{arm.name}-{name}", config, seeds, arm.window, control_of=arm.name)
        for name, config in penalties.items()
    )


# At the preset's ratio Catch is solved inside the window, which leaves no later gap to predict.
_CATCH = _early_window("catch", replace(PRESETS["catch"], train_ratio=8.0), seeds=8)
_PAPER_WINDOW = (50_000, 500_000)
_PAPER_CRAFTER = Arm("crafter", PRESETS["crafter-paper"], 1, _PAPER_WINDOW)
_DEBUG = _early_window(
    "catch", replace(PRESETS["debug"], steps=1680, checkpoint_every=140, train_ratio=0.1), seeds=1
)

STUDIES = {
    "cpu": Study(
        arms=(
            _early_window("crafter", PRESETS["crafter"], seeds=1),
            _CATCH,
            _early_window("pong", PRESETS["pong"], seeds=1),
            *_controls(_CATCH, seeds=3),
        ),
        protocol="fast",
        frames=1024,
        floor_episodes=50,
    ),
    "paper": Study(
        arms=(
            _PAPER_CRAFTER,
            Arm("pong", PRESETS["pong-paper"], 1, _PAPER_WINDOW),
            *_controls(_PAPER_CRAFTER, seeds=1),
        ),
        protocol="paper",
        frames=5000,
        floor_episodes=100,
    ),
    "debug": Study(
        (_DEBUG, _controls(_DEBUG, seeds=1)[1]), protocol="fast", frames=16, floor_episodes=5
    ),
}
