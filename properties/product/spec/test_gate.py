"""The gate, on a stand-in checkout: the real gate and its hook, around a suite of two tests."""

import json
import os
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest
from filelock import FileLock

from worldlemma import gate
from worldlemma._core.storage import write_file

STAND_IN_SUITE = """
import os
from pathlib import Path

import pytest

from worldlemma.gate import require_properties


def test_first():
    with open("runs.txt", "a") as runs:
        runs.write("run\\n")
    assert require_properties("cpu")["status"] == "inside-tests"


def test_second():
    if Path("edit").exists():
        Path("spec/worldlemma_spec/new.py").touch()
    if Path("quit").exists():
        pytest.exit("enough", returncode=0)
    assert not Path("fail").exists()
"""
EXPERIMENT = """
import json, os, sys
from worldlemma.gate import GateError, require_properties
os.sched_getaffinity = lambda pid: {0}  # one core: starting workers would take most of the time
try:
    print(json.dumps(require_properties("cpu", override="override" in sys.argv)))
except GateError as error:
    print(json.dumps({"status": "refused", "message": str(error)}))
"""


@dataclass
class Checkout:
    root: Path
    packages: list[Path]

    def start(self, *arguments, cwd=None, **variables):
        inherited = {
            key: value
            for key, value in os.environ.items()
            if not key.startswith(("PYTEST_", "WORLDLEMMA_"))
        }
        path = os.pathsep.join(map(str, self.packages))
        return subprocess.Popen(
            [sys.executable, *arguments],
            cwd=cwd or self.root,
            env={**inherited, "PYTHONPATH": path, **variables},
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )

    def experiment(self, *arguments, **options):
        return json.loads(self.start("-c", EXPERIMENT, *arguments, **options).communicate()[0])

    def pytest(self, *arguments):
        process = self.start("-m", "pytest", *arguments, PYTEST_DISABLE_PLUGIN_AUTOLOAD="1")
        return process.communicate()[0]

    @property
    def runs(self):
        log = self.root / "runs.txt"
        return len(log.read_text().split()) if log.exists() else 0

    @property
    def passes(self):
        return list(self.root.glob(".gate/*.json"))


@pytest.fixture
def checkout(tmp_path):
    root = tmp_path / "a checkout é"
    for folder in ("impl/worldlemma/_core", "spec/worldlemma_spec", gate.SUITE):
        (root / folder).mkdir(parents=True)
    for name in ("__init__.py", "gate.py", "_core/errors.py", "_core/storage.py"):
        shutil.copy(Path(gate.__file__).parent / name, root / "impl/worldlemma" / name)
    shutil.copy(Path(__file__).parents[2] / "conftest.py", root / "properties")
    (root / "spec/worldlemma_spec/__init__.py").touch()
    (root / "properties/mathematics/test_stand_in.py").write_text(STAND_IN_SUITE)
    (root / "pyproject.toml").write_text(
        '[tool.pytest.ini_options]\naddopts = "-p no:hypothesispytest -p no:benchmark"\n'
    )
    return Checkout(root, [root / "impl", root / "spec"])


def test_the_suite_runs_once_for_jobs_that_start_together_and_again_after_an_edit(checkout):
    jobs = [checkout.start("-c", EXPERIMENT, PYTEST_ADDOPTS="-k first") for _ in range(3)]
    records = [json.loads(job.communicate()[0]) for job in jobs]
    assert records == [checkout.experiment()] * 3
    assert checkout.runs == 1
    assert records[0]["status"] == "passed"
    assert records[0]["tests"] == {"passed": 2, "skipped": 0}
    assert {"python", "torch", "numpy"} <= set(records[0]["libraries"])

    (checkout.root / "impl/worldlemma/new.py").touch()
    assert checkout.experiment()["source"] != records[0]["source"]
    assert checkout.runs == 2


