"""One pass over the parked queue, in bounded memory.

AMQP cannot look at a message without taking it. So a pass holds what it has read, by tag alone,
and the broker puts all that back when the pass ends, however it ends.

- A message is acknowledged only once it was removed, or its renewed copy is confirmed.
- A pass takes as many messages as there were at its start, so it ends even while more are parked.
- No message is taken without being read. Each page has a consumer of its own, which is cancelled
  before any acknowledgement could make room for more.
- What one pass holds, another cannot see. So passes take turns, and one that finds messages gone
  to another reader raises rather than end as if it had seen them all.
"""

import asyncio
import math
import random
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Mapping, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, nullcontext, suppress
from dataclasses import replace
from functools import partial
from typing import Any, Self, cast
from uuid import uuid4

from aiormq import Connection
from aiormq.abc import AbstractChannel, DeliveredMessage
from aiormq.exceptions import ChannelLockedResource

from annostream.streams.amqp.connection import (
    asking_passively,
    bare_connection,
    broker_call,
    connect_bare,
    disconnect,
)
from annostream.streams.amqp.dead_letters import (
    RENEWED_BY_HEADER,
    Parked,
    read_parked,
    renewed_message,
)
from annostream.streams.amqp.delivery import times_returned
from annostream.streams.amqp.delivery_limit import NO_LIMIT, of_type, require_readable
from annostream.streams.amqp.delivery_parser import PausableTransport
from annostream.streams.amqp.inspector import Depth, ask_depth, read_by_declaring
from annostream.streams.amqp.nodes import NotNow, for_short_calls, leave, on_any_node
from annostream.streams.amqp.publisher import Outgoing, Publisher
from annostream.streams.errors import (
    AnnostreamError,
    Misconfigured,
    QueueFull,
    TooLarge,
    Unavailable,
)
from annostream.streams.settings.kinds import MIB
from annostream.streams.settings.schema import BrokerSettings

PAGE_MESSAGES = 1000
# Each channel holds at least a page, and a connection has 2,047 channels.
MAX_HELD_MESSAGES = 2000 * PAGE_MESSAGES
_BATCH_BYTES = 8 * MIB
_QUIET_SECONDS = 1
_POLL_SECONDS = 0.02
_QUIET_CHECKS = 10
_CHECK_SECONDS = 0.05
_LONGEST_PAUSE_SECONDS = 1
# A policy overrides a queue's own "no limit", and AMQP does not show policies.
_MOST_RETURNS_WITHOUT_LIMIT = 1
_PASSES_REMEMBERED = 4


class ParkedLock:
    """Lets passes over the parked queue take turns, across processes.

    The lock is an exclusive queue, which the broker deletes with the connection that holds the
    parked messages. A user who may not create it waits instead until the parked queue has been
    left alone for longer than a pass pauses between two pages.
    """

    def __init__(self, settings: BrokerSettings, connection: Connection) -> None:
        self.is_held = False
        self._settings = settings
        self._connection = connection
        self._is_allowed = True

    async def acquire(self, count: Callable[[], Awaitable[Depth]], wait: float) -> int:
        """Wait for our turn, and return how many messages are parked."""
        loop = asyncio.get_running_loop()
        deadline, pause = loop.time() + wait, _CHECK_SECONDS
        while (total := await self._count_if_alone(count)) is None:
            if loop.time() >= deadline:
                raise NotNow(
                    f"Something else is reading {self._settings.parked}, perhaps another `parked` "
                    "command, and what it holds cannot be seen. Try again when it has ended."
                )
            await asyncio.sleep(pause)
            pause = min(1.5 * pause, _LONGEST_PAUSE_SECONDS)
        return total

    async def is_taken(self) -> bool:
        """Whether another pass has the lock, as far as this user may know. Changes nothing."""
        try:
            return not await self._declare(passive=True)
        except Misconfigured:
            return False

    async def _count_if_alone(self, count: Callable[[], Awaitable[Depth]]) -> int | None:
        if self._is_allowed and not self.is_held:
            try:
                self.is_held = await self._declare(passive=False)
            except Misconfigured:
                self._is_allowed = False
        if self._is_allowed and not self.is_held:
            return None
        # The lock does not keep out other programs, or a user who may not take it.
        depth = await count()
        # A random number, so that two passes that came together do not begin together.
        for _ in range(0 if self.is_held else random.randint(_QUIET_CHECKS, 2 * _QUIET_CHECKS)):
            await asyncio.sleep(_CHECK_SECONDS)
            earlier, depth = depth, await count()
            if earlier.readers or depth.messages < earlier.messages:
                return None
        if depth.readers or (not self.is_held and await self.is_taken()):
            return None
        return depth.messages

    async def _declare(self, *, passive: bool) -> bool:
        """False if another connection has the queue."""
        async with broker_call(for_short_calls(self._settings)):
            channel = await self._connection.channel(publisher_confirms=False)
            try:
                await channel.queue_declare(
                    f"{self._settings.parked}:lock",
                    passive=passive,
                    exclusive=True,
                    arguments={"x-queue-type": "classic"},
                )
            except ChannelLockedResource:
                return False
            await channel.close()
        return True


