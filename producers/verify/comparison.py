"""Looks annotations up in the store, in the writer's tables and bulk ingest's.

The fast path compares an `Outline` with the store: what is stored cell for cell needs no
validating. All else takes the slow path, through `prepare` and `judge`, which alone decide what
is invalid, missing or different.
"""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Sequence
from contextlib import aclosing, suppress
from enum import Enum
from itertools import chain, compress, starmap
from operator import attrgetter, is_, itemgetter
from typing import TypeVar, cast

from msgspec import Struct

from annostream.streams.cells import Cell, CellGroup, Range
from annostream.streams.codec.records import PackedValues, compiled_record
from annostream.streams.formats.entries import Entry
from annostream.streams.model import layout
from annostream.streams.model.arrivals import Fate, Held, judge, with_own_id
from annostream.streams.model.identity import Identity
from annostream.streams.model.limits import Oversized
from annostream.streams.model.metadata import ANALYTIC, source_of
from annostream.streams.model.record import Record
from annostream.streams.model.tombstones import parents_of
from annostream.streams.model.validation import VISIBILITY
from annostream.streams.model.visibility import satisfies
from annostream.streams.proto.annotation_pb2 import Annotation
from annostream.streams.settings.schema import TableSettings
from annostream.streams.stores.conflicts import settled
from annostream.streams.stores.dependents import Dependents
from annostream.streams.stores.identities import analytic_hashes, sourceless_identities
from annostream.streams.stores.protocol import Store
from annostream.streams.stores.reader import Reader
from annostream.streams.stores.tombstones import HeadFinder, tombstones_in
from annostream.streams.support.concurrency import gather_or_cancel

T = TypeVar("T")

# A cell's qualifier, visibility and value.
_CONTENT = itemgetter(2, 3, 5)
_KEY = attrgetter("key")

_MAX_REMEMBERED_SOURCES = 50_000
# A tablet server gives a lookup one thread, so a batch goes as several at once. The cells of so
# few are compared while they are still in the CPU's cache.
_PER_LOOKUP = 250
_SWEPT_PER_WANTED = 3
_SHARES_BETWEEN_FAILED_SWEEPS = 80

SourceKey = tuple[bytes, bytes]
"""A hash and a visibility. Copies differ in their date too, but only the newest is kept."""


class Outline(Struct, gc=False):
    """The cells that an annotation was read from, or that the compiled core gives it."""

    annotation: Annotation
    key: layout.AnnotationKey
    cells: CellGroup | Sequence[Cell]
    """Their timestamp does not count: it repeats the created_date in one of them."""
    visibility: bytes
    source: SourceKey | None

    @property
    def identity(self) -> Identity:
        return Identity._make(b"\0".join(self.key).decode().rsplit("\0", 4))

    @property
    def cell_count(self) -> int:
        return len(self.annotation.segments) + len(self.annotation.metadata) + 2

    def is_cleared(self, auths: frozenset[str]) -> bool:
        """With its source. What has no visibility is cleared for nobody."""
        for label in (self.visibility, self.source[1]) if self.source else (self.visibility,):
            if not (label and satisfies(label, auths)):
                return False
        return True

    def is_in(self, stored: list[Cell]) -> bool:
        """`stored` are the sorted cells under its identity."""
        cells = self.cells
        if isinstance(cells, CellGroup):
            return cast(PackedValues, cells.values).are_in(stored, cells.visibility)
        return stored == cells or list(map(_CONTENT, stored)) == sorted(map(_CONTENT, cells))


def outline(entry: Entry, auths: frozenset[str]) -> Outline | None:
    """None if `auths` do not see all of it, or if neither a store nor the core gives its cells."""
    own = _as_read(entry) if entry.cells else _as_prepared(entry)
    return own if own and own.is_cleared(auths) else None


def _as_read(entry: Entry) -> Outline | None:
    annotation, source = entry.annotation, None
    if annotation.HasField("source"):
        inline = annotation.source
        source = inline.analyticSourceHash.encode(), inline.metadata.get(VISIBILITY, "").encode()
    key = layout.annotation_key(entry.cells[0])
    visibility = annotation.metadata.get(VISIBILITY, "").encode()
    return Outline(annotation, key, entry.cells, visibility, source) if key[2] else None


def _as_prepared(entry: Entry) -> Outline | None:
    if (record := compiled_record(entry.annotation, entry.data, keep_ids=True)) is None:
        return None
    key, cells = layout.annotation_key(record.condition_cell), record.cell_group
    source = _key(record.source_cell) if record.source_cell else None
    return Outline(entry.annotation, key, cells, cells.visibility, source)


