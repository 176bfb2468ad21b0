"""`retract`, `restore` and `retractions`, against a real broker and a running writer."""

import asyncio
import re
from datetime import UTC, datetime
from functools import partial

import pytest

import annostream
from annostream import BadInput, Filter, Misconfigured, ParkedFilter
from annostream.producers.retract import job, reach
from annostream.streams.amqp import retractions
from annostream.streams.amqp.parked_queue import ParkedQueue
from annostream.streams.cells import by_row
from annostream.streams.codec.messages import encode
from annostream.streams.model.record import prepare
from tests.consumers.writer.support import writing
from tests.consumers.writer.test_sweeper import park
from tests.producers.retract.support import BAD, Told, of_run
from tests.support.region import AUTHS, restricted_url
from tests.support.retracting import SENT, keys, made, output_of, update_of
from tests.support.waiting import TIMEOUT_SECONDS, eventually


async def test_a_run_goes_from_both_tables_and_comes_back_readable_at_once(region):
    ours, theirs, good = of_run("bad", 1, 2), of_run("bad", 3), of_run("good", 1)
    dependents = [update_of(ours[0]), output_of(theirs[0], 4)]
    await region.write_directly(theirs)
    await region.put_through(ours + good + dependents, id_type="UUID")
    async with writing(region):
        done = await region.api.retract(BAD, reason="a bad run", who="ada")
        assert (done.matched, done.pending) == (3, 0)
        assert keys(await region.stored()) == keys(good)
        [record] = await region.api.retractions()
        assert (record.id, record.who, record.why) == (done.retraction, "ada", "a bad run")
        assert (record.retracted, record.restored) == (3, 0)

        assert (await region.api.restore(done.retraction, who="bo")).matched == 3
        assert keys(await region.stored()) == keys(ours + theirs + good + dependents)
        [record] = await region.api.retractions()
        assert (record.retracted, record.restored, record.restored_by) == (0, 3, "bo")
        assert keys(await region.api.get("doc-2", id_type="UUID")) == keys(ours[1:])
        assert await region.api.get("doc-2", id_type="OTHER") == []

        done = await region.api.retract(BAD, reason="bad after all")
        corrected = made(1, "mended", {"run": "bad"})
        assert corrected.annotationId == ours[0].annotationId
        await region.api.publish(corrected)
        await eventually(lambda: _holds(region, [*good, corrected]))
        told = Told()
        back = await region.api.restore(done.retraction, **told.callbacks)
        assert (back.matched, back.conflicts, len(told.refusals)) == (3, 1, 1)
        assert keys(await region.api.get("doc-2")) == keys(ours[1:])


async def test_it_tells_of_parked_messages_also_while_a_pass_hides_them(lite_region, monkeypatch):
    region, told = lite_region, Told()
    await region.put_through(of_run("bad", 1))
    dry_run = partial(region.api.retract, BAD, reason="bad", dry_run=True, **told.callbacks)
    await dry_run()
    assert "parked" not in told.text
    await park(region, encode(SENT, of_run("bad", 2)))
    async with ParkedQueue(region.settings.broker) as queue:
        assert [len(batch) async for batch in queue] == [1]
        monkeypatch.setattr(reach, "_PASS_SECONDS", 0)
        await dry_run()
        assert "could not be counted. Something else is reading" in told.text
        monkeypatch.setattr(reach, "_PASS_SECONDS", TIMEOUT_SECONDS)
        waiting = asyncio.create_task(dry_run())
        assert not (await asyncio.wait([waiting], timeout=0.3))[0]
    await waiting
    assert "the parked messages (1)" in told.text


async def _holds(region, annotations):
    return keys(await region.stored()) == keys(annotations)


async def test_nothing_changes_without_yes_a_filter_a_match_or_a_known_retraction(lite_region):
    region, stored = lite_region, of_run("bad", 1, 2)
    await region.put_through(stored)
    by_id = ("--id", stored[0].annotationId, "--document", "doc-2")
    shown, unmatched, unfiltered, unknown, exported, verified = await asyncio.gather(
        region.run("retract", *by_id, "--reason", "x", "--erase", "--json"),
        region.run("retract", "--run", "other", "--reason", "x", "--yes", "--json"),
        region.run("retract", "--reason", "x", "--yes"),
        region.run("restore", "0123", "--yes"),
        region.run("export", "store", "--id", "00000000"),
        region.run("verify", "store", "--run", "other", "--json"),
    )
    assert (shown.status, shown.lines[0]["documentId"]) == (0, "doc-2")
    assert (shown.summary["matched"], shown.summary["retraction"]) == (1, None)
    assert (unmatched.status, unmatched.summary["matched"]) == (1, 0)
    assert (unfiltered.status, unknown.status) == (2, 2)
    assert "a filter such as --run" in unfiltered.stderr
    assert 'No retraction "0123"' in unknown.stderr
    assert (exported.stdout, verified.summary["checked"]) == ("", 0)
    for reason in (" ", "x" * 1001, "\udcff"):
        with pytest.raises(BadInput, match="reason"):
            await region.api.retract(BAD, reason=reason)
    with pytest.raises(BadInput, match="--latest"):
        await region.api.retract(Filter(runs="bad", latest=True), reason="x")
    assert await region.depth(region.settings.broker.retraction_queue) == 0


