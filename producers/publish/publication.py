"""Publishes new annotations, from a program or from files.

A program's iterable is read in the caller's thread, to which it may be tied. While a plain iterator
blocks that thread, another one sends what it has given, on a connection of its own.
"""

import asyncio
import time
from collections import deque
from collections.abc import (
    AsyncGenerator,
    AsyncIterable,
    Awaitable,
    Callable,
    Iterable,
    Iterator,
    Mapping,
    Sequence,
)
from contextlib import AsyncExitStack, aclosing
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import count
from typing import Any, TypeVar

from annostream.producers.inputs.checkpoint import Checkpoint, checkpoint_path
from annostream.producers.inputs.files import FileInput
from annostream.producers.inputs.protocol import InputBatch, Position
from annostream.producers.inputs.selection import Selection
from annostream.producers.publish.addresses import AddressCheck, Claim
from annostream.producers.publish.checking import Checked, Stamp, check, check_serialized, entry_of
from annostream.producers.publish.receipts import (
    OutcomeUnknown,
    Placed,
    ReceiptSummary,
    Waiting,
    WaitingSender,
)
from annostream.producers.publish.sender import (
    DEFAULT_PER_MESSAGE,
    GROUP_BYTES,
    SENDER,
    PublishSummary,
    RateLimits,
    Sender,
    Throttle,
    group_count,
    id_type_tag,
    message_size,
)
from annostream.producers.reporting import Notify
from annostream.streams.amqp.publisher import Publisher
from annostream.streams.errors import AnnostreamError
from annostream.streams.formats.entries import Entry, Refusal
from annostream.streams.model.envelope import REGION_ID, Envelope
from annostream.streams.model.filter import Filter
from annostream.streams.model.identity import Address
from annostream.streams.proto.annotation_pb2 import Annotation
from annostream.streams.settings.schema import Settings
from annostream.streams.support.concurrency import gather_or_cancel, groups
from annostream.streams.support.handover import Handover, in_own_thread
from annostream.streams.support.offload import map_batches
from annostream.streams.telemetry.tracing import publisher_to_writers

T = TypeVar("T")
Given = Annotation | Mapping[str, Any]
# For each item of a batch, where its annotation is in the input, or why it has none.
_Places = Sequence[str | Refusal]
# How long an item of a slow iterator waits for others to share its message.
_LINGER_SECONDS = 0.2
_RELAY_SECONDS = 0.05


