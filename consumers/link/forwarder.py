"""Moves the messages of one outbox to its peer.

A message leaves the outbox only after the peer's broker has confirmed it, and only if that confirm
covers the queue that the peer's writers read. Any fault of a peer, even a refused login, stops only
that peer's forwarder. While a peer is down, its messages are returned to the outbox, where a link
that can still reach the peer may take them.
"""

import asyncio
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

from annostream.consumers.link.metrics import LinkMetrics
from annostream.consumers.link.outbox import OutgoingBatch, Packer
from annostream.consumers.link.sending import SendAttempt
from annostream.consumers.link.tombstones import Corrections, TombstoneSender, refusal_of
from annostream.streams.amqp.inspector import QueueInspector, asking_about_writers
from annostream.streams.amqp.publisher import Publisher, peer_broker
from annostream.streams.errors import AnnostreamError, Misconfigured, Unavailable
from annostream.streams.settings.schema import Settings
from annostream.streams.subscriptions.subscription import Subscription, Taken
from annostream.streams.support.concurrency import gather_or_cancel
from annostream.streams.telemetry.logs import log
from annostream.streams.telemetry.tracing import TraceContexts, Tracer, hop_of
from annostream.streams.worker.pipeline import InFlight

_CHECK_SECONDS = 1
# Live messages wait behind a gap's in the peer's queue, so a gap is sent only while that is short.
_SHORT_QUEUE_MESSAGES = 20
_ROOM_CHECK_SECONDS = 0.05
# A peer whose queue is never short must catch up all the same.
_LONGEST_PAUSE_SECONDS = 2


class OutboxBatch(NamedTuple):
    """Messages taken from an outbox, and what is to be sent in their place."""

    outgoing: OutgoingBatch
    taken: Taken
    stored_at: float
    """When its first message entered the outbox."""
    traces: TraceContexts | None


class PeerConnections(NamedTuple):
    """What a forwarder talks to. The simulation passes in-memory versions."""

    outbox: Subscription
    publisher: Publisher
    inspector: QueueInspector
    """On the peer's broker, like the publisher."""
    parking: Publisher
    """On this region's broker."""