async def test_a_caller_is_told_the_same_whether_or_not_something_is_hidden(lite_region):
    region, [public] = lite_region, of_run("bad", 1)

    async def as_public():
        told, options = Told(), {"auths": ["PUBLIC"], "dry_run": True}
        found = await region.api.retract(BAD, reason="x", **options, **told.callbacks)
        return found, told.text, await region.api.retractions(auths=["PUBLIC"])

    await region.put_through([public])
    before = await as_public()
    secret, other = of_run("bad", 2, 3, visibility="PRIVATE")
    await region.put_through([secret, other, output_of(secret, 4)])
    async with writing(region):
        done = await region.api.retract(Filter(documents="doc-2"), reason="a secret")
        assert await as_public() == before
        with pytest.raises(BadInput, match="No retraction"):
            await region.api.restore(done.retraction, auths=["PUBLIC"])
        await region.api.retract(BAD, reason="x", auths=["PUBLIC"])
    assert keys(await region.stored()) == keys([other])


async def test_an_erasure_also_takes_what_an_earlier_retraction_keeps(lite_region):
    region, [parent] = lite_region, of_run("bad", 1)
    output = output_of(parent, 2, run="derived")
    await region.put_through([parent, output, *of_run("good", 1)])
    async with writing(region):
        first = await region.api.retract(BAD, reason="x")
        # It is out of sight already, but would come back with its parent.
        assert (await region.api.retract(Filter(runs="derived"), reason="x")).matched == 1
        await region.api.restore(first.retraction)
        assert await region.api.get("doc-2") == []

        second, told = await region.api.retract(BAD, reason="x"), Told()
        everything = Filter(documents="doc-1", models=parent.source.model)
        erased = await region.api.retract(everything, reason="x", erase=True, **told.callbacks)
        assert erased.matched == 2
        assert "The journal, annotation.journal: until 20" in told.notices[-1]
        with pytest.raises(BadInput, match="final"):
            await region.api.restore(erased.retraction)
        with pytest.raises(BadInput, match="No retraction"):
            await region.api.restore(second.retraction)
    assert not [c for c in await region.cells() if b"bad 1" in c.value or b"good 1" in c.value]
    [newest] = await region.api.retractions(last=1)
    assert (newest.id, newest.erased) == (erased.retraction, 2)


async def test_an_erasure_takes_what_was_parked_and_never_stored(lite_region):
    region, story = lite_region, Filter(documents="doc-1")
    invalid, unlabelled, malformed, private = (made(1, f"planted {n}") for n in range(4))
    invalid.ClearField("shard")
    del unlabelled.metadata["visibility"]
    malformed.metadata["visibility"], private.metadata["visibility"] = "PUBLIC&", "PRIVATE"
    bodies = [[invalid], [made(2), unlabelled, private], [malformed], [made(3)]]
    await park(region, *(encode(SENT, own) for own in bodies), b"\xff", detail="planted")

    async def left():
        messages = [one.message async for one in region.api.parked.read() if one.message]
        return keys(own for message in messages for own in message.annotations)

    before, told = await left(), Told()
    assert (await region.api.retract(story, reason="x")).parked == 0
    assert (await region.api.retract(story, reason="x", erase=True, dry_run=True)).parked == 4
    assert await left() == before
    await region.api.retract(story, reason="x", erase=True, auths=["PUBLIC"], **told.callbacks)
    assert await left() == keys([made(2), private, made(3)])
    assert "cannot be decoded (1)" in told.text
    done = await region.run("retract", "--document", "doc-1", "--erase", "--reason", "x", "--yes")
    assert done.status == 0
    assert "Erased 0 annotations and 1 in parked messages." in done.stderr
    [rest] = [one async for one in region.api.parked.read(ParkedFilter(documents="doc-2"))]
    assert (rest.reason, rest.origin) == ("crash", "east")
    assert "planted" not in repr((rest.body, rest.detail))


async def test_a_date_filter_does_not_delete_what_has_no_date(lite_region):
    region, told = lite_region, Told()
    record = prepare(made(1))
    undated = [cell for cell in record.cells if b"created_date" not in cell.qualifier]
    await region.store.write(region.settings.tables.annotations, by_row(undated))
    old = Filter(until=datetime(2000, 1, 1, tzinfo=UTC))
    assert (await region.api.retract(old, reason="x", **told.callbacks)).matched == 0
    assert "no usable created_date" in told.text
    async with writing(region):
        done = await region.api.retract(Filter(shards=record.identity.shard), reason="x")
    assert (done.matched, await region.stored()) == (1, [])