@asynccontextmanager
async def between_passes(settings: BrokerSettings, wait: float) -> AsyncIterator[int]:
    """Take a turn without reading. Gives the queue's depth, of which no pass then hides a part."""
    async with bare_connection(settings, f"count of {settings.parked}") as connection:

        async def count() -> Depth:
            async with broker_call(settings):
                with asking_passively(settings):
                    return await ask_depth(channel, settings.parked)

        async with broker_call(settings):
            channel = await connection.channel(publisher_confirms=False)
        yield await ParkedLock(settings, connection).acquire(count, wait)


class Renewal:
    """Keeps parked messages away from a delivery limit, during one pass.

    A quorum queue counts each time that a message is read and put back, and at its limit drops the
    message. Such a message is renewed instead: published again, which restarts its count.
    """

    def __init__(self, settings: BrokerSettings, publisher: Publisher) -> None:
        self._settings = settings
        self._publisher = publisher
        self._id = uuid4().hex[:12]
        self._most_returns: float = 0
        self._can_publish: bool | None = None

    async def prepare(self, connection: Connection) -> None:
        """Raises, before anything is read, if reading could not be made safe."""
        settings = self._settings
        facts = await read_by_declaring(settings, connection, settings.parked, of_type("quorum"))
        if facts and facts.type == "classic":
            self._most_returns = math.inf
        elif facts and facts.arguments.get("x-delivery-limit") in (NO_LIMIT, -1):
            self._most_returns = _MOST_RETURNS_WITHOUT_LIMIT
        else:
            try:
                await self._try_publishing()
            except AnnostreamError as error:
                error.add_note(
                    f"{self._settings.parked} may have a delivery limit, so it is read only if "
                    "its messages can be published to it again. Nothing was read."
                )
                raise

    async def is_due(self, headers: Mapping[str, Any]) -> bool:
        if times_returned(headers) < self._most_returns:
            return False
        if self._can_publish is None:
            # An alarm must not keep an operator from dropping what set it off.
            with suppress(AnnostreamError):
                await self._try_publishing()
        return bool(self._can_publish)

    def copy(self, parked: Parked, headers: Mapping[str, Any]) -> Outgoing:
        passes = [self._id, *_renewers(headers)][:_PASSES_REMEMBERED]
        return renewed_message(self._settings, parked, {**headers, RENEWED_BY_HEADER: passes})

    def made(self, headers: Mapping[str, Any]) -> bool:
        """Whether this is a copy of a message that the pass has read already."""
        return self._id in _renewers(headers)

    async def renew(self, copies: Mapping[Parked, Outgoing]) -> list[Parked]:
        """Returns those whose copy is confirmed. One for which there is no room has none."""
        kept = set()

        def keep(parked: Parked, _: TooLarge) -> Sequence[Outgoing]:
            kept.add(parked)
            return ()

        sent = {one: replace(copy, instead=partial(keep, one)) for one, copy in copies.items()}
        try:
            await self._publisher.publish(sent.values())
        # A full queue must not keep an operator from making room in it.
        except QueueFull as error:
            unsent = set(map(id, error.unsent))
            kept.update(parked for parked, copy in sent.items() if id(copy) in unsent)
        return [parked for parked in copies if parked not in kept]

    async def _try_publishing(self) -> None:
        self._can_publish = False
        await self._publisher.publish([Outgoing("", uuid4().hex, b"", mandatory=False)])
        self._can_publish = True


