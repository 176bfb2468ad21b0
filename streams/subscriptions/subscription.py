"""A subscription as its subscriber sees it: batches to take, and to acknowledge or return.

The batches come from its queue, and from the store while a gap is being filled. When both have
one, they take turns, so a live message waits for at most the batches that are already in flight.
"""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable, Collection, Sequence
from dataclasses import dataclass

from annostream.streams.amqp.delivery import Delivery, QueueConsumer
from annostream.streams.model.changes import STAMP_HEADER, Stamp
from annostream.streams.subscriptions.catch_up import CatchUp, Interrupted
from annostream.streams.subscriptions.gaps import Missed


@dataclass(eq=False)
class Taken:
    """Messages that a subscriber holds."""

    deliveries: list[Delivery]
    stamps: list[Stamp | None]
    """One for each delivery. A writer that keeps no log gives none."""
    consumer: QueueConsumer
    fills_gap: bool

    @property
    def stored_at(self) -> float | None:
        """When the first was announced, in seconds since the epoch."""
        first = self.stamps[0]
        return first.time / 1000 if first and self.fills_gap else self.deliveries[0].sent_at


class Subscription:
    """Hands out each announced annotation at least once, to one of the processes that share it."""

    def __init__(self, subscribe: Callable[[], QueueConsumer], catch_up: CatchUp) -> None:
        self.catch_up = catch_up
        self._subscribe = subscribe
        self._consumer: QueueConsumer | None = None
        self._requeued = asyncio.Event()
        self._changed = asyncio.Event()
        self._begun = False
        self._held: deque[Taken] = deque()
        self._offered: Taken | None = None
        self._filling_with: QueueConsumer | None = None
        self._is_gaps_turn = False
        self._last_live_time = 0

    @property
    def problem(self) -> str | None:
        if not self._begun:
            return f"Not yet subscribed to {self.catch_up.name}."
        return self._consumer.problem if self._consumer else None

    @property
    def is_subscribed(self) -> bool:
        return self._consumer is not None and self._consumer.problem is None

    async def keep_complete(self) -> None:
        """Save the position and fill gaps, until cancelled. Run it beside `consume`."""
        await self.catch_up.run(self)

    async def consume(self) -> None:
        """Stay subscribed until `requeue` is called."""
        self._consumer, self._begun = self._subscribe(), True
        self._requeued = asyncio.Event()
        self._notify()
        await _first_completed(self._consumer.run(), self._requeued.wait())

    def requeue(self) -> None:
        """Return all that is held. There the queue's limit applies, and others may take it."""
        self._consumer = self._offered = None
        self._held.clear()
        self._requeued.set()
        self._notify()

    async def take(self, max_bytes: int) -> Taken:
        """Wait for one message, and add those that have come already."""
        while (taken := self._poll(max_bytes)) is None:
            if (consumer := self._consumer) is None:
                await self._changed.wait()
            else:
                await _first_completed(consumer.wait(), self._changed.wait())
        self._held.append(taken)
        self._is_gaps_turn = not taken.fills_gap
        if not taken.fills_gap and (last := taken.stamps[-1]):
            self._last_live_time = last.time
        return taken

    def holds(self, taken: Taken) -> bool:
        """Whether the batch is still ours to finish. After `requeue` it is not."""
        return taken.consumer is self._consumer

    async def acknowledge(
        self, taken: Taken, unfinished: Collection[int] = (), *, again_from_log: bool = False
    ) -> None:
        """Call it for the batches in the order in which they were taken.

        The deliveries at the positions `unfinished` leave the queue too, so that they hold up no
        other. They stay an open gap, and come again from the store. With `again_from_log`, a batch
        from the queue counts as lost, and comes once more after whatever was lost before it.
        """
        for place, stamp in enumerate(taken.stamps):
            if not taken.fills_gap:
                is_finished = place not in unfinished and not again_from_log
                self.catch_up.acknowledge(stamp, is_finished=is_finished)
            elif stamp and place not in unfinished:
                self.catch_up.position.finish(stamp)
            if stamp and place in unfinished:
                self.catch_up.note_refusal(stamp)
        if taken in self._held:
            self._held.remove(taken)
        if taken.fills_gap:
            self._notify()
        else:
            await taken.consumer.acknowledge(taken.deliveries[-1])

    @property
    def is_open(self) -> bool:
        return self._consumer is not None

    @property
    def holds_since(self) -> int | None:
        live = (taken for taken in self._held if not taken.fills_gap)
        times = (stamp.time for taken in live for stamp in taken.stamps if stamp)
        # While it is busy with a gap, later messages may wait in its consumer.
        return min(times, default=self._last_live_time if self._held else None)

    async def offer(self, missed: Sequence[Missed]) -> None:
        while self._offered:
            await self._changed.wait()
        consumer = self._filling_with = self._filling_with or self._consumer
        if consumer is None or consumer is not self._consumer:
            raise Interrupted
        deliveries = [Delivery(body or b"", session=-1, tag=0) for _, body in missed]
        self._offered = Taken(deliveries, [stamp for stamp, _ in missed], consumer, fills_gap=True)
        self._notify()

    async def until_offers_settled(self) -> bool:
        while self._offered or any(taken.fills_gap for taken in self._held):
            await self._changed.wait()
        is_complete = self._filling_with in (None, self._consumer)
        self._filling_with = None
        return is_complete

    def _poll(self, max_bytes: int) -> Taken | None:
        if not (self._offered and self._is_gaps_turn) and (live := self._poll_queue(max_bytes)):
            return live
        offered, self._offered = self._offered, None
        if offered:
            self._notify()
        return offered

    def _poll_queue(self, max_bytes: int) -> Taken | None:
        if (consumer := self._consumer) is None:
            return None
        deliveries, size = [], 0
        while size < max_bytes and (delivery := consumer.poll()) is not None:
            deliveries.append(delivery)
            size += len(delivery.body)
        stamps = [Stamp.parse(delivery.text_header(STAMP_HEADER)) for delivery in deliveries]
        return Taken(deliveries, stamps, consumer, fills_gap=False) if deliveries else None

    def _notify(self) -> None:
        self._changed.set()
        self._changed = asyncio.Event()


async def _first_completed(*calls: Awaitable[object]) -> None:
    """Return, or raise, as soon as one of the calls does, and leave none running."""
    tasks = [asyncio.ensure_future(call) for call in calls]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
    for task in done:
        task.result()
