"""What marks and entries promise, held against Redis and the simulation's alike."""

import asyncio
import itertools
import random
import time
import uuid
from contextlib import AsyncExitStack

import pytest
import redis

from annostream.consumers.cache import store as store_module
from annostream.consumers.cache.store import CacheStore
from annostream.consumers.writer.marks import Marks
from annostream.dev.redis import Redis
from annostream.streams.errors import Unavailable
from annostream.streams.redis.connection import OptionalRedis
from tests.consumers.cache.support import copy_on, release_of, shown
from tests.consumers.writer.support import mark
from tests.simulation.calm import wire_to
from tests.simulation.network import Fate
from tests.simulation.plan import settings_of
from tests.simulation.redis import MemoryRedis, RedisServer
from tests.support.tools import VALKEYS, OldestRedis
from tests.support.waiting import eventually

NOW = 1_700_000_000
SERVERS = [Redis, OldestRedis, *VALKEYS]


class Site(AsyncExitStack):
    def open(self, url, client=None):
        own = {"url": url, "prefix": uuid.uuid4().hex, "mark_ttl": 60}
        self.settings = settings_of("a", {}, redis=own)
        # Each look at this clock finds any rest after a failure over.
        clock = itertools.count(step=60).__next__
        self.redis = OptionalRedis(self.settings.redis, clock, client)
        self.marks = Marks(self.redis, self.settings.redis)
        self.cache = CacheStore(self.settings, clock, client)
        self.cache.use_store("store")
        self.key = self.cache.key("document", "1")
        self.push_async_callback(self.redis.close)
        self.push_async_callback(self.cache.close)


class RealSite(Site):
    def __init__(self, server):
        super().__init__()
        self.open(server.url)
        self._server = server
        self.crash, self.restart = server.kill, server.start

    def save(self):
        with redis.Redis.from_url(self._server.url) as client:
            client.save()


class MemorySite(Site):
    def __init__(self):
        super().__init__()
        self._wire = wire_to(RedisServer("redis", time.time))
        self.open("redis://simulated.invalid/", MemoryRedis(self._wire))
        self.save = self._wire.server.save

    def crash(self):
        self._wire.network.partitions[None, "redis"] = Fate.REFUSED

    def restart(self):
        self._wire.network.partitions.clear()
        self._wire.server.restart()


@pytest.fixture(scope="module", params=[*SERVERS, pytest.param(None, id="memory")])
def server(request, tmp_path_factory, say):
    if request.param is None:
        yield None
        return
    with request.param(tmp_path_factory.mktemp("redis"), say=say) as server:
        yield server


@pytest.fixture
async def site(server):
    async with RealSite(server) if server else MemorySite() as site:
        yield site


def contents(entry):
    return {field: value for field, value in entry.fields.items() if field != b"token"}


async def test_a_mark_counts_in_its_own_scope(site):
    await site.marks.finish("tables", [mark(b"\0one"), mark(b"\xfftwo")])
    assert await site.marks.finished("tables", [mark(b"\xfftwo"), mark(b"three")]) == {
        mark(b"\xfftwo")
    }
    assert await site.marks.finished("new tables", [mark(b"\0one")]) == set()


async def test_marks_are_found_in_every_set(site):
    marks = [random.Random(number).randbytes(16) for number in range(600)]
    site.redis.on_failure = lambda: pytest.fail("A call failed.")
    await site.marks.finish("tables", marks[:500])
    assert await site.marks.finished("tables", marks) == set(marks[:500])


async def test_marks_and_entries_expire(site):
    brief = Marks(site.redis, site.settings.redis.model_copy(update={"mark_ttl": 1}))
    kept = site.cache.key("document", "kept")
    await brief.finish("tables", [mark(b"one")])
    await site.cache.put([copy_on(kept)], NOW, 60, claimed=False)
    await site.cache.put([copy_on(key, 2, b"B") for key in (kept, site.key)], NOW, 1, claimed=False)

    async def both_are_gone():
        marks, entry = (
            await brief.finished("tables", [mark(b"one")]),
            await site.cache.read(site.key),
        )
        return not marks and not entry.fields

    await eventually(both_are_gone, 10)
    assert {b"A", b"B"} < (await site.cache.read(kept)).fields.keys()


