"""A trainer's YAML configuration, and the settings that a user supplies in its place."""

from __future__ import annotations

import reprlib
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any, TypeVar, cast

import yaml
from pydantic import ConfigDict, TypeAdapter, ValidationError

from worldlemma._core.errors import InputError
from worldlemma.protocols import Setting
from worldlemma.runs.formats import limits
from worldlemma.runs.formats.limits import reading, require_within

T = TypeVar("T")

_Loader = getattr(yaml, "CSafeLoader", yaml.SafeLoader)


class Settings:
    """Nested settings, looked up by dotted name and checked for their type."""

    def __init__(self, values: Mapping[str, Any], origin: str, prefix: str = "") -> None:
        self._values, self._origin, self._prefix = values, origin, prefix

    @classmethod
    def read(cls, path: Path) -> Settings:
        """Read plain YAML: no Python tags, and no merge keys, which can multiply its size."""
        with reading(path):
            require_within(path, "bytes of settings", path.stat().st_size, limits.CONFIG_BYTES)
            text = path.read_bytes()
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
        value: Any = self._values
        for key in f"{self._prefix}{name}".split("."):
            value = value.get(key) if isinstance(value, Mapping) else None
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
