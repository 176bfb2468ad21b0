"""Backups and the journal: what is retracted is left out, and stays so through a rebuild."""

from functools import partial

import pytest

import annostream
from annostream.producers.replay.sender import Erasures, ReplaySender
from annostream.producers.verify import verification
from annostream.streams.codec.messages import decode_message
from annostream.streams.codec.retractions import decode_tombstones
from annostream.streams.formats.tombstone_file import read_tombstones, writing_tombstones
from annostream.streams.model.envelope import RETRACTION
from annostream.streams.model.record import prepare
from annostream.streams.settings.workers import PeerSettings
from annostream.streams.stores.tombstones import Tombstones
from tests.consumers.writer.support import writing
from tests.support.region import AUTHS
from tests.support.retracting import (
    SENT,
    Tables,
    keys,
    listed,
    made,
    publish,
    restore_of,
    retraction_of,
    update_before,
    update_of,
)
from tests.support.waiting import eventually

GONE, ERASED, BACK, KEPT = made(1), made(2, "planted"), made(3), made(4)
UPDATE, CORRECTION = update_of(GONE), made(2, "corrected")
SECRET = made(5, metadata={"visibility": "PRIVATE"})
STANDING = (BACK, KEPT, CORRECTION)


async def until_shown(region, *annotations):
    async def they_are():
        return keys(await region.stored()) == keys(annotations)

    await eventually(they_are)


@pytest.fixture
async def region(lite_region):
    async with writing(lite_region):
        await lite_region.api.publish([GONE, UPDATE, ERASED, BACK, KEPT, SECRET])
        await until_shown(lite_region, GONE, UPDATE, ERASED, BACK, KEPT, SECRET)
        await publish(lite_region, *map(retraction_of, (GONE, BACK, SECRET)))
        await until_shown(lite_region, ERASED, KEPT)
        await publish(lite_region, retraction_of(ERASED, erase=True), restore_of(BACK))
        await until_shown(lite_region, BACK, KEPT)
        await lite_region.api.publish([CORRECTION])
        await until_shown(lite_region, *STANDING)
    return lite_region


async def lose_tables(region):
    await region.drop_tables()
    await region.api.init()


async def assert_rebuilt(region):
    """Nothing comes back with a resend, and a restore still brings back what was kept."""
    await region.drain()
    assert keys(await region.stored()) == keys(STANDING)
    await region.put_through([ERASED, SECRET])
    assert keys(await region.stored()) == keys(STANDING)
    undone = [own for own in await listed(region) if own.key == retraction_of(GONE).key]
    restores = await Tombstones(region.store, region.settings.tables).restoring(undone, "me", AUTHS)
    await Tables(region.store, region.settings).apply(*restores)
    assert keys(await region.stored()) == keys([*STANDING, GONE, UPDATE])
    assert await region.parked() == []


async def test_a_backup_carries_tombstones_and_what_they_keep(region):
    backup, second = region.folder / "backup.pb.gz", region.folder / "backup.tombstones.gz"
    await region.api.export(backup, tombstones=second, auths=["PUBLIC"])
    assert {own.visibility for some in read_tombstones(second) for own in some} == {b"PUBLIC"}
    assert (await region.run("export", "store", "-o", backup, "--tombstones", second)).status == 0
    assert not any(b"planted" in own.content for some in read_tombstones(second) for own in some)
    assert (await region.api.replay(second)).tombstones == 0

    await lose_tables(region)
    assert (await region.api.replay([backup, second], dry_run=True)).tombstones == 5
    assert await region.depth(region.settings.broker.retraction_queue) == 0
    async with writing(region):
        assert (await region.run("replay", backup, "--tombstones", second)).status == 0
    await assert_rebuilt(region)


@pytest.mark.parametrize("how", ["replay", "verify"])
async def test_the_journal_leaves_out_what_is_retracted_and_rebuilds_its_tombstones(region, how):
    output = region.folder / "journal.jsonl"
    assert (await region.api.verify("journal")).checked == len(STANDING)
    await lose_tables(region)
    assert await region.api.export(output, source="journal") == len(STANDING)
    assert b"planted" not in output.read_bytes()
    async with writing(region):
        await getattr(region.api, how)("journal", **{"repair": True} if how == "verify" else {})
        await until_shown(region, *STANDING)
    await assert_rebuilt(region)


