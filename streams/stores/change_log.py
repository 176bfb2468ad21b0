"""The change log: a table that says which annotations were stored when, and holds no content.

A cell holds the entries of one batch that share a visibility, and is under that visibility. Its row
is `time·writer`, with 13 digits of milliseconds, so a scan goes by time. Its family is the format's
version, `v1`. Its value is a line of JSON that describes each entry, and then the five parts of
every identity, with `·` between all parts. `·` is a NUL byte, which no identity holds.

Rows that do not start with a digit are not entries. The row `start` says from when the log is
complete, and the row `head·writer` how far that writer has numbered. A writer's id starts with the
time at which it was taken and is used for hours only, so the recent heads are one range of rows.
"""

import asyncio
import json
import secrets
import time
from collections import defaultdict
from collections.abc import AsyncGenerator, Callable, Collection, Iterable, Iterator, Sequence
from contextlib import aclosing
from itertools import chain, islice

from annostream.streams.cells import Cell, Key, Mutation, Range
from annostream.streams.errors import ConstraintViolation, Misconfigured, Unavailable
from annostream.streams.model.changes import Change, Head, LogEntry
from annostream.streams.model.identity import Identity
from annostream.streams.settings.kinds import MIB
from annostream.streams.stores.protocol import Store
from annostream.streams.stores.unannounced import Span, read_spans
from annostream.streams.support.concurrency import groups

LATE_MS = 30_000
"""What is acknowledged has an entry that could be read this soon after the entry's time."""
OVERLAP_MS = LATE_MS + 5 * 60_000
"""How far a reader goes back, to allow for a slow write and for clocks that differ."""
KEPT_MS = 24 * 3_600_000
"""Entries younger than this are never trimmed."""

# Far less than is kept, so a writer whose head was trimmed never writes under that id again.
_ID_LIFE_MS = 12 * 3_600_000
_VERSION = b"v1"
_START = b"start"
_HEAD = b"head"
_LATEST_MS = 10**13 - 1
# Far below the size of request that a tablet server takes.
_CELL_BYTES = MIB // 2
_PARTS = len(Identity._fields)

_Encoded = tuple[bytes, bytes]
"""An entry's description, and its identities."""


class ChangeLogWriter:
    """Appends to the log under an id of its own, one batch at a time."""

    def __init__(self, store: Store, table: str, clock: Callable[[], float] = time.time) -> None:
        self._store = store
        self._table = table
        self._clock = clock
        self._span: Span | None = None
        self._take_new_id(0)

    def _take_new_id(self, now: int) -> None:
        self.id = _id_prefix(now) + secrets.token_hex(6)
        self._next_number = 0
        self._cells_written = 0
        self._first_time = self._last_time = now

    async def append(self, changes: Sequence[Change]) -> list[LogEntry]:
        """Returns an entry for each change. After an error, append the same changes again.

        They then get the same numbers, so that none is missing, and a fresh time, so that no
        reader has passed it.
        """
        if not changes:
            return []
        has_unnumbered = not all(change.is_numbered for change in changes)
        if has_unnumbered and self._span and self._span.last_time == self._now():
            # Two spans would share that millisecond, and a subscription would get it twice.
            await asyncio.sleep(0.002)
        now = self._now()
        if not (self._cells_written and self._last_time <= now < self._first_time + _ID_LIFE_MS):
            self._take_new_id(now)
        self._last_time = now
        entries, number = [], self._next_number
        for change in changes:
            count = len(change.identities) if change.is_numbered else 0
            entries.append(LogEntry(now, self.id, range(number, number + count), change))
            number += count
        mutations = [*self._mutations(now, entries), self._head(number)]
        try:
            await self._store.write(self._table, mutations)
            if has_unnumbered:
                self._span = Span.after(self._span, self.id, now)
                await self._store.write(self._table, [self._span.mutation])
        except ConstraintViolation:
            raise Misconfigured(
                f"A constraint of table {self._table} refuses the change log's entries. Remove "
                "the constraint, or grant the account the authorizations that it asks for."
            ) from None
        if self._now() - now > LATE_MS:
            raise Unavailable(f"Table {self._table} took over {LATE_MS // 1000} s for a write.")
        self._next_number = number
        return entries

    def _now(self) -> int:
        return int(self._clock() * 1000)

    def _head(self, end: int) -> Mutation:
        row, value = _HEAD + b"\0" + self.id.encode(), (end, self._first_time, self._last_time)
        # The timestamp grows with every attempt, so one that arrives late replaces nothing.
        cell = Cell(row, _VERSION, b"", b"", self._cells_written, b"%d %d %d" % value)
        return Mutation(row, [cell])

    def _mutations(self, now: int, entries: Iterable[LogEntry]) -> Iterator[Mutation]:
        row = _row(now) + b"\0" + self.id.encode()
        by_visibility: dict[bytes, list[_Encoded]] = defaultdict(list)
        for entry in entries:
            by_visibility[entry.change.visibility] += _encoded(entry)
        for visibility, encoded in by_visibility.items():
            for some in groups(encoded, lambda own: len(own[0]) + len(own[1]), _CELL_BYTES):
                heads, identities = zip(*some, strict=True)
                value = b"[%b]\n%b" % (b",".join(heads), b"\0".join(identities))
                qualifier = b"%012x" % self._cells_written
                self._cells_written += 1
                yield Mutation(row, [Cell(row, _VERSION, qualifier, visibility, now, value)])


