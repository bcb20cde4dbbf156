"""What all commands share: how they treat their output, and their progress in a log."""

import io
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from worldlemma.cli import _terminal


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="there is no device that is always full")
@pytest.mark.parametrize("arguments", [["--version"], ["claims", "--markdown"]])
def test_output_to_a_full_disk_gives_one_clear_message(arguments):
    buffered = {name: value for name, value in os.environ.items() if name != "PYTHONUNBUFFERED"}
    with Path("/dev/full").open("w") as full:
        command = [sys.executable, "-m", "worldlemma", *arguments]
        done = subprocess.run(command, stdout=full, stderr=subprocess.PIPE, env=buffered, text=True)
    (message,) = done.stderr.splitlines()
    assert done.returncode == 2
    assert "Free some space" in message


def test_a_name_that_the_terminal_cannot_show_is_escaped(monkeypatch):
    app, shown = _terminal.new_app(), io.BytesIO()
    app.command("show")(lambda: print("Wrote κ/é"))
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(shown, "latin-1"))
    with pytest.raises(SystemExit) as stop:
        _terminal.run_app(app, "test", [])
    assert (stop.value.code, shown.getvalue().strip()) == (0, b"Wrote \\u03ba/\xe9")


def test_each_stage_in_a_log_is_timed_by_its_own_pace(monkeypatch, capsys):
    clock = iter([0, 600, 601, 611])
    monkeypatch.setattr(
        "worldlemma._core.progress.time", SimpleNamespace(monotonic=lambda: next(clock))
    )
    with _terminal.progress_bar() as progress:
        progress("slow", 0, 10)
        progress("slow", 10, 10)
        progress("quick", 1, 101)
        progress("quick", 51, 101)
    assert capsys.readouterr().err.splitlines()[-1] == "quick: 50%, 0:00:10 remaining"


def test_the_help_gives_each_command_one_default_device(command):
    assert " ".join(command("denoise", "--help").out.split()).count("[default: CUDA") == 0
    assert "CUDA when present" in " ".join(command("audit", "--help").out.split())
