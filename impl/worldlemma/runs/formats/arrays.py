"""Arrays that stay in their file until some of their rows are wanted."""

from __future__ import annotations

import codecs
import io
import math
import struct
import tokenize
import warnings
import zipfile
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from worldlemma._core.errors import InputError
from worldlemma.runs.formats import limits
from worldlemma.runs.formats.limits import reading, require_within

_BLOCK = 2**20
_HEADER_BYTES = 2**14  # NumPy itself refuses a header of over 10,000 bytes


@dataclass(frozen=True)
class Span:
    """`size` bytes of a file, from `offset`."""

    path: Path
    offset: int
    size: int
    coding: Literal["raw", "deflate", "text"] = "raw"
    """Text is how old pickles hold bytes: one character for each, in UTF-8."""
    checksum: int | None = None
    """The CRC-32 of the decoded bytes."""

    def blocks(self, block: int = _BLOCK) -> Iterator[bytes]:
        """The decoded bytes, a little at a time. Reading to the end verifies the checksum."""
        checksum = 0
        for piece in self._decoded(block):
            if self.checksum is not None:
                checksum = zlib.crc32(piece, checksum)
            yield piece
        if self.checksum not in (None, checksum):
            raise ValueError("its contents do not match their checksum")

    def verify(self) -> None:
        """Read the bytes through, which checks them against their checksum."""
        for _ in self.blocks():
            pass

    def _decoded(self, block: int) -> Iterator[bytes]:
        inflater, characters = zlib.decompressobj(-15), codecs.getincrementaldecoder("utf-8")()
        with self.path.open("rb") as file:
            file.seek(self.offset)
            for start in range(0, self.size, block):
                piece = file.read(min(block, self.size - start))
                if len(piece) < min(block, self.size - start):
                    raise EOFError
                if self.coding == "deflate":
                    while inflated := inflater.decompress(piece, block):
                        yield inflated
                        piece = inflater.unconsumed_tail
                else:
                    yield piece if self.coding == "raw" else characters.decode(piece).encode("l1")


@dataclass(frozen=True)
class StoredArray:
    """An array of numbers whose data begin `skip` bytes into `source`."""

    source: Span
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    skip: int = 0
    axes: tuple[int, ...] | None = None
    """The axes from slowest to fastest in the file, if that is not their order."""
    bfloat16: bool = False
    """Whether the uint16 in the file are the bits of bfloat16 numbers. They are read as float32."""

    def __post_init__(self) -> None:
        if self.dtype.kind not in "biuf":
            raise ValueError(f"it holds an array of {self.dtype}, not of numbers")
        if len(self.shape) > 16 or not all(type(n) is int and n >= 0 for n in self.shape):
            raise ValueError("an array's shape is damaged")
        if self.axes and sorted(self.axes) != list(range(len(self.shape))):
            raise ValueError("an array's axes are damaged")
        if self.source.coding == "deflate":
            require_within(self.path, "decompressed bytes", self.nbytes, limits.INFLATED_BYTES)
        most = self.source.size * (1032 if self.source.coding == "deflate" else 1)  # zlib's best
        if self.skip < 0 or self.skip + self.nbytes > most:
            raise ValueError(f"it is too short for the array of shape {self.shape} it declares")

    @property
    def path(self) -> Path:
        """The file."""
        return self.source.path

    @property
    def nbytes(self) -> int:
        """The size of the whole array."""
        return math.prod(self.shape) * self.dtype.itemsize

    def read(self) -> NDArray[Any]:
        """The whole array."""
        require_within(self.path, "bytes in an array", self.nbytes, limits.ARRAY_BYTES)
        axes = self.axes or tuple(range(len(self.shape)))
        with reading(self.path):
            data = self._gather(np.zeros(1, np.int64), self.nbytes)
            stored = data.view(self.dtype).reshape([self.shape[axis] for axis in axes])
        return self._native(stored.transpose(np.argsort(axes).tolist()))

    def rows(self, indices: NDArray[np.int64]) -> NDArray[Any]:
        """The rows at `indices`, which ascend. No more than these is held in memory."""
        row = math.prod(self.shape[1:]) * self.dtype.itemsize
        require_within(self.path, "bytes in a row", row, limits.ROW_BYTES)
        require_within(self.path, "bytes in a sample", row * len(indices), limits.ARRAY_BYTES)
        with reading(self.path):
            if self.source.coding == "raw" and self.nbytes:
                return self._native(np.array(self._mapped()[indices]))
            if self.axes:
                return self.read()[indices]
            data = self._gather(indices * row, row)
        return self._native(data.view(self.dtype).reshape(len(indices), *self.shape[1:]))

    def reshaped(self, *shape: int) -> StoredArray:
        """The same data under another shape."""
        if self.axes:
            raise InputError(f"{self.path} is in Fortran order. Save it in C order instead.")
        return replace(self, shape=shape)

    def _mapped(self) -> NDArray[Any]:
        axes = self.axes or tuple(range(len(self.shape)))
        shape = tuple(self.shape[axis] for axis in axes)
        stored = np.memmap(self.path, self.dtype, "r", self.source.offset + self.skip, shape)
        return stored.transpose(np.argsort(axes).tolist())

    def _gather(self, starts: NDArray[np.int64], size: int) -> NDArray[np.uint8]:
        """`size` bytes from each of `starts`, in one pass over the source."""
        found = np.empty((len(starts), size), np.uint8)
        position = -self.skip
        for piece in self.source.blocks():
            block, end = np.frombuffer(piece, np.uint8), position + len(piece)
            for i in range(*np.searchsorted(starts, [position - size + 1, end])):
                start = int(starts[i])
                low, high = max(start, position), min(start + size, end)
                found[i, low - start : high - start] = block[low - position : high - position]
            position = end
            if position > self.nbytes:
                break
        if position != self.nbytes:
            raise ValueError(f"its data do not fit the array of shape {self.shape} it declares")
        return found

    def _native(self, array: NDArray[Any]) -> NDArray[Any]:
        if self.bfloat16:  # the upper half of a float32
            return np.asarray(array.astype(np.uint32) << np.uint32(16)).view(np.float32)
        return array.astype(self.dtype.newbyteorder("="), copy=False)


