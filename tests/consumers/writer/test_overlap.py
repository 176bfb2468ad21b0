"""Batches are stored side by side, except for the arrivals that earlier batches can affect."""

import asyncio

import pytest

from annostream.streams.codec.messages import decode_message, encode
from annostream.streams.model.envelope import CORRECTS
from annostream.streams.stores.retracting_writer import RetractingWriter
from tests.consumers.writer.support import until_stored, until_waiting, writing
from tests.ledger.book import hashed
from tests.support.annotations import (
    annotation,
    body,
    documents_of,
    referring,
    sample,
    samples,
    source,
)
from tests.support.retracting import SENT, Tables, keys, made, output_of, retraction_of, update_of
from tests.support.waiting import eventually

DRAINING = {"batch_annotations": 1}
ONE_EACH = DRAINING | {"drain_timeout": 0.01}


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


async def test_a_rival_takes_its_own_id_from_a_source_that_an_earlier_batch_brings(
    lite_region, first_may_go
):
    second_model = source(model="second")
    bringer, rival = (hashed(annotation(n, source=second_model)) for n in (1, 2))
    await lite_region.put_through([annotation(2)])
    later = encode(SENT, [referring(rival), made(3)])
    await lite_region.send(encode(SENT, [made(0), bringer]), later)
    async with writing(lite_region, writer=DRAINING):
        await eventually(lambda: lite_region.api.get("doc-3"))
        first_may_go.set()
    own_ids = [own.metadata.get("analytic") for own in await lite_region.api.get("doc-2")]
    assert sorted(own_ids, key=bool) == [None, bringer.source.analyticHash]


async def test_a_conflict_that_an_earlier_batch_settles_is_not_parked(lite_region, first_may_go):
    await lite_region.put_through([made(1)])
    await lite_region.put_through([made(1, "lake")])
    await lite_region.api.parked.redrive(as_update=True)
    [redriven] = await lite_region.take(lite_region.settings.broker.queue)
    settlement = decode_message(redriven.body).annotations
    later = encode(SENT, [made(1, "lake"), made(2)])
    await lite_region.send(encode(SENT, [made(0), *settlement]), later)
    parked = await lite_region.tap(lite_region.settings.broker.dead_letter_exchange)
    async with writing(lite_region, writer=DRAINING) as writer:
        await eventually(lambda: lite_region.api.get("doc-2"))
        first_may_go.set()
    assert (writer.summary.duplicates, await lite_region.depth(parked)) == (1, 0)


async def test_what_is_derived_from_an_orphan_in_an_earlier_batch_is_not_announced(
    lite_region, first_may_go
):
    await Tables(lite_region.store, lite_region.settings).apply(retraction_of(made(1), erase=True))
    child = output_of(made(1), 2)
    batches = [made(0)], [child], [output_of(child, 3), made(4)]
    await lite_region.send(*(encode(SENT, own) for own in batches))
    async with writing(lite_region, writer=DRAINING) as writer:
        await eventually(lambda: lite_region.api.get("doc-4"))
        first_may_go.set()
    assert (writer.summary.stored, writer.summary.retracted) == (2, 2)


@pytest.mark.parametrize("is_one_batch", [False, True])
@pytest.mark.parametrize("erase", [False, True])
async def test_an_update_of_a_correction_does_not_go_with_the_version_that_it_overtook(
    lite_region, is_one_batch, erase
):
    wrong, correction, other = made(1), made(1, "lake"), made(2)
    await lite_region.put_through([wrong])
    sent = [correction, update_of(correction), other]
    tagged = SENT.with_parameters({CORRECTS: "1"})
    apart = encode(tagged, sent[:1]), encode(SENT, sent[1:])
    await lite_region.send(*([encode(tagged, sent)] if is_one_batch else apart))
    async with writing(lite_region, writer=DRAINING):
        await eventually(lambda: lite_region.api.get("doc-2"))
        await Tables(lite_region.store, lite_region.settings).apply(
            retraction_of(wrong, erase=erase)
        )
    assert keys(await lite_region.stored()) == keys(sent)


async def has(region, queue, count):
    return await region.depth(queue) == count
