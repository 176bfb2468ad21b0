"""Writes Accumulo's sorted files, RFile version 8, and checks those that it wrote.

A file is: magic, blocks of cells, their index, the container's own index, a directory of those
two, and a trailer. It has one locality group, one level of index, and no bloom filter.

A cell may leave out the parts of its key that repeat the cell before it. A piece is one or more
encoded cells of which the first leaves out nothing. So pieces can be encoded once, sorted as
wholes, and joined in any block.
"""

import os
import struct
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import accumulate, pairwise
from typing import BinaryIO, NamedTuple, TypeAlias, cast

from isal import isal_zlib

from annostream.streams.accumulo.encoding import Lengths, vlong
from annostream.streams.cells import Cell, CellGroup
from annostream.streams.codec import core
from annostream.streams.errors import BadInput

Stamped: TypeAlias = tuple[bytes, bytes, bytes, bytes, int]
"""Row, family, qualifier, visibility and timestamp."""

_ROW, _FAMILY, _QUALIFIER, _VISIBILITY, _TIMESTAMP = 1, 2, 4, 8, 16
_ALL_BUT_QUALIFIER = bytes([_ROW | _FAMILY | _VISIBILITY | _TIMESTAMP])
_SIZE = Lengths(vlong)
_WHOLE_HEAD = Lengths(lambda length: b"\0" + vlong(length))
_QUALIFIER_HEAD = Lengths(lambda length: _ALL_BUT_QUALIFIER + vlong(length))
_VALUE_SIZE = Lengths(lambda length: length.to_bytes(4))
_NO_VALUE = bytes(4)
_NOT_DELETED = b"\0"


class Run(NamedTuple):
    """Cells, each after the last in row, family, qualifier and visibility."""

    first: Stamped
    last: Stamped
    cells: int
    data: bytes


def encode_cells(cells: Iterable[tuple[bytes, bytes, bytes, bytes, int, bytes]]) -> list[bytes]:
    """A piece for each."""
    pieces = []
    # Neighbours mostly share these.
    last_visibility = last_timestamp = None
    tail = b""
    for row, family, qualifier, visibility, timestamp, value in cells:
        if timestamp != last_timestamp or visibility != last_visibility:
            last_visibility, last_timestamp = visibility, timestamp
            tail = _SIZE[len(visibility)] + visibility + vlong(timestamp)
        parts = (
            _WHOLE_HEAD[len(row)],
            row,
            _SIZE[len(family)],
            family,
            _SIZE[len(qualifier)],
            qualifier,
            tail,
            _VALUE_SIZE[len(value)],
            value,
        )
        pieces.append(b"".join(parts))
    return pieces


def encode_cell_group(cell_group: CellGroup) -> bytes:
    """One piece, of its sorted cells."""
    row, family, visibility, timestamp, values = cell_group
    first, *qualifiers = sorted(values)
    parts = encode_cells([(row, family, first, visibility, timestamp, values[first])])
    for qualifier in qualifiers:
        if value := values[qualifier]:
            parts += (_QUALIFIER_HEAD[len(qualifier)], qualifier, _VALUE_SIZE[len(value)], value)
        else:
            parts += (_QUALIFIER_HEAD[len(qualifier)], qualifier, _NO_VALUE)
    return b"".join(parts)


def run_of_cells(pieces: Sequence[bytes]) -> Run:
    """One or more from `encode_cells`, in order."""
    return Run(_first_key(pieces[0]), _first_key(pieces[-1]), len(pieces), b"".join(pieces))


def run_of_cell_groups(pieces: Sequence[bytes], cells: int, last_qualifier: bytes) -> Run:
    """One or more from `encode_cell_group`, in order. Finding the others would read every cell."""
    row, family, _, visibility, timestamp = _first_key(pieces[-1])
    last = row, family, last_qualifier, visibility, timestamp
    return Run(_first_key(pieces[0]), last, cells, b"".join(pieces))


def _first_key(piece: bytes) -> Stamped:
    return next(_decoded(piece))[:5]


def decode_block(data: bytes) -> list[Cell]:
    """Raises ValueError for what we do not write."""
    return (core.compiled and core.compiled.read_block(data, Cell)) or list(_decoded(data))


def _decoded(data: bytes) -> Iterator[Cell]:
    reader, key, timestamp = Bytes(data), [b""] * 4, 0
    most_flags = 0
    while not reader.ended:
        if not 0 <= (flags := reader.number(1)) <= most_flags:
            raise ValueError(f"a cell has the flags {flags}")
        most_flags = 2 * _TIMESTAMP - 1
        for index, flag in enumerate((_ROW, _FAMILY, _QUALIFIER, _VISIBILITY)):
            if not flags & flag:
                key[index] = reader.take(reader.vlong())
        if not flags & _TIMESTAMP:
            timestamp = reader.vlong()
        yield Cell._make((*key, timestamp, reader.take(reader.number(4))))


