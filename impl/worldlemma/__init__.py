"""Audit world models, and learn denoised causal states.

Names load on first use, so importing the package does not import torch.
"""

from importlib import import_module
from typing import Any

__version__ = "0.1.0"

_HOMES = {
    "InputError": "_errors",
    "open_run": "runs",
    "audit_encoder": "audit.encoder",
    "audit_run": "auditing",
    "calibrate": "audit.calibration",
    "bisimulation_metric": "bisimulation",
    "Denoiser": "csr",
    "CausalStateFilter": "csr",
    "CausalStateWrapper": "csr",
    "VectorCausalStateWrapper": "csr",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
