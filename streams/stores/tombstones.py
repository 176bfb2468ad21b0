"""Reads tombstones: those of some identities, all of them, and those that a command publishes."""

from collections import defaultdict
from collections.abc import AsyncGenerator, Collection, Iterable, Sequence
from contextlib import aclosing
from dataclasses import replace
from typing import NamedTuple

from annostream.streams.cells import Cell, Key, Range
from annostream.streams.codec.batches import prepare_many
from annostream.streams.codec.decoder import Arrival
from annostream.streams.codec.retractions import stored_replacement, stored_tombstones
from annostream.streams.model import tombstone_layout as layout
from annostream.streams.model.identity import Address, Identity
from annostream.streams.model.layout import annotation_span
from annostream.streams.model.tombstones import (
    Parent,
    Retraction,
    Tombstone,
    address_of,
    as_target,
    digest_of,
    identity_of,
    retracting,
    without_source,
)
from annostream.streams.proto.annotation_pb2 import Annotation
from annostream.streams.settings.schema import TableSettings
from annostream.streams.stores.neighbours import look_up_neighbours
from annostream.streams.stores.protocol import Store
from annostream.streams.stores.reader import Reader, Stored
from annostream.streams.support.concurrency import groups

_MOST_REMEMBERED_ROWS = 100_000
# Content has no bound but an annotation's, so few are read at once.
_WITH_CONTENT_AT_ONCE = 200


class Head(NamedTuple):
    """The cell that holds the tombstones of one identity and visibility."""

    cell: Cell
    tombstones: Sequence[Tombstone]

    @property
    def marker(self) -> int | None:
        """A write of this identity is readable only if its timestamp is above this."""
        return max((own.marker for own in self.tombstones if own.marker is not None), default=None)


Heads = dict[Identity, list[Head]]


def heads_in(cells: Iterable[Cell]) -> Heads:
    found: Heads = {}
    for cell in cells:
        if identity := layout.identity_in(cell):
            own = found.setdefault(identity, [])
            # A table without the versioning iterator also gives the older cells, after the newest.
            if all(head.cell.visibility != cell.visibility for head in own):
                own.append(Head(cell, stored_tombstones(cell.value)))
    return found


def head_of(heads: Heads, identity: Identity, visibility: bytes) -> Head | None:
    return next((h for h in heads.get(identity, ()) if h.cell.visibility == visibility), None)


def tombstones_in(heads: Heads, identity: Identity) -> list[Tombstone]:
    return [own for head in heads.get(identity, ()) for own in head.tombstones]


def tombstones_by_id(heads: Heads) -> dict[Parent, list[Tombstone]]:
    """The keys have no digest."""
    found: dict[Parent, list[Tombstone]] = defaultdict(list)
    for identity in heads:
        found[as_target(identity)] += tombstones_in(heads, identity)
    return dict(found)


class HeadFinder:
    """Finds the heads of identities, and asks only in shards that have tombstones.

    It remembers those shards. It never remembers that one has none, since that can change.
    """

    def __init__(self, store: Store, table: str) -> None:
        self.marked: set[tuple[bytes, bytes]] = set()
        """Rows that are known to have tombstones, each with the visibility that they are under."""
        self._store = store
        self._table = table

    async def rows(self, rows: Collection[bytes], auths: Collection[str]) -> set[bytes]:
        """Those that have tombstones now."""
        spans = [layout.row_span(layout.SHARD, row) for row in rows]
        cells = await self._store.lookup(self._table, spans, auths) if spans else []
        if len(self.marked) > _MOST_REMEMBERED_ROWS:
            self.marked.clear()
        self.marked.update((cell.row, cell.visibility) for cell in cells)
        return {cell.row for cell in cells}

    async def of(
        self, identities: Collection[Identity], auths: Collection[str], *, together: bool = False
    ) -> Heads:
        """`together` says that they are probably a stretch of what one command retracts."""
        marked = await self.shards({identity.shard for identity in identities}, auths)
        spans = [layout.head_span(i) for i in identities if i.shard in marked] if marked else []
        if together:
            return heads_in(await look_up_neighbours(self._store, self._table, spans, auths))
        return await self._read(spans, auths)

    async def of_ids(self, parents: Collection[Parent], auths: Collection[str]) -> Heads:
        return await self._read([*{layout.heads_of_id(*own[:2]) for own in parents}], auths)

    async def retracted(self, arrivals: Sequence[Arrival], auths: Collection[str]) -> list[Arrival]:
        heads = await self.of({arrival.record.identity for arrival in arrivals}, auths)
        return [
            arrival
            for arrival in arrivals
            if arrival.record.identity in heads
            and retracting(tombstones_in(heads, arrival.record.identity), arrival.record.cells)
        ]

    async def documents(
        self, addresses: Collection[Address], auths: Collection[str]
    ) -> set[Address]:
        """Those on which any annotation has a tombstone."""
        marked = await self.shards({address.shard for address in addresses}, auths)
        spans = [layout.heads_of_document(own) for own in addresses if own.shard in marked]
        return set(map(address_of, await self._read(spans, auths)))

    async def shards(self, shards: Collection[str], auths: Collection[str]) -> set[str]:
        rows = await self.rows(sorted(own.encode(errors="surrogatepass") for own in shards), auths)
        return {row.decode() for row in rows}

    async def _read(self, spans: Sequence[Range], auths: Collection[str]) -> Heads:
        return heads_in(await self._store.lookup(self._table, spans, auths)) if spans else {}


