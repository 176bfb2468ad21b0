"""Tablets, the ranges of keys that they hold, and a table's map of them. No I/O."""

from bisect import bisect_right
from collections.abc import Iterable
from functools import lru_cache
from operator import attrgetter
from typing import NamedTuple, TypeAlias

from annostream.streams.accumulo import thrift
from annostream.streams.cells import Cell, Key, Range

NEWEST = 2**63 - 1
_OLDEST = -(2**63)

# Row, family, qualifier, visibility, and NEWEST less the timestamp: it sorts as Accumulo's keys do.
Position: TypeAlias = tuple[bytes, bytes, bytes, bytes, int]


def row_start(row: bytes) -> Position:
    return row, b"", b"", b"", 0


class KeySpan(NamedTuple):
    """A range of keys that includes `start` and excludes `stop`."""

    start: Position
    stop: Position | None

    @classmethod
    def of(cls, keys: Range) -> "KeySpan":
        start, stop = keys
        return cls((*(start or Key(b"")), b"", 0), None if stop is None else (*stop, b"", 0))

    @property
    def empty(self) -> bool:
        return self.stop is not None and self.start >= self.stop

    def after(self, cell: Cell) -> "KeySpan":
        row, family, qualifier, visibility, timestamp, _ = cell
        if timestamp == _OLDEST:
            following = (row, family, qualifier, visibility + b"\0", 0)
        else:
            following = (row, family, qualifier, visibility, NEWEST - timestamp + 1)
        return KeySpan(max(self.start, following), self.stop)


def merged(spans: Iterable[KeySpan]) -> list[KeySpan]:
    """The same keys, in sorted spans that do not overlap."""
    result: list[KeySpan] = []
    for span in sorted((span for span in spans if not span.empty), key=attrgetter("start")):
        if not result or ((stop := result[-1].stop) is not None and stop < span.start):
            result.append(span)
        elif stop is not None and (span.stop is None or span.stop > stop):
            result[-1] = KeySpan(result[-1].start, span.stop)
    return result


class Server(NamedTuple):
    """One run of a server. It is dead once `session` no longer holds the ZooKeeper `lock`."""

    address: str
    lock: str
    session: int


class Tablet(NamedTuple):
    """A tablet and its server. It holds `previous` < row <= `end`, and None is unbounded."""

    table_id: str
    end: bytes | None
    previous: bytes | None
    server: Server

    @property
    def first_row(self) -> bytes:
        return b"" if self.previous is None else self.previous + b"\0"

    def holds(self, row: bytes) -> bool:
        return (self.previous is None or self.previous < row) and (
            self.end is None or row <= self.end
        )

    def divide(self, span: KeySpan) -> tuple[KeySpan, KeySpan | None]:
        """Of a span that starts in this tablet, the part within it and the part beyond."""
        if self.end is not None and (span.stop is None or span.stop[0] > self.end):
            border = row_start(self.end + b"\0")
            if span.stop is None or span.stop > border:
                return KeySpan(span.start, border), KeySpan(border, span.stop)
        return span, None

    def extent(self) -> thrift.Value:
        return _extent(*self[:3])


@lru_cache(maxsize=4096)
def _extent(*parts: str | bytes | None) -> thrift.Value:
    numbered = enumerate(parts, start=1)
    return thrift.struct({n: thrift.binary(part) for n, part in numbered if part is not None})


def end_of(extent: thrift.Struct) -> bytes | None:
    """What tells apart the tablets of one request, when its reply names them."""
    return extent.get(2)


class TabletMap:
    """The known tablets of a table. They never overlap, and may leave gaps."""

    def __init__(self) -> None:
        self._first_rows: list[bytes] = []
        self._tablets: list[Tablet] = []

    def find(self, row: bytes) -> Tablet | None:
        index = bisect_right(self._first_rows, row) - 1
        return self._tablets[index] if index >= 0 and self._tablets[index].holds(row) else None

    def add(self, tablet: Tablet) -> list[Tablet]:
        """It replaces those that it overlaps, which are returned."""
        row = tablet.first_row
        low = bisect_right(self._first_rows, row) - (self.find(row) is not None)
        high = None if tablet.end is None else bisect_right(self._first_rows, tablet.end)
        replaced = self._tablets[low:high]
        self._first_rows[low:high] = [row]
        self._tablets[low:high] = [tablet]
        return replaced

    def discard(self, tablet: Tablet) -> None:
        if self.find(tablet.first_row) == tablet:
            index = bisect_right(self._first_rows, tablet.first_row) - 1
            del self._first_rows[index], self._tablets[index]
