"""The writer as a worker's service. The guarantees rest on the order of the steps in `_commit`."""

import asyncio
import time
from collections import Counter
from collections.abc import AsyncIterator, Callable, Collection, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from functools import partial
from typing import Any

from annostream.consumers.writer.announcer import Announced, Announcer
from annostream.consumers.writer.answerer import Answerer
from annostream.consumers.writer.batch import COMMITS_AT_ONCE, Batch, Batcher, count_outcomes
from annostream.consumers.writer.deferral import DeferringPublisher
from annostream.consumers.writer.marks import Marks, marks_of
from annostream.consumers.writer.metrics import WriterMetrics
from annostream.consumers.writer.poison import NoteFiles, Notes, PoisonDetector
from annostream.consumers.writer.receipts import ReceiptSender, replies_to
from annostream.consumers.writer.recorder import Recorder
from annostream.consumers.writer.resender import Resender
from annostream.consumers.writer.retractions import PREFETCH, RetractionConsumer, TombstoneAnnouncer
from annostream.consumers.writer.sweeper import Sweeper
from annostream.streams.amqp import topology
from annostream.streams.amqp.consumer import AmqpConsumer, Binding
from annostream.streams.amqp.delivery import Delivery, QueueConsumer
from annostream.streams.amqp.probes import PublishPermissions
from annostream.streams.amqp.publisher import Publisher
from annostream.streams.amqp.questions import Questions
from annostream.streams.codec.decoder import Arrival, Decoder, Rejected
from annostream.streams.errors import Unavailable
from annostream.streams.model.arrivals import Reason
from annostream.streams.redis.connection import OptionalRedis
from annostream.streams.settings.schema import Settings
from annostream.streams.stores import tables
from annostream.streams.stores.opening import open_store
from annostream.streams.stores.owed import OwedMessages
from annostream.streams.stores.protocol import Store
from annostream.streams.stores.retracting_writer import RetractingWriter
from annostream.streams.stores.writer import Outcome
from annostream.streams.support.concurrency import gather_or_cancel
from annostream.streams.telemetry.logs import log
from annostream.streams.telemetry.tracing import Hop, TraceContexts, Tracer, hop_of, open_tracer
from annostream.streams.worker.pipeline import BatchConsumer, InFlight
from annostream.streams.worker.service import Retrier

_PROBE_TIMEOUT_SECONDS = 5


