"""Tell the gate about this run: a full pass of the mathematical properties goes on record, and
a failure of one takes it off. The product's tests count neither way."""

import os
from collections import Counter
from pathlib import Path

import pytest

from worldlemma import InputError, gate

CHECKOUT = Path(__file__).resolve().parents[1]
SUITE = CHECKOUT / gate.SUITE
NARROWING_OPTIONS = (
    *("keyword", "deselect", "ignore", "ignore_glob", "lf", "stepwise"),
    *("collectonly", "setuponly", "setupplan"),
)


def pytest_configure(config):
    patch = pytest.MonkeyPatch()
    patch.setenv(gate.INSIDE_SUITE, "1")
    config.add_cleanup(patch.undo)
    if not hasattr(config, "workerinput"):  # under xdist, only the controller sees every report
        config.pluginmanager.register(Witness(config))


def selects_everything(config):
    """Whether the command line asks for every property, or for all that run on the CPU."""
    start = config.invocation_params.dir
    overrides = config.getoption("override_ini") or ()
    return (
        any(SUITE.is_relative_to((start / path).resolve()) for path in config.args)
        and not any(config.getoption(name, None) for name in NARROWING_OPTIONS)
        and config.getoption("markexpr") in ("", "not gpu")
        and not any(option.startswith(("python_", "norecursedirs")) for option in overrides)
    )


class Witness:
    """Watches one session."""

    def __init__(self, config):
        self.config = config
        self.ledger = gate.Ledger(CHECKOUT, gate.Setting.current(CHECKOUT))
        self.outcomes = Counter()
        self.finished = 0
        self.passed_on_gpu = False
        self.note = None

    def pytest_runtest_logreport(self, report):
        self.finished += report.when == "teardown"
        path = Path(os.path.normpath(self.config.rootpath.resolve() / report.fspath))
        if path.is_relative_to(SUITE) and (report.when == "call" or not report.passed):
            self.outcomes[report.outcome] += 1
            self.passed_on_gpu |= report.passed and "gpu" in report.keywords

    def pytest_sessionfinish(self, session, exitstatus):
        ran_to_the_end = exitstatus in (0, 1) and self.finished == session.testscollected
        try:
            if self.outcomes["failed"]:
                self.ledger.revoke()
            elif ran_to_the_end and self.outcomes["passed"] and selects_everything(self.config):
                self.note = self.record_pass()
        except InputError as error:
            self.note = str(error)

    def record_pass(self):
        if gate.Setting.current(CHECKOUT) != self.ledger.setting:
            return "the source changed during the run, so this pass does not count"
        devices = ["cpu", gate.describe_device("cuda")[0]] if self.passed_on_gpu else ["cpu"]
        for device in devices:
            self.ledger.add_pass(
                device, passed=self.outcomes["passed"], skipped=self.outcomes["skipped"]
            )
        return f"experiments may start on {' and '.join(devices)}"

    def pytest_terminal_summary(self, terminalreporter):
        if self.note:
            terminalreporter.write_line(f"gate: {self.note}")
