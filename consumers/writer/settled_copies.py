"""Takes out of the parked queue the conflicts that have been settled since, in any region.

A writer would drop each as a duplicate if it were redriven, so nothing is lost.

It also hands back the corrections that overtook their retraction. The two have separate queues, and
no writer can know of a tombstone that is with another writer.
"""

import asyncio
from collections.abc import Awaitable, Callable, Iterable

from annostream.streams.amqp.dead_letters import Parked
from annostream.streams.amqp.parked_queue import ParkedQueue
from annostream.streams.codec.decoder import Arrival
from annostream.streams.errors import BadInput
from annostream.streams.model.arrivals import Reason
from annostream.streams.model.envelope import UNKNOWN_ORIGIN, Envelope
from annostream.streams.model.identity import Identity
from annostream.streams.model.metadata import REVISION
from annostream.streams.model.record import prepare_parts
from annostream.streams.model.tombstones import Tombstone
from annostream.streams.proto.annotation_pb2 import Annotation
from annostream.streams.settings.schema import Settings
from annostream.streams.stores.conflicts import settled
from annostream.streams.stores.identities import annotation_tables, read_cells
from annostream.streams.stores.protocol import Store
from annostream.streams.stores.tombstones import Tombstones

_LOCK_WAIT_SECONDS = 5


def has_settlement(arrivals: Iterable[Arrival]) -> bool:
    return any(REVISION in a.record.annotation.metadata for a in arrivals if a.record.has_links)


async def clear_settled(settings: Settings, store: Store) -> int:
    """Returns how many messages it removed. One stays while any of its annotations is open."""
    auths, removed = await store.authorizations(), 0
    async with ParkedQueue(settings.broker, wait=_LOCK_WAIT_SECONDS) as queue:
        async for batch in queue:
            conflicts = [parked for parked in batch if parked.reason == Reason.CONFLICT]
            versions = await asyncio.to_thread(list, map(_versions, conflicts))
            ended = await settled(store, settings.tables, set().union(*versions), auths)
            done = [
                one for one, own in zip(conflicts, versions, strict=True) if own and own <= ended
            ]
            queue.remove(done)
            removed += len(done)
    return removed


async def store_overtaken(
    settings: Settings, store: Store, store_again: Callable[[bytes, bool], Awaitable[None]]
) -> int:
    """The conflicts that were parked after the version that they met was retracted.

    One that was parked before is no correction, and stays for an operator to decide.
    """
    auths, removed = await store.authorizations(), 0
    tombstones = Tombstones(store, settings.tables)
    async with ParkedQueue(settings.broker, wait=_LOCK_WAIT_SECONDS) as queue:
        async for batch in queue:
            conflicts = [parked for parked in batch if parked.reason == Reason.CONFLICT]
            versions = await asyncio.to_thread(list, map(_versions, conflicts))
            found = await tombstones.of({name for own in versions for name, _ in own}, auths)
            for table in await annotation_tables(store, settings.tables) if found else ():
                for identity in await read_cells(store, table, list(found), auths):
                    del found[identity]
            for one, own in zip(conflicts, versions, strict=True):
                if own and all(
                    any(_made_room(t, one) for t in listed)
                    for listed in (found.get(identity, ()) for identity, _ in own)
                ):
                    await store_again(one.body, one.origin == UNKNOWN_ORIGIN)
                    queue.remove([one])
                    removed += 1
    return removed


def _made_room(own: Tombstone, parked: Parked) -> bool:
    """After a reclassification, another version would show what was meant to be hidden."""
    is_removed = own.is_retracted_itself and not own.replaced
    return is_removed and 0 < own.retraction.when < parked.parked_ms


def _versions(parked: Parked) -> set[tuple[Identity, bytes]]:
    """Empty if it cannot be read."""
    if (message := parked.message) is None or parked.is_retraction:
        return set()
    keep_ids = Envelope.of(message.source, message.parameters).kind.keeps_ids
    copies = (Annotation.FromString(own.SerializeToString()) for own in message.annotations)
    try:
        parts = [part for own in copies for part in prepare_parts(own, keep_ids=keep_ids)]
    except BadInput:
        return set()
    return {(part.identity, part.digest) for part in parts}
