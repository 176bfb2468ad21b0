"""The writer's work on its second queue, and what it logs and announces about tombstones."""

import asyncio
import math
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from operator import attrgetter

from annostream.consumers.writer.batch import crashed
from annostream.consumers.writer.poison import PoisonDetector, Suspect
from annostream.consumers.writer.recorder import Recorder
from annostream.streams.amqp.dead_letters import parked_retraction
from annostream.streams.amqp.delivery import ConsumerState, Delivery, QueueConsumer
from annostream.streams.amqp.invalidations import invalidation_message
from annostream.streams.amqp.publisher import Outgoing, divisible
from annostream.streams.amqp.retractions import has_retractions
from annostream.streams.codec.decoder import Arrival, Rejected
from annostream.streams.codec.retractions import (
    PER_MESSAGE,
    decode_tombstones,
    encode_tombstones,
    local_envelope,
    retraction_envelope,
    tombstone_groups,
)
from annostream.streams.errors import AnnostreamError, BadInput, Misconfigured, TooLarge
from annostream.streams.model.arrivals import Reason
from annostream.streams.model.changes import Change, Stamp
from annostream.streams.model.dependencies import in_layers
from annostream.streams.model.envelope import Envelope, EventKind
from annostream.streams.model.events import Document, Invalidation
from annostream.streams.model.tombstones import Tombstone, TombstoneEvent
from annostream.streams.settings.schema import Settings
from annostream.streams.stores.retracting_writer import RetractingWriter
from annostream.streams.stores.writer import Outcome, without
from annostream.streams.support.concurrency import groups
from annostream.streams.telemetry.logs import log
from annostream.streams.worker.pipeline import InFlight
from annostream.streams.worker.service import Retrier

PREFETCH = 64
_LONGEST_WAIT_SECONDS = 10
_FIRST_PAUSE_SECONDS = 0.02
_RECHECK_SECONDS = 10
# After an acknowledgement, the broker needs a moment to deliver more of a backlog.
_REFILL_SECONDS = 0.5


@dataclass
class RetractionBatch:
    """Consecutive deliveries of tombstones, which are applied and acknowledged together."""

    last: Delivery
    events: list[TombstoneEvent] = field(default_factory=list)
    refusals: list[Rejected] = field(default_factory=list)
    noted: list[str] = field(default_factory=list)
    """The names of its redelivered messages."""
    suspect: Suspect | None = None
    """Set if its only message is suspected of crashing writers."""


