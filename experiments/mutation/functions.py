"""Changing the functions of a module that has been imported, wherever they are referred to."""

from __future__ import annotations
import __future__

import ast
import copy
import gc
from collections.abc import Iterator
from pathlib import Path
from types import FunctionType

from numba.core.caching import NullCache
from numba.core.dispatcher import Dispatcher


class Functions:
    """Those of this process, as it is now."""

    def __init__(self) -> None:
        objects = gc.get_objects()
        self._by_place = {
            (each.__code__.co_filename, each.__code__.co_firstlineno, each.__code__.co_name): each
            for each in objects
            if type(each) is FunctionType
        }
        self._compiled = {each.py_func: each for each in objects if _is_a(each, Dispatcher)}

    def is_compiled(self, path: Path, definition: ast.FunctionDef) -> bool:
        """Whether numba compiles it."""
        return self._defined_by(path, definition) in self._compiled

    def replace(self, path: Path, old: ast.FunctionDef, new: ast.FunctionDef) -> None:
        """Give the function that `old` defined the body and the defaults of `new`."""
        if (function := self._defined_by(path, old)) is None:  # an overload's signature
            return
        bare = copy.copy(new)
        bare.name, bare.decorator_list = "made", []
        if function.__closure__:  # it calls super(), and must keep the cell for that
            bare.body = [*ast.parse("nonlocal __class__").body, *new.body]
        tree, scope = ast.parse("def make(__class__=None): return made"), dict[str, FunctionType]()
        next(definitions(tree)).body.insert(0, bare)
        flags = __future__.annotations.compiler_flag
        exec(compile(tree, path, "exec", flags), function.__globals__, scope)
        made = scope["make"]()
        function.__code__ = made.__code__.replace(co_name=new.name)
        function.__defaults__, function.__kwdefaults__ = made.__defaults__, made.__kwdefaults__
        if function in self._compiled:  # the original's machine code is neither read nor replaced
            for other, dispatcher in self._compiled.items():
                if other.__globals__ is function.__globals__:
                    dispatcher._cache = NullCache()

    def _defined_by(self, path: Path, definition: ast.FunctionDef) -> FunctionType | None:
        first = min((node.lineno for node in definition.decorator_list), default=definition.lineno)
        return self._by_place.get((str(path), first, definition.name))


def definitions(tree: ast.Module | ast.ClassDef) -> Iterator[ast.FunctionDef]:
    """The functions and methods, in order, without those inside them."""
    for node in tree.body:
        if isinstance(node, ast.FunctionDef):
            yield node
        elif isinstance(node, ast.ClassDef):
            yield from definitions(node)


def _is_a(value: object, kind: type) -> bool:
    return issubclass(type(value), kind)  # isinstance would wake every lazy proxy
