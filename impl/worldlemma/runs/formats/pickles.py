"""Read a pickle as data. Nothing that it names is imported, constructed or called.

Where Python's unpickler would call a class or function, this one records an inert `Instance`.
Byte strings stay in the file, so listing a checkpoint of gigabytes reads a few kilobytes.
"""

from __future__ import annotations

import pickletools
from dataclasses import dataclass, field
from typing import Any, BinaryIO

from worldlemma._core.errors import InputError
from worldlemma.runs.formats import limits
from worldlemma.runs.formats.arrays import Span
from worldlemma.runs.formats.limits import reading, require_within

# What the trainers' checkpoints mention. Any other name is reported, though it could not run.
_EXPECTED = (
    *("numpy.", "ml_dtypes.", "jax.", "jaxlib.", "optax.", "embodied.", "elements."),
    *("torch._utils._rebuild_", "torch.Size", "torch.device", "torch.torch_version."),
    *("sheeprl.", "lightning.", "omegaconf.", "pathlib.", "collections.", "argparse.Namespace"),
    *("_codecs.encode", "copyreg._reconstructor", "copy_reg._reconstructor"),
)
_EXPECTED_BUILTINS = {"bytearray", "bytes", "complex", "dict", "frozenset", "list", "object", "set"}

_OPCODES = {opcode.code.encode("latin1"): opcode for opcode in pickletools.opcodes}
_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}
_NUMBERS = {"BININT", "BININT1", "BININT2", "LONG1", "BINFLOAT"}
_BYTES = {"SHORT_BINBYTES": 1, "BINBYTES": 4, "BINBYTES8": 8, "BYTEARRAY8": 8}
_TEXT = {"SHORT_BINUNICODE": 1, "BINUNICODE": 4, "BINUNICODE8": 8}
_LONGEST_NAME = 1024


@dataclass(eq=False, repr=False)
class Instance:
    """What a pickle says about an object: the dotted name of its maker, and what that is given."""

    name: str
    arguments: tuple[Any, ...] = ()
    state: Any = None
    items: list[Any] = field(default_factory=list)


def read_pickle(span: Span) -> Any:
    """The pickle in `span`, as dicts, lists, tuples, scalars, `Instance`s and `Span`s of bytes.

    Raises:
        InputError: If it is cut short, damaged, past a limit or names something unexpected.
    """
    with reading(span.path), span.path.open("rb") as file:
        file.seek(span.offset)
        if span.coding != "raw" or file.peek(1)[:1] != b"\x80":
            raise ValueError("it is not a checkpoint that a supported trainer writes")
        return _Machine(file, span).run()


