"""SAC behind CSR-ADM, its ablations and its baselines, on noisy control tasks."""

from worldlemma.agents.checkpoints import load_policy
from worldlemma.agents.methods import METHODS
from worldlemma.agents.presets import PRESETS, configure
from worldlemma.agents.results import Evaluation, TrainResult, read_result
from worldlemma.agents.settings import (
    DBCSettings,
    DMBPSettings,
    FilterSettings,
    RecurrentSettings,
    SACSettings,
    TrainConfig,
)
from worldlemma.agents.training import train

__all__ = [
    "METHODS",
    "PRESETS",
    "DBCSettings",
    "DMBPSettings",
    "Evaluation",
    "FilterSettings",
    "RecurrentSettings",
    "SACSettings",
    "TrainConfig",
    "TrainResult",
    "configure",
    "load_policy",
    "read_result",
    "train",
]