def encode_key(key: Stamped) -> bytes:
    ends = accumulate(map(len, key[:4]))
    return b"".join((*map(vlong, ends), *key[:4], vlong(key[4]), _NOT_DELETED))


class Bytes:
    """Reads from the front. Raises ValueError where the bytes are not as expected."""

    def __init__(self, data: bytes) -> None:
        self._data = data
        self._at = 0

    @property
    def ended(self) -> bool:
        return self._at == len(self._data)

    def take(self, size: int) -> bytes:
        start, self._at = self._at, self._at + size
        if size < 0 or self._at > len(self._data):
            raise ValueError("a length leads past the end")
        return self._data[start : self._at]

    def expect(self, data: bytes) -> None:
        if self.take(len(data)) != data:
            raise ValueError("a header is not as we write it")

    def number(self, size: int) -> int:
        return int.from_bytes(self.take(size), signed=True)

    def vlong(self) -> int:
        first = self.number(1)
        if first >= -112:
            return first
        if first >= -120:
            return int.from_bytes(self.take(-112 - first))
        return ~int.from_bytes(self.take(-120 - first))

    def key(self) -> Stamped:
        row, family, qualifier, visibility = (self.vlong() for _ in range(4))
        parts = self.take(row), self.take(family - row), self.take(qualifier - family)
        key = (*parts, self.take(visibility - qualifier), self.vlong())
        self.expect(_NOT_DELETED)
        return key


BLOCK_BYTES = 100_000

_MAGIC = bytes.fromhex("d111d36891b5d7b639df414092bae150")
_CODEC = b"\2gz"
_NO_BLOCKS = _CODEC + b"\0"
_OWN_INDEX, _CELL_INDEX = b"\2\x11data:BCFile.index" + _CODEC, b"\x10data:RFile.index" + _CODEC
_NOT_ENCRYPTED = b"\0\0\0\7U+1F47B"
_TRAILER = struct.Struct(">qqhh16s")
_CONTAINER_VERSION = 3, 0
# Magic, version, one group: the default one, with its families not listed, and a first key.
_INDEX_HEAD = struct.pack(">iiibib", 0x20637474, 8, 1, 1, -1, 1)
# Blocks in all, level, first block, whether a level follows, and blocks in this level.
_LEVEL = struct.Struct(">iii?i")
_NO_SAMPLES = b"\0"
# The library's stubs declare it as an instance.
_NOT_INFLATABLE = cast(type[Exception], isal_zlib.error)
_LONG = b"\x87"
_REGION = struct.Struct(">cqcqcq")


class _Region(NamedTuple):
    offset: int
    stored: int
    raw: int

    def encode(self) -> bytes:
        return _REGION.pack(_LONG, self.offset, _LONG, self.stored, _LONG, self.raw)

    @classmethod
    def read(cls, reader: Bytes) -> "_Region":
        parts = _REGION.unpack(reader.take(_REGION.size))
        if parts[::2] != (_LONG,) * 3:
            raise ValueError("a block's place is not as we write it")
        return cls(*parts[1::2])


class _Block(NamedTuple):
    last: Stamped
    cells: int
    region: _Region


class RFileWriter:
    """Takes one run or more, in order. Only the index stays in memory."""

    def __init__(self, file: BinaryIO, block_bytes: int = BLOCK_BYTES) -> None:
        self.size = 0
        self.index_size = 0
        self._file = file
        self._block_bytes = block_bytes
        self._ends: tuple[Stamped, Stamped] | None = None
        self._runs: list[bytes] = []
        self._raw = self._cells = 0
        self._entries: list[bytes] = []
        self._write(_MAGIC)

    def add(self, run: Run) -> None:
        first, last, cells, data = run
        if self._ends and first[:4] <= self._ends[1][:4]:
            raise ValueError(f"{first!r} does not sort after {self._ends[1]!r}")
        self._ends = self._ends[0] if self._ends else first, last
        self._runs.append(data)
        self._cells += cells
        self._raw += len(data)
        if self._raw >= self._block_bytes:
            self._close_block(last)

    def finish(self) -> None:
        assert self._ends, "a file holds a cell at least"
        first, last = self._ends
        if self._runs:
            self._close_block(last)
        count = len(self._entries)
        offsets = accumulate(map(len, self._entries), initial=0)
        head = _INDEX_HEAD + encode_key(first) + _LEVEL.pack(count, 0, 0, False, count)
        # The last offset is the entries' total size.
        index = b"".join((head, *(n.to_bytes(4) for n in offsets), *self._entries, _NO_SAMPLES))
        cell_index, own_index = self._compress(index), self._compress(_NO_BLOCKS)
        directory = self.size
        self._write(_OWN_INDEX + own_index.encode() + _CELL_INDEX + cell_index.encode())
        self._write(
            _NOT_ENCRYPTED + _TRAILER.pack(directory, self.size, *_CONTAINER_VERSION, _MAGIC)
        )

    def _close_block(self, last: Stamped) -> None:
        region = self._compress(b"".join(self._runs))
        self._entries.append(encode_key(last) + self._cells.to_bytes(4) + region.encode())
        self.index_size += len(self._entries[-1])
        self._runs, self._raw, self._cells = [], 0, 0

    def _compress(self, data: bytes) -> _Region:
        # Quick before small: Accumulo's next compaction writes the cells again anyway.
        stored = isal_zlib.compress(data, 1)
        self._write(stored)
        return _Region(self.size - len(stored), len(stored), len(data))

    def _write(self, data: bytes) -> None:
        self._file.write(data)
        self.size += len(data)


