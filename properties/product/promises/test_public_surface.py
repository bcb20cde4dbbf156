"""Every public name, argument and flag that was ever released still works the same way.

public_surface.json is the record. To add to it, run this file as a script. Never remove from it.
"""

import inspect
import json
import subprocess
import sys
from importlib import import_module
from pathlib import Path

import pytest
import typer

from worldlemma.cli import app

RECORD = Path(__file__).with_name("public_surface.json")
MODULES = (
    *("worldlemma", "worldlemma.agents", "worldlemma.bisimulation", "worldlemma.csr"),
    *(
        "worldlemma.envs",
        "worldlemma.envs.crafter",
        "worldlemma.gate",
        "worldlemma.protocols",
        "worldlemma.runs",
        "worldlemma.sweep",
        "worldlemma.dreamer",
        "worldlemma.dreamer.config",
        "worldlemma.dreamer.training",
    ),
    *("worldlemma_spec", "worldlemma_spec.strategies"),
)


def parameters(function):
    """Names in order, with * before a keyword-only one and = after an optional one."""
    try:
        found = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        return []
    return [
        "*" * (p.kind is p.KEYWORD_ONLY) + p.name + "=" * (p.default is not p.empty)
        for p in found
        if p.name != "self" and p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)
    ]


def surface():
    entries, seen = {}, set()
    for module in map(import_module, MODULES):
        for name in module.__all__:
            value = getattr(module, name)
            entries[f"{module.__name__}.{name}"] = parameters(value)
            if inspect.isclass(value) and value not in seen:
                seen.add(value)
                members = (member for member in vars(value) if not member.startswith("_"))
                for member in members:
                    entries[f"{module.__name__}.{name}.{member}"] = parameters(
                        getattr(value, member)
                    )
    for name, command in typer.main.get_command(app).commands.items():
        flags = [(flag, option) for option in command.params for flag in option.opts]
        entries[f"worldlemma {name}"] = [
            "*" * flag.startswith("-") + flag + "=" * (not option.required)
            for flag, option in flags
        ]
    return entries


def breaks(released, now):
    """Whether some call that fitted the released parameters no longer fits."""
    positions = [[p.rstrip("=") for p in ps if p[0] != "*"] for ps in (released, now)]
    names = [{p.strip("*=") for p in ps} for ps in (released, now)]
    required = [{p.lstrip("*") for p in ps if p[-1] != "="} for ps in (released, now)]
    moved = positions[1][: len(positions[0])] != positions[0]
    return moved or not names[0] <= names[1] or not required[1] <= required[0]


@pytest.mark.parametrize(
    ("now", "broken"),
    [
        (["a", "b=", "c=", "*k=", "*new="], False),
        (["b=", "a", "*k="], True),
        (["a", "b", "*k="], True),
        (["a", "b="], True),
        (["a", "*b=", "*k="], True),
    ],
)
def test_what_counts_as_a_break(now, broken):
    assert breaks(["a", "b=", "*k="], now) == broken


def test_the_released_surface_still_works_and_nothing_is_public_by_accident():
    released, now = json.loads(RECORD.read_text()), surface()
    assert [
        name for name in released if name not in now or breaks(released[name].split(), now[name])
    ] == []
    assert {name: " ".join(found) for name, found in now.items()} == released, __doc__


@pytest.mark.parametrize("arguments", [["--help"], ["audit", "--help"], ["claims"]])
def test_help_and_claims_import_nothing_heavy(arguments):
    command = [sys.executable, "-X", "importtime", "-m", "worldlemma", *arguments]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.split("|")[-1].strip() for line in result.stderr.splitlines()}
    assert "typer" in imported
    assert not imported & {"torch", "scipy", "sympy", "matplotlib", "hypothesis", "numba"}


if __name__ == "__main__":
    lines = {name: " ".join(found) for name, found in surface().items()}
    RECORD.write_text(json.dumps(lines, indent=0) + "\n")
