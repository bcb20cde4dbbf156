"""What the trainers share: the run folder, its stored state, and `key=value` overrides."""

from worldlemma.training.folder import RETURN_KEY, RunFolder
from worldlemma.training.overrides import apply_overrides, config_from_json
from worldlemma.training.tensors import read_checkpoint

__all__ = ["RETURN_KEY", "RunFolder", "apply_overrides", "config_from_json", "read_checkpoint"]
