"""Keeps the uid lists and counts of DataWave's global index and reverse index.

A table that DataWave made has its combiner, which adds up the cells of a key. It is given only
the new uids. Any other table keeps a key's newest cell, so there each cell must be the whole entry.
That is read from the shard table's field index, after the documents have been written to it.

Such an entry's timestamp is its day plus a millisecond for each uid after the first. The field
index only grows, so the latest reading wins in whatever order the writes arrive. That needs no
lock, and repeating an ingest changes nothing.
"""

import asyncio
import time
import uuid
from collections.abc import Collection, Iterable, Sequence
from contextlib import aclosing
from datetime import date
from typing import TypeAlias

from annostream.streams.cells import Cell, Key, Mutation, Range, by_row
from annostream.streams.documents.shard_layout import (
    MAX_LISTED_UIDS,
    field_index_span,
    listed_uids,
    overflowed_list,
    uid_list,
)
from annostream.streams.documents.uid import DAY_MILLIS, millis_of
from annostream.streams.stores.protocol import Store
from annostream.streams.support.concurrency import gather_or_cancel, groups

# Row, family, qualifier and visibility.
_Key: TypeAlias = tuple[bytes, bytes, bytes, bytes]
_Column: TypeAlias = tuple[bytes, bytes, bytes]

_MAX_UNCOUNTED = 50_000
_SCANS_AT_ONCE = 8
_COUNTS_PER_WRITE = 1000

# A killed run can leave its probe, until a later one deletes it. No query selects it meanwhile,
# since it has no field or data type of DataWave's, and a day before any range of dates.
_PROBE_ROW = b"\0annostream\0"
_PROBE_COLUMN = b"ANNOSTREAM_PROBE", b"00010101_0\0annostream", b""
_PROBES = Range(Key(_PROBE_ROW), Key(_PROBE_ROW + b"\xff"))
_PROBE_MILLIS = 3_600_000


