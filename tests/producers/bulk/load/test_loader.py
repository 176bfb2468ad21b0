"""The loader's rules, on the SQLite store."""

import asyncio
import json
import os
import shlex
import shutil

import pytest

from annostream import Misconfigured
from annostream.dev.server import free_port
from annostream.producers.bulk.load.importer import CopyingImporter
from annostream.producers.bulk.outcomes import HeldUp, Loaded
from tests.consumers.cache.support import start_node
from tests.manual.support import examples
from tests.producers.bulk.support import annotation_file, job_of, load
from tests.producers.ingest.support import LOG, write
from tests.support.annotations import annotation
from tests.support.waiting import eventually


def flagged_job(site, number):
    path = annotation_file(site.folder / "flagged" / f"{number}.jsonl", [annotation(number)])
    job = job_of(path, site.folder / "jobs", site.settings)
    os.utime(job / "job.complete", (number, number))
    return job


def change_manifest(job, **changes):
    manifest = json.loads((job / "job.json").read_text())
    write(job / "job.json", json.dumps(manifest | changes))


def spoil_block(path):
    data = bytearray(path.read_bytes())
    data[30] ^= 0xFF
    path.write_bytes(data)


async def test_a_bad_job_is_marked_failed_with_its_cause_and_the_others_go_on(lite_region):
    site, table = lite_region, lite_region.settings.tables.bulk_annotations
    file = f"mapFiles/{table}/part-00000.rf"
    good = flagged_job(site, 99)
    elsewhere = [{"role": "shard", "name": "other", "files": {"part-0.rf": ""}}]
    damage = {
        f"{file} is cut short": lambda job: os.truncate(job / file, 200),
        "a block cannot be decompressed. Write the job again.": lambda job: spoil_block(job / file),
        f"{file} is missing": lambda job: (job / file).unlink(),
        f"{file} is not the file that": lambda job: shutil.copy(good / file, job / file),
        "more.rf is not listed": lambda job: write((job / file).with_name("more.rf"), ""),
        "job.documents is not the file": lambda job: write(job / "job.documents", ""),
        "job.paths is missing": lambda job: (job / "job.paths").unlink(),
        "the name holds a NUL": lambda job: write(job / "job.paths", "/flagged/\0"),
        "or is not UTF-8": lambda job: (job / "job.paths").write_bytes(b"/flagged/\xff"),
        "has no job.json": lambda job: (job / "job.json").unlink(),
        "job.json is damaged": lambda job: write(job / "job.json", "[1"),
        "it has format 3": lambda job: change_manifest(job, version=3),
        "for table other, but": lambda job: change_manifest(job, tables=elsewhere),
    }
    bad = [flagged_job(site, number) for number in range(len(damage))]
    for job, spoil in zip(bad, damage.values(), strict=True):
        spoil(job)
    ended = await site.run("bulk-load", good.parent, "--once", "--json")
    assert (ended.status, ended.summary["loaded"], ended.summary["failed"]) == (1, 1, len(bad))
    for job, cause in zip(bad, damage, strict=True):
        assert cause in (job / "job.failed").read_text()
        assert cause in ended.stderr
    assert [found.documentId for found in await site.stored()] == ["doc-99"]
    assert len(await site.cells(site.settings.tables.documents)) == 1
    assert [path.name for path in site.folder.glob("loaded/*")] == ["99.jsonl"]
    assert len(list(site.folder.glob("flagged/*"))) == len(bad)
    assert await load(site.settings, good.parent) == []


async def test_a_cache_node_shows_what_is_loaded_and_nothing_is_federated(lite_region):
    node = await start_node(lite_region)
    stored = await lite_region.tap(lite_region.settings.broker.stored_exchange)
    job = flagged_job(lite_region, 1)
    assert not await shown(node)
    await load(lite_region.settings, job.parent)
    await eventually(lambda: shown(node))
    assert await lite_region.depth(stored) == 0


