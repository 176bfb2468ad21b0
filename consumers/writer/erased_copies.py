"""Takes erased annotations out of owed and parked messages, and keeps the rest of each.

A copy has the identity and the digest of an erased annotation, or depends on one. Another version
under that identity goes too if it was parked before the erasure, since versions mostly say the
same. One that was parked later is a correction, and stays.
"""

import asyncio
import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from contextlib import aclosing, suppress
from dataclasses import replace
from itertools import groupby
from typing import Any, NamedTuple

from google.protobuf.message import DecodeError

from annostream.consumers.writer.deferral import DeferringPublisher
from annostream.streams.amqp.dead_letters import (
    DETAIL_HEADER,
    PARTLY_ERASED,
    Parked,
    read_parked,
    renewed_message,
)
from annostream.streams.amqp.parked_queue import ParkedQueue
from annostream.streams.codec.messages import put_together, taken_apart
from annostream.streams.codec.retractions import decode_tombstones, encode_tombstones
from annostream.streams.codec.wire import decode_annotation
from annostream.streams.errors import BadInput
from annostream.streams.model import tombstone_layout
from annostream.streams.model.arrivals import Reason
from annostream.streams.model.changes import STAMP_HEADER, Stamp
from annostream.streams.model.hashes import computed_id
from annostream.streams.model.limits import MAX_KEY_BYTES
from annostream.streams.model.record import prepare_parts
from annostream.streams.model.tombstones import (
    Parent,
    Tombstone,
    address_of,
    identity_of,
    parents_of,
)
from annostream.streams.model.validation import VISIBILITY
from annostream.streams.proto.annotation_pb2 import Annotation
from annostream.streams.settings.schema import Settings
from annostream.streams.stores.owed import Entry, Kind, OwedMessage, OwedMessages
from annostream.streams.stores.protocol import Store
from annostream.streams.stores.tombstones import HeadFinder, heads_in, tombstones_in
from annostream.streams.support.concurrency import groups

_LOCK_WAIT_SECONDS = 5
_IDS_AT_ONCE = 1000
_MET_ERASED = "It met another version of the annotation, which has been erased since. Redrive it."


class _Item(NamedTuple):
    """An annotation in a message, by the names that a tombstone could have for it."""

    own: set[Parent]
    parents: frozenset[Parent] = frozenset()
    visibility: bytes = b""


class _Rest(NamedTuple):
    """What is left of a message that has to change."""

    body: bytes | None
    runs: list[tuple[range, bytes]]
    """Each run of annotations that stay, with their positions in the message."""
    headers: dict[str, Any]
    """Those that get another value."""


class ErasedCopies:
    """Finds copies by the store's tombstones, so that any writer can, at any later time."""

    def __init__(self, settings: Settings, store: Store, publisher: DeferringPublisher) -> None:
        self._broker = settings.broker
        self._table = settings.tables.annotations
        self._store = store
        self._publisher = publisher
        self._heads = HeadFinder(store, self._table)
        self._owed = OwedMessages(store, settings.tables)

    async def clear_owed(self) -> int:
        """Returns how many messages it changed, as `clear_parked` does."""
        auths, changed = await self._store.authorizations(), 0
        for kind in (Kind.ANNOUNCEMENT, Kind.PARKED):
            async with aclosing(self._owed.entries(kind, auths)) as batches:
                async for entries in batches:
                    messages = [
                        read_parked(e.message.body, e.message.headers, None) for e in entries
                    ]
                    # An announcement's annotations are stored, so only exact copies are to go.
                    times = [e.time if kind is Kind.PARKED else math.inf for e in entries]
                    rests = await self._rests(messages, times, auths)
                    for entry, rest in zip(entries, rests, strict=True):
                        if rest:
                            await self._owed.replace(entry, _owed_parts(entry, rest))
                            changed += 1
        return changed

    async def clear_parked(self) -> int:
        """A message is removed only once its rest is confirmed or owed, so nothing else is lost."""
        auths, changed = await self._store.authorizations(), 0
        async with ParkedQueue(self._broker, wait=_LOCK_WAIT_SECONDS) as queue:
            async for batch in queue:
                times = [one.parked_ms for one in batch]
                rests = zip(batch, await self._rests(batch, times, auths), strict=True)
                doomed = {parked: rest for parked, rest in rests if rest}
                copies = (
                    renewed_message(
                        self._broker,
                        replace(one, body=rest.body),
                        queue.headers_of(one) | rest.headers,
                    )
                    for one, rest in doomed.items()
                    if rest.body
                )
                route = self._broker.dead_letter_exchange, self._broker.queue
                await self._publisher.publish(
                    [replace(copy, exchange=route[0], routing_key=route[1]) for copy in copies]
                )
                queue.remove(doomed)
                changed += len(doomed)
        return changed

    async def _rests(
        self, messages: Sequence[Parked], times: Sequence[float], auths: Collection[str]
    ) -> list[_Rest | None]:
        # Hashing a full page takes seconds, which the writer's batches should not wait for.
        items = await asyncio.to_thread(lambda: [_items(one.body) for one in messages])
        names = (name for own in items for item in own for name in (*item.own, *item.parents))
        erased = await self._erased(names, auths)
        return [
            _rest(*each, erased) if erased else None
            for each in zip(messages, items, times, strict=True)
        ]

    async def _erased(
        self, names: Iterable[Parent], auths: Collection[str]
    ) -> dict[Parent, list[Tombstone]]:
        """By their document and id, without a digest."""
        # What is invalid may have names that the store would refuse to look up.
        ids = {
            name[:2]
            for name in names
            if name.address.shard and len("".join((*name[0], name[1])).encode()) <= MAX_KEY_BYTES
        }
        marked = await self._heads.rows({address.shard.encode() for address, _ in ids}, auths)
        spans = [
            tombstone_layout.heads_of_id(*own) for own in ids if own[0].shard.encode() in marked
        ]
        found = defaultdict(list)
        for some in groups(spans, lambda _: 1, _IDS_AT_ONCE):
            heads = heads_in(await self._store.lookup(self._table, some, auths))
            for own in (t for identity in heads for t in tombstones_in(heads, identity)):
                if own.erased:
                    found[Parent(*_name(own)[:2])].append(own)
        return dict(found)


