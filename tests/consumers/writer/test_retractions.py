"""Tombstones through the broker: what a writer applies, announces, parks and refuses."""

import asyncio
import itertools
import math
from datetime import UTC, datetime, timedelta
from unittest.mock import AsyncMock

import pytest

from annostream.consumers.writer import retractions
from annostream.consumers.writer.poison import CRASHES_BEFORE_PARKING
from annostream.consumers.writer.settled_copies import store_overtaken
from annostream.streams.accumulo import Permission
from annostream.streams.amqp.consumer import AmqpConsumer
from annostream.streams.amqp.publisher import Outgoing, Publisher
from annostream.streams.amqp.retractions import publish_tombstones, unaware_writers
from annostream.streams.codec.messages import encode
from annostream.streams.codec.retractions import decode_tombstones
from annostream.streams.errors import Misconfigured
from annostream.streams.model.changes import STAMP_HEADER, Stamp
from annostream.streams.model.copies import replacement_by
from annostream.streams.model.envelope import RETRACTION, TARGET_CORRECTS, Envelope
from annostream.streams.model.record import prepare
from annostream.streams.model.tombstones import Retraction, Tombstone
from annostream.streams.proto.annotation_pb2 import AnnotationMessage
from annostream.streams.stores.change_log import ChangeLog
from annostream.streams.stores.retracting_writer import RetractingWriter
from annostream.streams.stores.tables import own_tables
from tests.consumers.writer.support import writing
from tests.support.region import AUTHS
from tests.support.retracting import (
    SENT,
    Tables,
    body_of,
    keys,
    listed,
    made,
    restore_of,
    retraction_of,
    update_of,
)
from tests.support.waiting import eventually

ONE, OTHER = made(1), made(2, "planted")


@pytest.fixture
async def publisher(lite_region):
    own = Publisher(lite_region.settings.broker)
    yield own
    await own.close()


async def until_shown(region, *annotations):
    async def they_are():
        return keys(await region.stored()) == keys(annotations)

    await eventually(they_are)


async def test_a_retraction_a_restore_and_an_erasure_are_applied_logged_and_announced(
    lite_region, publisher
):
    region, broker, update = lite_region, lite_region.settings.broker, update_of(ONE)
    await region.put_through([ONE, update, OTHER])
    stored, events = (
        await region.tap(broker.stored_exchange),
        await region.tap(broker.invalidation_exchange),
    )
    async with writing(region) as writer:
        assert await unaware_writers(broker) == 0
        both = [retraction_of(ONE), retraction_of(OTHER, erase=True)]
        await publish_tombstones(publisher, broker, SENT, both)
        await until_shown(region)
        await publish_tombstones(publisher, broker, SENT, [restore_of(ONE)])
        await until_shown(region, ONE, update)
    assert {document.document_id for document in await region.invalidated(events)} == {
        "doc-1",
        "doc-2",
    }
    assert (writer.summary.tombstones, writer.summary.stored) == (5, 2)

    announced, numbers = [], []
    for message in await region.take(stored):
        assert not AnnotationMessage.FromString(message.body).annotations
        envelope, tombstones = decode_tombstones(message.body)
        assert envelope.path == (region.settings.region,)
        announced += [(own.is_retracted, bool(own.content)) for own in tombstones]
        numbers += Stamp.parse(message.headers[STAMP_HEADER]).numbers
    assert announced == [(True, False)] * 3 + [(False, True)] * 2
    log = ChangeLog(region.store, region.settings.tables.changes).scan(AUTHS)
    entries = [e async for some in log for e in some if e.change.kind == "retraction"]
    assert numbers == [number for entry in entries for number in entry.numbers] == [*range(5)]

    # It still has its mark in Redis.
    summary = await region.put_through([OTHER])
    assert (summary.retracted, summary.stored, summary.duplicates) == (1, 0, 0)
    assert await region.parked() == []


async def test_only_the_retraction_queue_deletes_and_what_it_cannot_take_is_parked(
    lite_region, publisher
):
    region, broker = lite_region, lite_region.settings.broker
    secret = made(3, metadata={"visibility": "SECRET"})
    cleared = {"store": {"authorizations": [*AUTHS, "SECRET"]}}
    await region.send(encode(Envelope.of("test", {RETRACTION: "1"}), [ONE, secret]))
    await region.drain(**cleared)
    [journalled] = await region.journal(1)
    assert RETRACTION not in journalled.parameters

    await region.send(body_of(retraction_of(ONE)))
    bodies = [b"\xff", encode(SENT, [OTHER]), body_of(retraction_of(secret))]
    await publisher.publish(Outgoing(broker.retractions, "any", body) for body in bodies)
    async with writing(region) as writer:
        await eventually(lambda: _has_parked(region, 4))
    assert (writer.summary.invalid, writer.summary.not_cleared) == (3, 1)

    assert (await region.run("parked", "redrive")).status == 0
    async with writing(region, **cleared) as writer:
        await eventually(lambda: _has_parked(region, 3))
    assert writer.summary.tombstones == 1
    assert keys(await region.stored()) == keys([ONE])


