"""Sends tombstones to a peer, and keeps a correction behind the retraction that made room for it.

A peer's broker may refuse tombstones and take annotations, so a refusal here fails no batch.
"""

import asyncio
import math
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterator, Sequence
from functools import lru_cache

from annostream.consumers.link.outbox import OutgoingBatch, Packer
from annostream.streams.amqp.publisher import Outgoing, Publisher
from annostream.streams.amqp.retractions import retraction_messages
from annostream.streams.errors import AnnostreamError, Misconfigured, TooLarge, Unavailable
from annostream.streams.model.envelope import Envelope
from annostream.streams.model.tombstones import Tombstone, TombstoneEvent
from annostream.streams.settings.schema import BrokerSettings, TableSettings
from annostream.streams.stores.protocol import Store
from annostream.streams.stores.tombstones import Tombstones
from annostream.streams.telemetry.logs import log

# Each refusal is an error in the peer's log, and costs a new connection.
_RETRY_SECONDS = 10
_LOOKUP_SECONDS = 2
_REMEMBERED_SECONDS = 60
_MOST_REMEMBERED = 200_000


class TombstoneSender:
    """Publishes to one peer's exchange for tombstones."""

    def __init__(
        self,
        region: str,
        peer: str,
        broker: BrokerSettings,
        publisher: Publisher,
        require_peer: Callable[[], Awaitable[None]],
    ) -> None:
        """`require_peer` raises if the peer takes no annotations either, and so is just down."""
        self._require_peer = require_peer
        self.refusal: AnnostreamError | None = None
        """Why the peer took none, the last time that it was tried."""
        self._region = region
        self._peer = peer
        self._broker = broker
        self._publisher = publisher
        self._refused_at = self._remembering_since = -math.inf
        self._passed_on: dict[int, tuple[frozenset[str], ...]] = {}
        """By a tombstone's hash, the regions on the path of each copy that was sent."""

    async def send(self, events: Sequence[TombstoneEvent]) -> int | None:
        """How many were sent, or None if the peer refuses them."""
        if not (events := self._without_repeats(events)):
            return 0
        if self.refusal and _monotonic() < self._refused_at + _RETRY_SECONDS:
            return None
        try:
            await self._publisher.publish(self._messages(events))
        except (Misconfigured, TooLarge) as error:
            await self._require_peer()
            if not self.refusal:
                log.error("link.tombstones_refused", peer=self._peer, cause=str(error))
            self.refusal, self._refused_at = error, _monotonic()
            return None
        self.refusal = None
        for event in filter(self._is_passed_on, events):
            key, path = _hash_of(event), _regions(event.envelope.path)
            self._passed_on[key] = (*self._passed_on.get(key, ()), path)
        return len(events)

    def _is_passed_on(self, event: TombstoneEvent) -> bool:
        return event.envelope.origin != self._region and not event.tombstone.content

    def _without_repeats(self, events: Sequence[TombstoneEvent]) -> list[TombstoneEvent]:
        """In a mesh, a tombstone comes by every route. Most copies need not be passed on."""
        is_old = _monotonic() > self._remembering_since + _REMEMBERED_SECONDS
        if is_old or len(self._passed_on) > _MOST_REMEMBERED:
            self._passed_on, self._remembering_since = {}, _monotonic()
        return [e for e in events if not (self._is_passed_on(e) and self._is_repeat(e))]

    def _is_repeat(self, event: TombstoneEvent) -> bool:
        """A copy never enters a region on its path, though that may hold an older generation.

        So an earlier copy stands in for this one only if it can go wherever this one can.
        """
        path = _regions(event.envelope.path)
        return any(earlier <= path for earlier in self._passed_on.get(_hash_of(event), ()))

    def _messages(self, events: Sequence[TombstoneEvent]) -> Iterator[Outgoing]:
        by_envelope: dict[Envelope, list[Tombstone]] = defaultdict(list)
        for own, envelope, _ in events:
            by_envelope[envelope].append(own)
        for envelope, tombstones in by_envelope.items():
            yield from retraction_messages(self._broker, envelope, tombstones, may_cut=True)


class Corrections:
    """Finds the annotations of a batch that took the identity of a retracted one.

    Their retraction may lie in a gap, or be on another route to the peer. So it is sent again.
    """

    def __init__(
        self, store: Store, names: TableSettings, packer: Packer, is_usable: Callable[[], bool]
    ) -> None:
        self._store = store
        self._tombstones = Tombstones(store, names)
        self._packer = packer
        self._is_usable = is_usable
        self._failed_at = -math.inf

    async def find(self, outgoing: OutgoingBatch) -> list[Tombstone]:
        """The tombstones on their identities and targets. A link also works without the store."""
        is_paused = _monotonic() < self._failed_at + _RETRY_SECONDS
        if not outgoing.bodies or is_paused or not self._is_usable():
            return []
        try:
            async with asyncio.timeout(_LOOKUP_SECONDS):
                auths = await self._store.authorizations() & self._packer.interest.authorizations
                found = await self._tombstones.of(outgoing.identities(), auths)
                of_targets = await self._tombstones.of_ids(outgoing.targets(), auths)
        except (Unavailable, Misconfigured, TimeoutError):
            self._failed_at = _monotonic()
            return []
        every = (*found.values(), *of_targets.values())
        return [*{own.key: own for some in every for own in some}.values()]


def refusal_of(peer: str) -> tuple[str, str]:
    """What it means that a peer refuses tombstones, and the remedy."""
    return (
        f"The broker of {peer} refuses tombstones, so {peer} still shows what was retracted here.",
        "If it runs annostream, upgrade it, run `init` there, and let the link's login write to "
        "its exchange for retractions. If it runs DataWave, it needs its own deletion: send its "
        f"operators what `annostream retractions` lists, and set peers.{peer}.tombstones = false.",
    )


def _hash_of(event: TombstoneEvent) -> int:
    return hash((event.tombstone, event.tombstone.replacement))


@lru_cache(maxsize=1024)
def _regions(path: tuple[str, ...]) -> frozenset[str]:
    """Cached, so that the many tombstones of one path share a set."""
    return frozenset(path)


def _monotonic() -> float:
    return asyncio.get_running_loop().time()
