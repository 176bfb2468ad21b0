"""Concurrent calls, blocking iterators in asyncio, and cutting a stream into bounded groups."""

import asyncio
import threading
from collections import deque
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterable, Iterator, Sequence
from contextlib import aclosing
from typing import Generic, TypeVar

T = TypeVar("T")

# How long the first item of a group waits for the rest, when they come slowly down a pipe.
_LINGER_SECONDS = 1.0

Tag = TypeVar("Tag")


async def gather_or_cancel(*calls: Awaitable[T]) -> list[T]:
    """Like a task group, but raises the first error itself, which callers can catch by type."""
    tasks = [asyncio.ensure_future(call) for call in calls]
    together = asyncio.gather(*tasks)
    try:
        # Awaiting it would pass a cancellation on. A second one would then cut the calls' cleanup
        # short, and leave their connections open.
        await asyncio.wait([together])
        return together.result()
    finally:
        _cancel(tasks)
        await asyncio.gather(together, *tasks, return_exceptions=True)
        # An error's traceback holds this frame. In a cycle, it would keep every caller's data.
        del calls, tasks, together


def _cancel(tasks: Iterable[asyncio.Future[T]]) -> None:
    for task in tasks:
        task.cancel()


async def chain_ahead(
    sources: AsyncGenerator[AsyncGenerator[T, None], None], *, width: int, depth: int
) -> AsyncGenerator[T, None]:
    """The items of each source in turn, while `width` sources run up to `depth` items ahead."""
    running: deque[tuple[asyncio.Task[None], asyncio.Queue[list[T] | Exception]]] = deque()

    async def fill(
        source: AsyncGenerator[T, None], queue: asyncio.Queue[list[T] | Exception]
    ) -> None:
        try:
            async with aclosing(source):
                async for item in source:
                    await queue.put([item])
        except Exception as error:
            if not (task := asyncio.current_task()) or not task.cancelling():
                await queue.put(error)
        else:
            await queue.put([])

    try:
        while True:
            while len(running) < width and (source := await anext(sources, None)):
                queue: asyncio.Queue[list[T] | Exception] = asyncio.Queue(depth)
                running.append((asyncio.create_task(fill(source, queue)), queue))
            if not running:
                return
            while taken := await running[0][1].get():
                if isinstance(taken, Exception):
                    raise taken
                yield taken[0]
            running.popleft()
    finally:
        for task, _ in running:
            task.cancel()
        await asyncio.gather(*(task for task, _ in running), return_exceptions=True)
        await sources.aclose()


async def read_ahead(source: AsyncGenerator[T, None]) -> AsyncGenerator[T, None]:
    """Asks for each item while the caller works on the last. A caller of one item asks for one."""

    async def rest() -> AsyncGenerator[AsyncGenerator[T, None], None]:
        yield source

    async with aclosing(source):
        async for first in source:
            yield first
            break
        else:
            return
        async with aclosing(chain_ahead(rest(), width=1, depth=1)) as items:
            async for item in items:
                yield item


async def iterate_in_thread(
    items: Iterable[T], size_of: Callable[[T], int], max_size: int, max_count: int
) -> AsyncGenerator[list[T], None]:
    """Iterate in another thread, at most one group ahead. An error comes after the items."""
    buffer = _GroupBuffer(size_of, max_size, max_count)
    # A daemon, because nothing can interrupt a read of a pipe that stays silent.
    threading.Thread(target=buffer.fill, args=(items,), name="reader", daemon=True).start()
    try:
        ended = False
        while not ended:
            group, ended = await asyncio.to_thread(buffer.take)
            if group:
                yield group
        if buffer.error is not None:
            raise buffer.error
    finally:
        buffer.close()


class _GroupBuffer(Generic[T]):
    """The next group, which one thread fills and another takes."""

    def __init__(self, size_of: Callable[[T], int], max_size: int, max_count: int) -> None:
        self.error: Exception | None = None
        self._size_of = size_of
        self._max_size = max_size
        self._max_count = max_count
        self._items: list[T] = []
        self._size = 0
        self._closed = False
        self._changed = threading.Condition()

    def fill(self, items: Iterable[T]) -> None:
        try:
            for item in items:
                with self._changed:
                    self._items.append(item)
                    self._size += self._size_of(item)
                    while self._full() and not self._closed:
                        self._changed.notify_all()
                        self._changed.wait()
                    if self._closed:
                        return
        except Exception as error:
            self.error = error
        finally:
            self.close()

    def take(self) -> tuple[list[T], bool]:
        with self._changed:
            self._changed.wait_for(lambda: self._full() or self._closed, _LINGER_SECONDS)
            items, self._items, self._size = self._items, [], 0
            self._changed.notify_all()
            return items, self._closed

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify_all()

    def _full(self) -> bool:
        return len(self._items) >= self._max_count or self._size >= self._max_size


def groups(
    items: Iterable[T], size_of: Callable[[T], int], max_size: int, max_count: int | None = None
) -> Iterator[list[T]]:
    """Keeps the order. An item above `max_size` makes a group of its own."""
    group: list[T] = []
    total = 0
    for item in items:
        size = size_of(item)
        if group and total + size > max_size:
            yield group
            group, total = [], 0
        group.append(item)
        total += size
        if len(group) == max_count:
            yield group
            group, total = [], 0
    if group:
        yield group


def halves(items: Sequence[T]) -> list[Sequence[T]]:
    """In order, and without an empty one."""
    middle = len(items) // 2
    return [half for half in (items[:middle], items[middle:]) if half]


def rebatch(
    parts: Iterable[tuple[Tag, Sequence[T]]], size: int
) -> Iterator[list[tuple[Tag, Sequence[T]]]]:
    """The same tagged items in the same order, cut into batches of `size` items."""
    batch: list[tuple[Tag, Sequence[T]]] = []
    room = size
    for tag, items in parts:
        start = 0
        while taken := items[start : start + room]:
            batch.append((tag, taken))
            start, room = start + len(taken), room - len(taken)
            if not room:
                yield batch
                batch, room = [], size
    if batch:
        yield batch
