"""Gathers deliveries into batches. A message that may have crashed a writer gets its own batch."""

import asyncio
from collections import deque
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple

from pamqp.common import FieldTable

from annostream.consumers.writer.poison import PoisonDetector, Suspect
from annostream.streams.amqp.dead_letters import REDRIVEN_HEADER
from annostream.streams.amqp.delivery import Delivery, QueueConsumer
from annostream.streams.codec.decoder import Arrival, Decoder, Rejected
from annostream.streams.model.arrivals import Reason
from annostream.streams.model.envelope import UNKNOWN_ORIGIN
from annostream.streams.model.identity import Identity
from annostream.streams.settings.schema import Settings
from annostream.streams.stores.writer import Outcome
from annostream.streams.telemetry.logs import log
from annostream.streams.telemetry.tracing import Hop
from annostream.streams.worker.pipeline import InFlight

COMMITS_AT_ONCE = 4
# While a batch waits for the last to commit, it prepares what has come this often.
_GATHER_SECONDS = 0.01
_REDRIVEN = REDRIVEN_HEADER.encode()


@dataclass
class Batch:
    """Consecutive deliveries, decoded, which are committed and acknowledged together."""

    arrivals: list[Arrival]
    refusals: list[Rejected]
    last: Delivery
    noted: list[str] = field(default_factory=list)
    """The names of its redelivered messages."""
    suspect: Suspect | None = None
    """Set if its only message is suspected of crashing writers."""
    deliveries: list[Delivery] = field(default_factory=list)
    size: int = 0
    """The bytes of their bodies."""
    earlier: int = 0
    """How many batches came before it. It is announced and acknowledged after them."""
    shared: set[Identity] = field(default_factory=set)
    """The identities that earlier batches have too."""

    def divided(self) -> tuple[list[Arrival], list[Arrival]]:
        """Those that may be stored early, and those that have links or a shared identity."""
        early: list[Arrival] = []
        late: list[Arrival] = []
        for arrival in self.arrivals:
            record = arrival.record
            (late if record.has_links or record.identity in self.shared else early).append(arrival)
        return early, late


class _Ahead(NamedTuple):
    """What the batcher remembers of a batch in flight."""

    identities: set[Identity]
    fullness: float
    """1 at a limit of count or bytes, and more after a large message."""