@dataclass(frozen=True)
class Publication:
    """One call of `publish`: checks annotations, stamps them and sends them."""

    publisher: Publisher
    settings: Settings
    on_refusal: Callable[[Refusal], None]
    stamp: Stamp = field(default_factory=Stamp)
    id_type: str | None = None
    per_message: int = DEFAULT_PER_MESSAGE
    waiting: Waiting | None = None
    addresses: AddressCheck | None = None

    def __post_init__(self) -> None:
        message_size(self.per_message, RateLimits())

    async def of_files(
        self, files: FileInput, throttle: Throttle, notify: Notify, *, resume: bool
    ) -> PublishSummary:
        envelope, broker = self._envelope(), self.settings.broker
        selection = Selection(files, Filter(), self.on_refusal)
        run = ("publish", selection.name, self.stamp, envelope)
        checkpoint = Checkpoint(checkpoint_path(broker, run), notify)
        # What a resumed run skips would have no receipt.
        await checkpoint.open(selection, resume=resume and not self.waiting)
        checking, numbers = partial(check_serialized, stamp=self.stamp), count(1)

        async def feed(sender: Sender) -> None:
            async with (
                aclosing(selection.batches(sender.step)) as batches,
                aclosing(
                    map_batches(checking, (_serialized(batch) async for batch in batches))
                ) as checked,
            ):
                async for (places, position), verdicts in checked:
                    valid = _valid(places, numbers, iter(verdicts), selection)
                    save = partial(sender.save, checkpoint, position, selection.refusals)
                    await sender.send([(envelope, valid)], save)

        summary = await self._send(feed, self.publisher, throttle)
        checkpoint.remove()
        return self._concluded(summary, selection.invalid)

    async def of_annotations(
        self, annotations: Iterable[Given] | AsyncIterable[Given]
    ) -> PublishSummary:
        self._envelope()
        checker = _Checker(self.stamp, self.on_refusal)
        if isinstance(annotations, list | tuple):
            ready = (placed for given in annotations for placed in checker.check(given))
            summary = await self._send_all(ready)
        elif isinstance(annotations, AsyncIterable):
            summary = await self._of_async(annotations, checker)
        else:
            summary = await self._of_blocking(annotations, checker)
        return self._concluded(summary, checker.invalid)

    async def _of_async(
        self, annotations: AsyncIterable[Given], checker: "_Checker"
    ) -> PublishSummary:
        handover = self._handover()

        async def read() -> None:
            async for given in annotations:
                for placed in checker.check(given):
                    if handover.put(placed, len(placed.data)):
                        await handover.room()
            handover.close()

        return await _beside(read(), self._send_groups(handover.groups(), self.publisher))

    async def _of_blocking(
        self, annotations: Iterable[Given], checker: "_Checker"
    ) -> PublishSummary:
        handover, relay = self._handover(), _Relay()
        waiting = self.waiting
        if waiting and waiting.on_receipt:
            waiting = waiting._replace(on_receipt=relay.of(waiting.on_receipt))
        relayed = replace(self, on_refusal=relay.of(self.on_refusal), waiting=waiting)

        async def send() -> PublishSummary | None:
            first = await handover.take()
            return await relayed._send_groups(handover.groups(first), None) if first else None

        sending = asyncio.create_task(in_own_thread(send))
        # The thread must have started before the iterator can block this one.
        await asyncio.sleep(0)
        next_turn = time.monotonic() + _RELAY_SECONDS
        try:
            for given in annotations:
                for placed in checker.check(given):
                    if handover.put(placed, len(placed.data)):
                        await _first_of(handover.room(), sending)
                relay.deliver()
                # The program's other tasks get a turn, and a failure of the sender is seen.
                if time.monotonic() > next_turn:
                    await asyncio.sleep(0)
                    next_turn = time.monotonic() + _RELAY_SECONDS
                if sending.done():
                    break
            # A short, fast iterator needs no second connection.
            reclaimed = handover.reclaim()
            while not sending.done():
                await asyncio.wait([sending], timeout=_RELAY_SECONDS)
                relay.deliver()
        finally:
            sending.cancel()
            await asyncio.gather(sending, return_exceptions=True)
        relay.deliver()
        return sending.result() or await self._send_all(reclaimed or ())

    async def _send_all(self, ready: Iterable[Placed]) -> PublishSummary:
        async def grouped() -> AsyncGenerator[list[Placed], None]:
            most = group_count(self.per_message)
            for group in groups(ready, lambda placed: len(placed.data), GROUP_BYTES, most):
                yield group
                # Lets the send begin, since making the next group never yields to the event loop.
                await asyncio.sleep(0)

        return await self._send_groups(grouped(), self.publisher)

    async def _send_groups(
        self, grouped: AsyncGenerator[list[Placed], None], publisher: Publisher | None
    ) -> PublishSummary:
        envelope, addresses = self._envelope(), self.addresses
        refused: set[int] = set()

        async def feed(sender: Sender) -> None:
            async with aclosing(grouped), AsyncExitStack() as closing:
                if addresses:
                    connecting = addresses.connected(in_own_thread=publisher is None)
                    store = await closing.enter_async_context(connecting)
                async for group in grouped:
                    claims = (placed.claim for placed in group if placed.claim)
                    wrong = await addresses.wrong(store, claims) if addresses else {}
                    for placed in group if wrong else ():
                        if placed.claim in wrong and placed.number not in refused:
                            refused.add(placed.number)
                            self.on_refusal(Refusal(placed.where, wrong[placed.claim]))
                    await sender.send([(envelope, [p for p in group if p.claim not in wrong])])

        summary = await self._send(feed, publisher, None)
        return replace(summary, invalid=summary.invalid + len(refused))

    async def _send(
        self,
        feed: Callable[[Sender], Awaitable[None]],
        publisher: Publisher | None,
        throttle: Throttle | None,
    ) -> PublishSummary:
        """Replies come to the channel that published, so a publish that waits has its own."""
        async with AsyncExitStack() as closing:
            if publisher is None or self.waiting:
                publisher = publisher_to_writers(self.settings)
                closing.push_async_callback(publisher.close)
            how = (publisher, self.settings.broker, self.per_message, throttle, self.on_refusal)
            if self.waiting:
                return await _with_receipts(feed, WaitingSender(*how, self.waiting))
            async with Sender(*how) as sender:
                await feed(sender)
            return PublishSummary(sender.confirmed, sender.refused)

    def _concluded(self, sent: PublishSummary, invalid: int) -> PublishSummary:
        summary = replace(sent, invalid=sent.invalid + invalid)
        if self.waiting and isinstance(summary, ReceiptSummary) and summary.unknown:
            raise OutcomeUnknown(summary, self.waiting.timeout)
        return summary

    def _handover(self) -> Handover[Placed]:
        return Handover(GROUP_BYTES, group_count(self.per_message), _LINGER_SECONDS)

    def _envelope(self) -> Envelope:
        return Envelope.of(SENDER, {REGION_ID: self.settings.region, **id_type_tag(self.id_type)})


