"""What is left of an erased annotation: in messages, in Redis, in SQLite and in the journal."""

import time
from contextlib import aclosing

import redis.asyncio

from annostream.consumers.writer.sweeper import Sweeper
from annostream.streams.amqp.dead_letters import parked_message
from annostream.streams.amqp.journal import Journal, close_segment
from annostream.streams.amqp.parked_queue import ParkedQueue
from annostream.streams.amqp.publisher import Publisher
from annostream.streams.codec.messages import encode
from annostream.streams.model.arrivals import Reason
from annostream.streams.model.changes import STAMP_HEADER, Stamp
from annostream.streams.model.tombstones import Retraction, Tombstone
from annostream.streams.proto.annotation_pb2 import AnnotationMessage
from annostream.streams.stores.owed import Kind, OwedMessage, OwedMessages
from annostream.streams.stores.sweeps import Step, Sweeps
from annostream.streams.stores.tables import own_tables
from tests.consumers.cache.support import start_node
from tests.consumers.writer.support import writing
from tests.support.region import AUTHS
from tests.support.retracting import (
    SENT,
    Tables,
    body_of,
    keys,
    made,
    publish,
    restore_of,
    update_of,
)
from tests.support.waiting import eventually

WORD = b"planted"
PLANTED, OTHER, LAST = made(1, "planted"), made(2), made(3)


def erasure_of(own, ago=0):
    when = int(1000 * (time.time() - ago))
    return Tombstone.of(own).retracted(Retraction("r1", "operator", when, "asked"), erase=True)


def publisher_of(region):
    publisher = Publisher(region.settings.broker, waits=False)
    region._closing.push_async_callback(publisher.close)
    return publisher


async def park(region, *bodies, reason=Reason.CRASH, detail="It crashed."):
    broker = region.settings.broker
    messages = [parked_message(broker, body, reason, detail, "east") for body in bodies]
    await publisher_of(region).publish(messages)


async def parked_in(region):
    return [one async for one in region.api.parked.read()]


async def erased_and_noted(region, tombstone):
    """As a writer leaves it that crashes just after its acknowledgement."""
    outcome = await Tables(region.store, region.settings).apply(tombstone)
    await Sweeper(region.settings, region.store, publisher_of(region)).note(outcome)


async def test_after_an_erasure_a_planted_word_is_in_no_read_export_message_cell_or_key(region):
    rival = made(1, "planted too")
    await region.put_through([PLANTED, update_of(PLANTED, note="planted"), OTHER])
    await region.put_through([rival])
    await park(region, encode(SENT, [OTHER, PLANTED, LAST]), b"not protobuf")
    node = await start_node(region)
    assert WORD in (await node.get("/UUID/doc-1")).body

    async def in_redis():
        async with redis.asyncio.from_url(region.values["redis"]["url"]) as client:
            pattern = f"{region.settings.redis.prefix}:*"
            names = [name async for name in client.scan_iter(pattern, 10_000, "hash")]
            return WORD in repr([(name, await client.hgetall(name)) for name in names]).encode()

    async def is_cleared():
        return not await in_redis() and len(await parked_in(region)) == 2

    assert await in_redis()
    async with writing(region):
        await publish(region, erasure_of(PLANTED))
        await eventually(is_cleared, 30)
    rest, undecodable = sorted(await parked_in(region), key=lambda one: one.message is None)
    assert keys(rest.message.annotations) == keys([OTHER, LAST])
    assert (rest.reason, rest.origin, undecodable.body) == ("crash", "east", b"not protobuf")
    assert WORD.decode() not in repr([(m.body, m.headers) for m in await region.parked()])
    assert (await node.get("/UUID/doc-1")).status == 404
    for source in ("store", "journal"):
        assert await region.api.export(region.folder / "all.jsonl", source=source) == 1
        assert WORD not in (region.folder / "all.jsonl").read_bytes()
    for table in {*own_tables(region.settings.tables), region.settings.tables.changes}:
        assert WORD.decode() not in repr(await region.cells(table))
    assert b"doc-1" not in {c.row for c in await region.cells(region.settings.tables.documents)}


