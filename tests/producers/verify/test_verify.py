"""`verify` names each difference, and a repair adds what is missing and nothing else."""

import pytest

import annostream
from annostream.producers.verify import verification
from annostream.producers.verify.comparison import Comparer, Presence, outline
from annostream.streams.cells import by_row
from annostream.streams.formats.entries import Entry
from annostream.streams.model.record import prepare
from tests.consumers.writer.support import writing
from tests.producers.replay.support import peer_section, queued_documents
from tests.support.annotations import documents_of, sample, samples, values_of


async def differences(region, source, **options):
    found = []
    summary = await region.api.verify(source, on_difference=found.append, **options)
    return summary, sorted((each.document_id, each.kind) for each in found)


async def test_a_repair_fills_the_gaps_and_overwrites_nothing(region, make_region, monkeypatch):
    monkeypatch.setattr(verification, "_BATCH_ANNOTATIONS", 7)
    peer = await make_region(region="peer")
    await peer.put_through(samples(30), id_type="UUID")
    await region.put_through([sample(0, values=["dog"]), *samples(17, 3)])
    await region.write_directly(samples(10, 20))
    before = await region.cells()

    summary, found = await differences(region, peer.settings)
    assert found == [("doc-0", "different"), ("doc-1", "missing"), ("doc-2", "missing")]
    assert (summary.checked, summary.missing, summary.different) == (30, 2, 1)
    assert await queued_documents(region) == []

    assert (await region.api.verify(peer.settings, repair=True)).published == 2
    written = await region.drain()

    assert (written.stored, written.duplicates, written.conflicts) == (2, 0, 0)
    assert (await differences(region, peer.settings))[1] == [("doc-0", "different")]
    assert set(before) < set(await region.cells())
    assert [values_of(a) for a in await region.api.get("doc-0")] == [["dog"]]
    assert await region.api.get("doc-1", id_type="PAGE_ID") == []


async def test_a_region_takes_only_what_both_sides_clear_it_for_and_names_the_rest(make_region):
    home = await make_region(region="home", store={"authorizations": ["PUBLIC", "A", "OURS"]})
    peer = await make_region(
        region="peer",
        store={"authorizations": ["PUBLIC", "A", "B"]},
        peers={"home": peer_section(home, "PUBLIC", "B")},
    )
    labels = ("PUBLIC", "A", "B", "B")
    given = [sample(number, visibility=label) for number, label in enumerate(labels)]
    given.append(sample(9, source_visibility="B"))
    given[-1].source.model = "restricted"
    await peer.put_through(given)
    said = []

    summary = await home.api.verify(peer.settings, repair=True, on_notice=said.append)
    await home.drain()

    assert (summary.checked, summary.published, summary.unchecked) == (2, 2, {"A": 1, "B": 2})
    assert said == [
        "Not checked: 1 under A, 2 under B. Region home is cleared for PUBLIC.",
        "Not checked: the inline source of 1 more. Region home is cleared for PUBLIC.",
        "Not checked: whatever needs OURS. The source was read with A, B, PUBLIC.",
    ]
    assert documents_of(await home.stored()) == ["doc-0", "doc-9"]
    sources = await home.cells(home.settings.tables.sources, ["PUBLIC", "A"])
    assert {cell.visibility for cell in sources} == {b"PUBLIC"}
    assert await home.parked() == []
    replayed = await home.api.replay(peer.settings, on_notice=said.append)
    assert (replayed.published, replayed.withheld) == (2, 3)


async def test_a_lost_source_is_found_and_put_back(lite_region):
    await lite_region.put_through([sample(1)])
    table = lite_region.settings.tables.sources
    before = await lite_region.cells(table)
    await lite_region.store.delete_table(table)
    await lite_region.api.init()

    _, found = await differences(lite_region, "journal", repair=True)
    await lite_region.drain()

    assert found == [("doc-1", "source-missing")]
    assert await lite_region.cells(table) == before


async def test_a_file_that_was_published_under_new_ids_is_not_stored_twice(lite_region):
    old = prepare(sample(1)).annotation
    old.annotationId = "0LEGACY0"
    file = lite_region.write_file("old.jsonl", [old, sample(2)])
    await lite_region.api.publish_files(file)
    await lite_region.drain()
    summary = await lite_region.api.verify(file, repair=True)
    assert (summary.checked, summary.rehashed, summary.published) == (2, 1, 0)


async def test_an_invalid_annotation_is_named_and_holds_up_no_other(lite_region):
    file = lite_region.write_file("some.jsonl", [sample(1, visibility="A&"), sample(2)])
    refusals = []
    summary, found = await differences(lite_region, file, on_refusal=refusals.append)
    assert (summary.invalid, summary.unchecked, found) == (1, {}, [("doc-2", "missing")])
    assert [refusal.where for refusal in refusals] == [f"{file}:1: annotation 1 (document doc-1)"]


