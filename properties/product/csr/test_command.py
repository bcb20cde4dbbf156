"""`worldlemma denoise`."""

from pathlib import Path

import numpy as np
import pytest

from properties.product.csr.systems import episodes, two_modes
from worldlemma import Denoiser

_, NOISY = two_modes(100)


@pytest.fixture(scope="module")
def denoised():
    return Denoiser(noise_std=0.5).fit(NOISY).denoise(NOISY)


@pytest.fixture(autouse=True)
def in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_npy_gives_what_the_library_gives(command, denoised):
    np.save("données brutes.npy", NOISY)
    assert command("denoise", "données brutes.npy", "--noise-std", 0.5).status == 0
    np.testing.assert_array_equal(np.load("données brutes-denoised.npy"), denoised)


def test_npz_keeps_its_other_arrays(command, denoised):
    np.savez("in.npz", x=NOISY.astype(np.float32), ids=np.arange(3), names=np.array(["a", "b"]))
    assert "x, ids" in command("denoise", "in.npz", "--noise-std", 0.5).err
    command("denoise", "in.npz", "--noise-std", 0.5, "--columns", "x", "--out", "out.npz")
    with np.load("out.npz") as result:
        assert result["x"].dtype == np.float32
        np.testing.assert_allclose(result["x"], denoised, atol=1e-4)
        assert (list(result["ids"]), list(result["names"])) == ([0, 1, 2], ["a", "b"])


@pytest.mark.parametrize(("separator", "mark"), [(",", "."), (";", ",")])
def test_a_table_keeps_names_units_and_other_columns(command, denoised, tmp_path, separator, mark):
    rows = [["t", "Höhe [mm]", "note", "v"], ["s", "mm", "", "m/s"]]
    rows += [[i / 10, 1000 * x + 5e4, f"run {i}", v] for i, (x, v) in enumerate(NOISY)]
    lines = [separator.join(map(str, row)).replace(".", mark) for row in rows]
    (tmp_path / "in.csv").write_text("\r\n".join(lines), encoding="utf-8-sig")
    result = command("denoise", "in.csv", "--noise-std", "500,0.5", "--out", "out.csv")
    assert "Copied unchanged: t, note." in result.out
    text = (tmp_path / "out.csv").read_text(encoding="utf-8-sig")
    assert text.splitlines()[:2] == lines[:2]
    cells = np.array([line.replace(mark, ".").split(separator) for line in text.splitlines()[2:]])
    assert cells[:, ::2].tolist() == [[str(row[0]), row[2]] for row in rows[2:]]
    values = (cells[:, 1::2].astype(float) - [5e4, 0]) / [1000, 1]
    np.testing.assert_allclose(values, denoised, atol=1e-4)


def test_shuffled_rows_of_sequences_give_the_arrays_result(command):
    observations, actions, _ = episodes(10)
    np.savez("in.npz", o=observations, a=actions)
    result = command("denoise", "in.npz", "--actions", "a", "--updates", 2)
    assert "10 sequence(s)" in result.out
    assert "estimated" in result.out

    order = np.arange(200).reshape(10, 20)[:, ::-1].T.ravel()  # interleaved, and back to front
    table = np.column_stack(
        [*np.divmod(np.arange(200), 20), observations.reshape(-1, 2), actions.ravel()]
    )
    np.savetxt("in.csv", table[order], "%.17g", ",", header="trial,step,x,y,push", comments="")
    command("denoise", "in.csv", "--actions", "push", "--episode-column", "trial", "--updates", 2)
    with np.load("in-denoised.npz") as arrays:
        table[:, 2:4] = arrays["o"].reshape(-1, 2)
    written = np.loadtxt("in-denoised.csv", delimiter=",", skiprows=1)
    np.testing.assert_allclose(written, table[order], atol=1e-4)
    assert not np.allclose(table[:, 2:4], observations.reshape(-1, 2))


def write_log(columns):
    lines = [columns, *zip(*columns.values(), strict=True)]
    Path("log.csv").write_text("\n".join(",".join(map(str, line)) for line in lines))


def read_log(name):
    header, *rows = (line.split(",") for line in Path(name).read_text().splitlines())
    return dict(zip(header, map(list, zip(*rows, strict=True)), strict=True))