class RetractionConsumer:
    """Applies the tombstones of one queue."""

    def __init__(
        self,
        settings: Settings,
        queue: QueueConsumer,
        tables: RetractingWriter,
        retrier: Retrier,
        conclude: Callable[[Outcome], Awaitable[None]],
        poison: PoisonDetector,
    ) -> None:
        """`conclude` logs, announces and parks what an outcome holds."""
        self._commits = 0
        self._caught_up_at: ConsumerState | None = None
        self._blindness_checked_at = -math.inf
        self._settings = settings
        self._queue = queue
        self._tables = tables
        self._retrier = retrier
        self._conclude = conclude
        self._poison = poison
        self._held_back: tuple[Delivery, Suspect] | None = None
        self._last_ran_alone = False
        self._in_flight = InFlight()

    @property
    def problem(self) -> str | None:
        return self._queue.problem if self._tables.sees_tombstones else None

    async def run(self) -> None:
        # That such a writer is not among the queue's readers is what makes `retract` refuse.
        await (self._queue.run() if self._tables.sees_tombstones else asyncio.Event().wait())

    async def next_batch(self, in_flight: InFlight) -> RetractionBatch:
        self._in_flight = in_flight
        if self._last_ran_alone:
            await in_flight.until_at_most(0)
        gathered = None if self._held_back else await self._gather()
        self._last_ran_alone = gathered is None
        return gathered or await self._suspect_alone()

    async def _gather(self) -> RetractionBatch | None:
        """None if the first message is a suspect."""
        limits = self._settings.writer
        while (delivery := self._queue.poll()) is None:
            await self._queue.wait()
        batch, size = RetractionBatch(delivery), 0
        while delivery is not None:
            if delivery.redelivered:
                name = self._poison.name(delivery.body)
                if suspect := self._poison.admit(name):
                    self._held_back = delivery, suspect
                    break
                batch.noted.append(name)
            self._take(delivery, batch)
            size += len(delivery.body)
            is_full = len(batch.events) >= limits.batch_annotations or size >= limits.batch_bytes
            delivery = None if is_full else self._queue.poll()
        return batch if batch.events or batch.refusals else None

    async def _suspect_alone(self) -> RetractionBatch:
        assert self._held_back is not None
        (delivery, suspect), self._held_back = self._held_back, None
        self._in_flight.is_preparing = True
        await self._in_flight.until_at_most(0)
        batch = RetractionBatch(delivery, noted=[suspect.name])
        if suspect.is_guilty:
            batch.refusals.append(crashed(delivery, suspect))
            return batch

        async def decode() -> None:
            self._take(delivery, batch)

        await suspect.watch(decode())
        batch.suspect = suspect
        return batch

    async def commit(self, batch: RetractionBatch) -> None:
        work = self._commit(batch)
        await (batch.suspect.watch(work) if batch.suspect else work)
        self._poison.release(batch.noted)

    async def _commit(self, batch: RetractionBatch) -> None:
        """A crash between any two lines is repaired by redelivery."""
        outcome = await self._retrier.call("retract", partial(self._tables.apply, batch.events))
        self._commits += 1
        outcome.unapplied += batch.refusals
        await self._conclude(outcome)
        await self._queue.acknowledge(batch.last)

    async def add_after_them(self, arrivals: Sequence[Arrival]) -> Outcome:
        """Store arrivals, after the tombstones that they may have overtaken in the other queue.

        An update that is stored too soon would go with the old version of its target. So those
        with links come behind their parents, and those that their sender has marked wait longer.
        """
        linked = [arrival for arrival in arrivals if arrival.record.has_links]
        marked = [arrival for arrival in linked if arrival.envelope.target_corrects]
        outcome = await self._add(without(arrivals, linked))
        await self._wait_while(partial(self._tables.awaits_tombstones_of_targets, marked))
        pauses = _pauses()
        for layer in in_layers(linked, attrgetter("record")):
            marked = [arrival for arrival in layer if arrival.envelope.target_corrects]
            outcome.extend(await self._add(without(layer, marked)))
            outcome.extend(await self._add_after_corrections(marked, pauses))
        return outcome

    async def _add_after_corrections(
        self, updates: Sequence[Arrival], pauses: Iterator[float]
    ) -> Outcome:
        """One whose correction does not come gets no tombstone, so it can be sent again."""
        outcome = Outcome()
        while updates:
            waiting = await self._tables.awaiting_corrections(updates)
            if ready := without(updates, waiting):
                outcome.extend(await self._add(ready))
            elif pause := next(pauses, None):
                await asyncio.sleep(pause)
            else:
                break
            updates = waiting
        return outcome.drop(updates)

    async def _add(self, arrivals: Sequence[Arrival]) -> Outcome:
        """A conflict is tried again after the tombstones that were published before it."""
        if not arrivals:
            return Outcome()
        before = self._commits
        outcome = await self._tables.add(arrivals)
        conflicts = {
            (id(r.body), r.position) for r in outcome.refusals if r.reason is Reason.CONFLICT
        }
        if not conflicts:
            return outcome
        again = [a for a in arrivals if (id(a.body), a.position) in conflicts]
        corrections = [arrival for arrival in again if arrival.envelope.corrects]
        await self._wait_while(partial(self._tables.awaits_tombstones, corrections))
        await self._catch_up()
        if not corrections and self._commits == before:
            return outcome
        tried = {(id(arrival.body), arrival.position) for arrival in again}
        outcome.refusals = [r for r in outcome.refusals if (id(r.body), r.position) not in tried]
        outcome.extend(await self._tables.add(again))
        return outcome

    async def _catch_up(self) -> None:
        """Wait until this writer has applied its share of the tombstones that are queued now.

        They have all come once the consumer has had room for a while, or has received as many as
        the queue held. A writer that is stopping applies no more, so the batch that waits is
        delivered again.
        """
        clock, seen = asyncio.get_running_loop().time, self._queue.state
        if not self._tables.sees_tombstones or (seen == self._caught_up_at and seen.has_room):
            return
        full_at, last, has_asked = clock(), math.inf, False
        while seen.acknowledged < last:
            await asyncio.sleep(_FIRST_PAUSE_SECONDS)
            session, seen = seen.session, self._queue.state
            if seen.session != session:
                full_at, last, has_asked = clock(), math.inf, False
            elif not seen.has_room:
                if seen.received and not has_asked:
                    last, has_asked = min(last, await self._last_queued()), True
                full_at = clock()
            elif clock() - full_at >= _REFILL_SECONDS:
                last = min(last, seen.received)
        if seen.acknowledged == seen.received:
            self._caught_up_at = seen

    async def _last_queued(self) -> float:
        """No message that is queued now will get a higher tag."""
        try:
            waiting = await self._queue.depth()
        except AnnostreamError:
            return math.inf
        log.info("writer.awaits_tombstones", messages=waiting)
        # Some may be on their way.
        return self._queue.state.received + waiting + PREFETCH

    async def _wait_while(self, is_awaited: Callable[[], Awaitable[bool]]) -> None:
        """What a link has sent ahead may be queued, or with another writer."""
        pauses, commits = _pauses(), self._commits
        while (pause := next(pauses, None)) and await is_awaited():
            await asyncio.sleep(pause)
            # A queue of tombstones that is being worked off is worth waiting for.
            if commits != self._commits:
                pauses, commits = _pauses(), self._commits

    async def require_honoured(self) -> None:
        """Raise if the region has retractions, and this writer would store their annotations."""
        now = time.monotonic()
        if self._tables.sees_tombstones or now < self._blindness_checked_at + _RECHECK_SECONDS:
            return
        if await has_retractions(self._settings.broker):
            raise Misconfigured(
                "This region has retractions, and with writer.blind_writes this account cannot "
                "read their tombstones, so it would store what is retracted. Grant it all the "
                "permissions that docs/permissions.md lists for a writer."
            )
        self._blindness_checked_at = now

    def _take(self, delivery: Delivery, batch: RetractionBatch) -> None:
        batch.last = delivery
        try:
            sent, tombstones = decode_tombstones(delivery.body, local=True)
        except BadInput as error:
            batch.refusals.append(Rejected(delivery.body, None, Reason.UNDECODABLE, str(error), ""))
        else:
            envelope = sent.arrived_in(self._settings.region, federated=delivery.federated)
            travels = not sent.is_local_retraction
            batch.events += [TombstoneEvent(own, envelope, travels) for own in tombstones]