def test_a_failure_stops_the_experiment_unless_it_is_overridden(checkout):
    (checkout.root / "fail").touch()
    refusal = checkout.experiment()
    (log,) = checkout.root.glob(".gate/*.log")
    assert refusal["status"] == "refused"
    assert str(log) in refusal["message"]
    assert "test_second" in log.read_text()

    record = checkout.experiment("override")
    assert (record["status"], record["passed_at"], checkout.runs) == ("overridden", None, 1)

    with FileLock(log.with_suffix(".lock")):  # as another job would, while its own run fails
        waiting = checkout.start("-c", EXPERIMENT)
        assert "have not passed" in waiting.stderr.readline()
        write_file(log, "failed again")
    assert "refused" in waiting.communicate()[0]
    assert checkout.runs == 1

    (checkout.root / "fail").unlink()
    assert checkout.experiment()["status"] == "passed"


def test_a_full_run_on_workers_counts_until_a_property_fails(checkout):
    assert "experiments may start on cpu" in checkout.pytest("properties", "-p", "xdist", "-n", "2")
    assert checkout.experiment()["status"] == "passed"
    assert checkout.runs == 1

    (checkout.root / "fail").touch()
    checkout.pytest("properties", "-k", "second")
    assert not checkout.passes


@pytest.mark.parametrize(
    "arguments",
    [
        "properties/mathematics/test_stand_in.py::test_first",
        "properties -k first",
        "properties --deselect properties/mathematics/test_stand_in.py::test_second",
        "properties -o python_functions=test_f",
    ],
)
def test_a_partial_run_does_not_count(checkout, arguments):
    assert "1 passed" in checkout.pytest(*arguments.split())
    assert not checkout.passes


@pytest.mark.parametrize("trouble", ["edit", "quit"])
def test_a_run_that_is_cut_short_or_edited_does_not_count(checkout, trouble):
    (checkout.root / trouble).touch()
    assert " passed" in checkout.pytest("properties")
    assert not checkout.passes


def test_an_installed_copy_needs_a_checkout_and_shares_its_passes(checkout, tmp_path):
    checkout.pytest("properties")
    site = tmp_path / "lib/site-packages"
    for package in checkout.packages:
        shutil.copytree(package, site, dirs_exist_ok=True)
    installed = Checkout(checkout.root, [site])

    assert "WORLDLEMMA_CHECKOUT" in installed.experiment(cwd=tmp_path)["message"]
    assert installed.experiment("override", cwd=tmp_path)["status"] == "overridden"
    assert "no worldlemma checkout" in installed.experiment(WORLDLEMMA_CHECKOUT="..")["message"]
    named = installed.experiment(cwd=tmp_path, WORLDLEMMA_CHECKOUT=str(checkout.root))
    assert named == installed.experiment()
    assert (named["status"], checkout.runs) == ("passed", 1)


def test_a_pass_holds_for_one_source_one_set_of_libraries_and_one_device(tmp_path):
    def ledger(source="a", torch="2.13"):
        return gate.Ledger(tmp_path, gate.Setting(source, {"torch": torch}))

    ledger().add_pass("cpu", passed=1, skipped=0)
    assert ledger().find_pass("cpu")["status"] == "passed"
    assert ledger().find_pass("cuda: Some GPU") is None
    assert ledger(source="b").find_pass("cpu") is None
    assert ledger(torch="2.14").find_pass("cpu") is None

    for damaged in ('{"format": 1', '{"format": 1}'):
        ledger().path("cpu", ".json").write_text(damaged)
        assert ledger().find_pass("cpu") is None


def test_the_source_covers_the_suite_but_not_its_caches(checkout):
    before = gate._hash_files([checkout.root / "properties"])
    (checkout.root / "properties/__pycache__").mkdir()
    (checkout.root / "properties/__pycache__/cached.pyc").touch()
    (checkout.root / "properties/.swap").touch()
    assert gate._hash_files([checkout.root / "properties"]) == before
    (checkout.root / "properties/mathematics/test_stand_in.py").rename(
        checkout.root / "properties/off.py"
    )
    assert gate._hash_files([checkout.root / "properties"]) != before
