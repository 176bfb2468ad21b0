"""Concurrent calls, and cutting streams into bounded groups."""

import asyncio
import gc
import weakref
from contextlib import aclosing, suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from annostream.streams.support.concurrency import (
    chain_ahead,
    gather_or_cancel,
    groups,
    iterate_in_thread,
    read_ahead,
)


@given(st.lists(st.integers(0, 30)), st.integers(1, 20), st.integers(1, 5))
def test_groups_keep_every_item_in_order_within_their_limits(sizes, max_size, max_count):
    cut = list(groups(sizes, int, max_size, max_count))
    assert [size for group in cut for size in group] == sizes
    assert all(0 < len(group) <= max_count for group in cut)
    assert all(sum(group) <= max_size or len(group) == 1 for group in cut)


async def test_a_thread_reads_at_most_a_group_ahead_and_its_error_comes_last():
    read, taken = [], []

    def items():
        for number in range(95):
            read.append(number)
            yield number
        raise KeyError

    async def take_all():
        async for group in iterate_in_thread(items(), lambda _: 1, 1000, 10):
            taken.extend(group)
            assert len(read) <= len(taken) + 10

    with pytest.raises(KeyError):
        await take_all()
    assert taken == list(range(95))


@pytest.mark.parametrize("ending", ["cancelled", "error"])
async def test_calls_that_are_cancelled_together_each_finish_their_cleanup(ending):
    started, failing, closed = asyncio.Barrier(4), asyncio.Event(), []

    async def call(steps):
        try:
            await started.wait()
            await asyncio.Event().wait()
        finally:
            for _ in range(steps):
                await asyncio.sleep(0)
            closed.append(steps)

    async def fail():
        await started.wait()
        await failing.wait()
        raise KeyError

    together = asyncio.create_task(gather_or_cancel(call(0), call(20), fail()))
    await started.wait()
    (together.cancel if ending == "cancelled" else failing.set)()
    with pytest.raises(asyncio.CancelledError if ending == "cancelled" else KeyError):
        await together
    assert closed == [0, 20]


async def test_sources_run_ahead_within_bounds_and_an_error_comes_in_its_turn():
    made, closed, taken = [], [], []

    async def source(name):
        try:
            for number in range(10):
                if name == "b" and number == 1:
                    raise ValueError(name)
                made.append(name)
                yield name
        finally:
            closed.append(name)

    async def sources():
        for name in "abcde":
            yield source(name)

    async def take_all():
        async for name in chain_ahead(sources(), width=3, depth=2):
            taken.append((name, made.count("c")))

    with pytest.raises(ValueError, match="b"):
        await take_all()
    assert taken == [("a", 3)] * 10 + [("b", 3)]
    assert set(closed) == set(made) <= set("abcd")


async def test_reading_ahead_begins_with_the_second_item_and_ends_with_its_reader():
    events = []

    async def source():
        try:
            for number in range(100):
                events.append(number)
                yield number
        finally:
            events.append("closed")

    async with aclosing(read_ahead(source())) as items:
        assert await anext(items) == 0
        await asyncio.sleep(0)
        assert events == [0]
        assert await anext(items) == 1
        assert 2 in events
    assert events[-1] == "closed"
    assert len(events) <= 5


async def test_a_failed_call_frees_its_data_without_the_garbage_collector():
    class Batch:
        pass

    async def fail(batch):
        raise ValueError

    async def call(batch):
        await gather_or_cancel(asyncio.sleep(60), fail(batch))

    gc.disable()
    try:
        held = weakref.ref(batch := Batch())
        with suppress(ValueError):
            await call(batch)
        del batch
        await asyncio.sleep(0)
        assert held() is None
    finally:
        gc.enable()