class Forwarder:
    """Consumes one outbox, and publishes to the peer what it is cleared for."""

    def __init__(
        self,
        settings: Settings,
        peer: str,
        connections: PeerConnections,
        metrics: LinkMetrics,
        *,
        wait_forever: bool,
        clock: Callable[[], float] = time.time,
        tracer: Tracer | None = None,
    ) -> None:
        """Without `wait_forever`, give up on a peer that refuses us or is down for a timeout."""
        self.peer = peer
        self.metrics = metrics.add_peer(peer)
        self.metrics.up.set_function(lambda: self._peer_error is None)
        self.metrics.backlog.set_function(self._backlog)
        self.metrics.lag.set_function(self._lag)
        self.abandoned: AnnostreamError | None = None
        self._outbox, self._publisher, self._inspector, self._parking = connections
        self._catch_up = catch_up = self._outbox.catch_up
        catch_up.on_overflow, catch_up.wait_for_room = self._log_overflow, self._wait_for_room
        self.metrics.overflowed_at.set_function(lambda: catch_up.position.overflowed_at / 1000)
        self.metrics.gap.set_function(lambda: catch_up.position.has_losses)
        self.metrics.unlogged_gap.set_function(lambda: catch_up.position.lacks_unlogged)
        self.metrics.refuses_tombstones.set_function(lambda: catch_up.position.has_refusals)
        self.metrics.can_catch_up.set_function(lambda: catch_up.error is None)
        self._asking_peer = asyncio.Lock()
        self._own_broker = settings.broker
        self._broker = peer_broker(settings, peer)
        self._packer = Packer(settings.region, peer, settings.peers[peer])
        self._tombstones = TombstoneSender(
            settings.region, peer, self._broker, self._publisher, self._require_peer
        )
        takes_tombstones = settings.peers[peer].tombstones
        self._corrections = Corrections(
            catch_up.store,
            settings.tables,
            self._packer,
            lambda: takes_tombstones and not (catch_up.error or catch_up.position.has_refusals),
        )
        self._batch_bytes = settings.link.batch_bytes
        self._wait_forever = wait_forever
        self._clock = clock
        self._tracer = tracer
        self._in_flight: deque[OutboxBatch] = deque()
        self._depth = 0
        self._was_idle = False
        self._reachable = asyncio.Event()
        self._check_error: AnnostreamError | None = None
        self._send_error: AnnostreamError | None = None
        self._failing_since = self._unsent_since = 0.0

    async def next_batch(self, in_flight: InFlight) -> OutboxBatch:
        taken = await self._outbox.take(self._batch_bytes)
        traces = TraceContexts(taken.deliveries) if self._tracer else None
        outgoing = self._packer.pack((delivery.body for delivery in taken.deliveries), traces)
        batch = OutboxBatch(outgoing, taken, taken.stored_at or self._clock(), traces)
        self._in_flight.append(batch)
        self._was_idle = False
        return batch

    async def commit(self, batch: OutboxBatch) -> None:
        """Send a batch. If that fails, it returns to the outbox with every batch behind it."""
        if self._outbox.holds(batch.taken):
            try:
                outgoing, refused = await self._send_tombstones(batch.outgoing)
                sent = await self._send(outgoing, batch.traces)
            except (Unavailable, Misconfigured) as error:
                self._requeue(batch, error)
            else:
                # That correction may lie in a gap, and the log has the two in their order.
                again = outgoing.updates_erased
                await self._outbox.acknowledge(batch.taken, refused, again_from_log=again)
                self.metrics.count(batch.outgoing, sent.messages, len(sent.oversized))
                if batch.taken.fills_gap:
                    self.metrics.caught_up.inc(batch.outgoing.sent - len(sent.oversized))
                self._set_errors(self._check_error, None)
        self._in_flight.popleft()

    async def _send_tombstones(self, outgoing: OutgoingBatch) -> tuple[OutgoingBatch, set[int]]:
        """Returns what is to follow them, and which of the outbox's messages the peer refused."""
        stored = await self._corrections.find(outgoing)
        marked = self._packer.with_corrections_marked(outgoing, stored) if stored else outgoing
        if (count := await self._tombstones.send(marked.tombstones)) is None:
            return outgoing, outgoing.tombstone_places
        self.metrics.tombstones.inc(count)
        return marked, set()

    async def _send(self, outgoing: OutgoingBatch, traces: TraceContexts | None) -> SendAttempt:
        with hop_of(self._tracer, "link", traces, peer=self.peer) as hop:
            attempt = SendAttempt(self.peer, self._broker, hop)
            await attempt.send(outgoing, self._publisher)
            await attempt.park(self._own_broker, self._parking)
        return attempt

    async def run(self) -> None:
        await gather_or_cancel(
            self._consume_outbox(), self._watch_peer(), self._outbox.keep_complete()
        )

    def observe(self, depth: int) -> None:
        """Record how many messages wait in the outbox. The link calls this every few seconds."""
        self._depth = depth
        idle = self._outbox.is_subscribed and not self._in_flight and not depth
        if idle and self._was_idle:
            # Another link has sent what this one requeued.
            self._set_errors(self._check_error, None)
        self._was_idle = idle

    def problems(self) -> list[str]:
        if self.abandoned:
            return []
        # A run that ends when idle does not wait for a peer that it has nothing for.
        error = self._peer_error if self._wait_forever or self._send_error else None
        causes = [self._outbox.problem, error]
        if not self._wait_forever and not (self._catch_up.is_idle or self._catch_up.error):
            causes.append("Not all that is stored has been sent yet.")
        return [f"Peer {self.peer}: {cause}" for cause in causes if cause]

    def unfinished(self) -> AnnostreamError | None:
        """Why the peer may still lack something, after a run that was to end when idle."""
        error, position = self._catch_up.error, self._catch_up.position
        if self.abandoned or self._wait_forever:
            return self.abandoned
        if position.has_refusals and not position.has_losses:
            causes = (*refusal_of(self.peer), self._tombstones.refusal)
            return Misconfigured(" ".join(str(cause) for cause in causes if cause))
        if position.has_gap:
            cause = (
                f"The link needs the store for that. {error}" if error else "Run the link again."
            )
            return type(error or Unavailable())(
                f"The outbox has lost messages that are not yet sent from the store. {cause}"
            )
        # A link that was never given the store works as it did before there was a change log.
        if isinstance(error, Unavailable):
            return Unavailable(f"Whether the outbox has lost messages is not known. {error}")
        if position.lacks_unlogged:
            return Unavailable(
                "The outbox may have lost messages that the change log cannot give. "
                f"Run `annostream sync {self.peer} --all`."
            )
        return None

    @property
    def _peer_error(self) -> AnnostreamError | None:
        return self._check_error or self._send_error

    def _requeue(self, batch: OutboxBatch, error: AnnostreamError) -> None:
        if self._send_error is None:
            self._failing_since = self._clock()
        self._unsent_since = batch.stored_at
        self._set_errors(self._check_error, error)
        self.metrics.failures.inc()
        self._reachable.clear()
        self._outbox.requeue()

    async def _consume_outbox(self) -> None:
        while True:
            await self._outbox.consume()
            try:
                async with asyncio.timeout(self._seconds_until_giving_up()):
                    await asyncio.sleep(_CHECK_SECONDS)
                    await self._reachable.wait()
            except TimeoutError:
                self.abandoned = self._peer_error
                return

    def _seconds_until_giving_up(self) -> float | None:
        if self._wait_forever:
            return None
        if isinstance(self._send_error, Misconfigured):
            return 0
        return self._failing_since + self._broker.timeout - self._clock()

    async def _watch_peer(self) -> None:
        while True:
            try:
                await self._require_peer()
            except (Unavailable, Misconfigured) as error:
                self._set_errors(error, self._send_error)
                self._reachable.clear()
            else:
                self._set_errors(None, self._send_error)
                self._reachable.set()
            await asyncio.sleep(_CHECK_SECONDS)

    async def _require_peer(self) -> None:
        async with self._asking_peer:
            await self._inspector.find_exchange()
            with asking_about_writers(self._broker):
                await self._inspector.depth(self._broker.queue)

    async def _wait_for_room(self) -> None:
        # A peer that is down is noticed when the batch is sent.
        with suppress(Unavailable, Misconfigured):
            for _ in range(round(_LONGEST_PAUSE_SECONDS / _ROOM_CHECK_SECONDS)):
                if self._peer_error:
                    return
                async with self._asking_peer:
                    queue = await self._inspector.depth(self._broker.queue)
                if not queue.readers or queue.messages <= _SHORT_QUEUE_MESSAGES:
                    return
                await asyncio.sleep(_ROOM_CHECK_SECONDS)

    def _log_overflow(self) -> None:
        remedy = "The outbox dropped its oldest. The link will send them from the store."
        log.error("link.outbox_overflowed", peer=self.peer, remedy=remedy)

    def _set_errors(self, check: AnnostreamError | None, send: AnnostreamError | None) -> None:
        before = self._peer_error
        self._check_error, self._send_error = check, send
        if (now := self._peer_error) is None:
            if before:
                log.info("link.peer_back", peer=self.peer)
        elif str(now) != str(before):
            log.warning("link.peer_down", peer=self.peer, cause=str(now))

    def _backlog(self) -> int:
        held = (batch.taken for batch in self._in_flight if self._outbox.holds(batch.taken))
        return self._depth + sum(len(taken.deliveries) for taken in held)

    def _lag(self) -> float:
        if self._in_flight:
            since = self._in_flight[0].stored_at
        elif self._send_error:
            since = self._unsent_since
        else:
            return 0
        return max(0, self._clock() - since)
