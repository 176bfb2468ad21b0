"""What reaches a subscription without being announced: the store, bulk loads and replays."""

import asyncio
import signal
import time
from datetime import UTC, datetime
from functools import partial

import pytest

import annostream
from annostream.consumers.processor import backfill
from annostream.consumers.processor.place import Place, SavedPlace
from annostream.streams.model.changes import BULK, Change
from annostream.streams.model.tombstones import identity_of
from annostream.streams.stores.change_log import KEPT_MS, ChangeLogWriter
from annostream.streams.stores.opening import open_store
from annostream.streams.stores.unannounced import read_spans
from tests.consumers.processor.support import (
    documents,
    of_type,
    output,
    run,
    running,
    subscribe,
    transcript,
    transcripts,
)
from tests.support.waiting import eventually

# It dies once the scan has saved a place in the middle of the store.
MODULE = """
import asyncio, os, signal
import annostream
from annostream.consumers.processor import backfill, place
from tests.consumers.processor.support import output

backfill._SAVE_SECONDS = 0.01
save, scan = place.SavedPlace.save, backfill.Reader.scan_stored

async def scan_a_little(*arguments):
    async for batch in scan(*arguments):
        yield batch[:100]
        await asyncio.Event().wait()

async def save_and_die(self, own):
    await save(self, own)
    if own.row:
        os.kill(os.getpid(), signal.SIGKILL)

place.SavedPlace.save, backfill.Reader.scan_stored = save_and_die, scan_a_little
names = annostream.processor("names", types=["transcript"])(lambda given: output(given))
"""


def noting(seen, **options):
    def note(given):
        seen.append(given.documentId)

    return annostream.processor("names", types=["transcript"], **options)(note)


@pytest.fixture
async def store(site):
    yield (own := open_store(site.settings.store))
    await own.close()


async def load(site, log, *annotations):
    """As the bulk loader does."""
    await site.write_directly(annotations)
    await log.append([loaded(site, own) for own in annotations])


def loaded(site, own):
    here = site.settings.region
    return Change(BULK, here, (here,), "", own.metadata["visibility"].encode(), [identity_of(own)])


async def test_two_loads_within_a_millisecond_are_each_given_once(site, store):
    await subscribe(site, "names")
    now, seen = [time.time()], []
    log = ChangeLogWriter(store, site.settings.tables.changes, lambda: now[-1])
    await site.write_directly([transcript(1), transcript(2)])
    await log.append([loaded(site, transcript(1))])
    asyncio.get_running_loop().call_soon(now.append, now[0] + 0.002)
    await log.append([loaded(site, transcript(2))])
    await run(site, noting(seen))
    assert sorted(seen) == ["d1", "d2"]


async def test_bulk_loads_and_replays_reach_a_subscription_once_and_no_link(site, store):
    log, seen = ChangeLogWriter(store, site.settings.tables.changes), []
    names = noting(seen, auths=["PUBLIC"])
    await load(site, log, transcript(0))
    await subscribe(site, "names")
    await load(site, log, transcript(1), transcript(2, visibility="PRIVATE"))
    await load(site, log, transcript(3, kind="other"))
    await site.api.replay(site.write_file("old.jsonl", [transcript(4)]))
    await site.drain()
    assert await site.depth("annotation.subscription.names") == 0
    assert (await site.api.subscriptions())[0].lag > 0

    await run(site, names)
    assert sorted(seen) == ["d1", "d4"]

    await load(site, log, transcript(5))
    await run(site, names)
    assert sorted(seen) == ["d1", "d4", "d5"]
    assert (await site.api.subscriptions())[0].lag == 0


async def test_the_log_keeps_a_bulk_load_until_each_subscription_has_it(site, store):
    table, seen = site.settings.tables.changes, []
    await subscribe(site, "names")
    await (saved := SavedPlace(store, table, "annotation.subscription.names:direct")).read()
    await saved.save(Place(is_scanned=True))
    await load(site, ChangeLogWriter(store, table, lambda: time.time() - KEPT_MS), transcript(0))
    before = datetime.fromtimestamp(time.time() - 2 * KEPT_MS / 1000, UTC)

    with pytest.raises(annostream.Misconfigured, match="names still needs"):
        await site.api.trim_log(before)
    await run(site, noting(seen))
    await site.api.trim_log(before)

    assert seen == ["d0"]
    assert await read_spans(store, table) == []
    assert (await saved.read()).queued == {}


async def test_a_scan_whose_process_is_killed_goes_on_from_its_place(site, monkeypatch):
    (site.folder / "tagging.py").write_text(MODULE)
    await site.put_through(given := transcripts(600))

    killed = await site.run("run", "processor", "tagging:names", "--from", "start", cwd=site.folder)

    assert killed.status == -signal.SIGKILL
    assert (await site.api.subscriptions())[0].is_scanning
    monkeypatch.setattr(backfill, "_LEASE_SECONDS", 0.2)
    await run(site, annostream.processor("names", types=["transcript"])(lambda a: output(a)))
    await site.drain()
    assert documents(await of_type(site)) == documents(given)
    assert await site.parked() == []


async def test_a_scan_says_so_if_its_filter_chose_nothing(site, caplog):
    await site.put_through([transcript(0, kind="transcripts")])
    await run(site, noting([]), "start")
    assert "subscription.chose_nothing" in caplog.text


async def test_a_processor_stops_waiting_for_the_store_once_it_is_back(site, monkeypatch, caplog):
    outages, read = [annostream.Unavailable("The store is down.")], SavedPlace.read

    async def read_after_outages(self):
        if outages:
            raise outages.pop()
        return await read(self)

    await subscribe(site, "names")
    monkeypatch.setattr(SavedPlace, "read", read_after_outages)
    caplog.set_level("INFO")
    async with running(partial(site.api.run_processor, noting([]))):
        await eventually(lambda: "dependency.back" in caplog.text)
    assert "scan" in next(line for line in caplog.messages if "dependency.back" in line)
