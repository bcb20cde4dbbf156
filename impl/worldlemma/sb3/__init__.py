"""worldlemma for Stable-Baselines3. Needs the `sb3` extra."""

from typing import TYPE_CHECKING

from worldlemma._core.errors import import_extra

if not TYPE_CHECKING:
    import_extra("stable_baselines3", extra="sb3")  # for its message

from worldlemma.sb3.causal_state import VecCausalState, load
from worldlemma.sb3.monitoring import AuditCallback

__all__ = ["AuditCallback", "VecCausalState", "load"]
