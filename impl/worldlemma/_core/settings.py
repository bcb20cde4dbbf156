"""Settings: frozen dataclasses that pydantic checks, filled from code, `key=value` text or JSON.

A field's annotation states its limits, once. The checks, the reading of text and the wording of
errors all follow from it.
"""

from __future__ import annotations

import dataclasses
import difflib
import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import Annotated, Any, TypeVar, cast, dataclass_transform, get_args, get_type_hints

import pydantic
from pydantic import Field, TypeAdapter, ValidationError

from worldlemma._core.errors import InputError
from worldlemma._core.wording import parse_number

Config = TypeVar("Config")

Share = Annotated[float, Field(ge=0, le=1)]

_RULES = pydantic.ConfigDict(extra="forbid", allow_inf_nan=False)
_KINDS = {"boolean": "true or false", "integer": "a whole number", "number": "a number"}
_LIMITS = {
    "minimum": "at least {}",
    "exclusiveMinimum": "above {}",
    "maximum": "at most {}",
    "exclusiveMaximum": "below {}",
    "minItems": "at least {} long",
    "maxItems": "at most {} long",
}


@dataclass_transform(frozen_default=True, kw_only_default=True)
def settings(kind: type[Config]) -> type[Config]:
    """Make a frozen, keyword-only dataclass that raises `InputError` for an unusable value.

    Floats must be finite. `__post_init__` is the place for rules that join several fields.

    Example:
        >>> @settings
        ... class Plan:
        ...     discount: Share = 0.9
        >>> try:
        ...     dataclasses.replace(Plan(), discount=2)
        ... except InputError as error:
        ...     print(error)
        The setting discount is 2. It must be a number, at least 0 and at most 1.
    """
    built: Any = pydantic.dataclasses.dataclass(kind, frozen=True, kw_only=True, config=_RULES)
    validate = built.__init__

    @functools.wraps(validate)
    def initialise(self: Config, **values: Any) -> None:
        try:
            validate(self, **values)
        except ValidationError as error:
            raise _explained(built, error) from None

    built.__init__ = initialise
    return cast(type[Config], built)


def config_from_json(kind: type[Config], stored: Mapping[str, Any]) -> Config:
    """Rebuild a dataclass from its JSON form. Fields that are absent keep their defaults."""
    try:
        return TypeAdapter(kind).validate_python(stored)
    except ValidationError as error:
        raise _explained(kind, error) from None


def apply_overrides(config: Config, overrides: Iterable[str], **fields: Any) -> Config:
    """A copy of `config` with `fields`, and then each `key=value`, applied.

    Values are read by the field's type: `steps=50k`, `rate=3e-4`, `channels=8,16`, `flag=true`,
    `limit=none`. A dotted key reaches into nested settings. All changes are made at once, so the
    checks see only the final values.
    """
    values = vars(config) | fields
    for key, text in map(split_setting, overrides):
        *parts, name = path = key.split(".")
        value, owner = _read(text, _schema(type(config), path)), values
        for part in parts:
            owner[part] = dict(getattr(owner[part], "__dict__", owner[part]))
            owner = owner[part]
        owner[name] = value
    return config_from_json(type(config), values)


def split_setting(text: str) -> tuple[str, str]:
    """The key, with underscores for hyphens, and the value of `key=value`."""
    key, equals, value = (part.strip() for part in text.partition("="))
    if not (key and equals):
        raise InputError(f"Cannot read the setting {text!r}. Write it as key=value.")
    return key.replace("-", "_"), value


def flatten_config(config: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """A nested configuration as one level, with dotted keys."""
    flat: dict[str, Any] = {}
    for key, value in config.items():
        is_nested = isinstance(value, Mapping)
        flat |= flatten_config(value, f"{prefix}{key}.") if is_nested else {prefix + key: value}
    return flat


@functools.cache
def _field_schema(kind: type, name: str) -> dict[str, Any]:
    bare = get_type_hints(kind)[name]
    for option in filter(dataclasses.is_dataclass, (bare, *get_args(bare))):
        return {"parts": option}
    return TypeAdapter(get_type_hints(kind, include_extras=True)[name]).json_schema()


def _schema(kind: Any, path: Sequence[str]) -> dict[str, Any]:
    """The JSON schema of the setting at `path`, or for nested settings {"parts": their class}."""
    name, *rest = path
    names = [field.name for field in dataclasses.fields(kind)]
    if name not in names:
        close = difflib.get_close_matches(name, names, n=1)
        remedy = f"Did you mean {close[0]}?" if close else f"The settings: {', '.join(names)}."
        raise InputError(f"There is no setting {name!r}. {remedy}")
    schema = _field_schema(kind, name)
    if rest and "parts" not in schema:
        raise InputError(f"The setting {name} has no parts. Write {name}=VALUE.")
    return _schema(schema["parts"], rest) if rest else schema


def _read(text: str, schema: Mapping[str, Any]) -> Any:
    """Translate the spellings that pydantic does not know, and leave it the rest."""
    match schema:
        case {"anyOf": [first, *others]}:
            is_none = text.lower() == "none" and {"type": "null"} in others
            return None if is_none else _read(text, first)
        case {"items": item}:
            return [_read(part.strip(), item) for part in text.strip("()[] ").split(",") if part]
        case {"enum": options}:
            return {str(option).lower(): option for option in options}.get(text.lower(), text)
        case {"type": "integer" | "number"} if (number := parse_number(text)) is not None:
            return number
        case {"parts": _}:
            raise InputError(f"Cannot use {text!r}: that setting must be {_describe(schema)}.")
    return text


def _explained(kind: type, error: ValidationError) -> InputError:
    """The first of pydantic's complaints, in the user's terms."""
    first = error.errors()[0]
    if isinstance(own := first.get("ctx", {}).get("error"), InputError):
        return own
    path = [part for part in first["loc"] if isinstance(part, str)]
    if not path or first["type"] == "missing":
        return InputError(f"The settings lack {'.'.join(path) or 'their names'}.")
    wanted = "finite: " * (first["type"] == "finite_number") + _describe(_schema(kind, path))
    verb = "holds" if isinstance(first["loc"][-1], int) else "is"
    value = first["input"]
    return InputError(f"The setting {'.'.join(path)} {verb} {value!r}. It must be {wanted}.")


def _describe(schema: Mapping[str, Any]) -> str:
    limits = " and ".join(say.format(schema[key]) for key, say in _LIMITS.items() if key in schema)
    limits = limits and f", {limits}"
    match schema:
        case {"anyOf": options}:
            return ", or ".join(map(_describe, options))
        case {"items": item}:
            return f"a list with commas{limits}, each {_describe(item)}"
        case {"enum": options}:
            return f"one of {', '.join(map(str, options))}"
        case {"parts": parts}:
            names = ", ".join(field.name for field in dataclasses.fields(parts))
            return f"set by its parts ({names}) after a dot"
        case {"type": "null"}:
            return "none"
    return _KINDS.get(schema.get("type", ""), "text") + limits
