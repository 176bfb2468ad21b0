"""Consumes a queue. aiormq keeps the connection, and `DeliveryParser` reads the deliveries.

A queue that others made, or a policy, can bring a delivery limit. So a message that has come back
often is renewed rather than handed on: published to its queue again, which restarts its count.

A cluster goes on delivering to a consumer whose node is cut off, until it gives that node up. So
for that long, a consumer that has moved to another node subscribes with a higher priority.
"""

import asyncio
from collections import deque
from collections.abc import Iterable
from contextlib import suppress
from datetime import UTC, datetime
from functools import partial
from typing import Any

from aiormq.abc import AbstractChannel, AbstractConnection
from pamqp.commands import Basic
from pamqp.common import FieldTable

from annostream.streams.amqp.connection import (
    bare_connection,
    broker_call,
    connect_bare,
    describe,
    disconnect,
)
from annostream.streams.amqp.dead_letters import copied_headers
from annostream.streams.amqp.delivery import ConsumerState, Delivery, times_returned
from annostream.streams.amqp.delivery_limit import DEFAULT_LIMIT, require_readable
from annostream.streams.amqp.delivery_parser import ParsingTransport, RawDelivery
from annostream.streams.amqp.inspector import QueueInspector, read_by_declaring
from annostream.streams.amqp.nodes import for_short_calls, leave, seconds_since_leaving
from annostream.streams.amqp.probes import PROBE_SECONDS, probe_queue
from annostream.streams.amqp.publisher import Outgoing, Publisher
from annostream.streams.amqp.receipts import request_of
from annostream.streams.errors import AnnostreamError, Misconfigured, MissingOnBroker, Unavailable
from annostream.streams.settings.schema import BrokerSettings
from annostream.streams.support.concurrency import gather_or_cancel
from annostream.streams.telemetry.logs import log

_REBIND_SECONDS = 5
_RECONNECT_SECONDS = 1
# RabbitMQ gives up a silent node within 75 s by default.
PRIORITY_SECONDS = 75
_FOR_EVER = 10**8
# More returns than it takes to park a message that crashes the writer.
_MOST_RETURNS = DEFAULT_LIMIT // 2
_RENEWED_HEADER = "annostream-renewed"
_RENEWED = _RENEWED_HEADER.encode()


class Binding:
    """Keeps the writers' queue bound, so that a publisher may trust a queue that has a reader."""

    def __init__(self, settings: BrokerSettings) -> None:
        self._inspector = QueueInspector(settings)
        self._was_refused = False

    async def ensure(self) -> None:
        try:
            await self._inspector.ensure_binding()
        except MissingOnBroker:
            raise
        except Misconfigured as error:
            self._was_refused = True
            log.warning(
                "writer.cannot_bind",
                cause=str(error),
                remedy="Give its user `read` on the exchange and `write` on the queue.",
            )
        else:
            self._was_refused = False

    async def keep(self) -> None:
        """After a refusal, the next subscription tries again."""
        while not self._was_refused:
            await asyncio.sleep(_REBIND_SECONDS)
            with suppress(Unavailable, MissingOnBroker):
                await self.ensure()

    async def close(self) -> None:
        await self._inspector.close()


class _Unsettled:
    """Counts a channel's deliveries that are neither acknowledged nor rejected. Tags count up."""

    def __init__(self) -> None:
        self.last = 0
        self._settled_up_to = 0
        self._settled_later: set[int] = set()

    def __len__(self) -> int:
        return self.last - self._settled_up_to - len(self._settled_later)

    def settle(self, tag: int) -> None:
        self._settled_later.add(tag)

    def settle_up_to(self, tag: int) -> None:
        self._settled_up_to = tag
        self._settled_later = {later for later in self._settled_later if later > tag}