async def test_what_is_not_a_whole_backup_is_refused(lite_region):
    api, file = lite_region.api, lite_region.folder / "all.tombstones"
    with pytest.raises(annostream.Misconfigured, match="Leave out the filters"):
        await api.export(tombstones=file, where=annostream.Filter(documents="doc-1"))
    with pytest.raises(annostream.Misconfigured, match="from the store"):
        await api.export(source="journal", tombstones=file)
    with pytest.raises(annostream.Misconfigured, match="a file each"):
        await api.export(file, tombstones=file)
    assert not file.exists()

    with writing_tombstones(file) as write:
        write([retraction_of(GONE)])
    whole = file.read_bytes()
    for data, words in (
        (whole[:-4], "cut short"),
        (whole.replace(b"doc-1", b"doc-7"), "damaged"),
        (whole + whole, "more follows"),
        (whole.replace(b"tombstones 1", b"tombstones 2"), "Upgrade"),
        (b"", "not a file of tombstones"),
    ):
        file.write_bytes(data)
        with pytest.raises(annostream.BadInput, match=words):
            await api.replay([], tombstones=file)
    assert await lite_region.depth(lite_region.settings.broker.retraction_queue) == 0


@pytest.mark.parametrize("is_erased_first", [False, True])
async def test_an_update_of_a_correction_survives_a_rebuild_though_the_original_was_erased(
    lite_region, is_erased_first
):
    region, update = lite_region, update_before(CORRECTION)
    backup, second = region.folder / "backup.pb", region.folder / "backup.tombstones"
    tables = Tables(region.store, region.settings)
    await tables.add(ERASED, namesake := made(2, "old", update.metadata))
    assert namesake.annotationId == update.annotationId
    await tables.apply(retraction_of(ERASED, erase=True))
    await region.put_through([CORRECTION, update])
    await region.api.export(backup, tombstones=second)
    await lose_tables(region)
    if is_erased_first:
        await region.api.replay(second)
        await region.drain()

    summary = await region.api.replay([backup, second], per_message=1)

    assert (summary.published, summary.tombstones) == (2, 0 if is_erased_first else 2)
    await region.drain(writer={"batch_annotations": 1, "prefetch": 1})
    assert keys(await region.stored()) == keys([CORRECTION, update])


async def test_a_held_update_goes_when_its_document_ends_and_only_then_is_progress_saved(
    lite_region,
):
    region, update, saved = lite_region, update_before(CORRECTION), []
    await Tables(region.store, region.settings).apply(retraction_of(ERASED, erase=True))
    erasures = Erasures(region.store, region.settings)
    async with ReplaySender(erasures, region._publisher, region.settings.broker, 1) as sender:
        for step, own in enumerate((update, CORRECTION, KEPT, BACK)):
            await sender.send([(SENT, [prepare(own)])], partial(saved.append, step))
    sent = [decode_message(own.body) for own in await region.take(region.settings.broker.queue)]
    assert [own.annotations[0] for own in sent] == [CORRECTION, KEPT, update, BACK]
    assert saved == [2, 3]


@pytest.mark.parametrize(
    ("peer", "is_told"),
    [
        ({"authorizations": ["PUBLIC", "PRIVATE"]}, True),
        ({"authorizations": ["PUBLIC"]}, False),
        ({"authorizations": ["PUBLIC", "PRIVATE"], "tombstones": False}, False),
    ],
)
async def test_an_update_is_marked_only_for_a_peer_that_gets_the_erasure(
    lite_region, peer, is_told
):
    await Tables(lite_region.store, lite_region.settings).apply(retraction_of(SECRET, erase=True))
    peers = {"b": PeerSettings(url="amqp://localhost", **peer)}
    erasures = Erasures(
        lite_region.store, lite_region.settings.model_copy(update={"peers": peers}), "b"
    )
    assert bool(await erasures.threatened([prepare(update_of(SECRET, 5))])) == is_told