async def test_the_environment_does_not_turn_a_peer_into_this_region(make_region, monkeypatch):
    home, peer = await make_region(), await make_region(region="peer")
    await peer.write_directly(samples(2))
    monkeypatch.setenv("ANNOSTREAM_STORE__PATH", home.values["store"]["path"])
    async with annostream.connect(home.config) as api:
        assert (await api.verify(f"store:{peer.config}")).missing == 2


async def test_the_lost_source_of_a_rehashed_annotation_is_put_back_alone(lite_region):
    old = prepare(sample(1)).annotation
    old.annotationId = "0LEGACY0"
    file, table = lite_region.write_file("old.jsonl", [old]), lite_region.settings.tables.sources
    await lite_region.api.publish_files(file)
    await lite_region.drain()
    before = await lite_region.cells(), await lite_region.cells(table)
    await lite_region.store.delete_table(table)
    await lite_region.api.init()

    _, found = await differences(lite_region, file, repair=True)
    await lite_region.drain()

    assert found == [("doc-1", "source-missing")]
    assert (await lite_region.cells(), await lite_region.cells(table)) == before


async def test_a_stamped_file_is_checked_and_repaired_as_it_was_published(lite_region):
    unlabelled, hashed = sample(1), prepare(sample(2)).annotation
    del unlabelled.metadata["visibility"]
    stamp = {"run": "X", "visibility": "PRIVATE"}
    await lite_region.put_through([unlabelled], **stamp)
    file = lite_region.write_file("all.jsonl", [unlabelled, hashed])

    summary, found = await differences(lite_region, file, repair=True, **stamp)
    await lite_region.drain()
    await lite_region.api.publish_files(file, **stamp)
    await lite_region.drain()

    assert (summary.checked, found) == (2, [("doc-2", "missing")])
    assert [a.metadata["run"] for a in await lite_region.stored()] == ["X", "X"]
    ended = await lite_region.run("verify", file, "--run", "X", "--visibility", "PRIVATE")
    assert ended.status == 0, ended.stdout + ended.stderr
    with pytest.raises(annostream.Misconfigured, match="how files were published"):
        await lite_region.api.verify("store", run="X")


async def test_a_tilde_that_names_no_user_is_part_of_a_file_name(lite_region):
    with pytest.raises(annostream.Misconfigured, match=r"~east\.toml: cannot read"):
        await lite_region.api.verify("store:~east.toml")


async def test_a_few_are_checked_among_many_others(make_region, monkeypatch):
    monkeypatch.setattr(verification, "_BATCH_ANNOTATIONS", 2)
    home, peer = await make_region(), await make_region(region="peer")
    await home.write_directly([sample(number) for number in range(100) if number != 50])
    await peer.write_directly([sample(number) for number in range(0, 100, 10)])
    summary, found = await differences(home, peer.settings)
    assert (summary.checked, found) == (10, [("doc-50", "missing")])


async def test_a_bulk_table_that_is_made_meanwhile_is_looked_in(region):
    auths = await region.store.authorizations()
    comparer, record = Comparer(region.store, region.settings.tables, auths), prepare(sample(1))
    assert await comparer.hold_exactly([outline(Entry(record.annotation, ""), auths)]) == [False]
    assert await comparer.findings([record], [True]) == [(record, Presence.MISSING)]

    await region.write_directly([sample(1)])

    assert await comparer.findings([record], [True]) == [(record, Presence.PRESENT)]


async def test_a_store_with_one_table_is_read_once_to_verify_itself(region, monkeypatch):
    await region.put_through(samples(5))
    for second_read in ("_sweep", "_look_up"):
        monkeypatch.delattr(Comparer, second_read)
    summary, found = await differences(region, "store")
    assert (summary.checked, found) == (5, [])


async def test_a_store_that_verifies_itself_finds_a_damaged_copy_in_its_other_table(region):
    await region.put_through(samples(3))
    await region.write_directly([sample(1)])
    table = region.settings.tables.bulk_annotations
    [segment] = [cell for cell in await region.cells(table) if cell.value]
    await region.store.write(table, by_row([segment._replace(value=b"\xff", timestamp=2**50)]))
    summary, found = await differences(region, "store", on_refusal=lambda _: None)
    assert (summary.invalid, found) == (1, [("doc-1", "different")])


@pytest.mark.parametrize("source", ["file", "peer"])
async def test_a_tombstone_comes_first_even_if_the_cells_are_back(region, make_region, source):
    peer = await make_region(region="peer")
    await peer.write_directly(samples(3))
    await region.put_through(samples(3))
    async with writing(region):
        await region.api.retract(annostream.Filter(documents=["doc-1"]), reason="wrong")
    await region.write_directly([sample(1)])
    given = region.write_file("all.jsonl", samples(3)) if source == "file" else peer.settings
    summary, found = await differences(region, given)
    assert (summary.checked, summary.retracted, found) == (3, 1, [])