async def test_a_correction_that_overtook_its_retraction_is_stored_and_an_older_conflict_is_not(
    lite_region, publisher
):
    region, correction = lite_region, made(1, "stream")
    await region.put_through([ONE, OTHER, made(2, "rival")])
    why = Retraction.new("operator", "a bad run")
    await region.put_through([correction])
    assert await _has_parked(region, 2)
    late = [Tombstone.of(own).retracted(why) for own in (ONE, OTHER)]
    await publish_tombstones(publisher, region.settings.broker, SENT, late)
    async with writing(region):
        await until_shown(region, correction)
        await eventually(lambda: _has_parked(region, 1))
    assert keys(await region.stored()) == keys([correction])


async def test_marked_updates_wait_neither_for_each_other_nor_once_they_are_retracted(
    lite_region, monkeypatch
):
    monkeypatch.setattr(retractions, "_LONGEST_WAIT_SECONDS", math.inf)
    tables, correction = Tables(lite_region.store, lite_region.settings), made(1, "stream")
    old = update_of(ONE)
    await tables.add(ONE, old, OTHER, gone := update_of(OTHER, 2))
    await tables.apply(*(retraction_of(own, erase=True) for own in (ONE, OTHER)))
    again = made(1, "amended again", {"updates": ONE.annotationId})
    chain = [update_of(again), again, correction]
    assert again.annotationId == old.annotationId
    await lite_region.send(encode(SENT.with_parameters({TARGET_CORRECTS: "1"}), [gone, *chain]))
    async with writing(lite_region, writer={"drain_timeout": 1}):
        await until_shown(lite_region, *chain)
    assert await lite_region.depth(lite_region.settings.broker.queue) == 0


async def test_a_batch_waits_only_once_for_corrections_that_do_not_come(lite_region, monkeypatch):
    waits = []
    monkeypatch.setattr(retractions, "_pauses", lambda: (waits.append(1) or 0.01 for _ in "123"))
    chain = list(itertools.accumulate(range(3), lambda own, _: update_of(own), initial=ONE))
    tables = Tables(lite_region.store, lite_region.settings)
    await tables.add(*chain)
    await tables.apply(retraction_of(ONE, erase=True))
    again = [made(1, "again", {"updates": own.annotationId}) for own in chain[:-1]]
    await lite_region.send(encode(SENT.with_parameters({TARGET_CORRECTS: "1"}), again))
    assert (await lite_region.drain()).retracted == 3
    # One of them is taken for the look at the tombstones.
    assert len(waits) == 4


async def test_a_conflict_stays_parked_if_what_it_met_was_reclassified_or_only_lost_its_parent(
    lite_region,
):
    region, update = lite_region, update_of(ONE)
    rivals = [made(1, "rival", {"updates": ONE.annotationId}), made(2, "rival")]
    await region.put_through([ONE, update, OTHER])
    why = Retraction.new("operator", "names a witness")
    await region.put_through(rivals)
    assert await _has_parked(region, 2)
    copy = replacement_by([prepare(made(2, "planted", {"visibility": "PRIVATE"}))])
    replaced = Tombstone.of(OTHER).retracted(why).replaced_by(copy)
    await Tables(region.store, region.settings).apply(retraction_of(ONE), replaced)
    store_again = AsyncMock()
    assert await store_overtaken(region.settings, region.store, store_again) == 0
    store_again.assert_not_called()


async def test_a_tombstone_that_keeps_crashing_writers_is_parked_alone(
    lite_region, publisher, monkeypatch
):
    region, apply = lite_region, RetractingWriter.apply
    await region.put_through([ONE, OTHER])

    async def deadly(self, events):
        if any(event.tombstone.document_id == ONE.documentId for event in events):
            raise ZeroDivisionError
        return await apply(self, events)

    monkeypatch.setattr(RetractingWriter, "apply", deadly)
    for own in (ONE, OTHER):
        await publish_tombstones(publisher, region.settings.broker, SENT, [retraction_of(own)])
    for _ in range(2 + CRASHES_BEFORE_PARKING):
        with pytest.raises(ZeroDivisionError):
            await region.drain()
    await region.drain()
    assert keys(await region.stored()) == keys([ONE])
    [parked] = await region.parked()
    assert parked.headers["annostream-reason"] == "crash"
    assert parked.headers["annostream-retraction"]


