"""Sends checked annotations to the exchange, and counts those that the broker confirmed.

A backfill can be throttled, so that live writes do not queue behind it.
"""

import asyncio
import math
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass
from functools import partial
from typing import Self

from annostream.producers.inputs.checkpoint import Checkpoint
from annostream.producers.inputs.protocol import Position
from annostream.producers.reporting import Notify, OnRefusal
from annostream.streams.amqp.inspector import Depth, QueueInspector
from annostream.streams.amqp.publisher import Outgoing, Publisher, divisible
from annostream.streams.codec.messages import MAX_PACKED_BYTES, Packable, joined, packable_groups
from annostream.streams.errors import AnnostreamError, BadInput, Misconfigured, TooLarge
from annostream.streams.formats.entries import Refusal
from annostream.streams.model.envelope import ID_TYPE, Envelope
from annostream.streams.model.limits import MAX_ANNOTATIONS_PER_MESSAGE
from annostream.streams.proto.annotation_pb2 import Annotation
from annostream.streams.settings.schema import BrokerSettings
from annostream.streams.support.concurrency import rebatch
from annostream.streams.support.text import mention

SENDER = "annostream"
DEFAULT_PER_MESSAGE = 100
# The broker does not count the thousands of messages that a writer has prefetched, and a live
# write waits for those too. Small messages keep that wait short.
BACKFILL_PER_MESSAGE = 5
GROUP_BYTES = 2 * MAX_PACKED_BYTES
_GROUP_ANNOTATIONS = 1000
_POLL_SECONDS = 0.05
_STEPS_A_SECOND = 10

Addressed = Sequence[tuple[Envelope, Sequence[Packable]]]
"""Annotations, each run of them with the envelope that it is sent in."""


@dataclass(frozen=True)
class RateLimits:
    """How fast a backfill may send. None is no limit."""

    rate: float | None = None
    """Annotations a second."""
    max_backlog: int | None = None
    """Messages that may wait in the writers' queue."""

    def __post_init__(self) -> None:
        if self.rate is not None and not 0 < self.rate < math.inf:
            raise Misconfigured(f"The rate must be above 0 annotations a second, not {self.rate}.")
        if self.max_backlog is not None and self.max_backlog < 0:
            raise Misconfigured(f"The backlog must be 0 messages or more, not {self.max_backlog}.")

    def step(self, usual: int, per_message: int) -> int:
        """How many annotations may go at once."""
        if self.rate is not None:
            usual = min(usual, math.ceil(self.rate / _STEPS_A_SECOND))
        if self.max_backlog is not None:
            usual = min(usual, max(1, self.max_backlog) * per_message)
        return usual


class Throttle:
    """Makes a sender wait, so that it keeps to its limits."""

    def __init__(
        self,
        limits: RateLimits,
        depth: Callable[[], Awaitable[Depth]],
        notify: Callable[[str], None],
        clock: Callable[[], float] = time.monotonic,
        sleep: Callable[[float], Awaitable[None]] = asyncio.sleep,
    ) -> None:
        self.limits = limits
        self._depth = depth
        self._notify = notify
        self._clock = clock
        self._sleep = sleep
        self._due = -math.inf
        self._said: set[bool] = set()

    async def admit(self, count: int) -> None:
        """Return when this many more may be sent."""
        if self.limits.max_backlog is not None:
            while (depth := await self._depth()).messages > self.limits.max_backlog:
                self._explain(depth)
                await self._sleep(_POLL_SECONDS)
        if self.limits.rate is not None:
            # A pause earns no credit, so none is followed by a burst.
            now = self._clock()
            start = max(self._due, now)
            self._due = start + count / self.limits.rate
            if start > now:
                await self._sleep(start - now)

    def _explain(self, depth: Depth) -> None:
        if (is_read := depth.readers > 0) not in self._said:
            self._said.add(is_read)
            self._notify(
                f"Pausing whenever over {self.limits.max_backlog:,} messages wait in {depth.queue}."
                + ("" if is_read else " No writer is reading it.")
            )


@dataclass(frozen=True)
class PublishSummary:
    """How many annotations the broker confirmed, and how many were refused."""

    published: int
    invalid: int


