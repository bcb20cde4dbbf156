"""The torch modules behind a user's agent or encoder, however it is wrapped."""

from __future__ import annotations

import inspect
from collections import deque
from collections.abc import Iterable, Mapping
from functools import partial
from types import FunctionType, MethodType, ModuleType
from typing import Any

from torch import nn

_DEEPEST = 4  # as in wrapper.agent.networks["encoder"]
_MOST_ITEMS = 256  # a longer list is data, such as a replay


def unwrapped(model: object) -> object:
    """The model inside `torch.compile` and the parallel wrappers, which hide its methods."""
    if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return unwrapped(model.module)
    inner = dict(model.named_children()).get("_orig_mod") if isinstance(model, nn.Module) else None
    return model if inner is None else unwrapped(inner)


def modules_of(model: object) -> dict[str, nn.Module]:
    """The outermost modules that an object or a function holds, by the path to each.

    A module is its own, under the name "". So is the module of a method.

    >>> from types import SimpleNamespace
    >>> agent = SimpleNamespace(encoder=nn.Tanh(), heads={"actor": nn.Linear(2, 2)}, steps=7)
    >>> list(modules_of(agent))
    ['encoder', 'heads.actor']
    """
    found: dict[str, nn.Module] = {}
    seen: dict[int, object] = {}  # holds each, so that no identity is used twice
    queue: deque[tuple[tuple[str, ...], object]] = deque([((), model)])
    while queue:
        path, thing = queue.popleft()
        thing = unwrapped(thing)
        if id(thing) in seen:
            continue
        seen[id(thing)] = thing
        if isinstance(thing, nn.Module):
            found[".".join(path)] = thing
        elif isinstance(thing, MethodType):
            queue.appendleft((path, thing.__self__))
        elif len(path) < _DEEPEST:
            queue.extend(((*path, str(name)), part) for name, part in _contents(thing))
    inner = {id(part) for module in found.values() for part in list(module.modules())[1:]}
    return {name: module for name, module in found.items() if id(module) not in inner}


def module_names(model: object) -> dict[nn.Module, str]:
    """The full name of every module within those."""
    roots = modules_of(model).items()
    return {part: name for path, root in roots for name, part in root.named_modules(prefix=path)}


def _contents(thing: Any) -> Iterable[tuple[object, object]]:
    if isinstance(thing, type | ModuleType):
        return ()
    if isinstance(thing, partial):
        return [("func", thing.func), *enumerate(thing.args), *thing.keywords.items()]
    if isinstance(thing, FunctionType):
        try:
            used = inspect.getclosurevars(thing)
        except ValueError:  # it closes over a name that is not yet bound
            return ()
        return [*used.nonlocals.items(), *used.globals.items()]
    if isinstance(thing, dict | list | tuple):
        items = thing.items() if isinstance(thing, Mapping) else enumerate(thing)
        return items if len(thing) <= _MOST_ITEMS else ()
    return getattr(thing, "__dict__", {}).items()
