"""Checking that a configuration's numbers are usable."""

import math

from worldlemma._core.errors import InputError

POSITIVE = math.ulp(0.0)
"""As a lower limit, excludes zero."""


def require_range(settings: object, names: str, low: float, high: float = math.inf) -> None:
    """Each named setting, or each of its entries, is None or finite and in [low, high]."""
    for name in names.split():
        value = getattr(settings, name)
        entries = value if isinstance(value, tuple) else () if value is None else (value,)
        if value == () or not all(low <= x <= high and math.isfinite(x) for x in entries):
            least = "positive" if low == POSITIVE else f"at least {low}"
            bounds = "" if low == -math.inf else f" and {least}"
            bounds += "" if high == math.inf else f" and at most {high}"
            raise InputError(f"The setting {name} is {value}. It must be finite{bounds}.")
