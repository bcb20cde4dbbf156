"""Making the environment that a user names."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import PurePath
from typing import Any

import gymnasium

from worldlemma._core.errors import InputError
from worldlemma.audit.cache import digest, file_digest
from worldlemma.audit.custom import import_function
from worldlemma.envs.tasks import CONTROL_TASKS, PIXEL_TASKS

Env = gymnasium.Env[Any, Any]

_OWN = {name.lower(): f"worldlemma/{name}-v0" for name in (*CONTROL_TASKS, *PIXEL_TASKS)}
_REGISTERED_BY = {"ALE/": "ale_py", "dm_control/": "shimmy"}
_FIXED = (str, int, float, tuple, PurePath)


@dataclass(frozen=True)
class Environment:
    """A way to make one environment as often as needed."""

    name: str
    identity: str
    """Changes with its name, its options, or the code that the user gave."""
    _make: Callable[[], object]

    @classmethod
    def of(cls, given: str | Callable[..., Env], options: Mapping[str, Any]) -> Environment:
        """From a Gymnasium id, a task of worldlemma's, FILE.py:FUNCTION or a function."""
        code: object = None
        if callable(given):
            name, make = getattr(given, "__name__", "the given environment"), given
            code = _described(given)
        elif given.rpartition(":")[0].endswith(".py"):
            make, file = import_function(given, "--env", "() to return the environment")
            name, code = given, file_digest(file)
        else:
            module = next((m for s, m in _REGISTERED_BY.items() if given.startswith(s)), None)
            known = f"{module}:{given}" if module else _OWN.get(given.lower(), given)
            name, make = given, partial(gymnasium.make, known, disable_env_checker=True)
        return cls(
            name, digest(name, code, repr(sorted(options.items()))), partial(make, **options)
        )

    def make(self) -> Env:
        """A new one. Raises `InputError` if that fails."""
        try:
            env = self._make()
        except Exception as error:
            raise InputError(
                f"Cannot make the environment {self.name}: {type(error).__name__}: "
                f"{str(error).rstrip('.')}. Give a Gymnasium id, MODULE:ID or FILE.py:FUNCTION."
            ) from error
        if not isinstance(env, gymnasium.Env):
            raise InputError(f"{self.name} gives a {type(env).__name__}, not one gymnasium.Env.")
        return env


def _described(thing: object, depth: int = 2) -> object:
    """A function's code, with the plain values that it was given or reads from around it."""
    if isinstance(thing, str | int | float | PurePath | None):
        return repr(thing)
    if isinstance(thing, list | tuple | dict):
        items = thing.items() if isinstance(thing, dict) else enumerate(thing)
        return [(str(key), _described(x, depth - 1)) for key, x in items] if depth >= 0 else None
    if isinstance(thing, partial):
        return [_described(part, depth) for part in (thing.func, thing.args, thing.keywords)]
    parts: list[object] = [getattr(thing, "__qualname__", type(thing).__qualname__)]
    with suppress(OSError, TypeError):
        parts.append(inspect.getsource(thing))  # type: ignore[arg-type]
    if inspect.isfunction(thing) and depth > 0:
        with suppress(ValueError):  # it closes over a name that is not yet bound
            used = inspect.getclosurevars(thing)
            around = sorted({**used.globals, **used.nonlocals}.items())
            # A list or a dictionary may be a record that the environment adds to.
            fixed = [(name, x) for name, x in around if isinstance(x, _FIXED)]
            parts += [_described(dict(fixed), depth - 1), _described(thing.__defaults__, depth - 1)]
    return parts