async def _has_parked(region, count):
    return await region.depth(region.settings.broker.parked) == count


async def test_a_writer_that_cannot_read_tombstones_is_noticed_and_stops_for_a_retraction(region):
    broker, users = region.settings.broker, region.store.client.users
    login = {"user": f"blind_{region.vhost}".replace("-", "_"), "password": "secret"}
    await users.create(*login.values())
    for table in own_tables(region.settings.tables):
        await users.grant(login["user"], table, Permission.WRITE)
    blind = {"store": login, "writer": {"blind_writes": True}}
    async with writing(region, **blind):
        assert await unaware_writers(broker) == 1
    await publish_tombstones(region._publisher, broker, SENT, [retraction_of(ONE)])
    with pytest.raises(Misconfigured, match="would store what is retracted"):
        await region.drain(**blind)


@pytest.fixture
def slow_tombstones(monkeypatch):
    apply = RetractingWriter.apply

    async def slowly(self, events):
        await asyncio.sleep(0.2)
        return await apply(self, events)

    monkeypatch.setattr(RetractingWriter, "apply", slowly)


@pytest.mark.parametrize(
    ("erase", "trouble"),
    [(False, None), *((True, own) for own in (None, "restart", "cut", "clock", "derived"))],
)
async def test_a_correction_and_its_update_wait_for_a_backlog_of_tombstones(
    lite_region, publisher, slow_tombstones, monkeypatch, erase, trouble
):
    region, broker = lite_region, lite_region.settings.broker
    links = {"derivedFrom": "elsewhere"} if trouble == "derived" else {}
    wrong, correction = made(1, "river", links), made(1, "stream", links)
    await region.put_through([wrong])
    backlog = [*map(made, range(2, 5 * retractions.PREFETCH)), wrong]
    bodies = [body_of(retraction_of(own, erase=erase)) for own in backlog]
    at = datetime.now(UTC) + timedelta(hours=trouble == "clock")
    await publisher.publish(Outgoing(broker.retractions, "", body, sent_at=at) for body in bodies)
    acknowledge, cuts = AmqpConsumer.acknowledge, [broker.retraction_queue] * (trouble == "cut")

    async def cut_once(self, last):
        await acknowledge(self, last)
        if self._queue in cuts:
            cuts.clear()
            await self._channel.close()

    monkeypatch.setattr(AmqpConsumer, "acknowledge", cut_once)
    await region.send(encode(SENT, [correction]), encode(SENT, [update_of(correction)]))
    if trouble == "restart":
        async with writing(region, writer={"drain_timeout": 2}):
            await eventually(lambda: listed(region))
    await region.drain()
    assert keys(await region.stored()) == keys([correction, update_of(correction)])


async def test_an_update_in_one_batch_with_a_derived_correction_is_not_erased(lite_region):
    wrong, correction = (made(1, text, {"derivedFrom": "elsewhere"}) for text in ("old", "new"))
    await Tables(lite_region.store, lite_region.settings).apply(retraction_of(wrong, erase=True))
    await lite_region.put_through([update_of(correction), correction])
    assert keys(await lite_region.stored()) == keys([correction, update_of(correction)])


@pytest.mark.parametrize("backlog", [1, 2 * retractions.PREFETCH])
async def test_a_conflict_does_not_wait_for_tombstones_that_are_published_after_it(
    lite_region, publisher, slow_tombstones, backlog
):
    region, broker = lite_region, lite_region.settings.broker
    await region.put_through([ONE])

    async def keep_retracting():
        message = Outgoing(broker.retractions, "", body_of(retraction_of(OTHER)))
        while True:
            if await region.depth(broker.retraction_queue) < backlog:
                await publisher.publish([message] * backlog)
            await asyncio.sleep(0.02)

    async with writing(region):
        retracting = asyncio.create_task(keep_retracting())
        try:
            await eventually(lambda: listed(region))
            await region.send(encode(SENT, [made(1, "rival")]))
            await eventually(lambda: _has_parked(region, 1))
        finally:
            retracting.cancel()
