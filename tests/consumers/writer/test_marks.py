"""Marks take little room in a real Redis, and expire on time."""

import random

import pytest
import redis

from annostream.consumers.writer import marks as marks_module
from annostream.consumers.writer.marks import Marks
from annostream.streams.redis.connection import OptionalRedis
from annostream.streams.settings.schema import RedisSettings

TTL = 1000


class Site:
    """The script's clock can be put forward. That of Redis's keys cannot, so no key expires."""

    def __init__(self, url, monkeypatch):
        settings = RedisSettings(url=url, mark_ttl=TTL, timeout=60)
        self.connection, self.redis = OptionalRedis(settings), redis.Redis.from_url(url)
        self.marks = Marks(self.connection, settings)
        self._dice, self._monkeypatch, self._lua = random.Random(1), monkeypatch, marks_module._LUA

    def at(self, second):
        lua = self._lua.replace(b"redis.call('TIME')", b"{%d, 0}" % (1_700_000_000 + second))
        self._monkeypatch.setattr(marks_module, "_LUA", lua)

    def new(self, count):
        return [self._dice.randbytes(16) for _ in range(count)]

    async def set(self, count):
        await self.marks.finish("tables", new := self.new(count))
        return new

    async def found(self, marks):
        return await self.marks.finished("tables", marks)

    def bytes(self):
        # Redis also has two entries for each key in its own tables.
        return sum(self.redis.memory_usage(key, samples=0) + 48 for key in self.redis.scan_iter())


@pytest.fixture
async def site(any_redis, monkeypatch):
    site = Site(any_redis.url, monkeypatch)
    yield site
    site.redis.close()
    await site.connection.close()


async def test_every_mark_is_found_and_no_other_in_under_60_bytes_each(site):
    every = []
    for count in (20_000, 7000, 9000, 15_000):
        every += await site.set(count)
        assert await site.found(every) == set(every)
        assert site.bytes() / len(every) < 60
    near = [mark[:-1] + bytes([mark[-1] ^ 1]) for mark in every[:1000]]
    assert await site.found(near + every + site.new(1000)) == set(every)


@pytest.mark.parametrize("second", [0, 1, TTL // 4 - 1, TTL // 4])
async def test_a_mark_lasts_for_the_ttl_or_up_to_a_quarter_longer(site, second):
    site.at(second)
    marks = await site.set(2000)
    ttls = [site.redis.ttl(key) for key in site.redis.scan_iter()]
    assert TTL - 60 <= min(ttls) <= max(ttls) <= 1.25 * TTL + len(ttls)
    # Redis would stall if it freed them all in one second.
    assert len(set(ttls)) > len(ttls) / 2
    site.at(second + TTL)
    assert await site.found(marks) == set(marks)
    site.at(second + TTL + TTL // 4)
    assert await site.found(marks) == set()


async def test_a_mark_that_is_set_again_lasts_from_then(site):
    site.at(0)
    first, second = await site.set(2)
    site.at(TTL)
    await site.marks.finish("tables", [second])
    site.at(2 * TTL)
    assert await site.found([first, second]) == {second}


async def test_a_whole_call_of_marks_may_fall_in_one_set(site):
    marks = [b"\0" + mark[1:] for mark in site.new(5000)]
    await site.marks.finish("tables", marks)
    assert await site.found(marks) == set(marks)


async def test_a_full_redis_takes_no_more_marks_and_still_finds_those_it_has(site):
    early = await site.set(100)
    site.redis.config_set("maxmemory-policy", "noeviction")
    site.redis.config_set("maxmemory", 1)
    late = site.new(100)
    await site.marks.finish("tables", late)
    # The refusal began a pause in the calls.
    site.connection._outage.answered()
    assert await site.found(early + late) == set(early)
