"""Looks annotations up in the store, in the writer's tables and bulk ingest's.

The fast path compares an `Outline` with the store: what is stored cell for cell needs no
validating. All else takes the slow path, through `prepare` and `judge`, which alone decide what
is invalid, missing or different.
"""

from collections import Counter, defaultdict
from collections.abc import Awaitable, Callable, Hashable, Sequence
from contextlib import aclosing, suppress
from enum import Enum
from functools import partial
from itertools import chain
from operator import itemgetter
from typing import NamedTuple, cast

from annostream.streams.cells import Cell, CellGroup, Range
from annostream.streams.codec.records import PackedValues, compiled_record
from annostream.streams.model import layout
from annostream.streams.model.arrivals import Fate, Held, judge, with_own_id
from annostream.streams.model.identity import Identity
from annostream.streams.model.limits import Oversized
from annostream.streams.model.metadata import ANALYTIC, source_of
from annostream.streams.model.record import Record
from annostream.streams.model.tombstones import parents_of
from annostream.streams.model.validation import VISIBILITY
from annostream.streams.proto.annotation_pb2 import Annotation
from annostream.streams.settings.schema import TableSettings
from annostream.streams.stores.conflicts import settled
from annostream.streams.stores.dependents import Dependents
from annostream.streams.stores.identities import analytic_hashes, sourceless_identities
from annostream.streams.stores.protocol import Store
from annostream.streams.stores.reader import Reader
from annostream.streams.stores.tombstones import HeadFinder, tombstones_in
from annostream.streams.support.concurrency import gather_or_cancel

# A cell's qualifier, visibility and value.
_CONTENT = itemgetter(2, 3, 5)

_MAX_REMEMBERED_SOURCES = 50_000
# A tablet server gives a lookup one thread, so a batch goes as several at once.
_LOOKUPS_AT_ONCE = 4
_SWEPT_PER_WANTED = 3
_BATCHES_BETWEEN_FAILED_SWEEPS = 20

_Read = Callable[[str, Sequence[Identity]], Awaitable[list[Cell]]]
SourceKey = tuple[bytes, bytes]
"""A hash and a visibility. Copies differ in their date too, but only the newest is kept."""


class Outline(NamedTuple):
    """The cells that an annotation was read from, or that the compiled core gives it."""

    identity: Identity
    cells: CellGroup | Sequence[Cell]
    """Their timestamp does not count: it repeats the created_date in one of them."""
    source: SourceKey | None
    cell_count: int

    @property
    def key(self) -> Hashable:
        cells = self.cells
        row, family = cells[:2] if isinstance(cells, CellGroup) else cells[0][:2]
        return row, family, self.identity.annotation_id.encode()

    def is_in(self, stored: list[Cell]) -> bool:
        """`stored` are the sorted cells under its identity."""
        cells = self.cells
        if isinstance(cells, CellGroup):
            return cast(PackedValues, cells.values).are_in(stored, cells.visibility)
        return stored == cells or list(map(_CONTENT, stored)) == sorted(map(_CONTENT, cells))


def outline(annotation: Annotation, read_from: Sequence[Cell] = ()) -> Outline | None:
    """None if it has no id, or if it was not read from a store and the core does not take it."""
    source, inline = None, annotation.source
    if annotation.HasField("source"):
        source = inline.analyticSourceHash.encode(), inline.metadata.get(VISIBILITY, "").encode()
    identity = Identity(
        annotation.shard,
        annotation.dataType,
        annotation.uid,
        annotation.annotationType,
        annotation.annotationId,
    )
    record = None if read_from else compiled_record(annotation, keep_ids=True)
    cells = record.cell_group if record else read_from
    count = len(read_from) or len(annotation.segments) + len(annotation.metadata) + 2
    return Outline(identity, cells, source, count) if cells and identity.annotation_id else None


class Presence(Enum):
    """What the store holds of one annotation."""

    PRESENT = "present"
    MISSING = "missing"
    SOURCE_MISSING = "source-missing"
    DIFFERENT = "different"
    RETRACTED = "retracted"


