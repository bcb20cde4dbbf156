"""Compiling the inner loops with numba, once per machine."""

from __future__ import annotations

import hashlib
import pickle
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar, cast

import numba
from numba.core import caching, serialize

Function = TypeVar("Function", bound=Callable[..., Any])

# The loops allocate nothing, so they can do without numba's reference counting.
_OPTIONS = {"error_model": "numpy", "nogil": True, "_nrt": False}


class _Checksummed(caching.CompileResultCacheImpl):  # type: ignore[misc]
    """Damaged machine code would unpickle without complaint, and then be run."""

    def reduce(self, result: Any) -> tuple[bytes, bytes]:
        content = serialize.dumps(super().reduce(result))
        return hashlib.sha256(content).digest(), content

    def rebuild(self, context: Any, payload: tuple[bytes, bytes]) -> Any:
        digest, content = payload
        if hashlib.sha256(content).digest() != digest:
            raise ValueError("damaged")
        return super().rebuild(context, pickle.loads(content))


class _Cache(caching.FunctionCache):  # type: ignore[misc]
    """A cache that is damaged, or cannot be written, costs only the time to compile."""

    _impl_class = _Checksummed

    def load_overload(self, signature: Any, context: Any) -> Any:
        try:
            return super().load_overload(signature, context)
        except Exception:  # unpickling torn bytes can raise anything
            with suppress(OSError):
                self.flush()
            return None

    def save_overload(self, signature: Any, result: Any) -> None:
        with suppress(Exception):  # the disk is full, or the torn index could not be replaced
            super().save_overload(signature, result)


def compiled(function: Function) -> Function:
    """Compile on first call, and keep the machine code for later processes.

    numba keeps it beside the source, or in the user's cache folder when the installation is
    read-only. It notices edits to one file only, so compiled functions that call each other
    must share a module.
    """
    return _cached(function, numba.njit(function, **_OPTIONS))


def vectorised(function: Function) -> Function:
    """As `compiled`, but sums may be reordered, so that they run several terms at a time.

    NaN and infinity keep their meaning, and the order is the same in every call.
    """
    return _cached(function, numba.njit(function, **_OPTIONS, fastmath={"reassoc", "contract"}))


def _cached(function: Function, dispatcher: Any) -> Function:
    with suppress(RuntimeError):  # nowhere to write, so every process compiles afresh
        dispatcher._cache = _Cache(function)  # as cache=True would, with numba's own class
    return cast(Function, dispatcher)


def subroutine(function: Function) -> Function:
    """Compile a function that only compiled code calls. Its callers' cache holds it."""
    inner = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True, "forceinline": True}
    return cast(Function, numba.njit(function, **_OPTIONS, **inner))
