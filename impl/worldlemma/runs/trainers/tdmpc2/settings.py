"""What TD-MPC2's weights do not show: where its settings lie, and what it derives from its task."""

from __future__ import annotations

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from worldlemma._core.errors import InputError
from worldlemma.runs.settings import Settings
from worldlemma.runs.trainer import stamp

_CONTROL = "acrobot|cartpole|cheetah|cup|dog|finger|fish|hopper|humanoid|manipulator|pendulum"
_CONTROL += "|pointmass|quadruped|reacher|stacker|swimmer|walker"
_SUITES = (
    # A pattern for its tasks, their actions in an episode, the action repeat, the highest discount.
    (rf"({_CONTROL})-[a-z0-9-]+", 500, 2, None),
    (r"mw-.+|(lift|pick|stack)-cube|pick-ycb|turn-faucet", 100, 2, None),
    (r"myo-.+", 100, 1, None),
    (r"mujoco-.+", 1000, 1, 0.99),
    (r"bipedal-walker", 1600, 1, 0.99),
    (r"lunarlander-continuous", 500, 1, 0.99),
)
_LAUNCHES = ("outputs/*/*/.hydra/config.yaml", "multirun/*/*/*/.hydra/config.yaml")


def find_config(folder: Path, checkpoints: Sequence[Path], notes: list[str]) -> Settings:
    """The settings of the last launch that began before the newest checkpoint was written.

    W&B keeps them in the folder. Hydra keeps them beside `logs`, among those of every other run.
    """
    inside = sorted(folder.glob("wandb/run-*/files/config.yaml"))
    inside += folder.glob(".hydra/config.yaml")
    written = max((stamp(path)[0] for path in checkpoints), default=2**63)
    paths = inside[::-1] or _launches(folder)
    for path in sorted(paths, key=lambda path: stamp(path)[0] > written):
        with suppress(InputError):
            config = Settings.read(path)
            if "simnorm_dim.value" in config:
                config = config.each("value")
            if "simnorm_dim" in config and (inside or _trained_into(folder, config, path)):
                notes.append(f"The settings are read from {path}.")
                return config
    return Settings({}, "TD-MPC2's settings")


def _launches(folder: Path) -> list[Path]:
    """Newest first. Hydra names their folders by the date and the time."""
    if len(folder.parents) < 4 or folder.parents[2].name != "logs":
        return []
    root = folder.parents[3]
    found = (path for pattern in _LAUNCHES for path in root.glob(pattern))
    return sorted(found, key=lambda path: path.relative_to(root).parts[1:], reverse=True)


def _trained_into(folder: Path, config: Settings, path: Path) -> bool:
    """evaluate.py leaves its settings in the same place."""
    names = tuple(str(config.get(name, object, "")) for name in ("task", "seed", "exp_name"))
    return names == folder.parts[-3:] and not (path.parents[1] / "evaluate.log").exists()


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """How a model's outputs are read, and how it was played."""

    simplex: int
    """The entries in each group of the latent."""
    bins: tuple[float, float]
    """The lowest and the highest bin, in symlog space."""
    log_deviations: tuple[float, float]
    """The range of the policy's, for the checkpoints that do not hold it."""
    discount: float | None
    episode_length: int | None
    action_repeat: int | None
    plans: bool
    notes: tuple[str, ...]

    @classmethod
    def of(cls, task: str | None, config: Settings, assumed: Settings) -> Recipe:
        """What the user supplies comes before the run's own settings, and those before defaults."""

        def source(name: str) -> Settings:
            return assumed if name in assumed else config

        suite = next((s[1:] for s in _SUITES if re.fullmatch(s[0], task or "")), None)
        length, repeat, highest = suite or (_registered_length(task), 0, None)
        if config.get("episode_length", object, "???") != "???":  # Hydra's is yet to be filled in
            length = config.count("episode_length", most=2**62)
        length = assumed.count("episode_length", length, most=2**62)
        discount = _discount(length, config, highest) if length else None
        if "discount" in assumed and not 0 <= (discount := assumed.get("discount", float)) <= 1:
            raise assumed.refuse("discount", "It should lie between 0 and 1.")
        defaults = {"simnorm_dim": 8, "vmin": -10, "vmax": 10}
        left = [f"{name}={value}" for name, value in defaults.items() if name not in source(name)]
        notes = []
        if left:
            notes.append(
                f"The run's settings were not found, so TD-MPC2's defaults are assumed: "
                f"{', '.join(left)}. Supply any that the run changed."
            )
        if discount is None:
            notes.append(
                "TD-MPC2 derives its discount from the length of an episode, which the run does "
                "not show. Supply episode_length or discount to have the critic judged."
            )
        low, high = (source(name).get(name, float, defaults[name]) for name in ("vmin", "vmax"))
        return cls(
            simplex=source("simnorm_dim").count("simnorm_dim", defaults["simnorm_dim"], most=2**20),
            bins=(low, high),
            log_deviations=(
                config.get("log_std_min", float, -10),
                config.get("log_std_max", float, 2),
            ),
            discount=discount,
            episode_length=length or None,
            action_repeat=assumed.count("action_repeat", repeat, most=10**6) or None,
            plans=config.get("mpc", bool, True),
            notes=tuple(notes),
        )


def _discount(length: int, config: Settings, highest: float | None) -> float:
    """1 − discount_denom / length, within the configured range."""
    lowest = config.get("discount_min", float, 0.95)
    highest = highest or config.get("discount_max", float, 0.995)
    return min(max(1 - config.get("discount_denom", float, 5) / length, lowest), highest)


def _registered_length(task: str | None) -> int:
    """The time limit of a task that is named as Gymnasium's own are, and otherwise 0."""
    import gymnasium

    spec = gymnasium.registry.get(task or "")
    return (spec.max_episode_steps or 0) if spec else 0
