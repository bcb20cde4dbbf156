"""Which statements each test reaches, and what it costs."""

from __future__ import annotations

import ast
import builtins
import copy
import functools
import time
from collections import defaultdict
from collections.abc import Generator, Iterable
from types import ModuleType
from typing import Any

import pytest

Hits = set[tuple[str, int]]


class Surveyor:
    """A pytest plugin. What a shared fixture or a cache reached counts for each test using it.

    Args:
        modules: Those whose cached functions are watched.

    Attributes:
        tests: Those that pass, each with its CPU `seconds` and the statements that it `reaches`.
        failing: The names of the others.
    """

    def __init__(self, modules: Iterable[ModuleType]) -> None:
        self.tests: dict[str, Any] = {}
        self.failing: list[str] = []
        self._hits: Hits = set()
        self._fixtures: dict[str, tuple[float, Hits]] = {}
        self._caches: dict[Any, Hits] = {
            value: set()
            for module in modules
            for value in vars(module).values()
            if type(value) is type(functools.cache(len))
        }
        vars(builtins)["__reached__"] = self._hits.add

    @pytest.hookimpl(wrapper=True)
    def pytest_fixture_setup(self, fixturedef: Any) -> Generator[None, Any, Any]:
        start, earlier = time.process_time(), set(self._hits)
        self._hits.clear()
        try:
            return (yield)
        finally:
            if fixturedef.scope != "function":
                self._fixtures[fixturedef.argname] = time.process_time() - start, set(self._hits)
            self._hits |= earlier

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(self, item: pytest.Function) -> Generator[None, Any, Any]:
        shared = [self._fixtures[name] for name in item.fixturenames if name in self._fixtures]
        before = {cache: cache.cache_info() for cache in self._caches}
        self._hits.clear()
        start = time.process_time()
        result = yield
        seconds = time.process_time() - start + sum(cost for cost, _ in shared)
        reached = self._hits.union(*(hits for _, hits in shared))
        for cache, hits in self._caches.items():
            if cache.cache_info().hits > before[cache].hits:
                reached |= hits
            if cache.cache_info().misses > before[cache].misses:
                hits |= self._hits
        reaches = defaultdict(list)
        for module, line in sorted(reached):
            reaches[module].append(line)
        if item.nodeid not in self.failing:
            self.tests[item.nodeid] = {"seconds": round(seconds, 3), "reaches": reaches}
        return result

    def pytest_exception_interact(self, node: pytest.Item) -> None:
        self.failing.append(node.nodeid)


def probed(function: ast.FunctionDef, module: str) -> ast.FunctionDef:
    """A copy that reports each of its statements to the `Surveyor`."""
    function = copy.deepcopy(function)
    for block in _blocks(function):
        for index, statement in reversed(list(enumerate(block))):
            probe = ast.parse(f"__reached__({(module, statement.lineno)!r})").body[0]
            block.insert(index, ast.increment_lineno(probe, statement.lineno - 1))
    return function


def statement_at(function: ast.FunctionDef, line: int) -> int:
    """The first line of the innermost statement at `line`; in the signature, that of the first."""
    statements = (statement for block in _blocks(function) for statement in block)
    around = (each.lineno for each in statements if each.lineno <= line <= (each.end_lineno or 0))
    return max(around, default=function.body[0].lineno)


def _blocks(function: ast.FunctionDef) -> list[list[ast.stmt]]:
    fields = (value for node in ast.walk(function) for _, value in ast.iter_fields(node))
    return [each for each in fields if isinstance(each, list) and _holds_statements(each)]


def _holds_statements(values: list[Any]) -> bool:
    return bool(values) and isinstance(values[0], ast.stmt)
