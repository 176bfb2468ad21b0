"""Reads the journal, a RabbitMQ stream. Reading takes nothing out of it.

AMQP cannot ask where a stream ends, and silence may only mean a slow broker. So a reader appends
a bookmark, a message without a body, and the offset at which that arrives is the end.

A stream drops whole segments, never its open one, and closes that only when it is full. So in a
quiet region the age limit alone drops nothing, and `close_segment` fills the segment with padding.
"""

import asyncio
import uuid
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable
from contextlib import aclosing, asynccontextmanager, closing
from datetime import UTC, datetime
from typing import Any, NamedTuple, cast

import aiormq
from aiormq.abc import AbstractChannel, DeliveredMessage
from aiormq.exceptions import ChannelPreconditionFailed

from annostream.streams.amqp.connection import bare_connection, broker_call, describe
from annostream.streams.amqp.nodes import Nodes, NoNode, for_short_calls, on_any_node
from annostream.streams.amqp.publisher import Outgoing, Publisher
from annostream.streams.errors import Misconfigured, Unavailable
from annostream.streams.settings.schema import BrokerSettings

BOOKMARK_TYPE = "annostream.bookmark.v1"
_OFFSET = "x-stream-offset"
# AMQP has no earlier timestamp.
_EPOCH = datetime.fromtimestamp(0, UTC)
# Prefetch counts messages, and one may hold 4 MiB.
_PREFETCH = 24
_ACKNOWLEDGE_EVERY = 8
_PADDING_HEADER = "annostream-padding"
# Headers must fit in one frame, which has 128 KiB by default.
_PADDING_BYTES = 60 * 1024
# How often RabbitMQ looks for segments that are too old.
_RETENTION_CHECK_SECONDS = 3600


def seconds_between_paddings(settings: BrokerSettings) -> float:
    """Padding counts towards the journal's size, so at most a few segments of it are kept."""
    return settings.journal_max_age / 4


def seconds_kept(settings: BrokerSettings) -> float:
    """The longest that the journal keeps an annotation after its erasure."""
    return seconds_between_paddings(settings) + settings.journal_max_age + _RETENTION_CHECK_SECONDS