class Tombstones:
    """The tombstones of a store, as far as some authorizations see them."""

    def __init__(self, store: Store, names: TableSettings) -> None:
        self._store = store
        self._table = names.annotations
        self._reader = Reader(store, names)
        self._heads = HeadFinder(store, names.annotations)

    async def of(
        self,
        identities: Iterable[Identity],
        auths: Collection[str],
        *,
        content: bool = False,
        together: bool = False,
    ) -> dict[Identity, list[Tombstone]]:
        """Only the identities that have any. Restored ones are among them."""
        heads = await self._heads.of(set(identities), auths, together=together)
        listed = [own for identity in heads for own in tombstones_in(heads, identity)]
        found = defaultdict(list)
        for own in await self.with_content(listed, auths) if content else listed:
            found[own.identity].append(own)
        return dict(found)

    async def of_ids(
        self, targets: Collection[Parent], auths: Collection[str]
    ) -> dict[Parent, list[Tombstone]]:
        """The same for ids, whatever their type."""
        return tombstones_by_id(await self._heads.of_ids(targets, auths))

    async def retracted(
        self, annotations: Sequence[Annotation], auths: Collection[str]
    ) -> list[bool]:
        """For each, whether it is retracted. They must have the ids that they were stored with."""
        if not await self._heads.shards({own.shard for own in annotations}, auths):
            return [False] * len(annotations)
        identities = list(map(identity_of, annotations))
        found = await self.of(identities, auths)
        return [
            identity in found
            and digest_of(annotation) in {own.digest for own in found[identity] if own.is_retracted}
            for annotation, identity in zip(annotations, identities, strict=True)
        ]

    async def scan(
        self, auths: Collection[str], shards: Iterable[str] = (), *, content: bool = False
    ) -> AsyncGenerator[list[Tombstone], None]:
        """Those of the given shards, or of all, in key order and bounded memory."""
        rows = sorted({shard.encode(errors="surrogatepass") for shard in shards}, reverse=True)
        is_everything, after = not rows, b""
        while row := await self._row_from(after, auths) if is_everything else rows and rows.pop():
            after = row + b"\0"
            scan = self._store.scan(self._table, layout.heads_of_row(row), auths)
            async with aclosing(scan) as batches:
                async for cells in batches:
                    heads = heads_in(cells)
                    listed = [own for identity in heads for own in tombstones_in(heads, identity)]
                    most = _WITH_CONTENT_AT_ONCE if content else len(listed)
                    for some in groups(listed, lambda _: 1, most):
                        yield await self.with_content(some, auths) if content else some

    async def retracting(
        self,
        annotations: Sequence[Annotation],
        retraction: Retraction,
        auths: Collection[str],
        *,
        erase: bool = False,
    ) -> list[Tombstone]:
        """What to publish so that these are retracted, also if they have been restored before."""
        prepared = prepare_many(list(map(without_source, annotations)), keep_ids=True)
        fresh = [
            Tombstone.of(own, parts[0].digest if isinstance(parts, list) and not parts[1:] else b"")
            for own, parts in zip(annotations, prepared, strict=True)
        ]
        found = await self.of([own.identity for own in fresh], auths, together=True)
        stored = {own.key: own for tombstones in found.values() for own in tombstones}
        return [stored.get(own.key, own).retracted(retraction, erase=erase) for own in fresh]

    async def restoring(
        self, tombstones: Sequence[Tombstone], who: str, auths: Collection[str]
    ) -> list[Tombstone]:
        """What to publish to undo these. Those that are erased are left out."""
        undone = [own.restored(who) for own in tombstones if not own.erased]
        return await self.with_sources(await self.with_content(undone, auths), auths)

    async def as_announced(
        self, tombstones: Sequence[Tombstone], auths: Collection[str], *, for_peer: bool
    ) -> list[Tombstone]:
        """The restored get their content and its source. For a peer, so do all dependents."""
        bare: list[Tombstone] = []
        whole: list[Tombstone] = []
        for own in tombstones:
            is_bare = own.is_retracted_itself if for_peer else own.is_retracted
            (bare if is_bare else whole).append(replace(own, marker=None))
        whole = await self._with_stored_content(await self.with_content(whole, auths), auths)
        return await self.with_replacements(bare, auths) + await self.with_sources(whole, auths)

    async def _with_stored_content(
        self, tombstones: Sequence[Tombstone], auths: Collection[str]
    ) -> list[Tombstone]:
        """Nothing is kept of an annotation whose restore came before its retraction."""
        spans = {annotation_span(own.identity) for own in tombstones if not own.content}
        found = await self._reader.within(list(spans), auths) if spans else []
        stored = {
            (identity_of(item.annotation), digest_of(item.annotation)): item.annotation
            for item in found
            if isinstance(item, Stored)
        }
        return [
            replace(own, content=stored[own.key].SerializeToString()) if own.key in stored else own
            for own in tombstones
        ]

    async def with_content(
        self, tombstones: Sequence[Tombstone], auths: Collection[str]
    ) -> list[Tombstone]:
        """Each with the annotation that is kept for it, if it has none yet, or its copy's name."""
        tombstones = await self.with_replacements(tombstones, auths)
        spans = [layout.kept_span(own) for own in tombstones if not (own.content or own.erased)]
        if not spans:
            return list(tombstones)
        cells = await self._store.lookup(self._table, spans, auths)
        kept = {cell[:4]: cell.value for cell in reversed(cells)}
        return [
            replace(own, content=own.content or kept.get(layout.kept_cell(own)[:4], b""))
            for own in tombstones
        ]

    async def with_replacements(
        self, tombstones: Sequence[Tombstone], auths: Collection[str]
    ) -> list[Tombstone]:
        """Each that was replaced names its copy, if `auths` satisfy that."""
        wanted = {
            at: layout.replacement_cell(own)
            for at, own in enumerate(tombstones)
            if own.replaced and not own.replacement
        }
        found, spans = list(tombstones), list(set(map(layout.only, wanted.values())))
        cells = await self._store.lookup(self._table, spans, auths) if spans else []
        values = {cell[:3]: cell.value for cell in reversed(cells)}
        for at, cell in wanted.items():
            if value := values.get(cell[:3]):
                found[at] = replace(found[at], replacement=stored_replacement(value))
        return found

    async def with_sources(
        self, tombstones: Sequence[Tombstone], auths: Collection[str]
    ) -> list[Tombstone]:
        """With its source inline in each one's content, for a region that may not have it."""
        annotations = [own.annotation for own in tombstones]
        if bare := [own for own in annotations if own and not own.HasField("source")]:
            await self._reader.inline_sources(bare, auths)
        return [
            replace(own, content=annotation.SerializeToString()) if annotation else own
            for own, annotation in zip(tombstones, annotations, strict=True)
        ]

    async def _row_from(self, start: bytes, auths: Collection[str]) -> bytes | None:
        """The first row from there on. Going from row to row skips the annotations."""
        async with aclosing(self._store.scan(self._table, Range(Key(start)), auths)) as batches:
            async for cells in batches:
                if cells:
                    return cells[0].row
        return None
