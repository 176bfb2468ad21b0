"""Scans a table tablet by tablet, and locates tablets by scanning the metadata table."""

import asyncio
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from time import monotonic
from typing import TypeAlias, TypeVar

from annostream.streams.accumulo import encoding, iterators, rpc, thrift
from annostream.streams.accumulo.cluster import Cluster
from annostream.streams.accumulo.registry import tablet_server
from annostream.streams.accumulo.rpc import NO_TRACE, Stalled, Transient
from annostream.streams.accumulo.tablets import KeySpan, Server, Tablet, TabletMap, row_start
from annostream.streams.cells import Cell
from annostream.streams.errors import AnnostreamError
from annostream.streams.patterns import Pattern

T = TypeVar("T")
Plan: TypeAlias = dict[Server, dict[Tablet, list[T]]]

NO_STRUCTS = thrift.list_of(thrift.STRUCT, [])
NO_OPTIONS = thrift.map_of([])
_NO_ITERATORS = {6: NO_STRUCTS, 7: NO_OPTIONS}
BATCH_CELLS = 5000
_CLOSE_SECONDS = 1.0
# A search that finds nothing is as silent as a stuck one, while it reads a whole tablet.
_SEARCH_TIMEOUTS = 10
_FIXED_ARGUMENTS = {
    9: thrift.boolean(False),  # wait for writes
    10: thrift.boolean(False),  # isolated
    11: NO_TRACE,
    12: thrift.i64(1),  # batches before the server reads ahead
    14: thrift.i64(1000),  # milliseconds after which a batch is sent as it is, to show progress
    17: thrift.i64(0),
}

_ROOT = "+r"
_METADATA = "!0"
# Each tablet has two cells. Its neighbours are usually wanted next, but there may be a million.
_READ_AHEAD_CELLS = 512
_COLUMNS = thrift.list_of(
    thrift.STRUCT,
    [
        thrift.struct({1: thrift.binary("loc")}).data,
        thrift.struct({1: thrift.binary("~tab"), 2: thrift.binary("~pr")}).data,
    ],
)


class Cursor:
    """A sorted scan of one range. After a fault, it resumes just past the last cell returned."""

    def __init__(
        self,
        cluster: Cluster,
        locator: "Locator",
        span: KeySpan,
        auths: Collection[str],
        *,
        columns: thrift.Value = NO_STRUCTS,
        batch_cells: int = BATCH_CELLS,
        pattern: Pattern | None = None,
    ) -> None:
        self._cluster = cluster
        self._locator = locator
        self._left: KeySpan | None = span
        self._arguments = {4: columns, 5: thrift.i32(batch_cells), 8: thrift.binaries(auths)}
        self._arguments |= iterators.scan_arguments(pattern) if pattern else _NO_ITERATORS
        self._session: tuple[Tablet, int] | None = None
        self._patience = cluster.timeout * (_SEARCH_TIMEOUTS if pattern else 1)
        self._fruitless_seconds = 0.0

    @property
    def done(self) -> bool:
        return self._left is None or self._left.empty

    async def advance(self, table_id: str) -> list[Cell]:
        """The next batch, which may be empty. Too many empty ones in a row raise `Stalled`.

        After a cancellation, the cursor can only be closed.
        """
        if self._left is None or self._left.empty:
            return []
        # Taken out first: after a fault, nobody knows where the session stands.
        session, self._session = self._session, None
        left = self._left
        tablet = session[0] if session else await self._locator.locate(table_id, left.start[0])
        within, beyond = tablet.divide(left)
        began = monotonic()
        try:
            if session:
                scan_id = session[1]
                result = await self._cluster.call(
                    tablet.server, rpc.CONTINUE_SCAN, continuation(scan_id)
                )
            else:
                scan_id, result = await self._start(tablet, within)
        except Transient:
            self._locator.forget(tablet)
            raise
        except asyncio.CancelledError:
            self._session, self._left = session, None
            raise
        cells: list[Cell] = result.get(1, [])
        if result[2]:
            self._session = tablet, scan_id
            self._left = left.after(cells[-1]) if cells else left
        else:
            self._left = beyond
        if cells or not result[2]:
            self._fruitless_seconds = 0.0
        else:
            self._fruitless_seconds += monotonic() - began
            if self._fruitless_seconds > self._patience:
                raise Stalled(tablet.server.address, self._patience)
        return cells

    async def close(self) -> None:
        """Ignores faults, because a server drops an idle scan by itself."""
        session, self._session = self._session, None
        if session is None:
            return
        tablet, scan_id = session
        with suppress(Transient, TimeoutError, AnnostreamError):
            async with (
                asyncio.timeout(_CLOSE_SECONDS),
                self._cluster.connection(tablet.server) as connection,
            ):
                await connection.send(rpc.CLOSE_SCAN, {1: thrift.i64(scan_id), 2: NO_TRACE})

    async def _start(self, tablet: Tablet, span: KeySpan) -> tuple[int, thrift.Struct]:
        arguments = {
            1: await self._cluster.credentials(),
            2: tablet.extent(),
            3: thrift.Value(thrift.STRUCT, encoding.key_range(span)),
            **self._arguments,
            **_FIXED_ARGUMENTS,
        }
        started = await self._cluster.call(tablet.server, rpc.START_SCAN, arguments)
        return started[1], started[2]


