"""Batches are stored side by side, and the result is that of one after the other."""

import asyncio

import pytest

from annostream.streams.codec.messages import encode
from annostream.streams.stores.retracting_writer import RetractingWriter
from tests.consumers.writer.support import until_stored, until_waiting, writing
from tests.support.annotations import body, documents_of, sample, samples
from tests.support.retracting import SENT, keys, made, update_of
from tests.support.waiting import eventually

ONE_EACH = {"batch_annotations": 1, "drain_timeout": 0.01}


@pytest.fixture
def first_may_go(monkeypatch):
    """The batch with the first sample is not stored until this is set."""
    event, add = asyncio.Event(), RetractingWriter.add

    async def slow_at_first(writer, arrivals):
        if any(arrival.record.document_id == "doc-0" for arrival in arrivals):
            await event.wait()
        return await add(writer, arrivals)

    monkeypatch.setattr(RetractingWriter, "add", slow_at_first)
    return event


async def test_later_batches_are_stored_meanwhile_and_announced_in_order(lite_region, first_may_go):
    given = samples(3)
    tap = await lite_region.tap(lite_region.settings.broker.invalidation_exchange)
    await lite_region.send(*map(body, given))
    async with writing(lite_region, writer=ONE_EACH):
        await until_stored(lite_region, given[1:])
        first_may_go.set()
        await eventually(lambda: has(lite_region, tap, 3))
    announced = [document.document_id for document in await lite_region.invalidated(tap)]
    assert announced == documents_of(given)


async def test_a_batch_is_not_acknowledged_ahead_of_an_earlier_one(lite_region, first_may_go):
    given = samples(3)
    await lite_region.send(*map(body, given))
    async with writing(lite_region, writer=ONE_EACH):
        await until_stored(lite_region, given[1:])
    await until_waiting(lite_region, 3)
    first_may_go.set()

    summary = await lite_region.drain()

    assert (summary.stored, summary.duplicates) == (1, 2)


async def test_of_two_with_one_identity_the_first_in_the_queue_is_stored(lite_region, first_may_go):
    first, rival, other = sample(0), sample(0), sample(1)
    rival.documentId = "another name"
    await lite_region.send(body(first), body(rival), body(other))
    async with writing(lite_region, writer=ONE_EACH):
        await until_stored(lite_region, [other])
        first_may_go.set()
        await eventually(lambda: has(lite_region, lite_region.settings.broker.parked, 1))
    assert documents_of(await lite_region.stored()) == documents_of([first, other])


async def test_a_duplicate_holds_up_only_itself_and_what_may_depend_on_it(
    lite_region, first_may_go
):
    first, second, other = made(0), made(1), made(2)
    update = update_of(second)
    tap = await lite_region.tap(lite_region.settings.broker.invalidation_exchange)
    await lite_region.send(encode(SENT, [first, second]), encode(SENT, [second, update, other]))
    async with writing(lite_region, writer=ONE_EACH):
        await until_stored(lite_region, [other])
        assert keys(await lite_region.stored()) == keys([other])
        first_may_go.set()
        await eventually(lambda: has(lite_region, tap, 2))
    assert keys(await lite_region.stored()) == keys([first, second, update, other])


async def has(region, queue, count):
    return await region.depth(queue) == count