@pytest.mark.parametrize("change", ["invalidate", "reset", "put", "release", "drop", "remove"])
async def test_a_fill_is_thrown_away_after_any_change_and_no_version_comes_back(site, change):
    cache, key = site.cache, site.key
    assert (await cache.read(key)).version == b""
    version = (await cache.read(key, 60)).version
    assert await cache.fill(key, version, {b"a": b"1"}, [], 60)
    assert await cache.versions([key]) == [version]
    await {
        "invalidate": lambda: cache.invalidate([key]),
        "reset": cache.reset,
        "put": lambda: cache.put([copy_on(key)], NOW, 60, claimed=False),
        "release": lambda: cache.release([release_of(copy_on(key))]),
        "drop": lambda: cache.drop(key, [b"A"]),
        "remove": lambda: cache.remove_all("document"),
    }[change]()
    assert not await cache.fill(key, version, {b"b": b"2"}, [], 60)
    entry = await cache.read(key, 60)
    assert entry.version not in (b"", version)
    assert not await cache.fill(key, version, {b"b": b"2"}, [], 60)
    assert b"b" not in entry.fields


async def test_what_was_put_first_wins_until_it_expires(site):
    for now, value, winner in ((NOW, b"1", b"1"), (NOW + 59, b"2", b"1"), (NOW + 60, b"3", b"3")):
        copy = copy_on(site.key, int(value), annotation=value)
        await site.cache.put([copy], now, 60, claimed=False)
        assert await shown(site.cache, site.key) == [winner]


@pytest.mark.parametrize("order", ["pr", "rp", "prpr", "rrpp", "rprp", "rppr", "prrp"])
async def test_copies_and_releases_cancel_out_in_any_order_and_leave_nothing(site, order):
    cache, copy = site.cache, copy_on(site.key, source=b"source")
    for step in order:
        if step == "p":
            await cache.put([copy], NOW, 60, claimed=False)
        else:
            await cache.release([release_of(copy)])

    keys = (site.key, copy.name_key, copy.source_key)
    assert [(await cache.read(key)).fields for key in keys] == [{}, {}, {}]
    await cache.put([copy], NOW, 60, claimed=False)
    assert await shown(cache, site.key) == [b"data"], "a note was left"


async def test_a_release_takes_only_its_own_copy(site):
    first, second = (copy_on(site.key, n, annotation=b"%d" % n) for n in (1, 2))
    await site.cache.put([first, second], NOW, 60, claimed=False)
    await site.cache.release([release_of(second)])
    assert await shown(site.cache, site.key) == [b"1"]


async def test_a_source_is_shown_until_the_last_arrival_that_brought_it_is_released(site):
    first, second = (copy_on(site.key, n, b"A%d" % n, source=b"source") for n in (1, 2))
    await site.cache.put([first, second], NOW, 60, claimed=False)
    for copy, is_left in ((first, True), (second, False)):
        await site.cache.release([release_of(copy)])
        assert bool((await site.cache.read(copy.source_key)).fields) == is_left


