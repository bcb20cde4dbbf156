"""Choosing the device to compute on."""

from __future__ import annotations

import torch

from worldlemma._core.errors import InputError


def resolve_device(name: str | torch.device | None) -> torch.device:
    """The named device; with no name, CUDA when present and otherwise the CPU."""
    if name is None:
        name = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        device = torch.device(name)
    except RuntimeError:
        device = None
    if device is None or device.type not in ("cpu", "cuda"):
        raise InputError(f"Unknown device {name!r}. Use cpu, cuda or cuda:N.")
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        count = torch.cuda.device_count()
        raise InputError(f"Device {name} is not there: torch sees {count} CUDA devices. Use cpu.")
    if device.type == "cuda" and device.index is None:
        return torch.device("cuda", torch.cuda.current_device())  # as tensors name it
    return device