class Writer:
    """Stores the annotations of one queue, announces them, and parks what it cannot store."""

    name = "writer"
    commits_at_once = COMMITS_AT_ONCE

    def __init__(
        self,
        settings: Settings,
        queue: QueueConsumer,
        store: Store,
        publisher: Publisher,
        redis: OptionalRedis,
        notes: Notes | None = None,
        tracer: Tracer | None = None,
        permissions: PublishPermissions | None = None,
        clock: Callable[[], float] = time.time,
        answerer: Answerer | None = None,
        retractions: QueueConsumer | None = None,
        sweeper: Sweeper | None = None,
        receipts: ReceiptSender | None = None,
    ) -> None:
        """`notes` should outlive a crash, so that the message which caused it can be found."""
        scope = f"{settings.region} {settings.broker.queue}"
        self._poison = PoisonDetector({} if notes is None else notes, scope)
        self._settings = settings
        self._queue = queue
        self._store = store
        self._batcher = Batcher(queue, settings, self._poison)
        self._in_flight = InFlight()
        self._tables = RetractingWriter(store, settings, clock)
        self._log = Recorder(store, settings, clock)
        owed = OwedMessages(store, settings.tables, clock)
        self._deferring = DeferringPublisher(publisher, store, owed, settings)
        self._announcer = Announcer(self._deferring, store, settings)
        self._tombstones = TombstoneAnnouncer(self._log, settings, clock)
        # Both queues share the log's numbers, which are announced in order.
        self._announcing = asyncio.Lock()
        self._marks = Marks(redis, settings.redis)
        self.metrics = WriterMetrics()
        self._resender = Resender(publisher, store, owed, settings, self.metrics.set_owed)
        self._retrier = Retrier(self.metrics.retries.inc)
        self._retractions: RetractionConsumer | None = None
        if retractions:
            self._retractions = RetractionConsumer(
                settings, retractions, self._tables, self._retrier, self._conclude, self._poison
            )
        redis.on_failure = self.metrics.redis_failures.inc
        self._publisher = publisher
        self._tracer = tracer
        self._answerer = answerer
        self._receipts = receipts
        self._sweeper = sweeper
        if sweeper:
            sweeper.on_overtaken = self._store_overtaken
        self._permissions = permissions
        self._store_problem: str | None = None
        self._alarm: str | None = None
        self.registry = self.metrics.registry

    async def commit(self, batch: Batch) -> None:
        traces = TraceContexts(batch.deliveries if self._tracer else ())
        size = len(batch.arrivals) + len(batch.refusals)
        with hop_of(self._tracer, "write", traces, batch_annotations=size) as hop:
            work = self._commit(batch, hop)
            await (batch.suspect.watch(work) if batch.suspect else work)
        self._poison.release(batch.noted)

    async def _commit(self, batch: Batch, hop: Hop | None) -> None:
        """Make a batch durable. A crash between any two lines is repaired by redelivery.

        Batches are stored side by side, as several writers' are. All later steps keep their order.
        What the broker refuses, as during an alarm, is owed: it is kept in the store instead.
        """
        retry = self._retrier.call
        with self.metrics.committing(batch.last):
            scope = await retry("find tables", self._tables.scope)
            outcome = await self._write_in_turn(scope, batch)
            announced = await self._announce(outcome, hop)
            parked = batch.refusals + outcome.refusals + announced.too_large
            unparked = await retry("park", partial(self._announcer.park, parked))
            await self._erase_superseded(outcome)
            if self._sweeper:
                await retry("store", partial(self._sweeper.note, outcome))
            await self._marks.finish(scope, marks_of(outcome.changes))
            if self._receipts:
                await self._receipts.send([*replies_to(batch, outcome, parked)])
            await self._acknowledge(batch, unparked)
        if hop:
            count_outcomes(hop, batch, outcome)
        self.metrics.count(outcome, announced.invalidations, parked)

    async def _write_in_turn(self, scope: str, batch: Batch) -> Outcome:
        """Store at once what earlier batches cannot affect. Returns only after their commits."""
        in_flight = self._in_flight
        if in_flight.committed >= batch.earlier:
            return await self._write(scope, batch.arrivals)
        early, late = batch.divided()
        for arrival in early:
            arrival.is_early = True
        outcome = await self._write(scope, early) if early else Outcome()
        await in_flight.until_committed(batch.earlier)
        for arrival in outcome.undecided:
            arrival.is_early = False
        if late := late + outcome.undecided:
            outcome.extend(await self._write(scope, late))
        return outcome

    async def _conclude(self, outcome: Outcome) -> None:
        """The rest of a commit, for a batch of tombstones. A restore may have met a conflict."""
        await self._report(outcome)
        await self._erase_superseded(outcome)

    async def _erase_superseded(self, outcome: Outcome) -> None:
        """Only after their copies are announced, since nothing could repeat that afterwards."""
        while outcome.superseded:
            erase = partial(self._tables.apply, outcome.superseded)
            await self._report(outcome := await self._retrier.call("retract", erase))

    async def _store_overtaken(self, body: bytes, federated: bool) -> None:
        """What a redrive would do, for a correction that was parked before its retraction came."""
        decoder = Decoder(self._settings.region, self._settings.tables.source_family)
        decoder.take(body, federated, True)
        for _ in decoder.prepare_pending():
            await asyncio.sleep(0)
        scope = await self._retrier.call("find tables", self._tables.scope)
        outcome = await self._write(scope, decoder.arrivals)
        outcome.refusals += decoder.refusals
        await self._conclude(outcome)

    async def _report(self, outcome: Outcome) -> None:
        announced = await self._announce(outcome, None)
        await self._retrier.call("park", partial(self._announcer.park, outcome.refusals))
        if self._sweeper:
            await self._retrier.call("store", partial(self._sweeper.note, outcome))
        self.metrics.count(outcome, announced.invalidations, outcome.refusals + outcome.unapplied)

    async def _announce(self, outcome: Outcome, hop: Hop | None) -> Announced:
        """Log the changes, and then announce them."""
        retry = self._retrier.call
        async with self._announcing:
            record = partial(self._log.record, outcome.changes, outcome.corrected)
            logged = await retry("log", record)
            announce = partial(self._announcer.announce, outcome, logged, hop)
            announced = await retry("announce", announce)
            if outcome.tombstones or outcome.unapplied:
                messages = await retry("log", partial(self._tombstones.record, outcome.tombstones))
                messages += self._tombstones.parked(outcome.unapplied)
                await retry("announce", partial(self._deferring.publish, messages))
        return announced

    async def _write(self, scope: str, arrivals: Sequence[Arrival]) -> Outcome:
        """Store the arrivals, except those that would be too large to announce."""
        retry = self._retrier.call
        if not self._settings.writer.blind_writes:
            await self._marks.expect_duplicates(scope, arrivals)
        fitting, too_large = await retry("announce", partial(self._announcer.screen, arrivals))
        add = self._retractions.add_after_them if self._retractions else self._tables.add
        outcome = await retry("store", partial(add, fitting))
        for arrival, detail in too_large:
            outcome.refuse(arrival, Reason.OVERSIZED, detail)
        if outcome.refusals:
            outcome.refusals = _without_scheduled(outcome.refusals, arrivals)
        return outcome

    async def _acknowledge(self, batch: Batch, unparked: Collection[bytes]) -> None:
        """A message that can be neither published nor owed is left to the broker to park, whole."""
        last: Delivery | None = batch.last
        if unparked:
            last = None
            for one in batch.deliveries:
                if one.body in unparked:
                    await self._retrier.call("park", partial(self._queue.dead_letter, one))
                    log.warning("writer.dead_lettered", size=len(one.body))
                else:
                    last = one
        if last is not None:
            await self._queue.acknowledge(last)

    @property
    def consumers(self) -> Sequence[BatchConsumer[Any]]:
        return [self, *(own for own in (self._answerer, self._retractions, self._sweeper) if own)]

    async def check(self) -> None:
        broker = self._settings.broker
        await topology.require(broker, topology.writer_topology(broker))
        if self._permissions:
            await self._permissions.require()
        await self._store.authorizations()
        await tables.require_namespace(self._store, self._settings.tables)
        await tables.require_table(self._store, self._settings.tables.annotations)
        await tables.require_log(self._store, self._settings.tables)
        await self._tables.scope()
        needs = tables.of_writer(self._settings)
        await tables.require(self._store, self._settings.store, needs)
        if fault := await tables.find_fault(self._store, self._settings, needs):
            raise Unavailable(fault)
        await self._tables.check_sight()
        if self._retractions:
            await self._retractions.require_honoured()
        await self._resender.look()

    async def run(self) -> None:
        following = [self._permissions.follow()] if self._permissions else []
        replying = [self._receipts.run()] if self._receipts else []
        await gather_or_cancel(self._queue.run(), self._resender.run(), *following, *replying)

    async def next_batch(self, in_flight: InFlight) -> Batch:
        self._in_flight = in_flight
        return await self._batcher.next_batch(in_flight)

    async def probe(self) -> None:
        if (alarm := await self._publisher.alarm()) != self._alarm:
            self._alarm = alarm
            if alarm:
                log.warning("broker.alarm", cause=alarm)
            else:
                log.info("broker.alarm_over")
        try:
            async with asyncio.timeout(_PROBE_TIMEOUT_SECONDS):
                await self._store.authorizations()
                needs = tables.of_writer(self._settings)
                fault = await tables.find_fault(self._store, self._settings, needs)
        except (Unavailable, TimeoutError) as error:
            fault = str(error) or "The store does not answer."
        if fault and fault != self._store_problem:
            log.warning("writer.unready", cause=fault)
        self._store_problem = fault
        if self._retractions:
            with suppress(Unavailable):
                await self._retractions.require_honoured()

    def problems(self) -> list[str]:
        refusal = self._permissions.problem if self._permissions else None
        causes = (
            self._queue.problem,
            self._store_problem,
            self._alarm,
            refusal,
            self._resender.problem,
            self._retractions.problem if self._retractions else None,
        )
        return list(filter(None, dict.fromkeys((*causes, *self._retrier.waiting.values()))))