async def test_releases_whose_copies_never_come_take_under_25_bytes_each(any_redis):
    dice, count = random.Random(1), 50_000
    async with RealSite(any_redis) as site:
        for _ in range(count // 100):
            copies = [copy_on(site.key, dice.getrandbits(64)) for _ in range(100)]
            await site.cache.release(map(release_of, copies))
    with redis.Redis.from_url(any_redis.url) as client:
        assert sum(client.memory_usage(key, samples=0) for key in client.scan_iter()) < 25 * count


async def test_only_the_newest_notes_of_early_releases_are_kept(site, monkeypatch):
    monkeypatch.setattr(store_module, "_LEAST_NOTES", 2)
    monkeypatch.setattr(store_module, "_LEAST_ARRIVAL_BYTES", 2**60)
    copies = [copy_on(site.key, n, b"A%d" % n, b"%d" % n) for n in range(5)]
    await site.cache.release(map(release_of, copies))
    await site.cache.put(copies, NOW, 60, claimed=False)
    assert await shown(site.cache, site.key) == [b"0", b"1"]


async def test_a_claim_is_unseen_and_holds_off_others_until_it_ends(site):
    cache = site.cache
    first, second, third = (copy_on(site.key, n, annotation=b"%d" % n) for n in (1, 2, 3))

    assert [await cache.claim(one, NOW, 10) for one in (first, first, second)] == [
        None,
        None,
        b"",
    ]
    assert await shown(cache, site.key) == []
    await cache.withdraw(first)
    assert (await cache.read(site.key)).fields == {}
    assert await cache.claim(second, NOW, 10) is None
    assert await cache.claim(third, NOW + 10, 10) is None
    await cache.put([third], NOW + 10, 60, claimed=True)
    assert await cache.claim(first, NOW + 11, 10) == await cache.claim(third, NOW + 11, 10) == b"3"
    await cache.withdraw(third)
    assert await shown(cache, site.key) == [b"3"]
    await cache.release([release_of(third)])
    assert await shown(cache, site.key) == []


async def test_a_write_that_is_released_before_its_confirm_is_never_shown(site):
    copy = copy_on(site.key)
    await site.cache.claim(copy, NOW, 10)
    await site.cache.release([release_of(copy)])
    await site.cache.put([copy], NOW, 60, claimed=True)
    assert (await site.cache.read(site.key)).fields == {}


async def test_a_snapshot_brings_no_released_copy_back(site):
    await site.cache.put([copy := copy_on(site.key)], NOW, 60, claimed=False)
    site.save()
    await site.cache.release([release_of(copy)])
    site.crash()
    await asyncio.to_thread(site.restart)
    assert await shown(site.cache, site.key) == []


async def test_an_outage_loses_marks_quietly_and_a_snapshot_brings_no_version_back(site):
    cache, key = site.cache, site.key
    version = (await cache.read(key, 60)).version
    await cache.fill(key, version, {b"a": b"1"}, [], 60)
    await site.marks.finish("tables", [mark(b"saved")])
    site.save()
    await site.marks.finish("tables", [mark(b"unsaved")])
    site.crash()
    await site.marks.finish("tables", [mark(b"unheard")])
    assert await site.marks.finished("tables", [mark(b"saved")]) == set()
    with pytest.raises(Unavailable):
        await cache.invalidate([key])
    await asyncio.to_thread(site.restart)
    assert await site.marks.finished(
        "tables", [mark(b"saved"), mark(b"unsaved"), mark(b"unheard")]
    ) == {mark(b"saved")}
    entry = await cache.read(key)
    assert (entry.version, entry.fields[b"a"]) == (b"", b"1")


@pytest.mark.parametrize("server", SERVERS, indirect=True)
async def test_both_answer_a_random_run_of_calls_alike(server, monkeypatch):
    monkeypatch.setattr(store_module, "MAX_ENTRY_BYTES", 300)

    async def answers(cache):
        dice, seen = random.Random(1), []
        versions = {cache.key("document", name): b"none" for name in "xy"}
        for now in range(NOW, NOW + 500):
            key, value = dice.choice(list(versions)), dice.randbytes(dice.randint(1, 40))
            field, other = dice.sample([b"a", b"b", b"c", b"d"], 2)
            copy = copy_on(key, dice.randrange(4), field.upper(), value)
            usual = ["read", "look", "fill", "fill", "fill", "put", "put", "claim", "release"]
            match dice.choice([*usual, "rare"]):
                case "look":
                    versions[key] = (await cache.read(key, 60)).version
                case "fill":
                    seen.append(await cache.fill(key, versions[key], {field: value}, [other], 60))
                case "put":
                    await cache.put([copy], now, 20, claimed=dice.random() < 0.5)
                case "claim":
                    seen.append(await cache.claim(copy, now, 20))
                case "release":
                    await cache.release([release_of(copy)])
                case _ if dice.random() < 0.7:
                    await cache.drop(key, [field.upper()])
                case _:
                    seen.append(await cache.remove([key]))
            entry = await cache.read(key)
            seen.append((entry.version == versions[key], contents(entry)))
        return seen

    async with RealSite(server) as real, MemorySite() as memory:
        expected = await answers(real.cache)
        assert await answers(memory.cache) == expected
    assert {True, False} <= {answer for answer in expected if isinstance(answer, bool)}
