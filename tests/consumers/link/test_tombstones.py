"""Links carry retractions, restores and erasures, to the peers that may know of them."""

import asyncio
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import pytest
from yarl import URL

import annostream
from annostream.consumers.link import tombstones
from annostream.consumers.link.outbox import Packer
from annostream.consumers.writer import retractions
from annostream.streams.amqp.topology import outbox_of
from annostream.streams.codec.messages import decode_message, encode
from annostream.streams.codec.retractions import decode_tombstones, encode_tombstones
from annostream.streams.model.envelope import TARGET_CORRECTS, Envelope
from annostream.streams.model.tombstones import TombstoneEvent
from annostream.streams.settings.schema import BrokerSettings
from annostream.streams.settings.workers import PeerSettings
from tests.consumers.link.mesh import sent_by_link
from tests.consumers.link.test_catch_up import PRIVATE, QUEUES, pair, position, problems, quick
from tests.consumers.writer.support import writing
from tests.support.annotations import source
from tests.support.region import restricted_url
from tests.support.retracting import (
    Tables,
    keys,
    listed,
    made,
    publish,
    restore_of,
    retraction_of,
    update_of,
)
from tests.support.waiting import eventually

__all__ = ["quick"]
BAD, KEPT, SECRET = made(1), made(2), made(3, metadata=PRIVATE)


def packed(*given, path="a", **peer):
    settings = PeerSettings(url="amqp://localhost", authorizations=["PUBLIC"], **peer)
    envelope = Envelope.of("test", {"region.id": path[0], "region.path": ",".join(path)})
    batch = Packer("a", "b", settings).pack([encode_tombstones(envelope, given)])
    assert not batch.bodies
    return [event.tombstone for event in batch.tombstones]


def test_a_peer_gets_only_the_tombstones_that_it_is_cleared_for():
    own = retraction_of(BAD)
    assert packed(retraction_of(SECRET), replace(own, inherited="secret-retraction")) == [own]
    assert packed(replace(own, generation=0, inherited="secret-retraction")) == []
    assert packed(own, tombstones=False) == []


def test_a_restore_leaves_behind_a_source_that_the_peer_is_not_cleared_for():
    hidden = source(model="secret-model", metadata=PRIVATE)
    own = made(1, source=hidden)
    own.source.CopyFrom(hidden)
    assert b"secret-model" in restore_of(own).content
    [sent] = packed(restore_of(own))
    assert b"secret-model" not in sent.content
    assert sent.annotation.segments[0] == own.segments[0]


async def test_a_repeated_tombstone_is_passed_on_only_if_it_can_reach_further():
    sent = []

    async def publish(messages):
        sent.extend("".join(decode_tombstones(own.body)[0].path) for own in messages)

    broker, publisher = BrokerSettings(url="amqp://localhost"), SimpleNamespace(publish=publish)
    sender = tombstones.TombstoneSender("b", "c", broker, publisher, None)
    for path in ("dab", "dab", "ab", "eab", "eb"):
        envelope = Envelope.of("test", {"region.id": path[0], "region.path": ",".join(path)})
        await sender.send([TombstoneEvent(retraction_of(BAD), envelope)])
    assert sent == ["dab", "ab", "eb"]


def test_a_tombstone_never_goes_back_and_only_a_relay_passes_on_content():
    assert packed(retraction_of(BAD), path="ba") == packed(retraction_of(BAD), path="caca") == []
    assert [own.content for own in packed(restore_of(BAD), path="ca")] == [b""]
    assert [own.annotation for own in packed(restore_of(BAD), path="ca", relay=True)] == [BAD]


async def test_what_began_in_a_hub_is_retracted_and_restored_from_a_spoke(mesh):
    await mesh.add("abc")
    await mesh.join(["ab", "ba", "ac", "ca"], QUEUES)

    async def all_hold(*wanted):
        return all([keys(await mesh[name].stored()) == keys(wanted) for name in "abc"])

    async with mesh.running():
        await mesh["a"].api.publish([BAD, KEPT])
        await eventually(lambda: all_hold(BAD, KEPT))
        await publish(mesh["b"], retraction_of(BAD))
        await eventually(lambda: all_hold(KEPT))
        await publish(mesh["c"], restore_of(BAD), retraction_of(KEPT, erase=True))
        await eventually(lambda: all_hold(BAD))


async def test_an_update_that_only_a_peer_holds_follows_a_reclassification(mesh):
    await mesh.add("ab")
    await mesh.join(["ab"], QUEUES)
    a, b = mesh["a"], mesh["b"]

    async def labels_at_b_are(*wanted):
        return [own.metadata["visibility"] for own in await b.stored()] == list(wanted)

    async with mesh.running():
        await a.api.publish([BAD])
        await b.api.publish([update_of(BAD)])
        await eventually(lambda: labels_at_b_are("PUBLIC", "PUBLIC"))
        for label in ("PRIVATE", "PUBLIC"):
            await a.api.reclassify(
                annostream.Filter(documents="doc-1"), visibility=label, reason="x"
            )
            await eventually(partial(labels_at_b_are, label, label))
    [copy] = await a.stored()
    assert {own.metadata.get("updates") for own in await b.stored()} == {None, copy.annotationId}


async def test_lost_tombstones_are_sent_from_the_store_as_they_stand(mesh):
    a, b = await pair(mesh, link={}, authorizations=["PUBLIC"])
    await a.put_through([BAD, KEPT, SECRET])
    for given in (map(retraction_of, (BAD, KEPT, SECRET)), [restore_of(KEPT)]):
        await publish(a, *given)
        await a.drain()
    await b.put_through([BAD])
    await a.take(outbox_of(a.settings, "b"))
    await sent_by_link(a)
    await b.drain()
    assert keys(await b.stored()) == keys([KEPT])
    assert sorted(own.generation for own in await listed(b)) == [1, 2]