class _Machine:
    """The pickle stack machine, for protocols 2 to 5."""

    def __init__(self, file: BinaryIO, span: Span) -> None:
        self.file, self.span = file, span
        self.stack: list[Any] = []
        self.outer: list[list[Any]] = []
        self.memo: dict[int, Any] = {}
        self.places: dict[str, Span] = {}

    def run(self) -> Any:
        for _ in range(limits.PICKLE_INSTRUCTIONS):
            opcode = _OPCODES[self.file.read(1)]
            name = opcode.name
            if name == "STOP":
                return self.stack.pop()
            if name in _BYTES or name in _TEXT:
                self.stack.append(self._string(name))
            elif name == "GLOBAL":
                lines = (self.file.readline(_LONGEST_NAME).decode().strip() for _ in range(2))
                self.stack.append(self._global(*lines))
            elif opcode.arg is None:
                self._rearrange(name)
            elif opcode.arg.n > 0 or name == "LONG1":
                self._with_argument(name, opcode.arg.reader(self.file))
            else:
                raise KeyError(name)
        raise InputError(
            f"{self.span.path} is past the limit of {limits.PICKLE_INSTRUCTIONS:,} pickle "
            "instructions. Save a checkpoint that holds arrays, not lists of numbers."
        )

    def _string(self, name: str) -> str | Span:
        size = int.from_bytes(self.file.read(_BYTES.get(name) or _TEXT[name]), "little")
        start = self.file.tell()
        if start + size > self.span.offset + self.span.size:
            raise EOFError
        span = Span(self.span.path, start, size, "raw" if name in _BYTES else "text")
        if name in _BYTES or size > _LONGEST_NAME:
            self.file.seek(start + size)
            return span
        text = self.file.read(size).decode("utf-8", "surrogatepass")
        self.places[text] = span
        return text

    def _with_argument(self, name: str, argument: Any) -> None:
        if name in _NUMBERS:
            self.stack.append(argument)
        elif name in ("BINPUT", "LONG_BINPUT"):
            self.memo[argument] = self.stack[-1]
        elif name in ("BINGET", "LONG_BINGET"):
            self.stack.append(self.memo[argument])
        elif name not in ("PROTO", "FRAME"):
            raise KeyError(name)

    def _rearrange(self, name: str) -> None:
        match name:
            case "MARK":
                require_within(self.span.path, "nesting", len(self.outer) + 1, limits.NESTING)
                self.outer.append(self.stack)
                self.stack = []
            case "MEMOIZE":
                self.memo[len(self.memo)] = self.stack[-1]
            case "POP" | "POP_MARK":
                self._pop(1 if name == "POP" else None)
            case "READONLY_BUFFER":
                pass
            case "APPEND" | "APPENDS" | "ADDITEMS":
                items = self._pop(1 if name == "APPEND" else None)
                target = self.stack[-1]
                (target.items if isinstance(target, Instance) else target).extend(items)
            case "SETITEM" | "SETITEMS":
                self._set_items(self._pop(2 if name == "SETITEM" else None))
            case "BUILD":
                state = self.stack.pop()
                if isinstance(self.stack[-1], Instance):
                    self.stack[-1].state = state
            case _:
                value = self._make(name)  # which may switch to the outer stack
                self.stack.append(value)

    def _make(self, name: str) -> Any:
        match name:
            case "EMPTY_LIST" | "EMPTY_SET":
                return []
            case "EMPTY_DICT":
                return {}
            case "TUPLE" | "FROZENSET":
                return tuple(self._pop(None))
            case "TUPLE1" | "TUPLE2" | "TUPLE3":
                return tuple(self._pop(int(name[-1])))
            case "STACK_GLOBAL":
                return self._global(*self._pop(2))
            case "BINPERSID":
                return Instance("persistent", self.stack.pop())
            case "REDUCE" | "NEWOBJ" | "NEWOBJ_EX":
                maker, arguments = self._pop(3 if name == "NEWOBJ_EX" else 2)[:2]
                return self._call(maker.name, arguments)
        return _CONSTANTS[name]

    def _pop(self, count: int | None) -> list[Any]:
        """The last `count` values, or all since the last mark."""
        if count is not None:
            return [self.stack.pop() for _ in range(count)][::-1]
        values, self.stack = self.stack, self.outer.pop()
        return values

    def _set_items(self, items: list[Any]) -> None:
        target = self.stack[-1]
        if isinstance(target, Instance):
            target.items.extend(items)
            return
        for key, value in zip(items[::2], items[1::2], strict=True):
            # Hashing a tuple would recurse to whatever depth the file chose.
            target[Instance("tuple", key) if isinstance(key, tuple) else key] = value

    def _global(self, module: str, name: str) -> Instance:
        dotted = ".".join((module, name))
        builtin = module in ("builtins", "__builtin__") and name in _EXPECTED_BUILTINS
        storage = module == "torch" and name.endswith("Storage")
        if not (builtin or storage or dotted.startswith(_EXPECTED)):
            raise InputError(
                f"{self.span.path} asks for {dotted[:100]!r}, which no supported trainer saves. "
                "It was not run. If you trust the file, save it again with only its arrays, or "
                "load it with your own function through `worldlemma audit --model`."
            )
        return Instance(dotted)

    def _call(self, name: str, arguments: tuple[Any, ...]) -> Any:
        if name == "collections.OrderedDict":
            return {}
        if name == "_codecs.encode":  # how protocol 2 spells bytes
            text = arguments[0]
            return text if isinstance(text, Span) else self.places[text]
        return Instance(name, arguments)
