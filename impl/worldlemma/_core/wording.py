"""Numbers, steps and lists as people write them. A missing value never becomes a number."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Sequence
from fractions import Fraction

from worldlemma._core.errors import InputError

LARGEST_STEP = 2**53
SUFFIXES = {"k": 10**3, "m": 10**6, "b": 10**9, "g": 10**9}

_NUMBER = re.compile(r"([+-]?(?:\d+(?:_\d+)*(?:\.\d*)?|\.\d+)(?:e[+-]?\d{1,2})?) ?([kmbg]?)")
_THOUSANDS = re.compile(r"[1-9]\d{0,2}(,\d{3})+[kK]?")
_STEPS_LISTED = 5


def parse_number(text: str) -> int | float | None:
    """A number as typed, such as 50_000, 3e-4, 50k or 1.5M: an int if whole, None if no number."""
    if len(text) > 100 or not (match := _NUMBER.fullmatch(text.strip().lower())):
        return None
    value = Fraction(match[1]) * SUFFIXES.get(match[2], 1)
    return int(value) if value.denominator == 1 else float(value)


def parse_step(text: str) -> int:
    """A step as typed: a whole number from zero up.

    >>> parse_step("3.5M"), parse_step("51,234")
    (3500000, 51234)
    """
    step = parse_number(text.replace(",", "") if _THOUSANDS.fullmatch(text.strip()) else text)
    if not (isinstance(step, int) and 0 <= step <= LARGEST_STEP):
        raise InputError(f"{text!r} is not a step. Write a whole number, such as 50000 or 50k.")
    return step


def number(value: float | str | None, digits: int = 3) -> str:
    """A value to `digits` significant digits, or in full up to a million."""
    if value is None:
        return "not measured"
    value = float(value)
    if math.isinf(value):
        return "∞" if value > 0 else "−∞"
    if value == 0:
        return "0"
    if not 1e-3 <= abs(value) < 1e6:
        mantissa, exponent = f"{value:.{digits - 1}e}".split("e")
        return f"{mantissa}e{int(exponent)}".replace("-", "−")
    rounded = float(f"{value:.{digits - 1}e}")  # 0.09999 has the decimals of 0.1
    decimals = max(0, digits - 1 - math.floor(math.log10(abs(rounded))))
    return f"{value:,.{decimals}f}".replace("-", "−")


def correlation(value: float) -> str:
    """A correlation to two decimals."""
    return f"{value:z.2f}".replace("-", "−")


def percent(share: float) -> str:
    """A share as a whole percentage that is 0% or 100% only when it is exactly so."""
    whole = round(100 * share)
    return f"{min(max(whole, 1), 99) if 0 < share < 1 else whole}%"


def step_text(step: int) -> str:
    """A step, exactly: 50k and 3.5M where that is short, and otherwise 51,234."""
    if step >= 10**6 and step % 10**4 == 0:
        return f"{step / 10**6:,.2f}".rstrip("0").rstrip(".") + "M"
    return f"{step // 1000:,}k" if step and step % 1000 == 0 else f"{step:,}"


def steps_text(steps: Sequence[int]) -> str:
    """A few steps in full, and many as a count with their span."""
    if len(steps) > _STEPS_LISTED:
        return f"{len(steps)} checkpoints from step {step_text(steps[0])} to {step_text(steps[-1])}"
    return f"step{'s' if len(steps) > 1 else ''} {joined([step_text(step) for step in steps])}"


def tick_text(value: float) -> str:
    """A short label for an axis tick."""
    value = float(f"{value:.6g}")
    for size, suffix in ((1e6, "M"), (1e3, "k")):
        if size <= abs(value) < 1000 * size:
            return f"{value / size:g}{suffix}".replace("-", "−")
    return f"{value:zg}".replace("e-0", "e-").replace("e+0", "e").replace("-", "−")


def counted(count: int, noun: str) -> str:
    """As in "1 checkpoint" and "3 checkpoints"."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def joined(words: Sequence[str]) -> str:
    """As in "a, b and c"."""
    return f"{', '.join(words[:-1])} and {words[-1]}" if len(words) > 1 else "".join(words)


def markdown_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """A table in Markdown. The cells are Markdown too."""
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines)
