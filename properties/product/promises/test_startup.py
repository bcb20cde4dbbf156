"""The command answers at once."""

import subprocess
import sys

import pytest


@pytest.mark.parametrize("arguments", [["--help"], ["audit", "--help"], ["claims"]])
def test_help_and_claims_import_nothing_heavy(arguments):
    command = [sys.executable, "-X", "importtime", "-m", "worldlemma", *arguments]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.split("|")[-1].strip() for line in result.stderr.splitlines()}
    assert "typer" in imported
    assert not imported & {"torch", "scipy", "sympy", "matplotlib", "hypothesis", "numba"}
