"""Options, Hypothesis profiles and fixtures shared by properties/ and numerics/."""

import os
from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import HealthCheck, Phase, settings

# Workers share the cores, and torch's threads would only fight over them.
if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ.setdefault("OMP_NUM_THREADS", "1")

settings.register_profile(
    "seeded",
    max_examples=40,
    derandomize=True,
    deadline=None,
    phases=[phase for phase in Phase if phase is not Phase.explain],  # slower than shrinking
    suppress_health_check=[HealthCheck.too_slow],
)
settings.register_profile(
    "thorough", settings.get_profile("seeded"), max_examples=1000, derandomize=False
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--benchmark", action="store_true", help="also run the timed benchmarks")


def pytest_collection_modifyitems(config, items):
    for item in items:
        if item.get_closest_marker("gpu") and not _has_cuda():
            item.add_marker(pytest.mark.skip(reason="no CUDA device is available"))
        elif "benchmark" in item.fixturenames and not config.getoption("--benchmark"):
            item.add_marker(pytest.mark.skip(reason="a timed benchmark: pass --benchmark"))


def _has_cuda():
    import torch

    return torch.cuda.is_available()


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    """Run one test body on the CPU and, under the `gpu` mark, on CUDA."""
    return request.param


@pytest.fixture(scope="session")
def real_runs():
    """The folder of runs that the real trainers wrote."""
    if not os.environ.get("WORLDLEMMA_RUNS"):
        pytest.skip("WORLDLEMMA_RUNS does not name a folder of the trainers' own runs")
    return Path(os.environ["WORLDLEMMA_RUNS"]).resolve()


@pytest.fixture
def command(capsys):
    """Run `worldlemma ARGUMENTS...` in this process; gives its status, out and err."""
    from worldlemma.cli import main

    def run(*arguments):
        capsys.readouterr()
        with pytest.raises(SystemExit) as stop:
            main([str(argument) for argument in arguments])
        out, err = capsys.readouterr()
        return SimpleNamespace(status=stop.value.code, out=out, err=err)

    return run
