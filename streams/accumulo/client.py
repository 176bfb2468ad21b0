"""The client. It belongs to one event loop, connects on first use, and takes concurrent calls.

Every call retries through splits, moves and server deaths for `timeout` seconds, then raises
`Unavailable`. A wrong login, instance or permission raises `Misconfigured` at once. Calls are
packed to fit each server's frame limit, and a mutation or a key that cannot fit raises `TooLarge`.
"""

from collections.abc import AsyncGenerator, Collection, Sequence
from contextlib import aclosing
from copy import copy
from functools import partial
from ssl import SSLContext
from typing import Self

from annostream.streams.accumulo.admin import Tables, Users
from annostream.streams.accumulo.cluster import Cluster, Contact
from annostream.streams.accumulo.connection import Pool
from annostream.streams.accumulo.imports import Imports
from annostream.streams.accumulo.lookup import Lookup, Overflow
from annostream.streams.accumulo.operation import Operation
from annostream.streams.accumulo.registry import Registry, ZooKeeper
from annostream.streams.accumulo.sasl import Login
from annostream.streams.accumulo.scan import BATCH_CELLS, Cursor, Locator
from annostream.streams.accumulo.tablets import KeySpan
from annostream.streams.accumulo.write import ConditionalWrite, Sessions, Write
from annostream.streams.cells import Cell, ConditionalMutation, Key, Mutation, Range, Verdict
from annostream.streams.patterns import Pattern
from annostream.streams.support.concurrency import chain_ahead, read_ahead

_TABLETS_AT_ONCE = 4
_BATCHES_AHEAD = 3
# What keys name is fetched next, and should still be in the server's block cache by then.
_KEYS_IN_A_BATCH = 500


class Client:
    """Reads, writes and administers one Accumulo instance as one user."""

    def __init__(
        self,
        *,
        instance: str,
        zookeepers: str,
        user: str,
        password: str | None = None,
        kerberos: Login | None = None,
        timeout: float = 30.0,
        ssl: SSLContext | None = None,
    ) -> None:
        """Give a password, or the Kerberos login of the principal `user`."""
        self._zookeeper = ZooKeeper(zookeepers, timeout)
        self._pool = Pool(timeout, ssl, kerberos)
        registry = Registry(instance, self._zookeeper)
        self._cluster = Cluster(registry, self._pool, user=user, password=password, timeout=timeout)
        self._locator = Locator(self._cluster)
        self._sessions = Sessions(self._cluster)
        self.tables = Tables(self._cluster, self._locator)
        self.imports = Imports(self._cluster)
        self.users = Users(self._cluster)

    async def instance_id(self) -> str:
        return await Operation(self._cluster, "be found").run(self._cluster.registry.instance_id)

    async def contact(self) -> Contact:
        return await Operation(self._cluster, "be reached").run(self._cluster.contact)

    async def write(self, table: str, mutations: Sequence[Mutation]) -> None:
        """Write at least once. Visibilities are not checked: a malformed one hides its cell."""
        await Write(self._cluster, self._locator, table).run(mutations)

    async def delete(self, table: str, cells: Sequence[Cell]) -> None:
        """Write a delete marker for each cell, at its timestamp."""
        markers = [Mutation(cell.row, [cell._replace(value=b"")]) for cell in cells]
        await Write(self._cluster, self._locator, table).run(markers, deleted=True)

    async def write_if_absent(
        self, table: str, mutations: Sequence[ConditionalMutation], auths: Collection[str]
    ) -> list[Verdict]:
        """A verdict for each mutation, in order. A cell that `auths` cannot see is absent."""
        write = ConditionalWrite(self._cluster, self._locator, self._sessions, table, auths)
        return await write.run(mutations)

    def scan(
        self, table: str, span: Range, auths: Collection[str]
    ) -> AsyncGenerator[list[Cell], None]:
        """Sorted cells in batches. The timeout is for each batch, not for the whole."""
        cursor = Cursor(self._cluster, self._locator, KeySpan.of(span), auths)
        return read_ahead(self._batches(Operation(self._cluster, "read", table, auths), cursor))

    def search(
        self, table: str, span: Range, auths: Collection[str], pattern: Pattern
    ) -> AsyncGenerator[list[Cell], None]:
        """Like `scan`, but the servers leave out what does not match, several tablets at once."""
        scans = self._by_tablet(table, span, auths, pattern)
        return chain_ahead(scans, width=_TABLETS_AT_ONCE, depth=_BATCHES_AHEAD)

    async def partition(self, table: str, span: Range) -> list[Range]:
        """The part of the span that each tablet holds."""
        return [part async for part in self._parts(Operation(self._cluster, "read", table), span)]

    async def _parts(self, operation: Operation, span: Range) -> AsyncGenerator[Range, None]:
        async def end_of_tablet(first: Key | None) -> bytes | None:
            row = first.row if first else b""
            return (await self._locator.locate(await operation.table_id(), row)).end

        start, stop = span
        while (end := await operation.run(partial(end_of_tablet, start))) is not None:
            border = Key(end + b"\0")
            if stop is not None and stop <= border:
                break
            yield Range(start, border)
            start = border
        yield Range(start, stop)

    async def _by_tablet(
        self, table: str, span: Range, auths: Collection[str], pattern: Pattern
    ) -> AsyncGenerator[AsyncGenerator[list[Cell], None], None]:
        operation = Operation(self._cluster, "read", table, auths)
        most = _KEYS_IN_A_BATCH if pattern.keys_only else BATCH_CELLS
        async with aclosing(self._parts(operation, span)) as parts:
            async for part in parts:
                within = KeySpan.of(part)
                cursor = Cursor(
                    self._cluster, self._locator, within, auths, batch_cells=most, pattern=pattern
                )
                # A copy has its own deadline, and still notices a table that was made again.
                yield self._batches(copy(operation), cursor)

    async def _batches(
        self, operation: Operation, cursor: Cursor
    ) -> AsyncGenerator[list[Cell], None]:
        async def advance() -> list[Cell]:
            return await cursor.advance(await operation.table_id())

        try:
            while True:
                if batch := await operation.run(advance):
                    yield batch
                if cursor.done:
                    return
        finally:
            await cursor.close()

    async def lookup(
        self, table: str, spans: Sequence[Range], auths: Collection[str]
    ) -> list[Cell]:
        """The cells of many small ranges, sorted, each cell once."""
        return await Lookup(self._cluster, self._locator, table, auths).run(spans)

    async def try_lookup(
        self, table: str, spans: Sequence[Range], auths: Collection[str], max_bytes: int
    ) -> list[Cell] | None:
        """Like `lookup`, but gives up with None once its cells have more than `max_bytes`."""
        try:
            return await Lookup(self._cluster, self._locator, table, auths, max_bytes).run(spans)
        except Overflow:
            return None

    async def close(self) -> None:
        try:
            await self._pool.close()
        finally:
            await self._zookeeper.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()