async def test_a_correction_waits_at_the_peer_for_its_retraction(mesh):
    a, b = await pair(mesh, link={})
    await asyncio.gather(a.put_through([BAD]), b.put_through([BAD]))
    await publish(a, retraction_of(BAD))
    await a.drain()
    await a.put_through([corrected := made(1, "stream")])
    await sent_by_link(a)
    assert await b.take(b.settings.broker.retraction_queue)

    async with mesh.running(links=False):
        await eventually(lambda: is_empty(b, b.settings.broker.queue))
        # Only a correction that has been found to conflict shows whether the writer waits.
        await b.api.publish([KEPT])
        await publish(b, retraction_of(BAD))
        await eventually(lambda: holds(b, corrected, KEPT))
    assert mesh.totals["conflicts"] == 0


@pytest.mark.parametrize("erase", [False, True])
async def test_an_update_of_a_correction_waits_at_the_peer_for_other_writers(mesh, erase):
    a, b = await pair(mesh, link={})
    await asyncio.gather(a.put_through([BAD]), b.put_through([BAD]))
    await publish(a, retraction_of(BAD, erase=erase))
    await a.drain()
    await a.put_through([corrected := made(1, "stream")])
    await sent_by_link(a)
    assert await b.take(b.settings.broker.queue)
    await a.put_through([update := update_of(corrected), KEPT])
    await sent_by_link(a)
    assert await b.take(b.settings.broker.retraction_queue)
    other_writer = Tables(b.store, b.settings)

    async with writing(b):
        await eventually(lambda: b.api.get(KEPT.documentId))
        await other_writer.apply(retraction_of(BAD, erase=erase))
        # Time for a writer that waited only for the tombstone to go wrong.
        await asyncio.sleep(0.3)
        await other_writer.add(corrected)
    assert await holds(b, corrected, update, KEPT)


async def test_an_update_outlives_a_gap_that_holds_the_correction_of_an_erased_annotation(
    mesh, monkeypatch
):
    monkeypatch.setattr(retractions, "_LONGEST_WAIT_SECONDS", 0.1)
    a, b = await pair(mesh, link={})
    await Tables(a.store, a.settings).apply(retraction_of(BAD, erase=True))
    await a.put_through([corrected := made(1, "stream")])
    assert await a.take(outbox_of(a.settings, "b"))
    await a.put_through([update := update_of(corrected)])
    async with mesh.running():
        await eventually(lambda: holds(b, corrected, update))
    assert [own.key for own in await listed(b)] == [retraction_of(BAD).key]


def test_an_update_that_went_with_its_target_is_not_sent_as_that_of_a_correction():
    settings = PeerSettings(url="amqp://localhost", authorizations=["PUBLIC"])
    packer, old, new = Packer("a", "b", settings), update_of(BAD), update_of(BAD, note="new")
    batch = packer.pack([encode(Envelope.of("test", {"region.id": "a"}), [new, old])])
    stored = map(retraction_of, (BAD, old))
    bodies = packer.with_corrections_marked(batch, stored).bodies
    sent = [
        (dict(m.parameters).get(TARGET_CORRECTS), *m.annotations)
        for m in map(decode_message, bodies)
    ]
    assert sent == [(None, old), ("1", new)]


async def is_empty(site, queue):
    return not await site.depth(queue)


async def holds(site, *wanted):
    return keys(await site.stored()) == keys(wanted)


async def test_a_refused_tombstone_stays_a_gap_and_holds_up_no_annotation(
    mesh, rabbitmq, monkeypatch
):
    monkeypatch.setattr(tombstones, "_RETRY_SECONDS", 0)
    await mesh.add("ab")
    rights = {"configure": "", "write": "^annotation$", "read": ""}
    url = restricted_url(rabbitmq, mesh["b"], **rights)
    await mesh.join(["ab"], QUEUES, url=url)
    a, b = mesh["a"], mesh["b"]
    await a.put_through([BAD])
    await publish(a, retraction_of(BAD))
    await a.drain()
    await a.put_through([KEPT])

    with pytest.raises(annostream.Misconfigured, match="needs its own deletion"):
        await sent_by_link(a)
    await b.drain()
    assert await holds(b, BAD, KEPT)
    gap, said, found = await problems(a)
    assert gap
    for texts in (said, found):
        assert any("The broker of b refuses tombstones" in text for text in texts)
        assert not any("has lost messages" in text for text in texts)

    path = f"permissions/{b.vhost}/{URL(url).user}"
    rabbitmq.manage("PUT", path, rights | {"write": r"^annotation(\.retraction)?$"})
    assert await sent_by_link(a) == 0
    await b.drain()
    assert await holds(b, KEPT)
    assert not (await position(a)).has_gap


async def test_the_gap_of_a_peer_that_deletes_for_itself_is_closed_by_a_setting(mesh, rabbitmq):
    a, b = await pair(mesh, link={})
    rabbitmq.manage("DELETE", f"exchanges/{b.vhost}/{b.settings.broker.retractions}")
    await publish(a, retraction_of(BAD))
    await a.drain()
    with pytest.raises(annostream.Misconfigured, match=r"peers\.b\.tombstones = false"):
        await sent_by_link(a)
    mesh.change("a", peers={"b": a.values["peers"]["b"] | {"tombstones": False}})
    await sent_by_link(mesh["a"])
    assert not (await position(a)).has_gap