async def test_a_peer_clears_its_own_copies(mesh):
    await mesh.add("ab")
    await mesh.join(["ab"])
    await park(mesh["b"], encode(SENT, [PLANTED, LAST]))

    async def is_cleared():
        return not any(WORD in one.body for one in await parked_in(mesh["b"]))

    async with mesh.running():
        await mesh["a"].api.publish([PLANTED, OTHER])
        await mesh.until_holding(2)
        await publish(mesh["a"], erasure_of(PLANTED))
        await eventually(is_cleared, 30)
    assert [keys(one.message.annotations) for one in await parked_in(mesh["b"])] == [keys([LAST])]
    for site in mesh.sites.values():
        for source in ("store", "journal"):
            assert await site.api.export(site.folder / "all.jsonl", source=source) == 1
        for table in {*own_tables(site.settings.tables), site.settings.tables.changes}:
            assert WORD.decode() not in repr(await site.cells(table))


async def test_the_next_writer_clears_the_file_and_keeps_a_correction_without_its_quote(
    lite_region,
):
    region, correction = lite_region, made(1, "corrected")
    # An open connection keeps the log, and the word in it, also where SQLite has `secure_delete`.
    assert await region.store.has_table(region.settings.tables.annotations)
    await region.put_through([PLANTED, *(made(number) for number in range(2, 200))])
    await region.put_through([correction])
    assert "planted" in (await parked_in(region))[0].detail
    await park(region, body_of(restore_of(PLANTED)), encode(SENT, [update_of(OTHER, 2)]))

    def in_files():
        return any(WORD in file.read_bytes() for file in region.folder.glob("*.sqlite-wal"))

    await erased_and_noted(region, erasure_of(PLANTED, ago=600))
    # With its identity free, the correction would be stored.
    await Tables(region.store, region.settings).add(made(1, "another"))
    assert in_files()
    async with ParkedQueue(region.settings.broker), writing(region):
        # It stores while its sweep waits for the parked queue.
        await region.api.publish([made(200)])
        await eventually(lambda: region.api.get("doc-200"))
    await region.drain()
    assert not in_files()
    parked = await parked_in(region)
    assert len(parked) == 3
    assert WORD.decode() not in repr([(one.body, one.detail) for one in parked])
    assert [keys(p.message.annotations) for p in parked if p.reason == "conflict"] == [
        keys([correction])
    ]
    assert len(await region.stored()) == 200
    # Last, since closing the file drops this process's locks on it.
    assert WORD not in region.settings.store.path.read_bytes()


async def test_owed_messages_keep_their_other_annotations_and_those_their_numbers(lite_region):
    region, ahead = lite_region, [0]
    owed, body = OwedMessages(region.store, region.settings.tables), [OTHER, PLANTED, LAST]
    stamp = Stamp("0123456789abcdef", 10, 3, 1)
    await owed.add(
        [
            OwedMessage(Kind.ANNOUNCEMENT, b"PUBLIC", stamp.headers(), encode(SENT, body)),
            OwedMessage(Kind.PARKED, b"PUBLIC", {}, encode(SENT, [PLANTED])),
        ]
    )
    await erased_and_noted(region, erasure_of(PLANTED))
    clock = lambda: time.time() + ahead[0]  # noqa: E731
    sweeper = Sweeper(region.settings, region.store, publisher_of(region), clock)
    await sweeper.sweep()
    left = [e.message for kind in Kind async for some in owed.entries(kind, AUTHS) for e in some]
    assert {
        Stamp.parse(own.headers[STAMP_HEADER]): keys(
            AnnotationMessage.FromString(own.body).annotations
        )
        for own in left
    } == {stamp.part(0, 1): keys([OTHER]), stamp.part(2, 1): keys([LAST])}

    await park(region, encode(SENT, [PLANTED]))
    ahead[0] = 61
    await sweeper.sweep()
    assert await parked_in(region) == []
    due = await Sweeps(region.store, region.settings.tables).read()
    assert [step for step in Step if due[step]] == [Step.PADDED]


async def test_the_journal_of_a_quiet_region_drops_what_was_erased(make_region):
    region = await make_region(broker={"journal_max_age": 1, "journal_max_bytes": 10_000_000})
    broker, publisher = region.settings.broker, publisher_of(region)
    journal = Journal(broker)

    async def bodies():
        async with aclosing(journal.read(0, await journal.end())) as messages:
            return b"".join([message.body async for message in messages])

    await region.put_through([PLANTED])
    assert WORD in await bodies()
    await publish(region, erasure_of(PLANTED))
    sweeps = Sweeps(region.store, region.settings.tables)

    async def is_padded():
        return (await sweeps.read())[Step.PADDED]

    async def is_dropped():
        # In place of the broker's hourly check, which it also makes when a segment is closed.
        await close_segment(publisher, broker)
        return WORD not in await bodies()

    async with writing(region):
        await eventually(is_padded)
    assert await journal.end() > broker.journal_segment_bytes // 65536
    await eventually(is_dropped)
