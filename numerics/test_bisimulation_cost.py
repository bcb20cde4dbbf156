"""Time, memory and compilation of the bisimulation solver."""

import itertools
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

import worldlemma
from properties.mathematics.bisimulation.instances import garnet, pot_operator
from worldlemma import bisimulation as bi
from worldlemma_spec.csr.bisimulation import pseudometric
from worldlemma_spec.csr.values import value_gap
from worldlemma_spec.mdp import FiniteMDP

ROOT = Path(__file__).parents[1]


def run_python(script, **environment):
    inherited = {name: value for name, value in os.environ.items() if name != "NUMBA_CACHE_DIR"}
    command = [sys.executable, "-c", script]
    return subprocess.check_output(command, env=inherited | environment, cwd=ROOT, text=True)


def whole_row_operator(d, P, R, c_r, c_t):
    """T d as it is usually written: one `ot.emd2` call on two whole rows of P."""
    import ot

    image = np.zeros_like(d)
    for s, t in itertools.combinations(range(len(R)), 2):
        future = np.array([ot.emd2(one, other, d) for one, other in zip(P[s], P[t], strict=True)])
        image[s, t] = image[t, s] = (c_r * np.abs(R[s] - R[t]) + c_t * future).max()
    return image


@pytest.mark.benchmark(timer=time.process_time)
@pytest.mark.parametrize("baseline", [whole_row_operator, pot_operator], ids=["rows", "supports"])
def test_speed_against_fixed_point_iteration_with_pot(benchmark, baseline):
    """Both sides stop on the same certificate, 1e-6, and are timed in CPU seconds.

    The baseline's iterates are replayed with the fast operator, to count its sweeps. Three of
    them, evenly spaced, are timed and checked, and their median is multiplied by that count.
    Set WORLDLEMMA_FULL_BASELINE=1 to time and add up every sweep instead.
    """
    P, R = garnet(50, 4, 5)
    iterates = [np.zeros((50, 50)), bi.bisimulation_operator(np.zeros((50, 50)), P, R)]
    while np.abs(iterates[-1] - iterates[-2]).max() * 0.9 / (1 - 0.9) > 1e-6:
        iterates.append(bi.bisimulation_operator(iterates[-1], P, R))
    sweeps, full = len(iterates) - 1, bool(os.environ.get("WORLDLEMMA_FULL_BASELINE"))

    baseline(np.zeros((3, 3)), *garnet(3, 1, 2), 0.1, 0.9)  # imports POT
    seconds = []
    for sweep in range(sweeps) if full else (sweeps // 4, sweeps // 2, 3 * sweeps // 4):
        start = time.process_time()
        image = baseline(iterates[sweep], P, R, 0.1, 0.9)
        seconds.append(time.process_time() - start)
        np.testing.assert_allclose(image, iterates[sweep + 1], atol=1e-10)
    total = sum(seconds) if full else sweeps * np.median(seconds)

    d = benchmark.pedantic(bi.bisimulation_metric, (P, R), rounds=30, warmup_rounds=1)
    np.testing.assert_allclose(d, iterates[-1], rtol=0, atol=2e-6)
    pseudometric(d, error=1e-6).assert_holds()
    value_gap(FiniteMDP(P, R, gamma=0.9), d, c_r=0.1, c_t=0.9, error=1e-6).assert_holds()
    ratio = total / benchmark.stats.stats.median
    benchmark.extra_info.update(sweeps=sweeps, baseline_seconds=total, speed_up=ratio)
    print(f"\n{sweeps} sweeps, {total:.1f} s ({len(seconds)} timed): {ratio:,.0f} times faster")
    assert ratio >= 3000


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak memory from /proc")
def test_a_thousand_states_fit_in_two_gigabytes():
    error_bound, kilobytes = run_python(
        "import re, pathlib;"
        "from properties.mathematics.bisimulation.instances import garnet;"
        "from worldlemma.bisimulation import solve_bisimulation;"
        "print(solve_bisimulation(*garnet(1000, 4, 5)).error_bound);"
        r"print(re.search(r'VmHWM:\s*(\d+)', pathlib.Path('/proc/self/status').read_text())[1])"
    ).split()
    print(f"\npeak memory {int(kilobytes) * 1024 / 1e9:.2f} GB")
    assert float(error_bound) <= 1e-6
    assert int(kilobytes) * 1024 < 2e9


@pytest.mark.skipif(sys.platform != "linux", reason="XDG_CACHE_HOME applies on Linux")
def test_a_read_only_installation_caches_in_the_home_folder_or_does_without(tmp_path):
    package = tmp_path / "site" / "worldlemma"
    shutil.copytree(worldlemma.__path__[0], package, ignore=shutil.ignore_patterns("__pycache__"))
    blocker = package / "bisimulation" / "__pycache__"
    blocker.touch()  # a file in the folder's place stops even root from writing there
    script = (
        "from worldlemma.bisimulation import linear; import numpy as np;"
        "matrix = linear.SparseRows(np.array([0, 1]), np.zeros(1, np.uint32), np.ones(1));"
        "print(linear.solve_discounted(matrix, 0.5, np.ones(1), 1e-9)[0],"
        "len(linear._sweep.stats.cache_hits))"
    )

    def run(cache):
        return run_python(script, PYTHONPATH=str(package.parent), XDG_CACHE_HOME=str(cache)).split()

    assert run(tmp_path / "cache") == ["2.0", "0"]
    assert run(tmp_path / "cache") == ["2.0", "1"]
    assert run(blocker / "unwritable") == ["2.0", "0"]