def continuation(scan_id: int) -> dict[int, thrift.Value]:
    return {1: thrift.i64(scan_id), 2: NO_TRACE, 3: thrift.i64(0)}


class Locator:
    """Finds the tablet that holds a row, and the tablet server that hosts it.

    The cache may be stale. That is safe, because a server refuses an extent that it does not serve
    exactly, and the caller then calls `forget`.
    """

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._maps: defaultdict[str, TabletMap] = defaultdict(TabletMap)

    async def locate(self, table_id: str, row: bytes) -> Tablet:
        known = self._maps[table_id]
        if tablet := known.find(row):
            return tablet
        tablets = await self._read(table_id, row)
        servers = {tablet.server for tablet in tablets}
        live = {server for server in servers if await self._cluster.registry.is_live(server)}
        for tablet in tablets:
            if tablet.server in live:
                known.add(tablet)
        if tablet := known.find(row):
            return tablet
        raise Transient("a tablet has no live server")

    def forget(self, tablet: Tablet) -> None:
        self._maps[tablet.table_id].discard(tablet)

    async def plan(self, table_id: str, rows: Iterable[tuple[bytes, T]]) -> Plan[T]:
        """Sort items by server and tablet. Those of one row stay together, and in order."""
        # The shared map may change at any await, and a row must not land in two tablets.
        chosen = TabletMap()
        by_tablet: dict[Tablet, list[T]] = {}
        tablet: Tablet | None = None
        for row, item in rows:
            if tablet is None or not tablet.holds(row):
                if (tablet := chosen.find(row)) is None:
                    tablet = await self.locate(table_id, row)
                    if chosen.add(tablet):
                        raise Transient("a tablet is splitting or merging")
                items = by_tablet.setdefault(tablet, [])
            items.append(item)
        plan: Plan[T] = {}
        for tablet, items in by_tablet.items():
            plan.setdefault(tablet.server, {})[tablet] = items
        return plan

    async def _read(self, table_id: str, row: bytes) -> list[Tablet]:
        """The hosted tablets from this row on, as far as one batch goes."""
        if table_id == _ROOT:
            server = await self._cluster.registry.root_server()
            return [Tablet(_ROOT, None, None, server)] if server else []
        prefix = table_id.encode()
        span = KeySpan(row_start(prefix + b";" + row), row_start(prefix + b"<\0"))
        cursor = Cursor(
            self._cluster, self, span, (), columns=_COLUMNS, batch_cells=_READ_AHEAD_CELLS
        )
        cells: list[Cell] = []
        try:
            while not cursor.done and not any(cell.family == b"~tab" for cell in cells):
                cells += await cursor.advance(_ROOT if table_id == _METADATA else _METADATA)
        finally:
            await cursor.close()
        return list(_hosted_tablets(table_id, cells))


def _hosted_tablets(table_id: str, cells: Iterable[Cell]) -> Iterator[Tablet]:
    location: Cell | None = None
    for cell in cells:
        if cell.family == b"loc":
            location = cell
        elif location is not None and location.row == cell.row:
            _, bounded, end = cell.row.partition(b";")
            previous = cell.value[1:] if cell.value.startswith(b"\1") else None
            server = tablet_server(location.value.decode(), location.qualifier.decode())
            yield Tablet(table_id, end if bounded else None, previous, server)