def _pauses() -> Iterator[float]:
    """They grow, and add up to the longest wait."""
    pause, waited = _FIRST_PAUSE_SECONDS, 0.0
    while waited < _LONGEST_WAIT_SECONDS:
        yield pause
        waited, pause = waited + pause, min(2 * pause, 1)


class TombstoneAnnouncer:
    """Logs what became of tombstones, and builds the messages that tell of it."""

    def __init__(
        self, recorder: Recorder, settings: Settings, clock: Callable[[], float] = time.time
    ) -> None:
        self._recorder = recorder
        self._broker = settings.broker
        self._region = settings.region
        self._clock = clock

    async def record(self, events: Sequence[TombstoneEvent]) -> list[Outgoing]:
        """Returns the invalidations, and the announcements for the journal and subscriptions."""
        runs: dict[tuple[Envelope, bytes, bool], list[Tombstone]] = defaultdict(list)
        for own, envelope, travels in events:
            runs[envelope, own.visibility, travels].append(own)
        changes, onward = [], []
        for (envelope, visibility, travels), some in runs.items():
            onward.append(retraction_envelope(envelope).stored_in(self._region))
            identities, digests = zip(*(own.key for own in some), strict=True)
            size = sum(len(own.content) for own in some)
            change = Change.of(onward[-1], visibility, identities, digests, size)
            changes.append(change._replace(kind=EventKind.RETRACTION.value, is_numbered=travels))
        entries = await self._recorder.append(changes)
        messages = list(self._invalidations(events))
        for envelope, some, entry in zip(onward, runs.values(), entries, strict=True):
            if entry.numbers:
                messages += self._announcements(envelope, some, entry.stamp())
            else:
                # Or a rebuild would take an erased update for that of a later correction.
                dependents = [own for own in some if own.parents]
                messages += self._announcements(local_envelope(envelope), dependents, entry.stamp())
        return messages

    def parked(self, refusals: Sequence[Rejected]) -> list[Outgoing]:
        broker = self._broker
        return [parked_retraction(broker, r.body, r.reason, r.detail, r.origin) for r in refusals]

    def _invalidations(self, events: Sequence[TombstoneEvent]) -> Iterator[Outgoing]:
        now = int(self._clock() * 1000)
        erases = any(event.tombstone.erased for event in events)
        # Without a type, so that the document is forgotten under every type of id.
        named = {Document(own.document_id, "", *own.identity[:3]): None for own, _, _ in events}
        for documents in groups(named, lambda _: 1, PER_MESSAGE):
            event = Invalidation(tuple(documents), region=self._region, announced_at=now)
            yield invalidation_message(self._broker, event.encode(erases=erases))

    def _announcements(
        self, envelope: Envelope, tombstones: list[Tombstone], stamp: Stamp
    ) -> Iterator[Outgoing]:
        """Each message is a range of positions, so that its halves have stamps too."""

        def message_of(positions: Sequence[int]) -> Outgoing:
            body = encode_tombstones(envelope, tombstones[positions[0] : positions[-1] + 1])
            headers = (stamp.part(positions[0], len(positions)) if stamp.count else stamp).headers()
            return Outgoing(self._broker.stored_exchange, self._broker.routing_key, body, headers)

        def without_content(position: int, _: TooLarge) -> list[Outgoing]:
            tombstones[position] = replace(tombstones[position], content=b"")
            return [message_of([position])]

        start = 0
        for group in tombstone_groups(list(tombstones)):
            yield divisible(range(start, start + len(group)), message_of, without_content)
            start += len(group)