def _renewers(headers: Mapping[str, Any]) -> list[Any]:
    passes = headers.get(RENEWED_BY_HEADER)
    return passes if isinstance(passes, list) else []


class ParkedQueue:
    """One pass over the parked queue.

    `async with` it, then `async for` its batches. What is not removed stays parked.
    """

    def __init__(self, settings: BrokerSettings, *, wait: float | None = None) -> None:
        """`wait` is how many seconds to wait for another reader; by default, the timeout."""
        self.total = 0
        """How many messages there were at the start."""
        self._settings = settings
        self._wait = settings.timeout if wait is None else wait
        self._publisher = Publisher(settings, waits=False)
        self._renewal = Renewal(settings, self._publisher)
        self._has_room = asyncio.Event()
        self._has_room.set()
        self._closing = AsyncExitStack()
        self._channels: list[AbstractChannel] = []
        self._consumer: str | None = None
        self._unasked = self._due = self._held = self._held_on_channel = 0
        self._inbox: list[DeliveredMessage] = []
        self._inbox_bytes = 0
        self._awaits_reply = self._disturbed = False
        self._arrived = asyncio.Event()
        self._batch: dict[Parked, DeliveredMessage] = {}
        self._to_acknowledge: list[int] = []

    async def __aenter__(self) -> Self:
        await on_any_node(self._settings, self._begin)
        return self

    async def _begin(self) -> None:
        async with AsyncExitStack() as closing:
            closing.push_async_callback(self._publisher.close)
            self._connection = await connect_bare(
                self._settings,
                f"reader of {self._settings.parked}",
                PausableTransport(self._has_room),
            )
            closing.push_async_callback(disconnect, self._connection)
            self._channels = []
            try:
                await require_readable(self._settings, self._connection, self._settings.parked)
                async with broker_call(self._settings):
                    await self._add_channel()
                self._lock = ParkedLock(self._settings, self._connection)
                self.total = self._unasked = await self._lock.acquire(self._count, self._wait)
                if self.total:
                    await self._renewal.prepare(self._connection)
            except Unavailable as error:
                leave(self._connection, error)
                raise
            self._closing = closing.pop_all()

    async def __aexit__(self, kind: type[BaseException] | None, *details: object) -> None:
        async with self._closing:
            # Also after an error or Ctrl-C: the rest of the page may need renewing.
            with suppress(AnnostreamError) if kind else nullcontext():
                if await self._finish_page() and self._unasked:
                    # An early end needs the last page of one message too.
                    self._unasked = 1
                    await self._begin_page()
                    await self._finish_page()
                await self._release()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> list[Parked]:
        await self._put_back()
        while not (batch := await self._receive()) and not self._disturbed:
            await self._end_page()
            if not self._unasked:
                raise StopAsyncIteration
            await self._begin_page()
        if self._disturbed:
            raise Unavailable(
                f"Messages left {self._settings.parked} during this pass. Something else is "
                "reading it, or they expired or were purged. Try again."
            )
        return batch

    def headers_of(self, parked: Parked) -> dict[str, Any]:
        """Of a message of the latest batch."""
        return dict(self._batch[parked].header.properties.headers or {})

    def remove(self, messages: Iterable[Parked]) -> None:
        """Take messages of the latest batch out of the queue for good."""
        for parked in messages:
            self._to_acknowledge.append(cast(int, self._batch.pop(parked).delivery_tag))
            self._held -= 1

    async def _put_back(self) -> None:
        crowded = self._held > MAX_HELD_MESSAGES - PAGE_MESSAGES
        copies = {}
        for parked, message in self._batch.items():
            headers = message.header.properties.headers or {}
            if crowded or await self._renewal.is_due(headers):
                copies[parked] = self._renewal.copy(parked, headers)
        self.remove(await self._renewal.renew(copies))
        self._batch.clear()

    async def _begin_page(self) -> None:
        # A channel that closes forgets acknowledgements that a busy quorum queue has yet to take.
        # Subscribing waits for the queue, so the last message gets a page of its own.
        size = min(self._unasked - 1, PAGE_MESSAGES) or 1
        async with broker_call(self._settings):
            # For each acknowledgement, the broker searches through all that its channel holds.
            if self._held_on_channel >= PAGE_MESSAGES:
                await self._add_channel()
            channel = self._channels[-1]
            await channel.basic_qos(prefetch_count=size)
            reply = await channel.basic_consume(self._settings.parked, self._on_message)
        self._consumer, self._due, self._unasked = reply.consumer_tag, size, self._unasked - size

    async def _finish_page(self) -> bool:
        """Returns whether it acknowledged anything."""
        await self._put_back()
        while await self._receive():
            await self._put_back()
        acknowledges = bool(self._to_acknowledge)
        await self._end_page()
        return acknowledges

    async def _end_page(self) -> None:
        if self._consumer is None:
            return
        channel, consumer, self._consumer = self._channels[-1], self._consumer, None
        tags, self._to_acknowledge = self._to_acknowledge, []
        async with broker_call(self._settings):
            await channel.basic_cancel(consumer)
            if tags and len(tags) == self._held_on_channel:
                await channel.basic_ack(max(tags), multiple=True)
            else:
                for tag in tags:
                    await channel.basic_ack(tag, wait=False)
        self._held_on_channel -= len(tags)

    async def _receive(self) -> list[Parked]:
        """The next part of the page; empty at its end."""
        while self._due and not self._inbox:
            self._arrived.clear()
            with suppress(TimeoutError):
                await asyncio.wait_for(self._arrived.wait(), _QUIET_SECONDS)
            if not self._inbox and not (now := await self._count()).messages and not self._inbox:
                # The rest has expired or been purged, unless another reader has it.
                self._disturbed |= now.readers > 1 or not self._lock.is_held
                self._due = self._unasked = 0
        messages, self._inbox, self._inbox_bytes = self._inbox, [], 0
        self._has_room.set()
        self._due -= len(messages)
        self._held += len(messages)
        for message in messages:
            properties = message.header.properties
            parked = read_parked(message.body, properties.headers or {}, properties.timestamp)
            self._batch[parked] = message
            self._disturbed |= self._renewal.made(properties.headers or {})
        return list(self._batch)

    async def _on_message(self, message: DeliveredMessage) -> None:
        self._held_on_channel += 1
        self._inbox.append(message)
        self._inbox_bytes += len(message.body)
        if self._inbox_bytes >= _BATCH_BYTES and not self._awaits_reply:
            self._has_room.clear()
        self._arrived.set()

    async def _add_channel(self) -> None:
        self._channels.append(await self._connection.channel(publisher_confirms=False))
        self._held_on_channel = 0

    async def _count(self) -> Depth:
        self._awaits_reply = True
        try:
            async with broker_call(self._settings):
                return await ask_depth(self._channels[-1], self._settings.parked)
        finally:
            self._awaits_reply = False

    async def _release(self) -> None:
        """The broker takes a moment to put messages back, and the next pass would miss them."""
        expected = (await self._count()).messages + self._held
        # Oldest first, which keeps the order of a quorum queue.
        for channel in self._channels:
            async with broker_call(self._settings):
                await channel.close()
        async with broker_call(self._settings):
            await self._add_channel()
        with suppress(TimeoutError):
            async with asyncio.timeout(self._settings.timeout):
                while (await self._count()).messages < expected and not self._disturbed:
                    await asyncio.sleep(_POLL_SECONDS)
