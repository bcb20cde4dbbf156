"""A long solve reports, can be stopped, and explains a lack of memory. A cache may be damaged."""

import importlib
import signal
import sys

import numpy as np
import pytest

from worldlemma import InputError, bisimulation_metric
from worldlemma._core import progress
from worldlemma.bisimulation import couplings, memory


def dense(states):
    random = np.random.default_rng(0)
    return random.dirichlet(np.ones(states), (states, 2)), random.random((states, 2))


@pytest.mark.parametrize("p", [1, 2])
def test_blocks_of_pairs_change_nothing_and_each_is_reported(monkeypatch, capsys, p):
    whole, calls = bisimulation_metric(*dense(9), p=p), []
    monkeypatch.setattr(couplings, "_BLOCK_WORK", 1000)
    blocks = bisimulation_metric(*dense(9), p=p, progress=lambda *call: calls.append(call))
    np.testing.assert_array_equal(blocks, whole)
    first = [
        done for label, done, total in calls if (label, total) == ("Bisimulation, round 1", 36)
    ]
    assert len(first) > 5
    assert first == sorted(set(first))

    monkeypatch.setattr(progress, "_SECONDS_TO_FIRST_LINE", 0)
    bisimulation_metric(*dense(9), progress=False)
    assert not capsys.readouterr().err
    bisimulation_metric(*dense(9))
    assert "Bisimulation, round 1: " in capsys.readouterr().err


def test_an_interrupt_is_heard_early_in_a_dense_round(request):
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)  # off in a background job
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, inherited))
    shares = []

    def press_control_c(label, done, total):
        shares.append(done / total)
        if done:
            signal.raise_signal(signal.SIGINT)

    with pytest.raises(KeyboardInterrupt):
        bisimulation_metric(*dense(120), progress=press_control_c)
    assert shares[-1] < 0.03


def test_an_allocation_that_fails_is_explained(monkeypatch):
    monkeypatch.setattr(couplings, "_scratch", lambda *_: np.empty(2**58))
    with pytest.raises(InputError, match=r"too large.*fewer states") as caught:
        bisimulation_metric(*dense(3))
    assert isinstance(caught.value, MemoryError)


@pytest.mark.parametrize(
    ("line", "file"),
    [
        ("0::/job/step", "job/memory.max"),
        ("4:memory:/job/step", "memory/job/memory.limit_in_bytes"),
    ],
)
def test_the_limit_of_a_control_group_is_respected(tmp_path, monkeypatch, line, file):
    (tmp_path / "cgroup").write_text(f"3:cpu:/other\n{line}\n")
    (tmp_path / file).parent.mkdir(parents=True)
    (tmp_path / file).write_text("100000\n")
    monkeypatch.setattr(memory, "_MEMBERSHIP", tmp_path / "cgroup")
    monkeypatch.setattr(memory, "_GROUPS", tmp_path)
    assert bisimulation_metric(*dense(3)).shape == (3, 3)
    with pytest.raises(InputError, match=r"0\.0001 GB that this process may use"):
        bisimulation_metric(*dense(30))


@pytest.mark.parametrize(
    ("suffix", "damage"),
    [
        ("nbi", lambda content: content[: len(content) // 2]),
        ("nbc", lambda content: b""),
        ("nbc", lambda content: content[:600] + bytes(256) + content[856:]),  # machine code
    ],
)
def test_a_damaged_cache_is_compiled_again_and_mended(tmp_path, monkeypatch, suffix, damage):
    source = "from worldlemma._core.compilation import compiled\n"
    (tmp_path / "kernel.py").write_text(source + "@compiled\ndef triple(x):\n    return 3 * x\n")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr("numba.config.CACHE_DIR", "")

    def came_from_cache():
        triple = importlib.import_module("kernel").triple
        assert triple(2) == 6
        del sys.modules["kernel"]
        return bool(triple.stats.cache_hits)

    assert not came_from_cache()
    (file,) = tmp_path.glob(f"__pycache__/*.{suffix}")
    file.write_bytes(damage(file.read_bytes()))
    assert [came_from_cache(), came_from_cache()] == [False, True]