class _Checker:
    """Checks a program's annotations one at a time, and numbers them."""

    def __init__(self, stamp: Stamp, on_refusal: Callable[[Refusal], None]) -> None:
        self.invalid = 0
        self._stamp = stamp
        self._on_refusal = on_refusal
        self._number = 0

    def check(self, given: Given) -> list[Placed]:
        self._number += 1
        entry = entry_of(given, self._number)
        if isinstance(checked := check(entry, self._stamp), Refusal):
            self.invalid += 1
            self._on_refusal(checked)
            return []
        claim = Claim(checked[0].document_id, Address(*checked[0].identity[:3]))
        place = self._number, entry.where
        return [Placed(own.annotation_id, own.data, *place, claim=claim) for own in checked]


class _Relay:
    """Brings the sending thread's callbacks to the caller's thread."""

    def __init__(self) -> None:
        self._calls: deque[Callable[[], None]] = deque()

    def of(self, callback: Callable[[T], None]) -> Callable[[T], None]:
        return lambda argument: self._calls.append(partial(callback, argument))

    def deliver(self) -> None:
        while self._calls:
            self._calls.popleft()()


async def _with_receipts(
    feed: Callable[[Sender], Awaitable[None]], sender: WaitingSender
) -> ReceiptSummary:
    async def send() -> None:
        async with sender:
            await feed(sender)
        sender.finish()

    try:
        await gather_or_cancel(send(), sender.collect())
    except AnnostreamError:
        sender.give_up()
        raise
    return sender.summary()


async def _beside(other: Awaitable[None], main: Awaitable[T]) -> T:
    calls: list[Awaitable[Any]] = [other, main]
    result: T = (await gather_or_cancel(*calls))[1]
    return result


async def _first_of(call: Awaitable[None], task: asyncio.Task[Any]) -> None:
    waiting = asyncio.ensure_future(call)
    try:
        await asyncio.wait([waiting, task], return_when="FIRST_COMPLETED")
    finally:
        waiting.cancel()


def _serialized(batch: InputBatch) -> tuple[tuple[_Places, Position | None], list[bytes]]:
    items = [item for _, own in batch.parts for item in own]
    places = [item if isinstance(item, Refusal) else item.where for item in items]
    given = [e.data or e.annotation.SerializeToString() for e in items if isinstance(e, Entry)]
    return (places, batch.position), given


def _valid(
    places: _Places,
    numbers: Iterator[int],
    verdicts: Iterator[list[Checked] | str],
    selection: Selection,
) -> list[Placed]:
    valid: list[Placed] = []
    for place, number in zip(places, numbers, strict=False):
        if isinstance(place, Refusal):
            selection.refuse(place)
        elif isinstance(verdict := next(verdicts), str):
            selection.refuse(Refusal(place, verdict))
        else:
            valid += [Placed(*checked, number, place) for checked in verdict]
    return valid
