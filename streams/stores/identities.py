"""Reads what is stored under identities, and writes annotations only where theirs are free.

The reads serve the rule in `model/arrivals.py`. In a write, each shard row gets one mutation, with
one condition for each annotation. The store does not say which condition failed, so a rejected row
is read, and what is still absent is tried again.

One more condition says that the row has no tombstones. Once it is known to have some, each
annotation gets a condition on its own tombstones instead, unless a snapshot
shows that it has none.
"""

import asyncio
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from operator import attrgetter

from annostream.streams.cells import Cell, CellGroups, ConditionalMutation, Key, Verdict
from annostream.streams.errors import Unavailable
from annostream.streams.model import layout, tombstone_layout
from annostream.streams.model.arrivals import sourceless_identity
from annostream.streams.model.identity import Identity
from annostream.streams.model.record import Record
from annostream.streams.settings.schema import TableSettings
from annostream.streams.stores.protocol import Store
from annostream.streams.stores.snapshots import Place, Snapshot, Snapshots
from annostream.streams.stores.tombstones import HeadFinder, Heads, head_of
from annostream.streams.support.concurrency import halves

# Each rejection halves a mutation or settles a part of it, so this many means no progress.
_MAX_ROUNDS = 64
_FAMILY = attrgetter("condition_cell.family")


async def read_cells(
    store: Store, table: str, identities: Iterable[Identity], auths: Collection[str]
) -> dict[Identity, list[Cell]]:
    """The sorted cells under each identity that has any."""
    spans = {layout.annotation_span(identity): identity for identity in identities}
    if not spans or not (cells := await store.lookup(table, list(spans), auths)):
        return {}
    by_start = {span.start: identity for span, identity in spans.items()}
    return {by_start[_start(own[0])]: own for _, own in layout.by_annotation(cells)}


async def annotation_tables(store: Store, names: TableSettings) -> list[str]:
    """The writer's table, and the bulk table if there is one."""
    own, bulk = names.annotations, names.bulk_annotations
    return [own, bulk] if bulk != own and await store.table_id(bulk) else [own]


async def analytic_hashes(
    store: Store, names: TableSettings, records: Sequence[Record], auths: Collection[str]
) -> dict[str, str]:
    """For `with_own_id`: the short hashes of the stored sources that these only refer to."""
    references = {r.annotation.analyticSourceHash for r in records if r.source_cell is None}
    spans = [layout.source_span(reference) for reference in references]
    return {
        cell.row.decode(): source.analyticHash
        for table in ((names.sources, names.bulk_sources) if spans else ())
        if await store.table_id(table)
        for cell in await store.lookup(table, spans, auths)
        if (source := layout.read_source(cell)) and source.analyticHash
    }


async def sourceless_identities(
    store: Store, names: TableSettings, records: Sequence[Record], auths: Collection[str]
) -> set[Identity]:
    """For `with_own_id`: those that these were given before their sources were stored."""
    identities = set(map(sourceless_identity, records))
    retracted = await HeadFinder(store, names.annotations).of(identities, auths)
    return retracted.keys() | {
        identity
        for table in ((names.annotations, names.bulk_annotations) if identities else ())
        if await store.table_id(table)
        for identity in await read_cells(store, table, identities, auths)
    }


def _start(cell: Cell) -> Key:
    return Key(cell.row, cell.family, cell.qualifier.partition(b"\0")[0] + b"\0")


@dataclass
class PutResult:
    """What became of each identity. One that is in no field was refused by a table's constraint."""

    written: list[Identity] = field(default_factory=list)
    found: dict[Identity, list[Cell]] = field(default_factory=dict)
    """What was there already."""
    oversized: set[Identity] = field(default_factory=set)
    """Too large for the server, even in a mutation of its own."""
    changed: Heads = field(default_factory=dict)
    """The tombstones of those that were not written because theirs were not as expected."""


