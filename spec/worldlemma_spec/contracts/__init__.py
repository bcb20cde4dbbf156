"""The contracts. Each module is named after the one that it defines, as `contract`."""

from __future__ import annotations

import pkgutil
from importlib import import_module

from worldlemma_spec.contract import Contract

__all__ = ["contract_names", "find_contract"]


def contract_names() -> list[str]:
    """The names that `check` accepts."""
    modules = pkgutil.iter_modules(__path__)
    return sorted(module.name for module in modules if not module.name.startswith("_"))


def find_contract(name: str) -> Contract:
    """The contract of that name; ValueError if there is none."""
    if name not in contract_names():
        raise ValueError(f"Unknown contract {name!r}. Use one of: {', '.join(contract_names())}.")
    contract: Contract = import_module(f"{__name__}.{name}").contract
    return contract
