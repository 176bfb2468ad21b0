"""What Accumulo and SQLite have in common. One contract suite holds both to it.

Every call may raise `Unavailable` (after the store's own bounded retries) or `Misconfigured`,
and a call that names a table may raise `MissingTable`. Calls may run concurrently.

A store packs its requests to fit its server. A call raises `TooLarge` only for one mutation or one
range that cannot fit by itself, and never during an outage.
"""

from collections.abc import AsyncGenerator, Collection, Sequence
from typing import Protocol

from annostream.streams.cells import Cell, ConditionalMutation, Mutation, Range, Verdict
from annostream.streams.patterns import Pattern


class Store(Protocol):
    """Tables of sorted cells."""

    async def authorizations(self) -> frozenset[str]:
        """What the account holds now. Always asks the store, so it also shows that it is up."""

    async def instance_id(self) -> str:
        """A name that no other store has, and that all clients of this one agree on."""

    async def table_id(self, table: str) -> str | None:
        """A name unique to this instance and this life of the table; None if there is none.

        Cheap enough to call for every batch, and it notices a table that was made again.
        """

    async def has_table(self, table: str) -> bool:
        """Cheap also if there is none, but it may miss one that another client has just made."""

    async def tables_named(self, names: Collection[str]) -> set[str]:
        """The tables of any namespace that have one of these names there. Like `has_table`."""

    async def create_table(
        self, table: str, *, splits: Sequence[bytes] = (), bloom_filter: bool = False
    ) -> bool:
        """Create the table, and its namespace. False if it was already there."""

    async def delete_table(self, table: str) -> None: ...

    async def write(self, table: str, mutations: Sequence[Mutation]) -> None:
        """Write durably, at least once.

        After `ConstraintViolation` or `TooLarge`, any of the other mutations may be written.
        """

    async def delete(self, table: str, cells: Sequence[Cell]) -> None:
        """Remove these cells, but none that is newer.

        Accumulo also hides later writes of their keys and timestamps, until a full compaction.
        """

    async def write_if_absent(
        self, table: str, mutations: Sequence[ConditionalMutation], auths: Collection[str]
    ) -> list[Verdict]:
        """Write and delete durably, with a verdict for each mutation, in order.

        A cell that `auths` cannot see counts as absent. A mutation that cannot fit is `OVERSIZED`.
        """

    def scan(
        self, table: str, span: Range, auths: Collection[str]
    ) -> AsyncGenerator[list[Cell], None]:
        """The visible cells of a range, sorted, in batches of bounded size."""

    def search(
        self, table: str, span: Range, auths: Collection[str], pattern: Pattern
    ) -> AsyncGenerator[list[Cell], None]:
        """Those cells of a `scan` that match. A store with servers has them do the matching."""

    async def partition(self, table: str, span: Range) -> list[Range]:
        """The span in sorted parts that can be read side by side. No row is in two of them."""

    async def try_lookup(
        self, table: str, spans: Sequence[Range], auths: Collection[str], max_bytes: int
    ) -> list[Cell] | None:
        """Like `lookup`, but gives up with None once `size_of` its cells passes `max_bytes`."""

    async def lookup(
        self, table: str, spans: Sequence[Range], auths: Collection[str]
    ) -> list[Cell]:
        """The visible cells of many small ranges, sorted, each cell once.

        If a table keeps several versions of a cell, the newest comes first, as in a scan.
        """

    async def close(self) -> None: ...