def group_count(per_message: int) -> int:
    """How many annotations to send between waits: a whole number of messages."""
    return per_message * max(1, _GROUP_ANNOTATIONS // per_message)


def message_size(per_message: int | None, limits: RateLimits) -> int:
    """The most annotations in a message: what was asked for, or what suits the limits."""
    if per_message is None:
        return DEFAULT_PER_MESSAGE if limits.max_backlog is None else BACKFILL_PER_MESSAGE
    if not 1 <= per_message <= MAX_ANNOTATIONS_PER_MESSAGE:
        raise Misconfigured(
            f"A message holds 1 to {MAX_ANNOTATIONS_PER_MESSAGE:,} annotations, "
            f"not {per_message:,}."
        )
    return per_message


def id_type_tag(id_type: str | None) -> dict[str, str]:
    tag = {ID_TYPE: id_type} if id_type else {}
    try:
        Envelope.of(SENDER, tag).check_size()
        (id_type or "").encode()
    except (BadInput, UnicodeEncodeError) as error:
        raise Misconfigured(f"Cannot use that id type: {error}") from None
    return tag


class Sender:
    """Sends one group while the caller makes the next. Leaving `async with` waits for the last."""

    def __init__(
        self,
        publisher: Publisher,
        broker: BrokerSettings,
        per_message: int,
        throttle: Throttle | None = None,
        on_refusal: Callable[[Refusal], None] | None = None,
    ) -> None:
        """`on_refusal` is told of what is too large for the broker. Without it, that raises."""
        self.confirmed = 0
        self.refused = 0
        self.step = group_count(per_message)
        """A good size for a group."""
        if throttle:
            self.step = throttle.limits.step(self.step, per_message)
        self._publisher = publisher
        self._broker = broker
        self._per_message = per_message
        self._throttle = throttle
        self._on_refusal = on_refusal
        self._in_flight: asyncio.Task[None] | None = None

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, kind: object, error: object, trace: object) -> None:
        if self._in_flight is None:
            return
        if error is None:
            await self._in_flight
        else:
            self._in_flight.cancel()
            await asyncio.gather(self._in_flight, return_exceptions=True)

    async def send(self, addressed: Addressed, then: Callable[[], None] | None = None) -> None:
        """`then` is called once this group and all before it are confirmed or refused."""
        if self._in_flight is not None:
            await self._in_flight
        self._in_flight = asyncio.create_task(self._confirm(addressed, then))

    def save(self, checkpoint: Checkpoint, position: Position | None, refusals: int) -> None:
        """For `then`. `refusals` are those that the input had given up to that position."""
        checkpoint.save(position, self.confirmed, refusals + self.refused)

    async def _confirm(self, addressed: Addressed, then: Callable[[], None] | None) -> None:
        try:
            for step in rebatch(addressed, self.step):
                count = sum(len(records) for _, records in step)
                if self._throttle:
                    await self._throttle.admit(count)
                refused_before = self.refused
                await self._publisher.publish(self._messages(step))
                self.confirmed += count - (self.refused - refused_before)
        except AnnostreamError as error:
            error.add_note(
                f"{self.confirmed:,} annotations were confirmed before that. "
                "Running it again is safe: duplicates are absorbed."
            )
            raise
        if then:
            then()

    def _messages(self, addressed: Addressed) -> Iterator[Outgoing]:
        for envelope, records in addressed:
            for group in packable_groups(envelope, records, self._per_message):
                yield divisible(group, partial(self._message, envelope), self._refuse)

    def _message(self, envelope: Envelope, records: Sequence[Packable]) -> Outgoing:
        return Outgoing(self._broker.exchange, self._broker.routing_key, joined(envelope, records))

    def _refuse(self, record: Packable, error: TooLarge) -> None:
        document = mention(Annotation.FromString(record.data).documentId)
        refusal = Refusal(f"annotation {record.annotation_id} (document {document})", str(error))
        if self._on_refusal is None:
            raise TooLarge(str(refusal))
        self.refused += 1
        self._on_refusal(refusal)


@asynccontextmanager
async def open_throttle(
    broker: BrokerSettings, limits: RateLimits, notify: Notify
) -> AsyncIterator[Throttle]:
    inspector = QueueInspector(broker)
    try:
        yield Throttle(limits, inspector.depth, notify)
    finally:
        await inspector.close()


@asynccontextmanager
async def open_sender(
    broker: BrokerSettings,
    per_message: int,
    limits: RateLimits,
    notify: Notify,
    on_refusal: OnRefusal,
    make: Callable[..., Sender] = Sender,
) -> AsyncIterator[Sender]:
    """A sender on connections of its own, which are made when it first needs them."""
    publisher = Publisher(broker, for_writers=True)
    try:
        async with open_throttle(broker, limits, notify) as throttle:
            yield make(publisher, broker, per_message, throttle, on_refusal)
    finally:
        await publisher.close()
