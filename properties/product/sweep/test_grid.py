"""From TOML to jobs."""

import io

import pytest

from worldlemma import InputError
from worldlemma.sweep import grid, list_presets, load_sweep

PENDULUM = '[[train]]\ntask = "Pendulum-P"\n'
PRESET_JOBS = {
    "figure-2": 6 * 5 * 5,
    "figure-3": 6 * 8 * 5,
    "table-1": 6 * 3 * 4 * 5,
    "figure-2-cpu": 2 * 5 * 3,
    "figure-3-cpu": 2 * 4 * 3,
    "table-1-cpu": 3 * 4 * 3,
    "study-pendulum": 9 * 3,
    "study-faults": 2 * 3,
    "study-hopper": 2 * 3,
    "study-short": 5,
    "study-denoising": 6 * 3 + 5,
    "tuning-pendulum": 3 + 4 + 2 * 2 + 3,
    "tuning-hopper": 4,
}


def settings(sweep, kind="train"):
    return [job.settings for job in sweep.jobs if job.kind == kind]


def test_every_preset_expands_to_its_grid(monkeypatch):
    monkeypatch.setattr(grid, "make_env", lambda task: io.StringIO())  # robots are slow to load
    sweeps = {name: load_sweep(name) for name in list_presets()}
    counts = {name: sum(j.kind != "floors" for j in each.jobs) for name, each in sweeps.items()}
    assert counts == PRESET_JOBS
    for name in ("figure-2", "figure-3", "table-1"):
        assert {job["steps"] for job in settings(sweeps[name])} == {600_000}
    for name in ("figure-2", "figure-2-cpu"):  # as DBC's authors stack them
        assert {job["dbc"]["frames"] for job in settings(sweeps[name])} == {3}


def test_lists_are_axes_and_floors_come_first_once_for_each_body(toml):
    text = '[[train]]\ntask = ["Pendulum-P", "Pendulum-V"]\nseed = [0, 1]\ndelta = ["none", 20]'
    sweep = load_sweep(toml(text))
    assert [job.name for job in sweep.jobs[:2]] == [
        "floors/Pendulum",
        "train/Pendulum-P_csr-adm_noise=0.1_seed=0_delta=None",
    ]
    assert [(s["seed"], s["task"][-1], s["delta"]) for s in settings(sweep)] == [
        (seed, view, delta) for seed in (0, 1) for view in "PV" for delta in (None, 20)
    ]


@pytest.mark.parametrize(
    ("value", "widths"),
    [("[32, 16]", [[32, 16]]), ('"32,16"', [[32, 16]]), ("[[32, 16], [8]]", [[32, 16], [8]])],
)
def test_a_setting_that_is_itself_a_list_is_no_axis(toml, value, widths):
    sweep = load_sweep(toml(f"{PENDULUM}sac.hidden = {value}"))
    assert [job["sac"]["hidden"] for job in settings(sweep)] == widths


def test_a_job_named_twice_runs_once_under_a_name_that_spelling_does_not_change(toml):
    one = load_sweep(
        toml(f'{PENDULUM}noise = 1\nwarmup = "1k"\n{PENDULUM}warmup = 1000\nnoise = 1.0')
    )
    other = load_sweep(toml(f"\ufeff{PENDULUM}warmup = 1e3\nnoise = 1\nsteps = 9000"))
    assert [job.name for job in one.jobs] == [job.name for job in other.jobs]


def test_overrides_replace_axes_in_the_blocks_that_have_them(toml):
    path = toml(f'{PENDULUM}seed = [0, 1, 2]\n[[denoise]]\ntask = "Pendulum-P"')
    sweep = load_sweep(path, ["seed=7", "method=[raw,stack]", "evaluate-every=1k"])
    found = [(job["method"], job["seed"], job["evaluate_every"]) for job in settings(sweep)]
    assert found == [("raw", 7, 1000), ("stack", 7, 1000)]
    assert [job["seed"] for job in settings(sweep, "denoise")] == [7]


def test_runs_are_found_beside_the_file_and_get_distinct_safe_names(toml, tmp_path):
    for name in ("a/run é", "b/run é", "b/[1]"):
        (tmp_path / name).mkdir(parents=True)
    (tmp_path / "a" / "notes.txt").touch()
    sweep = load_sweep(toml('[[audit]]\nrun = ["*/run*", "b/[1]", "a/*"]'))
    assert [job["run"] for job in settings(sweep, "audit")] == [
        str(tmp_path / name) for name in ("a/run é", "b/run é", "b/[1]")
    ]
    assert len({job.name for job in sweep.jobs}) == 3
    assert all(job.name.isascii() and job.name.count("/") == 1 for job in sweep.jobs)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[[train]\n", "as TOML.*line 1"),
        ("", "nothing to run"),
        ('[train]\ntask = "Pendulum-P"', "double brackets"),
        (f"seed = 1\n{PENDULUM}", "Cannot use seed at the top level"),
        (f"format = 2\n{PENDULUM}", "Upgrade"),
        ("[[train]]\nseed = 1", "has no task"),
        ('[[train]]\ntask = "Pendulum-Q"', "Unknown task 'Pendulum-Q'"),
        (f"{PENDULUM}seeds = [0, 1]", "Did you mean seed"),
        (f"{PENDULUM}seed = []", "empty list"),
        (f'{PENDULUM}method = ["raw", "sac"]', "Unknown method 'sac'"),
        (f"{PENDULUM}noise = [0.1, -1]", "noise is -1"),
        (f"{PENDULUM}steps = [5000, 6000]", "differ only in steps"),
        (f"{PENDULUM}seed = {list(range(200))}\ndelta = {list(range(200))}", "more than 20,000"),
        ('[[denoise]]\ntask = "Pendulum-P"\nnoise = 0', "must be a number, above 0"),
        ('[[denoise]]\ntask = "Pendulum-P"\npreset = "paper"', "takes no preset"),
        ('[[audit]]\nrun = "nowhere/*"', "matches no folder"),
        ('[[audit]]\nrun = "."\nprotocol = "slow"', "one of fast, paper"),
        ('[[audit]]\nrun = "."\nwindow = "5"', "not a window"),
    ],
    ids=lambda value: value[-24:],
)
def test_a_wrong_file_is_named_with_its_fault(toml, text, message):
    path = toml(text)
    with pytest.raises(InputError, match=message) as refusal:
        load_sweep(path)
    assert str(path) in str(refusal.value)


def test_an_unknown_name_lists_the_presets(command):
    ran = command("sweep", "figure-9", "--dry-run")
    assert ran.status == 2
    assert "figure-2-cpu" in ran.err
    listed = dict(line.split(maxsplit=1) for line in command("sweep").out.splitlines())
    assert listed == {name: str(path) for name, path in list_presets().items()}