class RFile:
    """A file of `RFileWriter`'s. Opening it, and every call, raise BadInput if it is damaged."""

    def __init__(self, name: str, file: BinaryIO) -> None:
        self._name = name
        self._file = file
        self.size = file.seek(0, os.SEEK_END)
        with self._blaming_the_file():
            self.first, self._blocks = self._read_index()
        self.last = self._blocks[-1].last
        self.cells = sum(block.cells for block in self._blocks)

    def check(self) -> None:
        """Every block against its checksum. Accumulo imports a damaged file, and then hangs."""
        with self._blaming_the_file():
            for block in self._blocks:
                self._inflate(block.region)

    def blocks(self) -> Iterator[list[Cell]]:
        return map(self._cells_of, self._blocks)

    def row_after(self, row: bytes) -> bytes | None:
        index = bisect_right(self._blocks, row, key=lambda block: block.last[0])
        if index == len(self._blocks):
            return None
        return next(cell.row for cell in self._cells_of(self._blocks[index]) if cell.row > row)

    def _cells_of(self, block: _Block) -> list[Cell]:
        with self._blaming_the_file():
            cells = decode_block(self._inflate(block.region))
            if len(cells) != block.cells or not cells or cells[-1][:5] != block.last:
                raise ValueError("a block does not hold what the index says")
        return cells

    def _read_index(self) -> tuple[Stamped, list[_Block]]:
        trailer = self.size - _TRAILER.size
        start, marker, major, minor, magic = _TRAILER.unpack(self._read(trailer, _TRAILER.size))
        if magic != _MAGIC or self._read(0, len(_MAGIC)) != _MAGIC:
            raise ValueError("it does not begin and end as an RFile does")
        if (major, minor) != _CONTAINER_VERSION or marker != trailer - len(_NOT_ENCRYPTED):
            raise ValueError("its trailer is not as we write it")
        directory = Bytes(self._read(start, trailer - start))
        directory.expect(_OWN_INDEX)
        Bytes(self._inflate(_Region.read(directory))).expect(_NO_BLOCKS)
        directory.expect(_CELL_INDEX)
        index = Bytes(self._inflate(_Region.read(directory)))
        directory.expect(_NOT_ENCRYPTED)
        index.expect(_INDEX_HEAD)
        first = index.key()
        count = _LEVEL.unpack(index.take(_LEVEL.size))[0]
        index.take(4 * (count + 1))
        blocks = [_Block(index.key(), index.number(4), _Region.read(index)) for _ in range(count)]
        if not blocks or any(a.last[:4] >= b.last[:4] for a, b in pairwise(blocks)):
            raise ValueError("its index is empty or out of order")
        return first, blocks

    def _inflate(self, region: _Region) -> bytes:
        if not 0 < region.raw < 2**31:
            raise ValueError("a block has an impossible size")
        inflater = isal_zlib.decompressobj()
        data = inflater.decompress(self._read(region.offset, region.stored), region.raw + 1)
        if len(data) != region.raw or not inflater.eof or inflater.unused_data:
            raise ValueError("a block is not of the size that its index says")
        return data

    def _read(self, offset: int, size: int) -> bytes:
        if not 0 <= offset <= offset + size <= self.size:
            raise ValueError("a part of it lies beyond its end")
        self._file.seek(offset)
        return self._file.read(size)

    @contextmanager
    def _blaming_the_file(self) -> Iterator[None]:
        try:
            yield
        except (ValueError, _NOT_INFLATABLE) as fault:
            cause = fault if isinstance(fault, ValueError) else "a block cannot be decompressed"
            raise BadInput(f"{self._name} is cut short or damaged: {cause}.") from None
