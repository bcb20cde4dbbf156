"""Filling a configuration dataclass from `key=value` text or from stored JSON."""

from __future__ import annotations

import dataclasses
import difflib
import math
import types
from collections.abc import Iterable, Mapping
from typing import Any, Literal, TypeVar, Union, cast, get_args, get_origin, get_type_hints

from worldlemma._core.errors import InputError

Config = TypeVar("Config")

_TRUTH = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}
_MULTIPLES = {"k": 1e3, "m": 1e6}


def apply_overrides(config: Config, overrides: Iterable[str]) -> Config:
    """A copy of the dataclass `config` with each `key=value` applied.

    Values are read by the field's type: `steps=50k`, `rate=3e-4`, `channels=8,16`, `flag=true`,
    `limit=none`. A dotted key reaches into a nested dataclass. All changes are made at once,
    so the configuration's own checks see only the final values.
    """
    changes: dict[str, Any] = {}
    nested: dict[str, list[str]] = {}
    hints = _field_types(type(config))
    for override in overrides:
        key, equals, text = (part.strip() for part in override.partition("="))
        if not equals:
            raise InputError(f"Cannot read the setting {override!r}. Write it as key=value.")
        name, dot, rest = key.replace("-", "_").partition(".")
        _require_field(name, hints)
        if dot and dataclasses.is_dataclass(getattr(config, name)):
            nested.setdefault(name, []).append(f"{rest}={text}")
        elif dot:
            raise InputError(f"The setting {name} has no parts. Write {name}=VALUE.")
        else:
            changes[name] = _convert(name, text, hints[name])
    for name, inner in nested.items():
        changes[name] = apply_overrides(getattr(config, name), inner)
    return cast(Config, dataclasses.replace(cast(Any, config), **changes))


def config_from_json(kind: type[Config], stored: Mapping[str, Any]) -> Config:
    """Rebuild a dataclass from its JSON form. Fields that are absent keep their defaults."""
    hints = _field_types(kind)
    for name in stored:
        _require_field(name, hints)
    try:
        return kind(**{name: _convert(name, value, hints[name]) for name, value in stored.items()})
    except TypeError as error:
        raise InputError(f"The stored configuration is incomplete: {error}.") from error


def _field_types(kind: Any) -> dict[str, Any]:
    hints = get_type_hints(kind)
    return {field.name: hints[field.name] for field in dataclasses.fields(kind)}


def _require_field(name: str, hints: Mapping[str, Any]) -> None:
    if name not in hints:
        close = difflib.get_close_matches(name, hints, n=1)
        remedy = f"Did you mean {close[0]}?" if close else f"The settings: {', '.join(hints)}."
        raise InputError(f"There is no setting {name!r}. {remedy}")


def _convert(name: str, value: Any, hint: Any) -> Any:
    try:
        return _read(value, hint)
    except InputError:
        raise
    except (KeyError, TypeError, ValueError, OverflowError):
        raise InputError(f"The setting {name} must be {_describe(hint)}, not {value!r}.") from None


def _read(value: Any, hint: Any) -> Any:
    """`value`, text or JSON data, as the type `hint`."""
    origin, options = get_origin(hint), get_args(hint)
    text = str(value).strip().lower()
    if origin in (Union, types.UnionType):
        return None if type(None) in options and text == "none" else _read(value, options[0])
    if origin is Literal:
        return {str(option).lower(): option for option in options}[text]
    if origin is tuple:
        items = value.strip("()[] ").split(",") if isinstance(value, str) else value
        return tuple(_read(item, options[0]) for item in items if item != "")
    if dataclasses.is_dataclass(hint) and isinstance(hint, type):
        return config_from_json(hint, {**value})
    if hint is bool:
        return _TRUTH[text]
    return _read_number(text, hint) if hint in (int, float) else hint(value)


def _read_number(text: str, kind: type) -> float:
    if kind is int and text.removeprefix("-").isdecimal():
        return int(text)
    multiple = _MULTIPLES.get(text[-1:])
    number = round(float(text[:-1]) * multiple, 6) if multiple else float(text)
    if math.isnan(number) or (kind is int and number != int(number)):
        raise ValueError(text)
    return int(number) if kind is int else number


def _describe(hint: Any) -> str:
    origin, options = get_origin(hint), get_args(hint)
    if origin in (Union, types.UnionType):
        return f"{_describe(options[0])} or none"
    if origin is Literal:
        return "one of " + ", ".join(map(str, options))
    if origin is tuple:
        return f"a list with commas, each {_describe(options[0])}"
    if dataclasses.is_dataclass(hint):
        return "set by its parts (" + ", ".join(_field_types(hint)) + ") after a dot"
    return {bool: "true or false", int: "a whole number", float: "a number"}.get(hint, "text")
