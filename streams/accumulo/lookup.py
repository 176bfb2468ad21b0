"""Reads many ranges at once, with as few multi-scans on each server as its frames allow."""

from collections import deque
from collections.abc import Collection, Sequence
from functools import partial
from operator import attrgetter

from annostream.streams.accumulo import encoding, rpc, thrift
from annostream.streams.accumulo.cluster import Cluster
from annostream.streams.accumulo.connection import Arguments, calls
from annostream.streams.accumulo.operation import Operation, on_each_server
from annostream.streams.accumulo.rpc import NO_TRACE, Transient
from annostream.streams.accumulo.scan import NO_OPTIONS, NO_STRUCTS, Cursor, Locator, continuation
from annostream.streams.accumulo.tablets import NEWEST, KeySpan, Server, Tablet, end_of, merged
from annostream.streams.cells import Cell, Range, size_of
from annostream.streams.errors import TooLarge

_FIXED_ARGUMENTS = {
    3: NO_STRUCTS,  # columns
    4: NO_STRUCTS,  # iterators
    5: NO_OPTIONS,
    7: thrift.boolean(False),  # wait for writes
    8: NO_TRACE,
    10: thrift.i64(NEWEST),  # no time limit on a batch
    13: thrift.i64(0),
}

# A range, and its TRange.
_Encoded = tuple[KeySpan, bytes]


class Overflow(Exception):
    """A lookup has found more than it may hold."""


class Lookup:
    """One read of many ranges, as a Java BatchScanner does it, but with sorted results."""

    def __init__(
        self,
        cluster: Cluster,
        locator: Locator,
        table: str,
        auths: Collection[str],
        max_bytes: int | None = None,
    ) -> None:
        self._cluster = cluster
        self._locator = locator
        self._auths = auths
        self._operation = Operation(cluster, "read", table, auths)
        self._left: list[KeySpan] = []
        self._cells: list[Cell] = []
        self._room = max_bytes

    async def run(self, ranges: Sequence[Range]) -> list[Cell]:
        self._left = merged(map(KeySpan.of, ranges))
        if len(self._left) == 1:
            await self._scan(self._left[0])
        else:
            await self._operation.run(self._attempt)
            # Tablets come in any order, but each row's cells come sorted, also across attempts.
            self._cells.sort(key=attrgetter("row"))
        return self._cells

    async def _scan(self, span: KeySpan) -> None:
        """A plain scan ends by itself, which saves the server a call."""
        cursor = Cursor(self._cluster, self._locator, span, self._auths)

        async def attempt() -> None:
            table_id = await self._operation.table_id()
            self._cells += self._counted(await cursor.advance(table_id))
            while not cursor.done:
                self._operation.check_time()
                self._cells += self._counted(await cursor.advance(table_id))

        try:
            await self._operation.run(attempt)
        finally:
            await cursor.close()

    def _counted(self, cells: list[Cell]) -> list[Cell]:
        if not self._has_room_for(cells):
            raise Overflow
        return cells

    def _has_room_for(self, cells: Sequence[Cell]) -> bool:
        if self._room is None:
            return True
        self._room -= size_of(cells)
        return self._room >= 0

    async def _attempt(self) -> None:
        table_id = await self._operation.table_id()
        pieces = []
        tablet: Tablet | None = None
        for span in self._left:
            rest: KeySpan | None = span
            while rest is not None:
                if tablet is None or not tablet.holds(rest.start[0]):
                    tablet = await self._locator.locate(table_id, rest.start[0])
                piece, rest = tablet.divide(rest)
                pieces.append((piece.start[0], (piece, encoding.key_range(piece))))
        plan = await self._locator.plan(table_id, pieces)
        for tablets in plan.values():
            if any(t.divide(piece)[1] for t, its in tablets.items() for piece, _ in its):
                raise Transient("a tablet is splitting or moving")
        login = {1: await self._cluster.credentials(), 6: thrift.binaries(self._auths)}
        self._left = []
        await on_each_server(plan, partial(self._read, login))

    async def _read(
        self, login: dict[int, thrift.Value], server: Server, work: dict[Tablet, list[_Encoded]]
    ) -> None:
        room = self._cluster.room(server) - sum(len(value.data) for value in login.values())
        waiting = deque(calls(work, lambda each: len(each[1]), room))
        try:
            while waiting:
                await self._read_once(server, login, waiting.popleft())
        finally:
            self._left += [span for call in waiting for own in call.values() for span, _ in own]

    async def _read_once(
        self, server: Server, login: Arguments, work: dict[Tablet, list[_Encoded]]
    ) -> None:
        unfinished = {tablet.end: tablet for tablet in work}
        cells: list[Cell] = []
        try:
            await self._multi_scan(server, login, work, unfinished, cells)
            if unfinished:
                raise Transient("a tablet is splitting or moving")
        except TooLarge:
            if sum(map(len, work.values())) == 1:
                raise
            raise Transient("a call was packed before the server's limit was known") from None
        finally:
            self._cells += cells
            for tablet in unfinished.values():
                self._locator.forget(tablet)
                self._left += _unread(tablet, [span for span, _ in work[tablet]], cells)

    async def _multi_scan(
        self,
        server: Server,
        login: Arguments,
        work: dict[Tablet, list[_Encoded]],
        unfinished: dict[bytes | None, Tablet],
        cells: list[Cell],
    ) -> None:
        ranges = [
            (tablet.extent(), thrift.list_of(thrift.STRUCT, [data for _, data in own]))
            for tablet, own in work.items()
        ]
        arguments = {**login, 2: thrift.map_of(ranges), **_FIXED_ARGUMENTS}
        async with self._cluster.connection(server) as connection:
            started = await connection.call(rpc.START_MULTI_SCAN, arguments)
            scan_id, result = started[1], started[2]
            while True:
                cells += result.get(1, ())
                for extent in result.get(3, ()):
                    unfinished.pop(end_of(extent), None)
                if not self._has_room_for(result.get(1, ())) or not result[7]:
                    break
                self._operation.check_time()
                result = await connection.call(rpc.CONTINUE_MULTI_SCAN, continuation(scan_id))
            await connection.send(rpc.CLOSE_MULTI_SCAN, {1: thrift.i64(scan_id), 2: NO_TRACE})
        if not self._has_room_for(()):
            raise Overflow


def _unread(tablet: Tablet, spans: list[KeySpan], cells: list[Cell]) -> list[KeySpan]:
    """Tablets come in any order, but each one's cells come sorted."""
    last = next((cell for cell in reversed(cells) if tablet.holds(cell.row)), None)
    if last is None:
        return spans
    return [rest for span in spans if not (rest := span.after(last)).empty]
