"""Moves one queue's batches from being prepared to being committed.

The next batch is prepared while one commits. Commits end in order, and none ends after one has
failed, because an acknowledgement covers every earlier message.
"""

import asyncio
from collections.abc import AsyncIterable, Awaitable, Callable
from typing import Generic, Protocol, TypeVar, runtime_checkable

from annostream.streams.support.concurrency import gather_or_cancel

BatchT = TypeVar("BatchT")


class InFlight:
    """The number of a pipeline's batches that are prepared and not yet committed."""

    def __init__(self) -> None:
        self.count = 0
        self.total = 0
        """How many batches have been prepared since the start."""
        self.is_preparing = False
        """A consumer sets this if it holds messages and still has to wait before it returns them.
        It keeps the worker from counting as idle."""
        self._committed = asyncio.Event()

    @property
    def committed(self) -> int:
        return self.total - self.count

    def add(self) -> None:
        self.count += 1
        self.total += 1
        self.is_preparing = False

    def remove(self) -> None:
        self.count -= 1
        self._committed.set()

    async def until_at_most(self, most: int) -> None:
        while self.count > most:
            self._committed.clear()
            await self._committed.wait()

    async def until_committed(self, total: int) -> None:
        """Return once the first `total` batches are."""
        while self.committed < total:
            self._committed.clear()
            await self._committed.wait()


class BatchConsumer(Protocol[BatchT]):
    """A service's work on one queue."""

    async def run(self) -> None:
        """Keep the subscription alive, until cancelled."""

    async def next_batch(self, in_flight: InFlight) -> BatchT:
        """Wait for messages, and prepare them. `in_flight` counts the batches ahead of this one."""

    async def commit(self, batch: BatchT) -> None:
        """Batches come in order. After an error, no later one does."""


@runtime_checkable
class Overlapping(Protocol):
    """A consumer whose commits overlap. Each must wait for the earlier ones before it ends."""

    commits_at_once: int


class BatchPipeline(Generic[BatchT]):
    """The two loops that drive a consumer. A channel carries the batches between them."""

    def __init__(self, consumer: BatchConsumer[BatchT]) -> None:
        self.consumer = consumer
        self.in_flight = InFlight()
        self._width = consumer.commits_at_once if isinstance(consumer, Overlapping) else 1

    async def prepare_batches(self, put: Callable[[BatchT], Awaitable[None]]) -> None:
        while True:
            await self.in_flight.until_at_most(max(1, self._width - 1))
            batch = await self.consumer.next_batch(self.in_flight)
            self.in_flight.add()
            await put(batch)

    async def commit_batches(self, batches: AsyncIterable[BatchT | None]) -> None:
        """Commit until None arrives, which marks the end of a drain."""
        waiting: asyncio.Queue[BatchT | None] = asyncio.Queue()

        async def receive() -> None:
            async for batch in batches:
                if batch is None:
                    break
                waiting.put_nowait(batch)
            for _ in range(self._width):
                waiting.put_nowait(None)

        async def commit() -> None:
            while (batch := await waiting.get()) is not None:
                await self.consumer.commit(batch)
                # Or each of these tasks would keep a batch in memory while it waits.
                del batch
                self.in_flight.remove()

        await gather_or_cancel(receive(), *(commit() for _ in range(self._width)))
