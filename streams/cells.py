"""Sorted cells: the vocabulary that the model, the stores and the Accumulo client share.

Cells sort by row, family, qualifier and visibility, each as unsigned bytes. Of several cells
with one key, a store keeps the newest.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from enum import Enum
from functools import partial
from typing import NamedTuple


class Cell(NamedTuple):
    """One key and its value."""

    row: bytes
    family: bytes
    qualifier: bytes
    visibility: bytes
    timestamp: int
    value: bytes


new_cell = partial(tuple.__new__, Cell)
"""From a tuple, at half the cost of calling Cell, whose constructor is written in Python."""


def size_of(cells: Iterable[Cell]) -> int:
    """The bytes of their qualifiers and values, which neighbours do not share."""
    return sum([len(cell[2]) + len(cell[5]) for cell in cells])


class CellGroup(NamedTuple):
    """Cells that differ in qualifier and value alone. It costs far less than as many `Cell`s."""

    row: bytes
    family: bytes
    visibility: bytes
    timestamp: int
    values: Mapping[bytes, bytes]
    """By qualifier."""

    def cells(self) -> list[Cell]:
        row, family, visibility, timestamp, values = self
        return [
            new_cell((row, family, qualifier, visibility, timestamp, value))
            for qualifier, value in values.items()
        ]

    def first(self) -> Cell:
        row, family, visibility, timestamp, values = self
        qualifier = next(iter(values))
        return new_cell((row, family, qualifier, visibility, timestamp, values[qualifier]))


class CellGroups:
    """Reads as the cells of its groups. A store may take the groups instead."""

    def __init__(self, groups: Sequence[CellGroup]) -> None:
        self.groups = groups

    def __iter__(self) -> Iterator[Cell]:
        return (cell for group in self.groups for cell in group.cells())


class Mutation(NamedTuple):
    """Cells of one row, written all together or not at all."""

    row: bytes
    cells: Sequence[Cell]


def by_row(cells: Iterable[Cell]) -> list[Mutation]:
    """One mutation for each row."""
    rows: dict[bytes, list[Cell]] = defaultdict(list)
    for cell in cells:
        rows[cell.row].append(cell)
    return [Mutation(*row) for row in rows.items()]


class ConditionalMutation(NamedTuple):
    """A mutation that is applied only if the row has all of `present` and none of `absent`.

    Of a cell in `absent`, only family, qualifier and visibility count. In `present` its value
    counts too.
    """

    row: bytes
    cells: Sequence[Cell] | CellGroups
    absent: Sequence[Cell]
    present: Sequence[Cell] = ()
    deleted: Sequence[Cell] = ()
    """Removed in the same step, unless a newer cell has their key."""


class Verdict(Enum):
    """What became of a conditional mutation."""

    ACCEPTED = "accepted"
    # Also the answer when a reply was lost and the first try had landed.
    REJECTED = "rejected"
    VIOLATED = "violated"
    # Too large for the server, and not written. A smaller mutation may fit.
    OVERSIZED = "oversized"


class Key(NamedTuple):
    """The position just before every cell that has this row, family and qualifier."""

    row: bytes
    family: bytes = b""
    qualifier: bytes = b""


class Range(NamedTuple):
    """The cells from `start` up to, and without, `stop`. None leaves that end open."""

    start: Key | None = None
    stop: Key | None = None

    @classmethod
    def of_row(cls, row: bytes) -> "Range":
        return cls(Key(row), Key(row + b"\0"))

    @classmethod
    def of_families(cls, row: bytes, *parts: bytes) -> "Range":
        """The families of a row whose leading NUL-separated parts are these."""
        prefix = b"\0".join(parts)
        return cls(Key(row, prefix + b"\0"), Key(row, prefix + b"\1"))

    @classmethod
    def of_qualifiers(cls, row: bytes, family: bytes, *parts: bytes) -> "Range":
        """The qualifiers of a family whose leading NUL-separated parts are these."""
        prefix, new = b"\0".join(parts), tuple.__new__
        start, stop = (row, family, prefix + b"\0"), (row, family, prefix + b"\1")
        return new(cls, (new(Key, start), new(Key, stop)))