class Batcher:
    """Decides where a batch ends. The worker's pipeline counts the batches in flight."""

    def __init__(self, queue: QueueConsumer, settings: Settings, poison: PoisonDetector) -> None:
        self._poison = poison
        self._held_back: tuple[Delivery, Suspect] | None = None
        self._last_ran_alone = False
        self._queue = queue
        self._limits = settings.writer
        self._settings = settings
        self._ahead: deque[_Ahead] = deque(maxlen=COMMITS_AT_ONCE - 1)

    async def next_batch(self, in_flight: InFlight) -> Batch:
        """A batch closes on count or bytes; or, after a short wait, once it can be committed."""
        if self._last_ran_alone:
            await in_flight.until_at_most(0)
        if sum(own.fullness for own in self._ahead) >= COMMITS_AT_ONCE:
            # Large messages are not overlapped further, which bounds the memory.
            await in_flight.until_at_most(1)
        gathered = None if self._held_back else await self._gather(in_flight)
        self._last_ran_alone = gathered is None
        return self._placed(gathered or await self._suspect_alone(in_flight), in_flight.total)

    def _placed(self, batch: Batch, earlier: int) -> Batch:
        """Of two arrivals with one identity, the first in the queue is the one that is stored."""
        identities = {arrival.record.identity for arrival in batch.arrivals}
        batch.earlier = earlier
        batch.shared = {shared for own in self._ahead for shared in identities & own.identities}
        count, limits = len(batch.arrivals), self._limits
        fullness = max(batch.size / limits.batch_bytes, count / limits.batch_annotations)
        self._ahead.append(_Ahead(identities, fullness))
        return batch

    async def _gather(self, in_flight: InFlight) -> Batch | None:
        """None if the first message is a suspect."""
        while (first := self._queue.poll()) is None:
            await self._queue.wait()
        in_flight.is_preparing = True
        batch = await self._batch_from(first, self._limits.batch_annotations, in_flight)
        return None if self._held_back and self._held_back[0] is first else batch

    async def _suspect_alone(self, in_flight: InFlight) -> Batch:
        assert self._held_back is not None
        (delivery, suspect), self._held_back = self._held_back, None
        in_flight.is_preparing = True
        await in_flight.until_at_most(0)
        if suspect.is_guilty:
            refusals = [crashed(delivery, suspect)]
            return Batch([], refusals, delivery, [suspect.name], deliveries=[delivery])
        if suspect.crashes:
            log.warning("writer.suspect_tried_again", crashes=suspect.crashes)
        batch = await suspect.watch(
            self._batch_from(delivery._replace(redelivered=False), 1, in_flight)
        )
        batch.noted, batch.suspect = [suspect.name], suspect
        for arrival in batch.arrivals:
            arrival.came_before = True
        return batch

    async def _batch_from(
        self, first: Delivery, most_annotations: int, in_flight: InFlight
    ) -> Batch:
        decoder = Decoder(self._settings.region, self._settings.tables.source_family)
        delivery: Delivery | None = first
        batch = Batch(decoder.arrivals, decoder.refusals, first)
        waited = False
        while delivery is not None:
            if delivery.redelivered:
                name = self._poison.name(delivery.body)
                if suspect := self._poison.admit(name):
                    self._held_back = delivery, suspect
                    break
                batch.noted.append(name)
            batch.last = delivery
            batch.deliveries.append(delivery)
            batch.size += len(delivery.body)
            came_before = delivery.redelivered or delivery.header.find(_REDRIVEN) >= 0
            decoder.take(delivery.body, delivery.federated, came_before)
            if decoder.taken >= most_annotations or batch.size >= self._limits.batch_bytes:
                break
            if decoder.is_behind:
                await _catch_up(decoder)
            if (delivery := self._queue.poll()) is None and not waited:
                await _catch_up(decoder)
                await asyncio.sleep(self._limits.batch_wait)
                delivery, waited = self._queue.poll(), True
            # Closing now would gain nothing, and make what comes next wait for two commits.
            while delivery is None and in_flight.count:
                await _catch_up(decoder)
                with suppress(TimeoutError):
                    async with asyncio.timeout(_GATHER_SECONDS):
                        await in_flight.until_at_most(0)
                delivery = self._queue.poll()
        await _catch_up(decoder)
        return batch


async def _catch_up(decoder: Decoder) -> None:
    for _ in decoder.prepare_pending():
        await asyncio.sleep(0)


def crashed(delivery: Delivery, suspect: Suspect) -> Rejected:
    """Rejects the whole body unread, because reading it may be what crashes the writer."""
    detail = (
        f"A writer died {suspect.crashes} times while it worked on this message alone. "
        "Look in its log for an error, or give it more memory."
    )
    origin = UNKNOWN_ORIGIN if delivery.federated else ""
    return Rejected(delivery.body, None, Reason.CRASH, detail, origin)


def count_outcomes(hop: Hop, batch: Batch, outcome: Outcome) -> None:
    hop.count("stored", _contexts(hop, outcome.stored))
    hop.count("duplicates", _contexts(hop, outcome.expected + outcome.duplicates))
    hop.count("parked", _contexts(hop, batch.refusals + outcome.refusals))


def onward_headers(hop: Hop, packed: Iterable[Arrival]) -> FieldTable:
    return hop.headers(_contexts(hop, packed))


def _contexts(hop: Hop, items: Iterable[Arrival | Rejected]) -> list[str | None]:
    return [hop.traces.at(item.body, item.position) for item in items]
