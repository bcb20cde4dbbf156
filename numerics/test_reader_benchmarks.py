"""Memory and time of reading at the sizes of real runs. Run with --benchmark."""

import json
import os
import pickle
import shutil
import time

import numpy as np
import pytest
import yaml

from numerics.processes import cost_of
from properties.product.runs import writers
from worldlemma import open_run

GB = 10**9


def peak_bytes(*arguments):
    return cost_of(*arguments).peak_bytes


def size200m_layers():
    """The official default preset on Crafter: each layer's kernel shape, and its norm's name."""
    deter, hidden, stoch, blocks, channels = 8192, 1024, 32 * 64, 8, (3, 128, 192, 256, 256)
    units = {f"enc/cnn{i}": (5, 5, *channels[i : i + 2]) for i in range(4)}
    units |= {f"dec/conv{i}": (5, 5, channels[i + 2], channels[i + 1]) for i in range(3)}
    units |= {f"dyn/dynin{i}": (size, hidden) for i, size in enumerate((deter, stoch, 17))}
    units |= {
        "dyn/dynhid0": (blocks, deter // blocks + 3 * hidden, deter // blocks),
        "dyn/obs0": (deter + 4096, hidden),
        "dyn/prior0": (deter, hidden),
        "dyn/prior1": (hidden, hidden),
        "dec/sp1": (stoch, 2 * hidden),
    }
    layers = {name: (shape, f"{name}norm") for name, shape in units.items()}
    plain = {
        "dyn/dyngru": (blocks, deter // blocks, 3 * deter // blocks),
        "dyn/obslogit": (hidden, stoch),
        "dyn/priorlogit": (hidden, stoch),
        "dec/sp0": (blocks, deter // blocks, 4096 // blocks),
        "dec/sp2": (2 * hidden, 4096),
        "dec/imgout": (5, 5, 128, 3),
    }
    for head, depth, output, size in (
        ("rew", 1, "logits", 255),
        ("con", 1, "logit", 1),
        ("pol", 3, "action/logits", 17),
        ("val", 3, "logits", 255),
        ("slowval", 3, "logits", 255),
    ):
        plain[f"{head}/head/{output}"] = (hidden, size)
        for i in range(depth):
            shape = (hidden if i else deter + stoch, hidden)
            layers[f"{head}/mlp/linear{i}"] = (shape, f"{head}/mlp/norm{i}")
    return layers | {name: (shape, None) for name, shape in plain.items()}


def write_replay(folder, chunks, rows):
    """Blocky 64x64 frames, which compress as a game's do. Every chunk holds the same ones."""
    random = np.random.default_rng(0)
    frames = random.integers(256, size=(rows, 8, 8, 3), dtype=np.uint8).repeat(8, 1).repeat(8, 2)
    names = [f"20260101T000000F{i:06d}-c{i}-c{i + 1}-{rows}.npz" for i in range(chunks)]
    shutil.rmtree(folder / "replay", ignore_errors=True)
    writers.write_chunk(
        folder / "replay" / names[0],
        image=frames,
        action=random.integers(3, size=rows, dtype=np.int32),
        reward=random.random(rows, np.float32),
        is_first=np.arange(rows) % 200 == 0,
        is_terminal=np.arange(rows) % 200 == 199,
    )
    for name in names[1:]:
        os.link(folder / "replay" / names[0], folder / "replay" / name)


def write_size200m(folder):
    """Random weights in the real layout, with both of the optimiser's moments."""
    random, weights = np.random.default_rng(0), {"dec/spnorm/scale": np.ones(256, np.float32)}
    for name, (shape, norm) in size200m_layers().items():
        outputs = shape[-1] * (shape[0] if len(shape) == 3 else 1)
        kernel = random.random(shape, np.float32) - np.float32(0.5)
        weights[f"{name}/kernel"] = kernel * np.float32((12 * outputs / kernel.size) ** 0.5)
        weights[f"{name}/bias"] = np.zeros(outputs, np.float32)
        if norm:
            weights[f"{norm}/scale"] = np.ones(outputs, np.float32)
    trained = {name: value for name, value in weights.items() if not name.startswith("slowval")}
    weights |= {f"opt/state/{i}/1/{name}": w for i in (1, 2) for name, w in trained.items()}
    path = writers.save_folder(folder, 10**6, {}) / "agent.pkl"
    with path.open("wb") as file:
        pickler = pickle.Pickler(file, 4)
        pickler.fast = True  # no memo, so the moments are written out rather than referred to
        pickler.dump({"params": weights, "counters": {}})
    agent = writers.block_settings(writers.Shape(classes=64, layers=1, blocks=8), "output")
    agent["dyn"]["rssm"]["imglayers"] = 2
    agent["policy"]["layers"] = agent["value"]["layers"] = 3
    (folder / "config.yaml").write_text(yaml.safe_dump({"agent": agent, "task": "crafter_reward"}))
    write_replay(folder, 2, 256)
    return path


@pytest.fixture(scope="module")
def size200m(tmp_path_factory):
    folder = tmp_path_factory.mktemp("size200m")
    yield folder, write_size200m(folder).stat().st_size
    shutil.rmtree(folder)


def test_loading_size200m_takes_less_memory_than_its_file(benchmark, size200m):
    folder, size = size200m
    load = "import sys, worldlemma; m = worldlemma.open_run(sys.argv[1]).checkpoints[0].load()"
    load += "; assert m.actor and m.critic"
    peak = benchmark.pedantic(peak_bytes, ("-c", load, folder), rounds=1)
    benchmark.extra_info.update(file_gb=size / GB, peak_gb=peak / GB)
    assert size > 2 * GB
    assert peak < size


def test_auditing_size200m_takes_at_most_4_gb_beyond_its_file(benchmark, size200m, tmp_path):
    folder, size = size200m
    command = ("-m", "worldlemma", "audit", folder, "--out", tmp_path / "out", "--device", "cpu")
    peak = benchmark.pedantic(peak_bytes, command, rounds=1)
    benchmark.extra_info.update(file_gb=size / GB, peak_gb=peak / GB)
    (checkpoint,) = json.loads((tmp_path / "out" / "audit.json").read_text())["checkpoints"]
    assert checkpoint["kappa"] > 1
    assert peak < size + 4 * GB


def test_finding_events_in_ten_times_the_replay_takes_little_longer(benchmark, tmp_path):
    def seconds():
        replay, start = open_run(tmp_path).replay, time.process_time()
        assert replay.sample_events(32, 24, 0).is_terminal[:, -1].sum() == 32
        return time.process_time() - start

    writers.write_current(tmp_path)
    write_replay(tmp_path, 1000, 1024)
    usual = seconds()
    write_replay(tmp_path, 10_000, 1024)
    tenfold = benchmark.pedantic(seconds, rounds=1)
    benchmark.extra_info.update(usual_seconds=usual, tenfold_seconds=tenfold)
    assert tenfold < 2 * usual


def test_sampling_ten_times_the_replay_takes_little_longer(benchmark, tmp_path):
    def seconds():
        start = time.process_time()
        assert len(open_run(tmp_path).replay.sample(5000, 1, 0).observations) == 5000
        return time.process_time() - start

    writers.write_current(tmp_path)
    write_replay(tmp_path, 1000, 1024)  # the million steps of a Crafter run
    usual = seconds()
    write_replay(tmp_path, 10_000, 1024)
    tenfold = benchmark.pedantic(seconds, rounds=1)
    benchmark.extra_info.update(usual_seconds=usual, tenfold_seconds=tenfold)
    assert tenfold < 3 * usual  # only the listing of the files grows
