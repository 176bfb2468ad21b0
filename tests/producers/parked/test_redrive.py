"""Parked messages go back to the writer, as they are or as updates, and none is lost on the way."""

import asyncio

import pytest

import annostream
from annostream import ParkedFilter
from annostream.streams.amqp import parked_queue
from annostream.streams.model.record import prepare
from tests.streams.amqp.support import numbered, park, reasons_parked, still_parked
from tests.support.annotations import body, documents_of, sample, values_of
from tests.support.proxy import Proxy
from tests.support.waiting import eventually

CLEARED = {"authorizations": ["PUBLIC", "PRIVATE", "SECRET"]}


async def test_a_redrive_reaches_the_writer_alone_and_keeps_where_a_message_began(lite_region):
    await lite_region.send(body(sample(1, visibility="SECRET")), b"\xff")
    federated = {"x-received-from": [{"cluster-name": "far"}]}
    await lite_region.send(body(sample(2, visibility="SECRET")), headers=federated)
    await lite_region.drain()
    others = await lite_region.tap(lite_region.settings.broker.exchange)

    summary = await lite_region.api.parked.redrive(ParkedFilter(reasons="Not_Cleared"))

    assert (summary.parked, summary.removed, summary.left) == (2, 2, 1)
    assert (await lite_region.drain(store=CLEARED)).stored == 2
    assert await reasons_parked(lite_region) == {"undecodable": 1}
    assert await lite_region.take(others) == []
    journal = await lite_region.journal(documents=2)
    origins = {m.annotations[0].documentId: m.parameters["region.id"] for m in journal}
    assert origins == {"doc-1": "local", "doc-2": "unknown"}


async def test_a_redrive_ends_while_the_writer_parks_the_same_messages_again(
    lite_region, monkeypatch
):
    monkeypatch.setattr(parked_queue, "PAGE_MESSAGES", 10)
    await park(lite_region, *(b"\xff%d" % number for number in range(200)))
    stop = asyncio.Event()
    writer = asyncio.create_task(lite_region.api.run_writer(stop=stop))

    async def all_are_back():
        return await lite_region.depth(lite_region.settings.broker.parked) == 200

    try:
        summary = await lite_region.api.parked.redrive()
        await eventually(all_are_back)
    finally:
        stop.set()
        written = await writer
    assert summary.removed == written.invalid == 200
    assert await reasons_parked(lite_region) == {"undecodable": 200}


async def test_a_redrive_that_is_killed_loses_nothing(lite_region):
    bodies = numbered(600)
    await park(lite_region, *bodies)

    async with Proxy(lite_region.values["broker"]["url"]) as proxy:
        config = lite_region.config_with(broker={"url": proxy.url})
        # Its confirms are held up, so that the kill comes while copies are under way.
        proxy.replies_until = 20_000
        redrive = await lite_region.start("parked", "redrive", config=config)
        await eventually(lambda: proxy.forwarded > proxy.replies_until)
        await eventually(lambda: lite_region.depth(lite_region.settings.broker.queue))
        assert (await redrive.kill()).status == -9
    await eventually(lambda: lite_region.depth(lite_region.settings.broker.parked))
    rest = await lite_region.api.parked.redrive()

    assert rest.removed > 0
    assert (await lite_region.drain()).stored == len(bodies)
    assert await still_parked(lite_region) == []


async def test_what_the_writers_queue_does_not_take_stays_parked(make_region):
    region = await make_region(init=False)
    async with region.channel() as channel:
        full = {"x-max-length": 0, "x-overflow": "reject-publish"}
        await channel.declare_queue(region.settings.broker.queue, durable=True, arguments=full)
    await region.api.init()
    await park(region, *numbered(5))

    with pytest.raises(annostream.Unavailable, match="safe to run this again"):
        await region.api.parked.redrive()

    assert len(await still_parked(region)) == 5


async def test_a_conflict_becomes_one_update_of_the_first_which_stays(make_region):
    region = await make_region()
    first, second = sample(1, values=["cat"]), sample(1, values=["dog"])
    tags = {"region.id": "east", "region.path": "east", "id.type": "UUID"}
    await region.send(body(first), *[body(second, parameters=tags)] * 2, b"\xff")
    await region.drain()

    done = await region.api.parked.redrive(as_update=True)
    written = await region.drain()

    assert (done.parked, done.removed, done.left) == (2, 2, 1)
    assert (written.stored, written.conflicts) == (1, 0)
    assert sorted(map(values_of, await region.api.get("doc-1"))) == [["cat"], ["dog"]]
    [update] = await region.api.get("doc-1", id_type="UUID", latest=True)
    assert values_of(update) == ["dog"]
    assert update.metadata["updates"] == prepare(first).identity.annotation_id
    assert update.metadata["revision"] == prepare(second).digest.hex()


async def test_a_replayed_conflict_updates_its_legacy_id_as_a_new_local_annotation(lite_region):
    versions = [sample(1, values=[value]) for value in ("cat", "dog")]
    for version in versions:
        version.annotationId = "0LEGACY0"
    tags = {"replay": "true", "region.id": "east", "region.path": "east"}
    await lite_region.send(*(body(version, parameters=tags) for version in versions))
    await lite_region.drain()

    await lite_region.api.parked.redrive(as_update=True)
    await lite_region.drain()

    [update] = await lite_region.api.get("doc-1", latest=True)
    assert (values_of(update), update.metadata["updates"]) == (["dog"], "0LEGACY0")
    [announced] = await lite_region.journal(documents=1)
    assert dict(announced.parameters) == {"region.id": "local", "region.path": "local"}


async def test_what_cannot_become_an_update_stays_parked_and_holds_up_nothing(lite_region):
    bodies = b"\xff", body(sample(1, visibility="A&")), body(sample(2))
    await park(lite_region, *bodies, reason="conflict")
    refusals = []

    summary = await lite_region.api.parked.redrive(as_update=True, on_refusal=refusals.append)

    assert (summary.parked, summary.removed, summary.left, len(refusals)) == (3, 1, 2, 2)
    await lite_region.drain()
    assert documents_of(await lite_region.stored()) == ["doc-2"]
    with pytest.raises(annostream.BadInput, match="Only a conflict"):
        await lite_region.api.parked.redrive(ParkedFilter(reasons=["invalid"]), as_update=True)


@pytest.mark.parametrize("tags", [{"replay": "true"}, {}])
async def test_an_update_refers_to_its_legacy_source_by_the_new_hash(lite_region, tags):
    legacy = sample(1)
    legacy.analyticSourceHash = legacy.source.analyticSourceHash = "0LEGACY0"
    await park(lite_region, body(legacy, parameters=tags), reason="conflict")

    await lite_region.api.parked.redrive(as_update=True)
    await lite_region.drain()

    [update] = await lite_region.stored()
    assert update.source == prepare(sample(1)).annotation.source
    assert update.analyticSourceHash == update.source.analyticSourceHash