@pytest.mark.parametrize("erase", [False, True])
@pytest.mark.parametrize("order", [1, -1])
async def test_one_repair_restores_a_correction_and_its_update(
    lite_region, monkeypatch, erase, order
):
    region, reported = lite_region, []
    lost = [update_before(CORRECTION), KEPT, CORRECTION][::order]
    backup = region.write_file("backup.jsonl", [UPDATE, *lost])
    tombstones = (retraction_of(own, erase=erase) for own in (GONE, ERASED))
    await Tables(region.store, region.settings).apply(*tombstones)
    monkeypatch.setattr(verification, "_BATCH_ANNOTATIONS", 1)

    found = await region.api.verify(backup, on_difference=reported.append)
    assert (found.checked, found.missing, found.retracted) == (4, 3, 1)
    assert {own.annotation_id for own in reported} == {own.annotationId for own in lost}

    assert (await region.api.verify(backup, repair=True)).published == 3
    await region.drain(writer={"batch_annotations": 1, "prefetch": 1})
    assert keys(await region.stored()) == keys(lost)


async def announced_tombstones(region, tap):
    bodies = [own.body for own in await region.take(tap)]
    ordinary = (body for body in bodies if RETRACTION in decode_message(body).parameters)
    return {own.identity.annotation_id for body in ordinary for own in decode_tombstones(body)[1]}


@pytest.mark.parametrize("erase", [False, True])
@pytest.mark.parametrize(
    ("how", "label"),
    [("replay", "PUBLIC"), ("replay", "PRIVATE"), ("repair", "PRIVATE"), ("backup", "PRIVATE")],
)
async def test_a_rebuild_neither_gives_old_updates_to_a_correction_nor_tells_of_a_hidden_parent(
    lite_region, how, label, erase
):
    region, api = lite_region, lite_region.api
    backup, second = region.folder / "backup.pb", region.folder / "backup.tombstones"
    old, correction = (made(1, text, {"visibility": label}) for text in ("old", "new"))
    chain = [update_of(old), update_of(update_of(old))]
    await region.put_through([old, *chain])
    await publish(region, retraction_of(old, erase=erase))
    await region.drain()
    await region.put_through([correction])
    await api.export(backup, tombstones=second)
    await lose_tables(region)
    tap = await region.tap(region.settings.broker.stored_exchange)

    async with writing(region):
        if how == "repair":
            await api.verify("journal", repair=True)
        else:
            await api.replay([backup, second] if how == "backup" else "journal")
    await region.drain()
    await region.put_through(chain)

    assert keys(await region.stored()) == keys([correction])
    if label == "PRIVATE":
        assert await announced_tombstones(region, tap) == {old.annotationId}


@pytest.mark.parametrize("is_repair", [False, True])
async def test_an_old_file_brings_back_no_update_of_an_update_of_what_was_erased(
    lite_region, is_repair
):
    region, update = lite_region, update_of(ERASED, 2)
    await Tables(region.store, region.settings).apply(retraction_of(ERASED, erase=True))
    file = region.write_file("old.jsonl", [update_of(update, 2), ERASED, update])
    if is_repair:
        assert (await region.api.verify(file, repair=True)).retracted == 3
    else:
        await region.api.replay(file, per_message=1)
    await region.drain()
    assert not await region.stored()


async def test_an_erased_annotation_with_stale_hashes_is_not_taken_for_a_correction(lite_region):
    region, stale = lite_region, made(2, "planted")
    stale.segments[0].segmentHash = "stale"
    await Tables(region.store, region.settings).apply(retraction_of(ERASED, erase=True))
    found = await region.api.verify(region.write_file("old.jsonl", [stale, update_of(ERASED, 2)]))
    assert (found.missing, found.retracted) == (0, 2)


@pytest.mark.parametrize("is_corrected", [False, True])
@pytest.mark.parametrize("label", ["PUBLIC", "PRIVATE"])
async def test_a_rebuild_from_the_journal_keeps_an_update_that_came_after_the_retraction(
    lite_region, label, is_corrected
):
    region = lite_region
    old, correction = (made(1, text, {"visibility": label}) for text in ("old", "new"))
    await region.put_through([old])
    await publish(region, retraction_of(old))
    await region.drain()
    await region.put_through([update_of(old)])
    if is_corrected:
        await region.put_through([correction])
    await lose_tables(region)

    async with writing(region):
        await region.api.replay("journal")
    await region.drain()
    if not is_corrected:
        assert not await region.stored()
        await publish(region, restore_of(old))
        await region.drain()
    assert keys(await region.stored()) == keys(
        [correction if is_corrected else old, update_of(old)]
    )