class ChangeLog:
    """Reads a region's change log, and keeps track of the time that it covers."""

    def __init__(self, store: Store, table: str) -> None:
        self._store = store
        self._table = table

    async def scan(
        self, auths: Collection[str], since: int = 0, until: int | None = None
    ) -> AsyncGenerator[list[LogEntry], None]:
        """The visible entries from `since` up to, and without, `until`, in the order of time."""
        async with aclosing(self._cells(auths, since, until)) as batches:
            async for cells in batches:
                # Identities take several times their bytes once they are decoded.
                for some in groups(cells, lambda cell: len(cell.value), _CELL_BYTES):
                    yield [entry for cell in some for entry in entries_in(self._table, cell)]

    async def heads(self, since: int = 0) -> list[Head]:
        """One for each writer, at least of those that have written since that time.

        A head may be readable up to `LATE_MS` before its last entries.
        """
        return [head for head, _ in await self._heads(since)]

    async def start(self) -> int | None:
        """From when the log is complete: 0 if it is as old as the annotations, None if unknown."""
        cells = await self._store.lookup(self._table, [Range.of_row(_START)], ())
        return max((int(cell.qualifier) for cell in cells if cell.family == _VERSION), default=None)

    async def start_at(self, moment: int) -> None:
        """The latest of the times that were ever given counts."""
        cell = Cell(_START, _VERSION, _row(moment), b"", moment, b"")
        await self._store.write(self._table, [Mutation(_START, [cell])])

    async def trim(
        self,
        before: int,
        auths: Collection[str],
        on_progress: Callable[[int], None],
        keeps: Callable[[Change], bool] = lambda _: False,
    ) -> int:
        """Delete the visible entries from before a time. Returns how many identities they had.

        An entry that is kept also keeps those that share its cell.
        """
        removed, start = 0, await self.start()

        async def delete(cells: list[Cell]) -> None:
            nonlocal start
            # First, so that the log never claims a time of which it has lost a part.
            if start is not None and start < before:
                await self.start_at(start := before)
            await self._store.delete(self._table, cells)

        async with aclosing(self._cells(auths, 0, before)) as batches:
            async for old_cells in batches:
                cells = [
                    cell
                    for cell in old_cells
                    if not any(keeps(entry.change) for entry in entries_in(self._table, cell))
                ]
                if cells:
                    await delete([c._replace(value=b"") for c in cells])
                count = sum((cell.value.count(b"\0") + 1) // _PARTS for cell in cells)
                removed += count
                on_progress(count)
        spans = await read_spans(self._store, self._table)
        old = [span.cell for span in spans if span.last_time < before]
        old += [cell for head, cell in await self._heads() if head.last_time < before]
        if old:
            await delete(old)
        return removed

    async def _heads(self, since: int = 0) -> list[tuple[Head, Cell]]:
        first = _HEAD + b"\0" + _id_prefix(since - _ID_LIFE_MS).encode()
        rows = Range(Key(first), Key(_HEAD + b"\1"))
        async with aclosing(self._store.scan(self._table, rows, ())) as batches:
            found = [cell async for cells in batches for cell in cells if cell.family == _VERSION]
        return [
            (Head(cell.row.partition(b"\0")[2].decode(), *map(int, cell.value.split())), cell)
            for cell in found
        ]

    async def _cells(
        self, auths: Collection[str], since: int, until: int | None
    ) -> AsyncGenerator[list[Cell], None]:
        start, stop = _row(since), _row(_LATEST_MS if until is None else until)
        if start >= stop:
            return
        scan = self._store.scan(self._table, Range(Key(start), Key(stop)), auths)
        async with aclosing(scan) as batches:
            async for cells in batches:
                yield cells


def entries_in(table: str, cell: Cell) -> list[LogEntry]:
    """Passing over a cell would lose annotations without a sign, so damage is an error."""
    moment, _, writer = cell.row.decode(errors="replace").partition("\0")
    try:
        if cell.family == _VERSION:
            return list(_entries(int(moment), writer, cell))
    except (ValueError, TypeError):
        pass
    raise Misconfigured(
        f"Table {table} has a cell that is damaged or from a later release, in the row "
        f"that starts with {moment!r}. Upgrade annostream, or delete that row and run "
        "`annostream sync --all` with each peer."
    )


def _row(moment: int) -> bytes:
    return b"%013d" % min(max(moment, 0), _LATEST_MS)


def _id_prefix(moment: int) -> str:
    return f"{min(max(moment, 0), _LATEST_MS):011x}"


def _encoded(entry: LogEntry) -> list[_Encoded]:
    """In several parts if it is too large for one cell."""
    change, count = entry.change, len(entry.change.identities)
    if not count:
        return []
    identities = "\0".join(chain.from_iterable(change.identities)).encode()
    first = entry.numbers.start if change.is_numbered else None
    digests = [digest.hex() for digest in change.digests]
    fields = change.kind, change.origin, change.path, change.id_type, first, count, change.size
    head = json.dumps([*fields, digests], separators=(",", ":")).encode()
    if count > 1 and len(head) + len(identities) > _CELL_BYTES:
        return _encoded(entry.part(0, count // 2)) + _encoded(entry.part(count // 2, count))
    return [(head, identities)]


def _entries(moment: int, writer: str, cell: Cell) -> Iterator[LogEntry]:
    heads, _, rest = cell.value.partition(b"\n")
    parts = iter(rest.decode().split("\0"))
    identities = map(Identity._make, zip(*[parts] * _PARTS, strict=True))
    for kind, origin, path, id_type, first, count, size, digests in json.loads(heads):
        if len(own := list(islice(identities, count))) != count:
            raise ValueError("The cell is cut short.")
        is_numbered, hashes = first is not None, tuple(map(bytes.fromhex, digests))
        change = Change(
            kind, origin, tuple(path), id_type, cell.visibility, own, is_numbered, hashes, size
        )
        numbers = range(first, first + count) if is_numbered else range(0)
        yield LogEntry(moment, writer, numbers, change)