def _without_scheduled(refusals: list[Rejected], arrivals: Sequence[Arrival]) -> list[Rejected]:
    """Their sender keeps them, and offers them so often that they would fill the parked queue."""
    bodies = {id(arrival.body) for arrival in arrivals if arrival.envelope.is_scheduled}
    for reason, count in Counter(own.reason for own in refusals if id(own.body) in bodies).items():
        log.warning("sync.not_stored", reason=reason.value, count=count)
    return [own for own in refusals if id(own.body) not in bodies]


@asynccontextmanager
async def open_writer(settings: Settings) -> AsyncIterator[Writer]:
    """A writer on the real servers."""
    broker = settings.broker
    binding = Binding(broker)
    permissions = PublishPermissions(
        broker, [broker.invalidation_exchange, broker.stored_exchange, broker.dead_letter_exchange]
    )
    queue = AmqpConsumer(
        broker,
        broker.queue,
        prefetch=settings.writer.prefetch,
        prefetch_bytes=settings.writer.prefetch_bytes,
        binding=binding,
    )
    retractions = AmqpConsumer(
        broker,
        broker.retraction_queue,
        prefetch=PREFETCH,
        prefetch_bytes=settings.writer.batch_bytes,
    )
    store, publisher = open_store(settings.store), Publisher(broker, waits=False)
    replier = Publisher(broker, waits=False)
    redis = OptionalRedis(settings.redis)
    notes = NoteFiles()
    notes.sweep()
    async with AsyncExitStack() as closing:
        for connection in (store, publisher, replier, redis, binding, permissions):
            closing.push_async_callback(connection.close)
        tracer = await closing.enter_async_context(open_tracer(settings))
        answerer = Answerer(settings, store, Questions(broker))
        yield Writer(
            settings,
            queue,
            store,
            publisher,
            redis,
            notes,
            tracer,
            permissions,
            answerer=answerer,
            retractions=retractions,
            receipts=ReceiptSender(replier),
            sweeper=Sweeper(settings, store, publisher),
        )