class AmqpConsumer:
    """A `QueueConsumer` on RabbitMQ."""

    def __init__(
        self,
        settings: BrokerSettings,
        queue: str,
        *,
        prefetch: int,
        prefetch_bytes: int,
        binding: Binding | None = None,
    ) -> None:
        self.problem: str | None = f"Not yet subscribed to {queue}."
        self._settings = settings
        self._queue = queue
        self._binding = binding
        self._prefetch = prefetch
        self._prefetch_bytes = prefetch_bytes
        self._channel: AbstractChannel | None = None
        self._session = 0
        self._unsettled = _Unsettled()
        self._dead_letters_in: int | None = None
        """The session in which the queue was seen to have a dead-letter exchange."""
        self._inbox: deque[Delivery] = deque()
        self._inbox_bytes = 0
        self._held_back: list[Delivery] = []
        self._needs_renewal = asyncio.Event()
        self._arrived = asyncio.Event()
        self._has_room = asyncio.Event()
        self._has_room.set()

    @property
    def state(self) -> ConsumerState:
        last, held = self._unsettled.last, len(self._unsettled)
        has_room = not self.problem and self._has_room.is_set() and held < self._prefetch
        return ConsumerState(self._session, last, last - held, has_room)

    async def depth(self) -> int:
        """On a connection of its own, since ours is not read while the inbox is full."""
        inspector = QueueInspector(for_short_calls(self._settings))
        try:
            return (await inspector.depth(self._queue)).messages
        finally:
            await inspector.close()

    async def run(self) -> None:
        while True:
            try:
                await self._consume()
            # The queue was there at the start, so someone is probably making it again.
            except (Unavailable, MissingOnBroker) as error:
                if str(error) != self.problem:
                    log.warning("intake.lost", cause=str(error))
                self.problem = str(error)
            await asyncio.sleep(_RECONNECT_SECONDS)

    async def wait(self) -> None:
        while not self._inbox:
            self._arrived.clear()
            await self._arrived.wait()

    def poll(self) -> Delivery | None:
        if not self._inbox:
            return None
        delivery = self._inbox.popleft()
        self._free(len(delivery.body))
        return delivery

    async def acknowledge(self, last: Delivery) -> None:
        if self._channel is not None and last.session == self._session:
            self._unsettled.settle_up_to(last.tag)
            with suppress(Unavailable):
                async with broker_call(self._settings):
                    await self._channel.basic_ack(last.tag, multiple=True)

    async def dead_letter(self, delivery: Delivery) -> None:
        if delivery.session != self._session:
            return
        if self._dead_letters_in != delivery.session:
            try:
                await self._require_dead_letter_exchange(len(delivery.body))
            except MissingOnBroker:
                return
            self._dead_letters_in = delivery.session
        if self._channel is not None and delivery.session == self._session:
            self._unsettled.settle(delivery.tag)
            with suppress(Unavailable):
                async with broker_call(self._settings):
                    await self._channel.basic_reject(delivery.tag, requeue=False)

    async def _require_dead_letter_exchange(self, size: int) -> None:
        # Not on the consumer's own connection, whose reading may be paused.
        async with bare_connection(self._settings, "check") as connection:
            facts = await read_by_declaring(self._settings, connection, self._queue, {})
        if facts is None or "x-dead-letter-exchange" not in facts.arguments:
            unseen = "" if facts else ", as far as a user who may not configure it can see"
            raise Unavailable(
                f"A message of {size:,} bytes is too large to park, or cannot be parked just now, "
                f"and {self._queue} has no dead-letter exchange to take it{unseen}. "
                "Raise the broker's max_message_size, end its alarm, or make room for parking."
            )

    async def _consume(self) -> None:
        transport = ParsingTransport(self._has_room, partial(self._on_deliveries, self._session))
        connection = await connect_bare(self._settings, f"consumer of {self._queue}", transport)
        ended = asyncio.Event()
        short = for_short_calls(self._settings)
        try:
            await require_readable(short, connection, self._queue)
            if self._binding:
                await self._binding.ensure()
            ahead = PRIORITY_SECONDS - seconds_since_leaving(self._settings)
            async with broker_call(short):
                channel = self._channel = await connection.channel(publisher_confirms=False)
                channel.closing.add_done_callback(lambda closing: _note_end(closing, ended))
                channel.on_consumer_cancel_callbacks.add(lambda _: ended.set())
                await channel.basic_qos(prefetch_count=self._prefetch)
                priority: FieldTable = {"x-priority": 1} if ahead > 0 else {}
                reply = await channel.basic_consume(self._queue, _ignore, arguments=priority)
            self.problem = None
            log.info("intake.subscribed", queue=self._queue)
            await gather_or_cancel(
                self._fail_at(ended),
                self._keep_renewing(channel),
                self._keep_probing(connection),
                *([self._binding.keep()] if self._binding else []),
                *([self._drop_priority(channel, reply, ahead)] if priority else []),
            )
        except Unavailable as error:
            leave(connection, error)
            raise
        finally:
            self._end_session()
            await disconnect(connection)

    async def _drop_priority(
        self, channel: AbstractChannel, first: Basic.ConsumeOk, after: float
    ) -> None:
        """So that processes share the work evenly again. What is held stays ours."""
        await asyncio.sleep(after)
        # The replies wait for as long as reading is paused.
        async with broker_call(self._settings.model_copy(update={"timeout": _FOR_EVER})):
            await channel.basic_consume(self._queue, _ignore)
            await channel.basic_cancel(first.consumer_tag or "")

    async def _fail_at(self, ended: asyncio.Event) -> None:
        await ended.wait()
        raise Unavailable(f"{describe(self._settings)} stopped delivering {self._queue}.")

    async def _keep_probing(self, connection: AbstractConnection) -> None:
        """Silence, while there is room for more, means an empty queue or a node that is cut off."""
        unsettled = self._unsettled
        while True:
            last = unsettled.last
            await asyncio.sleep(PROBE_SECONDS)
            if self.state.has_room and unsettled.last == last:
                try:
                    await probe_queue(self._settings, connection, self._queue)
                except Unavailable:
                    # Deliveries that came meanwhile may have paused the reading of the answer.
                    if unsettled.last == last:
                        raise

    def _end_session(self) -> None:
        self.problem = self.problem or f"No longer subscribed to {self._queue}."
        self._channel = None
        self._session += 1
        self._unsettled = _Unsettled()
        self._inbox.clear()
        self._held_back.clear()
        self._inbox_bytes = 0
        self._has_room.set()

    def _on_deliveries(self, session: int, deliveries: list[RawDelivery]) -> None:
        if session != self._session:
            return
        for tag, redelivered, header, body in deliveries:
            fields = body, session, tag, header, redelivered or header.find(_RENEWED) >= 0
            delivery = tuple.__new__(Delivery, fields)
            # What follows it waits too, since an acknowledgement covers all before it.
            if self._held_back or (redelivered and _is_due(delivery)):
                self._held_back.append(delivery)
                self._needs_renewal.set()
            else:
                self._inbox.append(delivery)
            self._inbox_bytes += len(body)
            self._unsettled.last = tag
        if self._inbox_bytes >= self._prefetch_bytes:
            self._has_room.clear()
        self._arrived.set()

    async def _keep_renewing(self, channel: AbstractChannel) -> None:
        can_publish = True
        while True:
            await self._needs_renewal.wait()
            self._needs_renewal.clear()
            batch = self._held_back[:]
            due = {one.tag: one for one in batch if can_publish and _is_due(one)}
            if due and not (can_publish := await self._renew(due.values())):
                due = {}
            async with broker_call(self._settings):
                for tag in due:
                    self._unsettled.settle(tag)
                    await channel.basic_ack(tag)
            del self._held_back[: len(batch)]
            self._inbox.extend(one for one in batch if one.tag not in due)
            self._free(sum(len(one.body) for one in due.values()))
            self._arrived.set()

    async def _renew(self, deliveries: Iterable[Delivery]) -> bool:
        publisher = Publisher(self._settings, waits=False)
        try:
            await publisher.publish(map(self._copy, deliveries))
        except AnnostreamError as error:
            log.warning("intake.not_renewed", queue=self._queue, cause=str(error))
            return False
        finally:
            await publisher.close()
        return True

    def _copy(self, delivery: Delivery) -> Outgoing:
        """The copy keeps the age, for the lag metric, and still counts as redelivered."""
        headers = copied_headers(delivery.headers) | {_RENEWED_HEADER: True}
        sent_at = datetime.fromtimestamp(at, UTC) if (at := delivery.sent_at) else None
        reply_to = request.address if (request := request_of(delivery)) else None
        return Outgoing("", self._queue, delivery.body, headers, sent_at=sent_at, reply_to=reply_to)

    def _free(self, size: int) -> None:
        self._inbox_bytes -= size
        if self._inbox_bytes < self._prefetch_bytes <= self._inbox_bytes + size:
            self._has_room.set()


def _is_due(delivery: Delivery) -> bool:
    return delivery.redelivered and times_returned(delivery.headers) >= _MOST_RETURNS


async def _ignore(message: object) -> None:
    """aiormq wants a callback, but the transport has taken the deliveries."""


def _note_end(closing: asyncio.Future[Any], ended: asyncio.Event) -> None:
    if not closing.cancelled():
        closing.exception()  # Read, so that asyncio does not report it as overlooked.
    ended.set()