def _name(own: Tombstone) -> Parent:
    return Parent(address_of(own.identity), own.identity.annotation_id, own.digest)


def _items(body: bytes) -> list[_Item]:
    """One for each annotation, or else for each tombstone, since a restore carries content."""
    with suppress(DecodeError, BadInput):
        if annotations := taken_apart(body)[1]:
            return list(map(_item, annotations))
        tombstones = decode_tombstones(body, local=True)[1]
        return [_Item({_name(own)} if own.content else set()) for own in tombstones]
    return []


def _item(data: bytes) -> _Item:
    try:
        annotation = decode_annotation(data)
    except (DecodeError, BadInput):
        return _Item(set())
    home = address_of(identity_of(annotation))
    names = {Parent(home, annotation.annotationId), Parent(home, computed_id(annotation))}
    # It was parked as it arrived, and may have been stored with its ids or with new ones.
    for keep_ids in (False, True):
        with suppress(BadInput):
            parts = prepare_parts(Annotation.FromString(data), keep_ids=keep_ids)
            names.update(Parent(home, part.annotation_id, part.digest) for part in parts)
    visibility = annotation.metadata.get(VISIBILITY, "").encode()
    return _Item(names, parents_of(annotation), visibility)


def _is_copy(item: _Item, parked_at: float, erased: dict[Parent, list[Tombstone]]) -> bool:
    for name in (*item.own, *item.parents):
        for own in erased.get(Parent(*name[:2]), ()):
            # Nobody asked to erase what depends on a reclassified one, or its other versions.
            if own.replaced and not (name in item.own and name.digest == own.digest):
                continue
            is_version = name in item.own and own.visibility == item.visibility
            is_update = name in item.parents and not name.digest
            if name.digest == own.digest or (
                (is_version or is_update) and parked_at <= own.retraction.when
            ):
                return True
    return False


def _rest(
    message: Parked, items: Sequence[_Item], parked_at: float, erased: dict[Parent, list[Tombstone]]
) -> _Rest | None:
    gone = [_is_copy(item, parked_at, erased) for item in items]
    headers = {}
    # The reason for a conflict quotes the version that was stored.
    if message.reason == Reason.CONFLICT and message.detail != _MET_ERASED:
        met = (erased.get(Parent(*name[:2]), ()) for item in items for name in item.own)
        if any(met):
            headers[DETAIL_HEADER] = _MET_ERASED
    if not (any(gone) or headers):
        return None
    head, annotations = taken_apart(message.body)
    if not annotations:
        envelope, tombstones = decode_tombstones(message.body, local=True)
        pairs = zip(tombstones, gone, strict=True)
        bare = [replace(own, content=b"") if is_gone else own for own, is_gone in pairs]
        body = encode_tombstones(envelope, bare)
        return _Rest(body, [(range(len(bare)), body)], headers)
    if any(gone) and message.detail and not headers:
        headers[DETAIL_HEADER] = PARTLY_ERASED
    runs = []
    for is_gone, run in groupby(range(len(gone)), gone.__getitem__):
        if not is_gone:
            kept = list(run)
            body = put_together(head, [annotations[at] for at in kept])
            runs.append((range(kept[0], kept[-1] + 1), body))
    staying = [data for data, is_gone in zip(annotations, gone, strict=True) if not is_gone]
    return _Rest(put_together(head, staying) if staying else None, runs, headers)


def _owed_parts(entry: Entry, rest: _Rest) -> list[OwedMessage]:
    """The numbers of what was erased become a gap, which subscriptions fill from the log."""
    text = entry.message.headers.get(STAMP_HEADER)
    stamp = Stamp.parse(text if isinstance(text, str) else None)
    parts = []
    for positions, body in rest.runs:
        stamped = stamp.part(positions.start, len(positions)).headers() if stamp else {}
        headers = {**entry.message.headers, **rest.headers, **stamped}
        parts.append(entry.message._replace(headers=headers, body=body))
    return parts
