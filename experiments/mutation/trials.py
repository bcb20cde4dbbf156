"""Running a suite in forked processes: once to see what each test reaches, then on mutants.

The suite is collected once, before the forks, and the source on disk is never changed. So, as in
mutmut, a value that was computed on import does not feel the mutant.
"""

from __future__ import annotations

import ast
import gc
import importlib
import json
import os
import resource
import signal
import sys
import tempfile
import traceback
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

import numba
import pytest
from hypothesis import Phase, given, settings, strategies

from experiments.mutation.functions import Functions, definitions
from experiments.mutation.reach import Surveyor, probed, statement_at
from worldlemma import gate
from worldlemma._core.errors import InputError

_PATIENCE, _PATIENCE_TO_COMPILE = 15, 60  # CPU-seconds, beyond three times a test's own
_MOST_MEMORY = 8 * 2**30

Result = TypeVar("Result")
Verdict = dict[str, Any]


def with_suite(folder: Path, package: Path, study: Callable[[Suite], Result]) -> Result:
    """Collect the tests in `folder`, and call `study` while pytest's session lasts.

    Only the root's conftest.py is read. The suite's own would report a mutant's failure to the
    gate, as if it were the source's.
    """
    results, errors = [], []

    class Loop:
        def pytest_sessionstart(self) -> None:
            _set_shrinking(shrink=False)  # only whether a property fails matters

        def pytest_runtestloop(self, session: pytest.Session) -> bool:
            try:
                if not session.testsfailed:
                    results.append(study(Suite(session, package)))
            except BaseException as error:  # pytest would make an exit status of it
                errors.append(error)
            return True

    os.environ |= {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", gate.INSIDE_SUITE: "1"}
    options = ["--noconftest", "-p", "conftest", "-p", "no:cacheprovider", "-m", "not gpu", "-sqq"]
    pytest.main([str(folder), *options], plugins=[Loop()])
    if not results:
        raise errors[0] if errors else InputError(f"The tests in {folder} cannot be collected.")
    return results[0]


class Suite:
    """Tests that have been collected, and the `package` whose modules are mutated."""

    def __init__(self, session: pytest.Session, package: Path) -> None:
        self._plugins, self._package = session.config.pluginmanager, package
        self._items = {item.nodeid: item for item in session.items}
        self._tests: Mapping[str, Any] = {}
        self._sound: set[str] = set()

    def survey(self, modules: Sequence[str]) -> dict[str, Any]:
        """Run it all. Gives the `Surveyor`'s `tests` and `failing`, and the `imports` made."""

        def run() -> Verdict:
            _set_shrinking(shrink=True)  # the spec has a test of it
            ours = {importlib.import_module(self._name(module)) for module in modules}
            functions = Functions()
            for module in modules:
                for each in self._definitions(module):
                    if not functions.is_compiled(path := self._package / module, each):
                        functions.replace(path, each, probed(each, module))
            tests = (item for item in self._items.values() if isinstance(item, pytest.Function))
            surveyor = Surveyor(ours | {test.module for test in tests})
            self._plugins.register(surveyor)
            for item, following in _in_turn(list(self._items.values())):
                item.ihook.pytest_runtest_protocol(item=item, nextitem=following)
            return {"tests": surveyor.tests, "failing": surveyor.failing, "imports": [*sys.modules]}

        if "tests" not in (found := _forked(run)):
            raise InputError("The suite crashes without any mutant. Run it to see why.")
        return found

    def prepare(self, survey: Mapping[str, Any]) -> None:
        """Do here what every trial would otherwise do again."""
        with warnings.catch_warnings(action="ignore"):
            for name in survey["imports"]:
                with suppress(ImportError):  # an alias, or a module that another one makes up
                    importlib.import_module(name)
        numba.njit(lambda: 0)()
        given(strategies.floats())(lambda number: None)()
        self._tests, self._functions = survey["tests"], Functions()
        gc.freeze()

    def trial(self, module: str, line: int, source: str) -> Verdict:
        """Run the tests that reach `line` on this `source` of the module, until one fails.

        The `outcome` is "wrong value", "error", "timeout", "survived" or "not reached". The `test`
        that failed is then run alone on the original, where it must pass.
        """
        path = self._package / module
        pairs = zip(self._definitions(module), definitions(ast.parse(source)), strict=True)
        old, new = next((old, new) for old, new in pairs if line <= (old.end_lineno or 0))
        compiles = self._functions.is_compiled(path, old)
        tests = self._reaching(module, None if compiles else statement_at(old, line))
        if not tests:
            return {"outcome": "not reached", "test": None, "seconds": 0.0}

        def run() -> Verdict:
            resource.setrlimit(resource.RLIMIT_DATA, (_MOST_MEMORY, _MOST_MEMORY))
            self._functions.replace(path, old, new)
            return self._run(tests, _PATIENCE_TO_COMPILE if compiles else _PATIENCE)

        verdict = _forked(run)
        if (test := verdict["test"]) and test not in self._sound:
            if _forked(lambda: self._run([test]))["outcome"] != "survived":
                raise InputError(f"{test} fails when it is run alone, without any mutant.")
            self._sound.add(test)
        return verdict

    def _reaching(self, module: str, statement: int | None) -> list[str]:
        """Quickest first, but each test's first case tends to come before any test's second.

        Compiled code takes no probes, and counts as reached with anything in its folder.
        """

        def reaches(reached: Mapping[str, list[int]]) -> bool:
            if statement is None:
                return any(Path(other).parent == Path(module).parent for other in reached)
            return statement in reached.get(module, ())

        spent: dict[str, float] = defaultdict(float)
        turns = {}
        for name, test in sorted(self._tests.items(), key=lambda entry: entry[1]["seconds"]):
            if reaches(test["reaches"]):
                function = name.partition("[")[0]
                turns[name] = spent[function] = spent[function] + test["seconds"]
        return sorted(turns, key=turns.__getitem__)

    def _run(self, tests: Sequence[str], patience: float | None = None) -> Verdict:
        self._plugins.register(_FirstFailure())
        for item, following in _in_turn([self._items[name] for name in tests]):
            name = item.nodeid
            if patience:
                signal.setitimer(signal.ITIMER_PROF, patience + 3 * self._tests[name]["seconds"])
            try:
                item.ihook.pytest_runtest_protocol(item=item, nextitem=following)
            except _Failed as failure:
                return {"outcome": str(failure), "test": name}
        return {"outcome": "survived", "test": None}

    def _definitions(self, module: str) -> list[ast.FunctionDef]:
        return list(definitions(ast.parse((self._package / module).read_text("utf-8"))))

    def _name(self, module: str) -> str:
        parts = Path(module).with_suffix("").parts
        return ".".join([self._package.name, *parts]).removesuffix(".__init__")


class _Failed(BaseException):
    """How a test failed."""


class _FirstFailure:
    """A pytest plugin that leaves at a failure, without the cost of a report."""

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_makereport(self, call: pytest.CallInfo[None]) -> None:
        if call.excinfo and not call.excinfo.errisinstance(pytest.skip.Exception):
            is_wrong = call.excinfo.errisinstance((AssertionError, pytest.fail.Exception))
            raise _Failed("wrong value" if is_wrong else "error")


def _set_shrinking(*, shrink: bool) -> None:
    phases = [Phase.explicit, Phase.generate, *([Phase.shrink] if shrink else [])]
    settings.register_profile("mutants", settings(), phases=phases, report_multiple_bugs=False)
    settings.load_profile("mutants")


def _in_turn(items: list[pytest.Item]) -> Iterator[tuple[pytest.Item, pytest.Item | None]]:
    """Each with the next, by which pytest knows which fixtures to keep."""
    return zip(items, [*items[1:], None], strict=True)


def _forked(run: Callable[[], Verdict]) -> Verdict:
    """What `run` returns in a silent child, with its CPU `seconds`. A crash is an "error"."""
    with tempfile.TemporaryFile("w+") as answer:
        if not (child := os.fork()):
            try:
                resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
                for stream in (1, 2):
                    os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
                json.dump(run(), answer)
                answer.flush()
                os._exit(0)
            except BaseException:
                traceback.print_exc(file=answer)
                answer.flush()
            finally:
                os._exit(1)
        _, status, usage = os.wait4(child, 0)
        answer.seek(0)
        ending = -os.waitstatus_to_exitcode(status)
        if ending == 0:
            found: Verdict = json.load(answer)
        elif ending in (signal.SIGPROF, signal.SIGSEGV, signal.SIGBUS, signal.SIGABRT):
            found = {"outcome": "timeout" if ending == signal.SIGPROF else "error", "test": None}
        else:  # the study's own fault, or a kill from outside: neither may count as a catch
            raise InputError(
                f"A trial ended with status {-ending}. Run again to resume.\n{answer.read()}"
            )
    return found | {"seconds": round(usage.ru_utime + usage.ru_stime, 1)}