class Presence(Enum):
    """What the store holds of one annotation."""

    PRESENT = "present"
    MISSING = "missing"
    SOURCE_MISSING = "source-missing"
    DIFFERENT = "different"
    RETRACTED = "retracted"
    TARGET_RETRACTED = "target-retracted"
    """It counts as retracted, unless a correction takes the id that it names."""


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

    def __init__(
        self, store: Store, names: TableSettings, auths: frozenset[str], *, is_input: bool = False
    ) -> None:
        """`is_input` says that the outlines were read from this store, with the same `auths`."""
        self._is_input = is_input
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
        # Asking for a table that is absent costs a round trip. `findings` sees one made since.
        self._first_tables = self._first_tables or await self._reader.annotation_tables()
        # In order, so that no two shares read the same blocks.
        in_order = sorted(known, key=_KEY)
        came_sorted = all(map(is_, known, in_order))
        checks = (self._held(share, came_sorted) for share in _shares(in_order))
        held = set(chain.from_iterable(await gather_or_cancel(*checks)))
        held.difference_update(await self._with_tombstones(known))
        absent = await self._absent_sources({each.source for each in known if each.source})
        return [
            own is not None and id(own) in held and own.source not in absent for own in outlines
        ]

    async def _held(self, share: Sequence[Outline], came_sorted: bool) -> list[int]:
        """The `id` of each whose cells are stored, in every table that has any under its key."""
        if self._is_input and len(self._first_tables) == 1:
            return list(map(id, share))
        found: dict[int, bool] = {}
        for table in self._first_tables:
            cells = await self._sweep(table, share) if came_sorted else None
            if cells is None:
                cells = await self._look_up(table, map(_KEY, share))
            stored = dict(layout.by_annotation(cells))
            for own in share:
                if copy := stored.get(own.key):
                    found[id(own)] = found.get(id(own), True) and own.is_in(copy)
        return list(compress(found, found.values()))

    async def _with_tombstones(self, outlines: Sequence[Outline]) -> list[int]:
        """The `id` of each whose identity has any. They come first, even if its cells remain."""
        marked = await self._heads.rows({own.key[0] for own in outlines}, self._auths)
        identities = {id(own): own.identity for own in outlines if own.key[0] in marked}
        heads = await self._heads.of(set(identities.values()), self._auths)
        return [number for number, identity in identities.items() if identity in heads]

    async def findings(
        self, records: Sequence[Record], began_here: Sequence[bool], *, have_own_ids: bool = False
    ) -> list[tuple[Record, Presence]]:
        """Each record as the writer would take it, which may be under another id, in order."""
        copies = await self._copies(records)
        absent = await self._absent_sources({_key(r.source_cell) for r in records if r.source_cell})
        heads = await self._heads.of([record.identity for record in records], self._auths)
        parents = [parents_of(r.annotation) if r.has_links else () for r in records]
        gone = await self._dependents.retracted(set(chain(*parents)), self._auths)
        found, rivals, contested = [], {}, {}
        for index, (record, is_local) in enumerate(zip(records, began_here, strict=True)):
            held = copies.get(layout.annotation_key(record.condition_cell), ())
            tombstones = tombstones_in(heads, record.identity)
            fate = judge(record.cells, held, began_here=is_local, tombstones=tombstones)
            taken = [parent for parent in parents[index] if parent in gone]
            if fate is Fate.NEW and any(parent.digest for parent in taken):
                fate = Fate.RETRACTED
            if fate is Fate.OTHER_SOURCE:
                rivals[index] = record
            if fate in (Fate.OTHER_SOURCE, Fate.CONFLICT):
                contested[index] = record.identity, record.digest
            source = record.source_cell
            if fate is Fate.CONFLICT and not have_own_ids and _is_movable(record, held):
                found.append((record, Presence.MISSING))
            elif fate is Fate.NEW and taken:
                found.append((record, Presence.TARGET_RETRACTED))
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

    async def _copies(self, records: Sequence[Record]) -> dict[Hashable, list[list[Cell]]]:
        """The cells under each one's identity, once for every table that has any."""
        keys = sorted({layout.annotation_key(record.condition_cell) for record in records})
        copies: dict[Hashable, list[list[Cell]]] = defaultdict(list)
        for table in await self._reader.annotation_tables() if keys else ():
            for cells in await gather_or_cancel(*(self._look_up(table, s) for s in _shares(keys))):
                for key, own in layout.by_annotation(cells):
                    copies[key].append(own)
        return copies

    async def _sweep(self, table: str, share: Sequence[Outline]) -> list[Cell] | None:
        """All from the first to the last, which costs no seeks. None if that is too much.

        It pays when the input is another store, whose annotations come in key order.
        """
        if self._sweeps_to_skip[table]:
            self._sweeps_to_skip[table] -= 1
            return None
        first, last = (Range.of_qualifiers(*own.key) for own in (share[0], share[-1]))
        most_cells = _SWEPT_PER_WANTED * sum([own.cell_count for own in share])
        cells: list[Cell] = []
        scan = self._store.scan(table, Range(first.start, last.stop), self._auths)
        async with aclosing(scan) as batches:
            async for batch in batches:
                cells += batch
                if len(cells) > most_cells:
                    self._sweeps_to_skip[table] = _SHARES_BETWEEN_FAILED_SWEEPS
                    return None
        return cells

    async def _look_up(self, table: str, keys: Iterable[layout.AnnotationKey]) -> list[Cell]:
        return await self._store.lookup(table, [*starmap(Range.of_qualifiers, keys)], self._auths)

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


def _shares(items: Sequence[T]) -> list[Sequence[T]]:
    count = -(-len(items) // _PER_LOOKUP)
    return [items[len(items) * at // count : len(items) * (at + 1) // count] for at in range(count)]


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