_FINDINGS = {
    Fate.NEW: Presence.MISSING,
    Fate.DUPLICATE: Presence.PRESENT,
    Fate.OTHER_SOURCE: Presence.DIFFERENT,
    Fate.CONFLICT: Presence.DIFFERENT,
    Fate.RETRACTED: Presence.RETRACTED,
}
_NOT_STORED = (Presence.MISSING, Presence.DIFFERENT)


class Comparer:
    """Compares batches of annotations with what these authorizations see in the store."""

    def __init__(self, store: Store, names: TableSettings, auths: frozenset[str]) -> None:
        self._store = store
        self._names = names
        self._reader = Reader(store, names)
        self._auths = auths
        self._heads = HeadFinder(store, names.annotations)
        self._dependents = Dependents(store, names)
        self._sources_found: set[SourceKey] = set()
        self._sweeps_to_skip: Counter[str] = Counter()
        self._first_tables: list[str] = []

    async def hold_exactly(self, outlines: Sequence[Outline | None]) -> list[bool]:
        """For each, whether its cells and its source are stored. False means unknown."""
        known = list(filter(None, outlines))
        most_cells = _SWEPT_PER_WANTED * sum(each.cell_count for each in known)
        read = partial(self._sweep_or_look_up, most_cells=most_cells)
        # Asking for a table that is absent costs a round trip. `findings` sees one made since.
        tables = self._first_tables = self._first_tables or await self._reader.annotation_tables()
        copies = await self._copies(tables, [each.identity for each in known], read)
        absent = await self._absent_sources({each.source for each in known if each.source})
        return [
            each is not None
            and each.source not in absent
            and (held := copies.get(each.key)) is not None
            and all(map(each.is_in, held))
            for each in outlines
        ]

    async def findings(
        self, records: Sequence[Record], began_here: Sequence[bool], *, have_own_ids: bool = False
    ) -> list[tuple[Record, Presence]]:
        """Each record as the writer would take it, which may be under another id, in order."""
        tables = await self._reader.annotation_tables() if records else []
        copies = await self._copies(tables, [record.identity for record in records], self._look_up)
        absent = await self._absent_sources({_key(r.source_cell) for r in records if r.source_cell})
        heads = await self._heads.of([record.identity for record in records], self._auths)
        parents = [parents_of(r.annotation) if r.has_links else () for r in records]
        gone = await self._dependents.retracted(set(chain(*parents)), self._auths)
        found, rivals, contested = [], {}, {}
        for index, (record, is_local) in enumerate(zip(records, began_here, strict=True)):
            held = copies.get(layout.annotation_key(record.condition_cell), ())
            tombstones = tombstones_in(heads, record.identity)
            fate = judge(record.cells, held, began_here=is_local, tombstones=tombstones)
            if fate is Fate.NEW and any(parent in gone for parent in parents[index]):
                fate = Fate.RETRACTED
            if fate is Fate.OTHER_SOURCE:
                rivals[index] = record
            if fate in (Fate.OTHER_SOURCE, Fate.CONFLICT):
                contested[index] = record.identity, record.digest
            source = record.source_cell
            if fate is Fate.CONFLICT and not have_own_ids and _is_movable(record, held):
                found.append((record, Presence.MISSING))
            elif fate is Fate.DUPLICATE and _has_damage(held, record):
                found.append((record, Presence.DIFFERENT))
            elif fate is Fate.DUPLICATE and source and _key(source) in absent:
                found.append((record, Presence.SOURCE_MISSING))
            else:
                found.append((record, _FINDINGS[fate]))
        for index, own in (await self._under_own_ids(rivals)).items():
            found[index] = own
        unsettled = {at: own for at, own in contested.items() if found[at][1] in _NOT_STORED}
        ended = await settled(self._store, self._names, unsettled.values(), self._auths)
        for index in (at for at, own in unsettled.items() if own in ended):
            source = records[index].source_cell
            lacks = source and _key(source) in absent
            found[index] = records[index], Presence.SOURCE_MISSING if lacks else Presence.PRESENT
        return found

    async def _under_own_ids(self, rivals: dict[int, Record]) -> dict[int, tuple[Record, Presence]]:
        if not rivals:
            return {}
        records = [*rivals.values()]
        known = await analytic_hashes(self._store, self._names, records, self._auths)
        taken = await sourceless_identities(self._store, self._names, records, self._auths)
        changed = {}
        for index, record in rivals.items():
            with suppress(Oversized):
                changed[index] = with_own_id(record, known, taken)
        found = await self.findings([*changed.values()], [False] * len(changed), have_own_ids=True)
        return dict(zip(changed, found, strict=True))

    async def _copies(
        self, tables: Sequence[str], identities: Sequence[Identity], read: _Read
    ) -> dict[Hashable, list[list[Cell]]]:
        """The cells under each identity, and maybe others, once for every table that has any."""
        copies: dict[Hashable, list[list[Cell]]] = defaultdict(list)
        for table in tables if identities else ():
            for key, own in layout.by_annotation(await read(table, identities)):
                copies[key].append(own)
        return copies

    async def _sweep_or_look_up(
        self, table: str, identities: Sequence[Identity], most_cells: int
    ) -> list[Cell]:
        cells = await self._sweep(table, identities, most_cells)
        return await self._look_up(table, identities) if cells is None else cells

    async def _sweep(
        self, table: str, identities: Sequence[Identity], most_cells: int
    ) -> list[Cell] | None:
        """All from the first to the last, which costs no seeks. None if that is too much.

        It pays when the input is another store, whose annotations come in key order.
        """
        if identities != sorted(identities):
            return None
        if self._sweeps_to_skip[table]:
            self._sweeps_to_skip[table] -= 1
            return None
        first, last = map(layout.annotation_span, (identities[0], identities[-1]))
        cells: list[Cell] = []
        scan = self._store.scan(table, Range(first.start, last.stop), self._auths)
        async with aclosing(scan) as batches:
            async for batch in batches:
                cells += batch
                if len(cells) > most_cells:
                    self._sweeps_to_skip[table] = _BATCHES_BETWEEN_FAILED_SWEEPS
                    return None
        return cells

    async def _look_up(self, table: str, identities: Sequence[Identity]) -> list[Cell]:
        # Each once and in order, so that no two lookups read the same cells, or the same blocks.
        spans = list(map(layout.annotation_span, sorted(set(identities))))
        size = len(spans) // _LOOKUPS_AT_ONCE + 1
        shares = [spans[at : at + size] for at in range(0, len(spans), size)]
        found = await gather_or_cancel(*(self._store.lookup(table, s, self._auths) for s in shares))
        return list(chain.from_iterable(found))

    async def _absent_sources(self, keys: set[SourceKey]) -> set[SourceKey]:
        if len(self._sources_found) > _MAX_REMEMBERED_SOURCES:
            self._sources_found.clear()
        wanted = keys - self._sources_found
        found = await self._reader.sources({row.decode() for row, _ in wanted}, self._auths)
        self._sources_found.update(
            (source_hash.encode(), copy.metadata.get(VISIBILITY, "").encode())
            for source_hash, copies in found.copies.items()
            for copy in copies
        )
        return wanted - self._sources_found


def _is_movable(record: Record, held: Held) -> bool:
    """The writer stores a peer's annotation under an id of its own, if another source has this."""
    is_rival = judge(record.cells, held, began_here=True) is Fate.OTHER_SOURCE
    annotation = record.annotation
    own = (source_of(annotation), annotation.source.analyticHash)
    return is_rival and annotation.metadata.get(ANALYTIC) not in own


def _has_damage(held: Held, record: Record) -> bool:
    """A damaged copy fails every read of its document, also beside a sound one."""
    own = sorted(record.cells)
    read = (item for cells in held if cells != own for item in layout.read_one_id(list(cells)))
    return any(isinstance(item, layout.Damaged) for item in read)


def _key(source: Cell) -> SourceKey:
    return source.row, source.visibility
