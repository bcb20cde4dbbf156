"""Compiling the inner loops with numba, once per machine."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba

Function = TypeVar("Function", bound=Callable[..., Any])

# The loops allocate nothing, so they can do without numba's reference counting.
_OPTIONS = {"error_model": "numpy", "nogil": True, "_nrt": False}


def compiled(function: Function) -> Function:
    """Compile on first call, and keep the machine code for later processes.

    numba keeps it beside the source, or in the user's cache folder when the installation is
    read-only. It notices edits to one file only, so compiled functions that call each other
    must share a module.
    """
    try:
        return cast(Function, numba.njit(function, cache=True, **_OPTIONS))
    except RuntimeError:  # nowhere to write, so every process compiles afresh
        return cast(Function, numba.njit(function, **_OPTIONS))


def subroutine(function: Function) -> Function:
    """Compile a function that only compiled code calls. Its callers' cache holds it."""
    inner = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True, "forceinline": True}
    return cast(Function, numba.njit(function, **_OPTIONS, **inner))