class ConditionalWriter:
    """Writes to one table. While duplicates are common it reads first, to avoid rejected rows."""

    def __init__(self, store: Store, table: str) -> None:
        self.heads = HeadFinder(store, table)
        self._snapshots = Snapshots(store, table)
        self._store = store
        self._table = table
        self._expects_duplicates = False
        # A server spins while two calls want the same rows, which nearly doubles its work.
        self._writing = asyncio.Lock()

    async def put_if_absent(
        self, records: Sequence[Record], auths: Collection[str], heads: Heads
    ) -> PutResult:
        """The records must have distinct identities, and visibilities that `auths` satisfy.

        Each is written only if its identity's tombstones are still those in `heads`.
        """
        seen = [record.identity for record in records] if self._expects_duplicates else []
        found = await read_cells(self._store, self._table, seen, auths)
        absent = [r for r in records if r.identity not in found] if found else records
        if marked := self.heads.marked:
            places = ((r.condition_cell.row, r.condition_cell.visibility) for r in absent)
            await self._snapshots.prepare(Counter(filter(marked.__contains__, places)), auths)
        result = await self._write(absent, auths, heads)
        result.found.update(found)
        shards = {identity.shard for identity in result.found}
        beside_duplicates = sum(r.identity.shard in shards for r in records) if shards else 0
        self._expects_duplicates = 2 * beside_duplicates > len(records)
        return result

    async def _write(
        self, records: Sequence[Record], auths: Collection[str], heads: Heads
    ) -> PutResult:
        store, table, result = self._store, self._table, PutResult()
        rows: dict[bytes, list[Record]] = defaultdict(list)
        for record in records:
            rows[record.condition_cell.row].append(record)
        # In key order, each insertion finds its path through the server's map in the CPU's cache.
        pending: list[Sequence[Record]] = [sorted(rows[row], key=_FAMILY) for row in sorted(rows)]
        for round_number in range(_MAX_ROUNDS):
            if not pending:
                return result
            marked, snapshots = self.heads.marked, self._snapshots.current
            mutations = [_mutation(group, marked, snapshots, heads) for group in pending]
            async with self._writing:
                verdicts = await store.write_if_absent(table, mutations, auths)
            judged: dict[Verdict, list[Sequence[Record]]] = defaultdict(list)
            for group, verdict in zip(pending, verdicts, strict=True):
                judged[verdict].append(group)
            result.written += [r.identity for group in judged[Verdict.ACCEPTED] for r in group]
            result.oversized.update(g[0].identity for g in judged[Verdict.OVERSIZED] if len(g) == 1)
            refused = judged[Verdict.VIOLATED] + judged[Verdict.OVERSIZED]
            pending = [half for group in refused if len(group) > 1 for half in halves(group)]
            rejected = [record.identity for group in judged[Verdict.REJECTED] for record in group]
            result.found.update(await read_cells(store, table, rejected, auths))
            if unexplained := [identity for identity in rejected if identity not in result.found]:
                await self._snapshots.drop_stale({i.shard.encode() for i in unexplained}, auths)
                now = await self.heads.of(unexplained, auths)
                result.changed |= {
                    i: now.get(i, []) for i in unexplained if now.get(i, []) != heads.get(i, [])
                }
            settled = result.found.keys() | result.changed.keys()
            for group in judged[Verdict.REJECTED]:
                absent = [record for record in group if record.identity not in settled]
                # Against other writers of the same annotations, a large mutation can keep losing.
                pending.extend(halves(absent) if round_number else filter(None, [absent]))
        raise Unavailable(f"Table {table} keeps rejecting annotations that it does not show.")


def _mutation(
    group: Sequence[Record],
    marked: Collection[Place],
    snapshots: Mapping[Place, Snapshot],
    heads: Heads,
) -> ConditionalMutation:
    row = group[0].condition_cell.row
    cells = [record.cell_group for record in group]
    absent, present = [record.condition_cell for record in group], []
    for visibility in {cell.visibility for cell in absent}:
        if (row, visibility) not in marked:
            absent.append(tombstone_layout.row_cell(tombstone_layout.SHARD, row, visibility))
            continue
        if snapshot := snapshots.get((row, visibility)):
            present.append(snapshot.epoch)
            absent.append(tombstone_layout.changed_cell(snapshot.epoch))
        for place, record in enumerate(group):
            if record.condition_cell.visibility != visibility:
                continue
            head = head_of(heads, record.identity, visibility) if heads else None
            if head is None:
                if snapshot is None or snapshot.may_have(record.identity):
                    absent.append(tombstone_layout.head_cell(record.identity, visibility))
                continue
            present.append(head.cell)
            if head.marker is not None and head.marker >= cells[place].timestamp:
                cells[place] = cells[place]._replace(timestamp=head.marker + 1)
    # In key order, the server reads each block of a file once for all the conditions in it.
    return ConditionalMutation(row, CellGroups(cells), sorted(absent), present)
