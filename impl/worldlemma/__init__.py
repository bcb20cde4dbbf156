"""Audit world models, and learn denoised causal states.

Names load on first use, so importing the package does not import torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING

__version__ = "0.1.0"

_HOMES = {
    "CausalStateFilter": "csr",
    "CausalStateWrapper": "csr",
    "Denoiser": "csr",
    "InputError": "_core.errors",
    "Measurements": "audit.standalone",
    "Monitor": "audit.monitor",
    "VectorCausalStateWrapper": "csr",
    "audit_encoder": "audit.standalone",
    "audit_run": "audit.runs",
    "bisimulation_metric": "bisimulation",
    "calibrate": "audit.calibration",
    "compare_runs": "audit.runs",
    "open_run": "runs",
}

__all__ = [
    "CausalStateFilter",
    "CausalStateWrapper",
    "Denoiser",
    "InputError",
    "Measurements",
    "Monitor",
    "VectorCausalStateWrapper",
    "audit_encoder",
    "audit_run",
    "bisimulation_metric",
    "calibrate",
    "compare_runs",
    "open_run",
]

if TYPE_CHECKING:
    from worldlemma._core.errors import InputError
    from worldlemma.audit.calibration import calibrate
    from worldlemma.audit.monitor import Monitor
    from worldlemma.audit.runs import audit_run, compare_runs
    from worldlemma.audit.standalone import Measurements, audit_encoder
    from worldlemma.bisimulation import bisimulation_metric
    from worldlemma.csr import (
        CausalStateFilter,
        CausalStateWrapper,
        Denoiser,
        VectorCausalStateWrapper,
    )
    from worldlemma.runs import open_run
else:

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]
