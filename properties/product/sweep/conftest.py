"""Fixtures that write a sweep, and that run its jobs quickly in this process."""

import dataclasses
import itertools
from types import SimpleNamespace

import numpy as np
import pytest

from worldlemma.sweep import kinds, running, worker

GATE = {"status": "passed", "source": "0" * 64}


@pytest.fixture
def toml(tmp_path):
    """Write a sweep's file, and give its path."""
    numbers = itertools.count()

    def write(text):
        path = tmp_path / f"sweep-{next(numbers)}.toml"
        path.write_text(text)
        return path

    return write


@pytest.fixture
def in_process(monkeypatch):
    """Run the real worker without starting processes. Gives the names of the jobs it ran."""
    started = []

    def run(out, names, workers, watch):
        for name in names:
            started.append(name)
            worker.perform(out, name)
            watch()
        return {}

    def gate(device, override):
        return GATE | {"status": "overridden"} if override else GATE

    monkeypatch.setattr(running, "run_locally", run)
    monkeypatch.setattr(running, "require_properties", gate)
    monkeypatch.setattr(worker, "require_properties", gate)
    return started


@pytest.fixture
def scripted(monkeypatch, in_process):
    """Replace training by a script: a run ends at `levels[method] + seed`, with floors of 0 and 10.

    A (method, seed) in `broken` raises.
    """
    script = SimpleNamespace(started=in_process, broken=set(), levels={"csr-adm": 100, "raw": 5})

    def train(config, folder, device, progress):
        if (config.method, config.seed) in script.broken:
            raise RuntimeError("<diverged>")
        final = script.levels.get(config.method, 9) + config.seed
        steps = [config.steps // 2, config.steps]
        return {"steps": steps, "returns": [0, final], "collapse": None, "cpu_seconds": 1}

    def floors(*arguments):
        spread = np.linspace(-1, 1, 30)
        return {"random": spread, "constant": 10 + spread}

    for name, perform in (("train", train), ("floors", floors)):
        kind = dataclasses.replace(kinds.KINDS[name], perform=perform)
        monkeypatch.setitem(kinds.KINDS, name, kind)
    return script


@pytest.fixture
def no_report(monkeypatch):
    """Skip the plots, which take longer than everything else."""
    monkeypatch.setattr(running, "write_report", lambda results, out: None)