class GlobalIndex:
    """Writes one index table.

    Counting an entry of over 20 uids reads all of them, so it is put off until `recount`.
    """

    def __init__(self, store: Store, table: str, shard_table: str, *, reverse: bool) -> None:
        self._store = store
        self._table = table
        self._shard_table = shard_table
        self._reverse = reverse
        self._has_combiner: bool | None = None
        self._uncounted: set[_Key] = set()

    async def not_counted(self, cells: Sequence[Cell], auths: Collection[str]) -> Sequence[Cell]:
        """The cells to `add`. Call it before their documents are written to the shard table.

        An entry that is too long to list its uids cannot tell the combiner which it has counted,
        so those that the field index already has are left out.
        """
        if not cells or not await self.has_combiner():
            return cells
        stored = await self._stored({cell[:4] for cell in cells}, auths)
        long = {key for key, cell in stored.items() if listed_uids(cell.value) is None}
        terms = {cell: self._term(cell) for cell in cells if cell[:4] in long}
        known = await self._at(self._shard_table, terms.values(), auths) if terms else {}
        return [c for c in cells if c not in terms or (*terms[c], c.visibility) not in known]

    async def add(self, cells: Sequence[Cell], auths: Collection[str]) -> None:
        """Add the index cells of documents that are in the shard table."""
        if not cells:
            return
        if await self.has_combiner():
            await self._add_new_uids(cells, auths)
        else:
            await self.rewrite(cells, auths)

    async def has_combiner(self) -> bool:
        """Found out by trying, since only a table's administrators may read its configuration."""
        if self._has_combiner is None:
            row, now = _PROBE_ROW + uuid.uuid4().hex.encode(), int(time.time() * 1000)
            key = row, *_PROBE_COLUMN
            older, newer = Cell(*key, now, uid_list(["a"])), Cell(*key, now + 1, uid_list(["b"]))
            found = []
            try:
                await self._store.write(self._table, [Mutation(row, [older, newer])])
                found = await self._store.lookup(self._table, [_PROBES], ())
            finally:
                abandoned = [cell for cell in found if cell.timestamp < now - _PROBE_MILLIS]
                await self._store.delete(self._table, [newer, *abandoned])
            self._has_combiner = newer not in found
        return self._has_combiner

    async def rewrite(self, cells: Sequence[Cell], auths: Collection[str]) -> None:
        """Make the entries at these cells' keys whole, in a table without the combiner."""
        entries = _uids_by_key(cells)
        stored = await self._stored(entries, auths)
        lists: dict[_Key, set[str]] = {}
        for key, own in entries.items():
            old = listed_uids(stored[key].value) if key in stored else ()
            if own is None or old is None:
                self._uncounted.add(key)
            else:
                lists[key] = own.union(old)
        # These are written with the uids at hand, since `recount` is going to read them all.
        long = {key for key, uids in lists.items() if len(uids) > MAX_LISTED_UIDS}
        self._uncounted |= long
        await self._complete({key: lists[key] for key in lists.keys() - long}, auths)
        # A lone uid keeps the timestamp that DataWave gives it, also before 1970.
        days = {cell[:4]: cell.timestamp for cell in cells}
        whole = (
            Cell(*key, days[key] if len(uids) == 1 else _timestamp(key, len(uids)), uid_list(uids))
            for key, uids in lists.items()
        )
        await self._write(cell for cell in whole if cell != stored.get(cell[:4]))
        if len(self._uncounted) >= _MAX_UNCOUNTED:
            await self.recount(auths)

    async def recount(self, auths: Collection[str]) -> None:
        """Count the entries that were too long to list when documents were added to them."""
        scans = asyncio.Semaphore(_SCANS_AT_ONCE)

        async def counted(key: _Key) -> int:
            async with scans:
                return await self._count(key, auths)

        for keys in groups(sorted(self._uncounted), len, 1 << 30, _COUNTS_PER_WRITE):
            counts = await gather_or_cancel(*map(counted, keys))
            await self._write(
                Cell(*key, _timestamp(key, count), overflowed_list(count))
                for key, count in zip(keys, counts, strict=True)
                if count
            )
        self._uncounted.clear()

    async def _add_new_uids(self, cells: Sequence[Cell], auths: Collection[str]) -> None:
        entries = _uids_by_key(cells)
        stored = await self._stored(entries, auths)
        days = {cell[:4]: cell.timestamp for cell in cells}
        added = []
        for key, own in entries.items():
            old = listed_uids(stored[key].value) if key in stored else ()
            if new := set(own or ()).difference(old or ()):
                added.append(Cell(*key, days[key], uid_list(new)))
        await self._write(added)

    async def _stored(self, keys: Iterable[_Key], auths: Collection[str]) -> dict[_Key, Cell]:
        return await self._at(self._table, (key[:3] for key in keys), auths)

    async def _at(
        self, table: str, columns: Iterable[_Column], auths: Collection[str]
    ) -> dict[_Key, Cell]:
        spans = [Range(Key(*key), Key(*key[:2], key[2] + b"\0")) for key in sorted(set(columns))]
        return {cell[:4]: cell for cell in reversed(await self._store.lookup(table, spans, auths))}

    async def _complete(self, lists: dict[_Key, set[str]], auths: Collection[str]) -> None:
        """Add the uids that the field index has, which another ingest may have written."""
        spans = {key: self._span(key) for key in lists}
        by_term = {(span.start, key[3]): lists[key] for key, span in spans.items()}
        for cell in await self._store.lookup(self._shard_table, [*set(spans.values())], auths):
            term, _, uid = cell.qualifier.rpartition(b"\0")
            if uids := by_term.get((Key(cell.row, cell.family, term + b"\0"), cell.visibility)):
                uids.add(uid.decode(errors="replace"))

    async def _count(self, key: _Key, auths: Collection[str]) -> int:
        span, count = self._span(key), 0
        assert span.start is not None
        # A longer value can begin with this one, a NUL and the data type.
        nuls = span.start.qualifier.count(b"\0")
        async with aclosing(self._store.scan(self._shard_table, span, auths)) as batches:
            async for cells in batches:
                count += sum(
                    c.visibility == key[3] and c.qualifier.count(b"\0") == nuls for c in cells
                )
        return count

    def _span(self, key: _Key) -> Range:
        row, field, qualifier, _ = key
        shard, _, data_type = qualifier.partition(b"\0")
        value = row.decode()[::-1].encode() if self._reverse else row
        return field_index_span(shard, field, value, data_type)

    def _term(self, cell: Cell) -> _Column:
        """Where the field index has the document of this cell."""
        start, [uid] = self._span(cell[:4]).start, listed_uids(cell.value) or ()
        assert start is not None
        return start.row, start.family, start.qualifier + uid.encode()

    async def _write(self, cells: Iterable[Cell]) -> None:
        if mutations := by_row(cells):
            await self._store.write(self._table, mutations)


def _uids_by_key(cells: Iterable[Cell]) -> dict[_Key, set[str] | None]:
    """None for a cell that only counts its uids. A bulk job has such, and one cell to a key."""
    entries: dict[_Key, set[str] | None] = {}
    for cell in cells:
        if (uids := listed_uids(cell.value)) is None:
            entries[cell[:4]] = None
        elif (known := entries.setdefault(cell[:4], set())) is not None:
            known.update(uids)
    return entries


def _timestamp(key: _Key, count: int) -> int:
    day = millis_of(date.fromisoformat(key[2][:8].decode()))
    # DataWave rounds a time before 1970 up to the next midnight.
    return day + (DAY_MILLIS if day < 0 else 0) + count - 1