async def close_segment(publisher: Publisher, settings: BrokerSettings) -> None:
    """Fill the open segment. The messages have no body, so every reader passes over them."""
    size = settings.journal_segment_bytes
    each = min(size, _PADDING_BYTES)
    padding = Outgoing("", settings.journal, b"", {_PADDING_HEADER: " " * each})
    await publisher.publish([padding] * (size // each + 1))
    # The broker may have written them all at once, and begins a segment only at its next write.
    await publisher.publish([Outgoing("", settings.journal, b"")])


class JournalMessage(NamedTuple):
    """A message of the journal, with its offset."""

    offset: int
    body: bytes
    """Empty in a bookmark."""
    stored_at: datetime | None
    message_id: str | None


class Journal:
    """Reads a region's journal by offset or by time."""

    def __init__(self, settings: BrokerSettings) -> None:
        self._settings = settings

    async def end(self) -> int:
        """An offset past all that the broker has confirmed so far."""
        return (await self._look("next", _Subscription.own_bookmark)).offset

    async def offset_at(self, moment: datetime) -> int:
        """Where what was stored from then on begins, by the broker's clock, to the second."""
        start = max(moment, _EPOCH).astimezone(UTC)
        return (await self._look(start, _Subscription.first_or_bookmark)).offset

    async def at(self, offset: int) -> JournalMessage:
        """The message at an offset up to `end`, or the oldest, if that one was dropped."""
        return await self._look(offset, _Subscription.next, prefetch=1)

    async def read(self, start: int, end: int) -> AsyncGenerator[JournalMessage, None]:
        """The messages from `start`, ending with the first whose offset is at least `end`."""
        failures = 0
        while True:
            try:
                async with aclosing(self._read_once(start, end)) as messages:
                    async for message in messages:
                        start, failures = message.offset + 1, -1
                        yield message
                return
            # The broker closes a channel whose reader pauses for long. Each node gets a new try.
            except Unavailable as error:
                failures += 1
                if isinstance(error, NoNode) or failures >= len(Nodes(self._settings).addresses):
                    raise

    async def _look(
        self,
        start: str | int | datetime,
        find: Callable[["_Subscription"], Awaitable[JournalMessage]],
        prefetch: int = _PREFETCH,
    ) -> JournalMessage:
        async def attempt() -> JournalMessage:
            async with self._subscribed(start, prefetch) as subscription:
                return await find(subscription)

        return await on_any_node(self._settings, attempt)

    async def _read_once(self, start: int, end: int) -> AsyncGenerator[JournalMessage, None]:
        async with self._subscribed(start, _PREFETCH) as subscription:
            while (message := await subscription.next()).offset < end:
                yield message
            yield message

    @asynccontextmanager
    async def _subscribed(
        self, start: str | int | datetime, prefetch: int
    ) -> AsyncIterator["_Subscription"]:
        journal = self._settings.journal
        async with bare_connection(self._settings, "journal reader") as connection:
            async with broker_call(for_short_calls(self._settings)):
                channel = await connection.channel()
                subscription = _Subscription(self._settings, channel)
                await channel.basic_qos(prefetch_count=prefetch)
                try:
                    await channel.basic_consume(
                        journal, subscription.receive, arguments={_OFFSET: start}
                    )
                except ChannelPreconditionFailed as refusal:
                    # Only the text tells this from an argument that a plain queue does not take.
                    if "replica" not in str(refusal):
                        raise
                    raise _no_replica(self._settings) from None
            with closing(subscription):
                yield subscription


def _no_replica(settings: BrokerSettings) -> Unavailable:
    return Unavailable(
        f"{describe(settings)} has no running replica of {settings.journal} on the node that we "
        "reached, and a stream can be read only where it has one. List the cluster's other nodes "
        f"in broker.fallbacks, or run `rabbitmq-streams add_replica {settings.journal} NODE`."
    )


class _Subscription:
    def __init__(self, settings: BrokerSettings, channel: AbstractChannel) -> None:
        self._inbox: asyncio.Queue[DeliveredMessage | None] = asyncio.Queue()
        self._is_closed = False
        self._settings = settings
        self._channel = channel
        channel.closing.add_done_callback(self._on_close)
        channel.on_consumer_cancel_callbacks.add(lambda _: self._inbox.put_nowait(None))

    async def receive(self, message: DeliveredMessage) -> None:
        if not self._is_closed:
            self._inbox.put_nowait(message)

    def close(self) -> None:
        """A closed connection is a cycle, which Python may not collect for thousands of batches."""
        self._is_closed, self._inbox = True, asyncio.Queue()

    async def own_bookmark(self) -> JournalMessage:
        own = await self._add_bookmark()
        while (message := await self.next()).message_id != own:
            pass
        return message

    async def first_or_bookmark(self) -> JournalMessage:
        """Without the bookmark, nothing would come if nothing was stored since the start."""
        await self._add_bookmark()
        return await self.next()

    async def _add_bookmark(self) -> str:
        message_id = uuid.uuid4().hex
        properties = aiormq.spec.Basic.Properties(
            message_id=message_id, message_type=BOOKMARK_TYPE, timestamp=datetime.now(UTC)
        )
        async with broker_call(self._settings):
            # Straight to the stream, since its exchange also feeds the outboxes.
            await self._channel.basic_publish(
                b"", routing_key=self._settings.journal, properties=properties, mandatory=True
            )
        return message_id

    async def next(self) -> JournalMessage:
        if self._inbox.empty():
            async with broker_call(self._settings):
                delivered = await self._inbox.get()
        else:
            delivered = self._inbox.get_nowait()
        if delivered is None:
            journal = self._settings.journal
            raise Unavailable(f"{describe(self._settings)} stopped delivering {journal}.")
        about = delivered.header.properties
        if (offset := (about.headers or {}).get(_OFFSET)) is None:
            raise Misconfigured(
                f"{self._settings.journal} is a queue, not a stream. Check broker.journal."
            )
        if (tag := delivered.delivery_tag or 0) % _ACKNOWLEDGE_EVERY == 0:
            async with broker_call(self._settings):
                await self._channel.basic_ack(tag, multiple=True)
        return JournalMessage(cast(int, offset), delivered.body, about.timestamp, about.message_id)

    def _on_close(self, end: asyncio.Future[Any]) -> None:
        if not end.cancelled():
            end.exception()  # Read, so that asyncio does not report it as overlooked.
        self._inbox.put_nowait(None)