async def shown(node):
    reply = await node.get("/UUID/doc-1")
    return reply.status == 200 and reply.json


async def test_jobs_go_by_age_after_those_that_were_interrupted(lite_region):
    for lifo, order in ((False, [1, 0, 2, 3]), (True, [1, 3, 2, 0])):
        jobs = [flagged_job(lite_region, number) for number in range(5)]
        (jobs[1] / "job.complete").rename(jobs[1] / "job.loading")
        left_out = jobs[4].rename(jobs[4].with_name(f"other-{lifo}"))
        outcomes = await load(lite_region.settings, left_out.parent, lifo=lifo, job_pattern="2*")
        assert [name for name, _ in outcomes] == [jobs[number].name for number in order]
    # No input replaced its namesake of the first round.
    assert len(list(lite_region.folder.glob("loaded/*"))) == 8


async def test_loading_waits_for_compactions_which_are_counted_at_the_interval(
    lite_region, monkeypatch
):
    counts, waiting_jobs, notices = [7, 5, 4, 0], [], []
    [folder] = {flagged_job(lite_region, number).parent for number in range(3)}

    async def compactions(_):
        waiting_jobs.append(len(list(folder.iterdir())))
        return counts.pop(0)

    monkeypatch.setattr(CopyingImporter, "compactions", compactions)
    schedule = {"majc_threshold": 5, "majc_check_interval": 2, "sleep_time": 1}
    assert len(await load(lite_region.settings, folder, on_notice=notices.append, **schedule)) == 3
    assert waiting_jobs == [3, 3, 3, 1]
    assert notices == ["Waiting: 7 major compactions are running or queued."]


async def test_the_service_takes_jobs_as_they_come_and_stops_during_a_delay(lite_region):
    first = flagged_job(lite_region, 1)
    options = "-sleepTime", 20, "-MAJCDELAY", 600_000, "-fifo", "--json"
    loader = await lite_region.start("bulk-load", first.parent, *options)
    await eventually(lambda: not first.exists())
    second = flagged_job(lite_region, 2)
    ended = await loader.end()
    assert (ended.status, ended.summary["loaded"]) == (0, 1)
    assert (second / "job.complete").exists()


async def test_a_job_that_is_held_up_is_loaded_later_and_holds_up_no_other(lite_region):
    stuck, stop = flagged_job(lite_region, 1), asyncio.Event()
    obstacle = write(lite_region.folder / "loaded", "")
    path = annotation_file(lite_region.folder / "a.jsonl", [annotation(2)])
    free = job_of(path, stuck.parent, lite_region.settings)
    service = asyncio.create_task(load(lite_region.settings, stuck.parent, stop=stop, sleep_time=9))
    await eventually(lambda: not free.exists())
    assert (stuck / "job.cleanup").exists()
    obstacle.unlink()
    await eventually(lambda: not stuck.exists())
    stop.set()
    assert [type(outcome) for _, outcome in await service] == [HeldUp, Loaded, Loaded]
    assert path.exists()


async def test_nothing_is_loaded_that_could_not_be_announced(lite_region):
    job = flagged_job(lite_region, 1)
    config = lite_region.config_with(broker={"url": f"amqp://127.0.0.1:{free_port()}"})
    ended = await lite_region.run("bulk-load", job.parent, "--once", config=config)
    assert (ended.status, (job / "job.complete").exists()) == (2, True)
    with pytest.raises(Misconfigured, match="There is no folder"):
        await load(lite_region.settings, job / "mistyped")


async def test_the_manuals_example_works(lite_region):
    write(lite_region.folder / "server.log", LOG)
    for line in examples("bulk.md", "sh")[0].splitlines():
        ended = await lite_region.run(*shlex.split(line)[1:], "--json", cwd=lite_region.folder)
        assert ended.status == 0
    assert ended.summary == {"annotations": 1}