def list_archive(path: Path) -> dict[str, Span]:
    """The members of a zip file, none of which is read."""
    members = {}
    with reading(path), path.open("rb") as file, zipfile.ZipFile(file) as archive:
        listed = archive.infolist()
        require_within(path, "members of an archive", len(listed), limits.ARCHIVE_MEMBERS)
        for member in listed:
            if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
                raise ValueError("it is compressed in a way that NumPy and torch do not use")
            file.seek(member.header_offset)
            magic, name, extra = struct.unpack("<4s22xHH", file.read(30))
            if magic != b"PK\x03\x04":
                raise zipfile.BadZipFile
            members[member.filename] = Span(
                path,
                member.header_offset + 30 + name + extra,
                member.compress_size,
                "deflate" if member.compress_type else "raw",
                member.CRC or None,  # torch can be told to write no checksums
            )
    return members


def verify_archive(path: Path) -> None:
    """Read every member of a zip file through, which checks it against its checksum."""
    with reading(path), zipfile.ZipFile(path) as archive:
        size = sum(member.file_size for member in archive.infolist())
        require_within(path, "decompressed bytes", size, limits.INFLATED_BYTES)
        if name := archive.testzip():
            raise ValueError(f"its member {name} does not match its checksum")


def list_arrays(path: Path) -> dict[str, StoredArray]:
    """The numeric arrays of an .npz file, or that of an .npy file under the name "".

    Arrays of objects, which only unpickling could read, and of text are left out.
    """
    with reading(path):
        with path.open("rb") as file:
            is_single = file.read(6) == np.lib.format.MAGIC_PREFIX
        members = {"": Span(path, 0, path.stat().st_size)} if is_single else list_archive(path)
        arrays = {
            name.removesuffix(".npy"): _open_npy(span)
            for name, span in members.items()
            if is_single or name.endswith(".npy")
        }
    return {name: array for name, array in arrays.items() if array is not None}


def _open_npy(span: Span) -> StoredArray | None:
    head = io.BytesIO(next(span.blocks(_HEADER_BYTES), b""))
    major, _ = np.lib.format.read_magic(head)
    read = (
        np.lib.format.read_array_header_1_0 if major == 1 else np.lib.format.read_array_header_2_0
    )
    try:
        with warnings.catch_warnings(action="ignore"):  # about a damaged header's syntax
            shape, fortran, dtype = read(head)
    except (SyntaxError, tokenize.TokenError) as error:
        raise ValueError("an array's header is damaged") from error
    if dtype.kind not in "biuf":
        return None
    axes = tuple(reversed(range(len(shape)))) if fortran and len(shape) > 1 else None
    return StoredArray(span, shape, dtype, head.tell(), axes)