async def test_an_interrupted_run_goes_on_under_the_same_id(lite_region, monkeypatch):
    region, stored, seen = lite_region, of_run("bad", *range(6)), []
    monkeypatch.setattr(job, "BATCH_ANNOTATIONS", 2)
    await region.put_through(stored)

    def interrupt(affected):
        seen.append(affected)
        if len(seen) == 3:
            raise InterruptedError

    with pytest.raises(InterruptedError):
        await region.api.retract(BAD, reason="x", on_match=interrupt)
    async with writing(region):
        await eventually(lambda: _holds(region, [a for a in stored if a.uid > seen[1].uid]))
        done = await region.api.retract(BAD, reason="x")
        assert [(r.id, r.retracted) for r in await region.api.retractions()] == [
            (done.retraction, 6)
        ]
        restoring, retracting = [], []
        back = await region.api.restore(done.retraction, on_progress=restoring.append)
        again = await region.api.retract(BAD, reason="x", on_progress=retracting.append)
    assert (back.matched, restoring[-1][0], retracting[-1][0]) == (6, 6, 6)
    assert again.retraction != done.retraction


async def test_it_says_what_is_queued_and_what_no_writer_has_applied(lite_region):
    region, told = lite_region, Told()
    cleared = {"store": {"authorizations": [*AUTHS, "SECRET"]}}
    await region.api.publish(of_run("bad", 1, visibility="SECRET"))
    await region.drain(**cleared)
    await region.api.publish(of_run("late", 2))
    async with annostream.connect(region.config_with(**cleared, broker={"timeout": 1})) as api:
        assert (await api.retract(BAD, reason="x", **told.callbacks)).pending == 1
        assert "waiting in annotation.accumulo (1)" in told.text
        assert ("No writer is reading" in told.text, told.refusals) == (True, [])
        async with writing(region):
            assert (await api.retract(BAD, reason="x", **told.callbacks)).pending == 1
    assert "have not taken effect" in str(*told.refusals)


async def test_it_refuses_while_a_writer_that_knows_no_tombstones_reads(lite_region, monkeypatch):
    region, broker = lite_region, lite_region.settings.broker
    monkeypatch.setattr(retractions, "_PAUSE_SECONDS", 0)
    await region.put_through(of_run("bad", 1))
    async with region.channel() as channel:
        # As a released writer does, it reads the annotations' queue and no other.
        await (await channel.get_queue(broker.queue)).consume(asyncio.Queue().put)
        with pytest.raises(Misconfigured, match="an earlier release"):
            await region.api.retract(BAD, reason="x")
    assert await region.depth(broker.retraction_queue) == 0


async def test_it_names_the_peers_that_will_not_get_it(make_region, rabbitmq, unheard):
    able, datawave = await make_region(), await make_region(init=False)
    async with datawave.channel() as channel:
        await channel.declare_queue(able.settings.broker.queue, durable=True)
    urls = {
        "able": restricted_url(rabbitmq, able, write=r"^annotation(\.retraction)?$"),
        "closed": restricted_url(rabbitmq, able, write="^annotation$"),
        "datawave": datawave.values["broker"]["url"],
        "down": f"amqp://guest:hunter2@{unheard}/",
    }
    peers = {name: {"url": url, "authorizations": AUTHS} for name, url in urls.items()}
    peers["public"] = {"url": urls["able"], "authorizations": ["PUBLIC"]}
    region, told = await make_region(region="home", peers=peers), Told()
    await region.put_through(of_run("bad", 1) + of_run("bad", 2, visibility="PRIVATE"))

    found = await region.api.retract(BAD, reason="x", dry_run=True, **told.callbacks)

    assert sorted(found.peers_left_out) == ["closed", "datawave", "public"]
    assert re.search("Peer datawave .* runs DataWave .* needs its own deletion", told.text)
    for words in ("public will not be told of 1,", "down cannot be asked", "sending to able"):
        assert words in told.text
    assert "hunter2" not in told.text


async def test_an_update_does_not_overtake_the_correction_that_it_updates(region):
    await region.put_through(of_run("bad", *range(25)))
    async with writing(region):
        await region.api.retract(BAD, reason="a bad run")
    corrections = [made(number, "mended", {"run": "bad"}) for number in range(25)]
    given = [own for n, first in enumerate(corrections) for own in (first, update_of(first, n))]
    await region.api.publish(given, per_message=1)
    written = await region.drain(writer={"batch_annotations": 1})
    assert (written.stored, written.retracted) == (50, 0)
