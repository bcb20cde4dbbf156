"""A trainer's YAML configuration, and the settings that a user supplies in its place."""

from __future__ import annotations

import re
import reprlib
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any, TypeVar, cast

import yaml
from pydantic import ConfigDict, TypeAdapter, ValidationError

from worldlemma._core.errors import InputError
from worldlemma.protocols import Setting, Value
from worldlemma.runs.formats import limits
from worldlemma.runs.formats.limits import reading, require_within

T = TypeVar("T")

_Loader = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
_REFERENCE = re.compile(r"\$\{([\w.]+)\}")
_MOST_SETTINGS = 20_000
_BRIEF = reprlib.Repr()
_BRIEF.maxlevel, _BRIEF.maxlist, _BRIEF.maxtuple, _BRIEF.maxstring = 2, 32, 32, 100


class Settings:
    """Nested settings, looked up by dotted name and checked for their type."""

    def __init__(self, values: Mapping[str, Any], origin: str, prefix: str = "") -> None:
        self._values, self._origin, self._prefix = values, origin, prefix

    @classmethod
    def read(cls, path: Path) -> Settings:
        """Read a file of plain YAML."""
        with reading(path):
            require_within(path, "bytes of settings", path.stat().st_size, limits.CONFIG_BYTES)
            return cls.parse(path.read_bytes(), path)

    @classmethod
    def parse(cls, text: bytes, path: Path) -> Settings:
        """Plain YAML from `path`: no Python tags, and no merge keys, which multiply its size."""
        with reading(path):
            try:
                _check_structure(path, text)
                values = yaml.load(text, _Loader)
            except yaml.YAMLError as error:
                raise ValueError(" ".join(str(error).split())) from error
            if not isinstance(values, dict):
                raise ValueError("it holds no settings")
        return cls(values, str(path))

    def __contains__(self, name: str) -> bool:
        return self._find(name) is not None

    def under(self, name: str) -> Settings:
        """The settings whose names start with `name`."""
        return Settings(self._values, self._origin, f"{self._prefix}{name}.")

    def each(self, key: str) -> Settings:
        """What each of the settings holds under `key`, for a file that describes each."""
        values = {name: self._find(f"{name}.{key}") for name in self._values}
        return Settings(values, self._origin)

    def flattened(self) -> dict[str, Value]:
        """Every setting by its dotted name.

        Raises:
            InputError: If aliases or references make far more of them than the file spells out.
        """
        flat: dict[str, Value] = {}
        left = [("", self._lookup(self._prefix.split(".")[:-1]))]
        for _ in range(_MOST_SETTINGS):
            if not left:
                return dict(sorted(flat.items()))
            name, value = left.pop()
            if isinstance(value, Mapping) and name.count(".") < limits.NESTING:
                left += [(f"{name}.{key}", self._resolved(item)) for key, item in value.items()]
            elif name:
                flat[name[1:]] = value if isinstance(value, Value | int) else _BRIEF.repr(value)
        raise InputError(f"{self._origin} has more than {_MOST_SETTINGS:,} settings.")

    def get(self, name: str, kind: type[T], default: T | None = None) -> T:
        """The setting `name`, which is required unless there is a default."""
        value = self._find(name)
        if value is None and (value := default) is None:
            raise InputError(f"{self._origin} lacks {self._prefix}{name}. Restore the setting.")
        try:
            return cast(T, _adapter(cast(type, kind)).validate_python(value))
        except ValidationError:
            raise self.refuse(name, f"It should be of type {kind.__name__}.") from None

    def count(self, name: str, default: int | None = None, *, most: int = limits.LAYERS) -> int:
        """A whole number from 0 to `most`."""
        value = self.get(name, int, default)
        if not 0 <= value <= most:
            raise self.refuse(name, f"It should lie between 0 and {most}.")
        return value

    def names(self, name: str) -> tuple[str, ...]:
        """A list of strings, which may be absent or given as one string with commas."""
        value = self._find(name) or []
        value = value.split(",") if isinstance(value, str) else value
        if not isinstance(value, list | tuple) or not all(type(item) is str for item in value):
            raise self.refuse(name, "It should be a list of names.")
        return tuple(value)

    def choose(self, name: str, choices: Mapping[Any, T], default: Any = None) -> T:
        """What `choices` gives for the setting."""
        value = self.get(name, type(next(iter(choices))), default)
        if value not in choices:
            raise self.refuse(
                name,
                f"worldlemma rebuilds only {', '.join(map(str, choices))}. "
                "Audit any other model through audit_encoder.",
            )
        return choices[value]

    def described(self, name: str, default: float | str) -> Setting:
        """A setting as a remedy names it. Its value is None if it is absent or unusable."""
        kind: type[Any] = str if isinstance(default, str) else float
        try:
            return Setting(name, self.get(name, kind), default)
        except InputError:
            return Setting(name, None, default)

    def refuse(self, name: str, remedy: str) -> InputError:
        """The error for a setting whose value cannot be used."""
        value = reprlib.repr(self._find(name))
        return InputError(f"{self._origin} sets {self._prefix}{name} to {value}. {remedy}")

    def _find(self, name: str) -> Any:
        return self._resolved(self._lookup(f"{self._prefix}{name}".split(".")))

    def _lookup(self, keys: list[str]) -> Any:
        value: Any = self._values
        for key in keys:
            value = value.get(key) if isinstance(value, Mapping) else None
        return value

    def _resolved(self, value: Any) -> Any:
        """Hydra saves a value that repeats another as ${its.name}."""
        for _ in range(limits.NESTING):
            if not (reference := isinstance(value, str) and _REFERENCE.fullmatch(value)):
                break
            value = self._lookup(reference[1].split("."))
        return value


@cache
def _adapter(kind: type) -> TypeAdapter[Any]:
    """It takes numbers and truth values as text: YAML 1.1 reads 1e-3 so, and so do commands."""
    return TypeAdapter(kind, config=ConfigDict(allow_inf_nan=False))


def _check_structure(path: Path, text: bytes) -> None:
    depth = 0
    for event in yaml.parse(text, _Loader):
        depth += isinstance(event, yaml.CollectionStartEvent)
        depth -= isinstance(event, yaml.CollectionEndEvent)
        require_within(path, "nesting", depth, limits.NESTING)
        if isinstance(event, yaml.ScalarEvent) and (
            event.value == "<<" or (event.tag or "").endswith("merge")
        ):
            raise ValueError("it uses merge keys, which no trainer saves")
