"""`sync` between regions of which one has missed a retraction, a restore or an erasure."""

import asyncio

import pytest

from annostream.streams.codec.messages import decode_message
from annostream.streams.model.envelope import TARGET_CORRECTS
from annostream.streams.stores.retracting_writer import RetractingWriter
from tests.consumers.writer.support import writing
from tests.producers.sync.test_sync import QUEUES, until_equal
from tests.support.annotations import METADATA
from tests.support.region import restricted_url
from tests.support.retracting import (
    Tables,
    keys,
    listed,
    made,
    restore_of,
    retraction_of,
    update_before,
)
from tests.support.waiting import eventually

GONE, ERASED, BACK, WRONG = map(made, range(1, 5))
CORRECTED, SECRET = made(4, "stream"), made(5, metadata=METADATA | {"visibility": "PRIVATE"})


async def test_it_brings_up_to_date_the_region_that_missed_the_events(mesh):
    await mesh.add("ab")
    await mesh.join(["ab", "ba"], QUEUES, authorizations=["PUBLIC"])
    a, b = mesh["a"], mesh["b"]
    for site in (a, b):
        await site.put_through([GONE, ERASED, BACK, WRONG, SECRET])
        await Tables(site.store, site.settings).apply(retraction_of(BACK))
    missed = [*map(retraction_of, (GONE, WRONG, SECRET)), retraction_of(ERASED, erase=True)]
    await Tables(a.store, a.settings).apply(*missed, restore_of(BACK))
    await a.put_through([CORRECTED])

    async with mesh.running(links=False):
        notices = []
        stale = await b.api.sync("a", on_notice=notices.append)
        assert (stale.retracted, stale.missing, stale.different, stale.sent) == (3, 0, 0, 0)
        assert any("run `annostream sync b` in a" in text for text in notices)
        dry = await a.api.sync("b", dry_run=True)
        assert (dry.tombstones_missing, dry.tombstones_sent, dry.is_equal) == (4, 0, False)
        assert (await a.api.sync("b")).tombstones_sent == 4
        await until_equal(a, "b")
        assert (await until_equal(b, "a")).retracted == 0
    assert keys(await b.stored()) == keys([BACK, CORRECTED, SECRET])
    assert {own.visibility for own in await listed(b)} == {b"PUBLIC"}
    assert mesh.totals["conflicts"] == 0


async def test_a_peer_that_refuses_tombstones_still_gets_the_annotations(mesh, rabbitmq):
    await mesh.add("ab")
    url = restricted_url(rabbitmq, mesh["b"], write=r"^annotation(\.sync)?$")
    await mesh.join(["ab"], QUEUES, url=url)
    a, notices = mesh["a"], []
    await a.put_through([BACK])
    await Tables(a.store, a.settings).apply(retraction_of(GONE))
    async with mesh.running(links=False):
        found = await a.api.sync("b", on_notice=notices.append)
    assert (found.sent, found.tombstones_missing, found.tombstones_sent) == (1, 1, 0)
    assert any("refuses tombstones" in text for text in notices)


async def test_an_update_of_a_correction_is_sent_after_it_if_the_original_was_erased(
    mesh, monkeypatch
):
    await mesh.add("ab")
    await mesh.join(["ab"], QUEUES, per_message=1)
    a, b, update = mesh["a"], mesh["b"], update_before(CORRECTED)
    await Tables(a.store, a.settings).apply(retraction_of(WRONG, erase=True))
    await a.put_through([CORRECTED, update])
    # The peer is slow to apply the erasure, and so reports both as missing.
    monkeypatch.setattr(RetractingWriter, "apply", lambda *_: asyncio.Event().wait())
    tap = await b.tap(b.settings.broker.exchange)
    async with writing(b, writer={"drain_timeout": 0.01}):
        assert (await a.api.sync("b", all=True)).sent == 2
    sent = [decode_message(own.body) for own in await b.take(tap)]
    assert [(m.annotations[0].annotationId, TARGET_CORRECTS in m.parameters) for m in sent] == [
        (CORRECTED.annotationId, False),
        (update.annotationId, True),
    ]


@pytest.mark.parametrize("erase", [False, True])
async def test_one_sync_restores_a_correction_and_its_update(mesh, erase):
    await mesh.add("ab")
    await mesh.join(["ab"], QUEUES, per_message=1)
    a, b, update = mesh["a"], mesh["b"], update_before(CORRECTED)
    for site in (a, b):
        await Tables(site.store, site.settings).apply(retraction_of(WRONG, erase=erase))
    await a.put_through([CORRECTED, update])

    async def both_are_stored():
        return keys(await b.stored()) == keys([CORRECTED, update])

    async with writing(b):
        found = await a.api.sync("b", all=True)
        assert (found.missing, found.retracted) == (2, 0)
        await eventually(both_are_stored)