def test_a_robots_log_is_repaired_and_its_exact_columns_keep_their_text(command):
    random, rows = np.random.default_rng(0), np.arange(300)
    ticks = random.choice([0, 10, 11, 12, 13, 40], 300).reshape(3, -1).cumsum(1).ravel()
    clean = np.sin(ticks / 200 + rows // 100)
    readings = (clean + random.normal(0, 0.2, 300)).round(5).astype(object)
    readings[[40, 41]], readings[[70, 150, 220]] = "", -999
    exact = {
        "t": ticks / 1000,  # it starts again with each trial
        "stamp": 1_700_000_000_123_456_789 + 10**6 * random.integers(11, 14, 300).cumsum(),
        "done": (rows % 100 == 99).astype(int),
        "event": np.where(rows % 70 == 3, "2", ""),
        "who": 1000 + random.integers(40, size=300),
        "target": [f"{level:.2f}" for level in rows // 20 % 3],
    }
    write_log({**exact, "x": readings})
    said = command(
        "denoise", "log.csv", "--sequence", "--updates", 1, "--std", "std.csv", "--plot", "a.png"
    ).out
    written = read_log("log-denoised.csv")
    assert {name: written[name] for name in exact} == {
        k: list(map(str, v)) for k, v in exact.items()
    }
    errors = np.array(written["x"], float) - clean
    assert np.mean(errors**2) < 0.6 * 0.2**2
    assert np.mean(np.abs(errors) < 1.645 * np.array(read_log("std.csv")["x"], float)) > 0.8
    assert "3 sequence(s)" in said
    assert "filled in 2 missing readings, 3 markers (-999)" in said
    assert "who: left unchanged, as its noise cannot be told" in said
    assert Path("a.png").read_bytes().startswith(b"\x89PNG")


def test_dates_order_the_rows_and_a_long_log_is_filtered_in_settled_stretches(command, monkeypatch):
    monkeypatch.setattr("worldlemma.cli._denoising._STRETCH", 100)
    clean = np.sin(np.arange(250) / 20)
    stamps = np.datetime64("2024-01-05T10:00:00") + np.arange(250) * np.timedelta64(250, "ms")
    write_log({"timestamp": stamps[::-1], "x": np.random.default_rng(0).normal(clean, 0.2)[::-1]})
    command("denoise", "log.csv", "--sequence", "--noise-std", 0.2, "--updates", 1)
    monkeypatch.setattr("worldlemma.cli._denoising._STRETCH", 1000)
    command(
        "denoise", "log.csv", "--sequence", "--noise-std", 0.2, "--updates", 1, "--out", "whole.csv"
    )
    found, whole = (
        np.array(read_log(name)["x"], float) for name in ("log-denoised.csv", "whole.csv")
    )
    np.testing.assert_allclose(found, whole, atol=1e-5)
    assert np.mean((found[::-1] - clean) ** 2) < 0.5 * 0.2**2


def test_a_flat_data_set_is_split_at_its_endings_and_stays_consistent(command):
    observations, actions, _ = episodes(6, 21)
    ends = np.arange(120) % 20 == 19
    flat = {
        "observations": observations[:, :-1],
        "next_observations": observations[:, 1:],
        "actions": actions[:, :-1],
    }
    flat = {name: values.reshape(120, -1) for name, values in flat.items()}
    np.savez(
        "flat.npz",
        **flat,
        terminals=ends & (np.arange(120) < 60),
        timeouts=ends & (np.arange(120) >= 60),
    )
    assert "6 sequence(s)" in command("denoise", "flat.npz", "--noise-std", 0.3, "--updates", 1).out
    with np.load("flat-denoised.npz") as result:
        now, following = (result[name].reshape(6, 20, 2) for name in list(flat)[:2])
        np.testing.assert_array_equal(result["actions"], flat["actions"])
    np.testing.assert_array_equal(following[:, :-1], now[:, 1:])
    assert (following != observations[:, 1:]).all()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("good.npy", "--sequence"),
        ("good.npy --noise-std -1", "positive"),
        ("good.npy --noise-std half", "positive"),
        ("good.npy --noise-std 1,2,3", "2 channels"),
        ("good.npy --noise-std 1 --out out.csv", ".npy"),
        ("good.npy --noise-std 1 --out nan.npy", "--overwrite"),
        ("good.npy --noise-std 1 --out good.npy --overwrite", "itself"),
        ("good.npy --noise-std 1 --out nan.npy/out.npy", "nan.npy is a file"),
        ("nan.npy --noise-std 1 --variant paper", "is missing"),
        ("good.npy --noise-std 1 --plot out.txt", ".png"),
        ("good.npy --noise-std 1 --std good-denoised.npy", "of its own"),
        ("objects.npy --noise-std 1", "array of numbers"),
        ("absent.csv --noise-std 1", "absent.csv"),
        ("gap.csv --noise-std 1 --actions x", "line 3"),
        ("gap.csv --noise-std 1 --columns z", "no column 'z'"),
        ("twice.csv --sequence", "--episode-column"),
        ("merged.csv --sequence", "line 3, column 'episode': an empty cell"),
        ("flipped.npz --noise-std 1 --columns x", "flipped.npz"),
    ],
)
def test_bad_input_gets_one_message_and_nothing_is_written(command, tmp_path, arguments, message):
    np.save("good.npy", NOISY)
    np.save("nan.npy", [0, np.nan, 1])
    np.save("objects.npy", np.array([{}, {}]))
    (tmp_path / "gap.csv").write_text("step,x,y\n1,0.5,0.1\n2,,0.7\n2,0.3,0.2\n3,0.4,0.9\n")
    (tmp_path / "twice.csv").write_text("step,x\n2,0.5\n1,0.7\n2,0.3\n1,0.4\n")
    (tmp_path / "merged.csv").write_text("episode,x\na,0.5\n,0.1\nb,0.3\n,0.8\n")
    np.savez("flipped.npz", x=NOISY, names=np.array([b"kept"] * 5000 + [b"last"]))
    archive = tmp_path / "flipped.npz"
    archive.write_bytes(archive.read_bytes().replace(b"last", b"lost"))
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    result = command("denoise", *arguments.split())
    assert result.status == 2
    assert message in result.err
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before
