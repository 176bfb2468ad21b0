"""Finds what goes with a retracted annotation: its updates, and what was derived from it.

Those on the same document are found by reading it, so they may have been written by any program.
Those on another, and those that have a tombstone, have an entry in their parent's row.

A dependent's entry and cells are written before its parents' tombstones are read, and a tombstone
is written before its dependents are looked for. So in any race, one of the two sees the other.
"""

from collections import defaultdict
from collections.abc import AsyncIterator, Collection, Iterable, Sequence
from dataclasses import replace

from annostream.streams.cells import Cell, Range
from annostream.streams.model import layout, tombstone_layout
from annostream.streams.model.identity import Identity
from annostream.streams.model.metadata import DERIVED_FROM
from annostream.streams.model.tombstones import (
    Parent,
    Tombstone,
    address_of,
    parents_of,
    retracting,
)
from annostream.streams.model.validation import UPDATES
from annostream.streams.proto.annotation_pb2 import Annotation
from annostream.streams.settings.schema import TableSettings
from annostream.streams.stores.identities import annotation_tables, read_cells
from annostream.streams.stores.neighbours import look_up_neighbours
from annostream.streams.stores.protocol import Store
from annostream.streams.stores.source_writer import write_cells
from annostream.streams.stores.tombstones import (
    HeadFinder,
    heads_in,
    tombstones_by_id,
    tombstones_in,
)
from annostream.streams.support.concurrency import groups

DOCUMENTS_AT_ONCE = 200
_UPDATES, _DERIVED_FROM = UPDATES.encode(), DERIVED_FROM.encode()


def deciding(parents: frozenset[Parent]) -> list[Parent]:
    """An update that went with one version of its target no longer follows any other."""
    pinned = {parent[:2] for parent in parents if parent.digest}
    return sorted(parent for parent in parents if parent.digest or parent[:2] not in pinned)


class Dependents:
    """Follows the links between annotations, both ways, under the writer's authorizations."""

    def __init__(self, store: Store, names: TableSettings) -> None:
        self._store = store
        self._names = names
        self._heads = HeadFinder(store, names.annotations)

    async def register(
        self, dependents: Iterable[tuple[Identity, bytes, Iterable[Parent]]], now: int
    ) -> None:
        """Each is an identity, its visibility and its parents."""
        cells = {
            tombstone_layout.dependent_cell(parent, identity, visibility, now): None
            for identity, visibility, parents in dependents
            for parent in parents
        }
        await write_cells(self._store, self._names.annotations, cells)

    async def retracted(
        self, parents: Collection[Parent], auths: Collection[str]
    ) -> dict[Parent, Tombstone]:
        """Those that are retracted, each with its tombstone.

        An id without a digest is not retracted while a correction holds it.
        """
        heads = await self._heads.of_ids(parents, auths)
        by_id, found = tombstones_by_id(heads), {}
        for parent in parents:
            gone = (own for own in by_id.get(Parent(*parent[:2]), ()) if own.is_retracted)
            if named := [own for own in gone if parent.digest in (b"", own.digest)]:
                found[parent] = max(named, key=_recency)
        vague = {own.identity for parent, own in found.items() if not parent.digest}
        corrected = {
            identity
            for table in (await annotation_tables(self._store, self._names) if vague else ())
            for identity, cells in (await read_cells(self._store, table, vague, auths)).items()
            for own in layout.by_visibility(cells).values()
            if not retracting(tombstones_in(heads, identity), own)
        }
        return {p: own for p, own in found.items() if p.digest or own.identity not in corrected}

    async def of(
        self, tombstones: Sequence[Tombstone], auths: Collection[str]
    ) -> list[tuple[Tombstone, Tombstone]]:
        """A tombstone for each dependent that these may affect, with the one that it depends on."""
        table, by_id = self._names.annotations, defaultdict(list)
        for own in tombstones:
            by_id[address_of(own.identity), own.identity.annotation_id].append(own)
        spans = [tombstone_layout.dependents_span(own.identity) for own in tombstones]
        entries = await look_up_neighbours(self._store, table, spans, auths)
        listed = set(filter(None, map(tombstone_layout.dependent_in, entries)))
        documents = {address_of(own.identity) for own in tombstones if own.is_retracted}
        places = [layout.document_span(*address) for address in sorted(documents)]
        places += map(layout.annotation_span, sorted(listed))
        stored = [own async for own in self._stored(places, auths) if _names_any(own, by_id)]
        taken = await self.retracted({p for own in stored for p in own.parents}, auths)
        found = [_pinned(own, taken) for own in stored if not own.parents.isdisjoint(taken)]
        spans = [tombstone_layout.head_span(identity) for identity in listed]
        heads = heads_in(await self._look_up(table, spans, auths))
        found += [own for identity in sorted(heads) for own in tombstones_in(heads, identity)]
        return [
            (dependent, own)
            for dependent in found
            for parent in sorted(dependent.parents)
            for own in by_id.get(parent[:2], ())
            if parent.digest in (b"", own.digest)
        ]

    async def _stored(
        self, places: Sequence[Range], auths: Collection[str]
    ) -> AsyncIterator[Tombstone]:
        """A tombstone that retracts nothing yet, for each annotation there that has parents."""
        for table in await annotation_tables(self._store, self._names) if places else ():
            for some in groups(places, lambda _: 1, DOCUMENTS_AT_ONCE):
                cells = await self._store.lookup(table, some, auths)
                if not _any_has_parents(cells):
                    continue
                for _, own in layout.by_annotation(cells):
                    for read in layout.read_one_id(own) if _any_has_parents(own) else ():
                        if isinstance(read, Annotation) and parents_of(read):
                            yield Tombstone.of(read)

    async def _look_up(
        self, table: str, spans: Sequence[Range], auths: Collection[str]
    ) -> list[Cell]:
        return await self._store.lookup(table, spans, auths) if spans else []


def _any_has_parents(cells: Sequence[Cell]) -> bool:
    """It may err towards True. It spares parsing nearly every annotation."""
    qualifiers = b"".join([cell.qualifier for cell in cells])
    return _UPDATES in qualifiers or _DERIVED_FROM in qualifiers


def _names_any(dependent: Tombstone, ids: Collection[object]) -> bool:
    return any(parent[:2] in ids for parent in dependent.parents)


def _pinned(dependent: Tombstone, taken: dict[Parent, Tombstone]) -> Tombstone:
    """An update that was stored belongs to the version that went, and not to a later correction."""
    exact = {p._replace(digest=taken[p].digest) for p in dependent.parents if p in taken}
    return replace(dependent, parents=dependent.parents | exact)


def _recency(own: Tombstone) -> tuple[bool, int, int, bytes]:
    return own.marker is not None, own.marker or 0, own.retraction.when, own.digest
