"""Runs all of the doctor's checks, and holds those of the settings, Redis and workers' ports."""

import asyncio
import os
from collections.abc import Iterator, Mapping
from typing import Any

from redis import RedisError, ResponseError
from redis.asyncio import Redis
from yarl import URL

from annostream.consumers.cache.access import Authenticator
from annostream.ops.doctor.broker import check_broker, check_peers
from annostream.ops.doctor.catch_up import check_catch_up
from annostream.ops.doctor.findings import Check, Finding, skipped
from annostream.ops.doctor.store import check_store
from annostream.streams.amqp.questions import sync_topology
from annostream.streams.amqp.topology import cache_topology, link_topology, writer_topology
from annostream.streams.codec import core
from annostream.streams.errors import AnnostreamError, Misconfigured
from annostream.streams.redis.client import cause_of, open_client
from annostream.streams.settings.loading import near_misses, setting_names
from annostream.streams.settings.schema import RedisSettings, Settings
from annostream.streams.support.concurrency import gather_or_cancel
from annostream.streams.worker.options import is_loopback, worker_options

SETTINGS = Check("settings")
_UNNAMED = Settings.model_fields["region"].default
REDIS = Check("redis")
EVICTION = Check("eviction")
# Deleting from a key that nobody sets changes nothing, but needs the right to write, and a master.
_TRIAL = "return redis.call('HDEL', KEYS[1], '')"
# Redis 6 cannot be asked about a permission. Later ones want a fitting number of arguments.
_REFUSED = """
local refused = {}
for _, command in ipairs(redis.acl_check_cmd and ARGV or {}) do
  local key = command == 'EVALSHA' and '0' or KEYS[1]
  for count = 3, 0, -1 do
    local fits, may = pcall(redis.acl_check_cmd, command, unpack({key, key, key}, 1, count))
    if fits then
      if not may then refused[#refused + 1] = command end
      break
    end
  end
end
return refused
"""
REDIS_COMMANDS = {
    "workers": "TIME EXPIRE HDEL HGETALL HSET",
    "mark": "TIME EXPIRE SADD SMISMEMBER",
    "cache": "EVALSHA TIME DEL EXPIRE GET HDEL HGET HGETALL HINCRBY HKEYS HLEN HSET HSETNX HSTRLEN "
    "RENAME SCAN SET TTL UNLINK",
}
"""What workers run on each family of keys."""
_CORE = Check("core")
_CACHE = Check("cache")
_STATUS = Check("status")
# Workers retry for longer, but here a person is waiting.
_LONGEST_WAIT_SECONDS = 15


async def examine(settings: Settings, management: URL | None = None) -> list[Finding]:
    """Check a region. `management` is the address of RabbitMQ's management API, if known."""
    shorter = {
        name: section.model_copy(update={"timeout": min(section.timeout, _LONGEST_WAIT_SECONDS)})
        for name, section in (("broker", settings.broker), ("store", settings.store))
    }
    settings = settings.model_copy(update=shorter)
    parts = [
        *writer_topology(settings.broker),
        *cache_topology(settings),
        *link_topology(settings),
        *sync_topology(settings.broker),
    ]
    found = await gather_or_cancel(
        check_broker(settings.broker, parts, management),
        check_store(settings),
        check_redis(settings.redis, has_cache=settings.cache.enabled),
        check_peers(settings),
        check_catch_up(settings),
    )
    return [
        *check_settings(settings, os.environ),
        _check_core(),
        _check_cache(settings),
        _check_status(settings),
        *(finding for group in found for finding in group),
    ]


def check_settings(settings: Settings, environment: Mapping[str, str]) -> list[Finding]:
    return SETTINGS.unless(
        _settings_faults(settings, environment), "They load, and agree with each other."
    )


def _check_core() -> Finding:
    """Plain Python is no fault, since it gives the same results."""
    if core.compiled:
        return _CORE.ok("This installation uses the compiled core.")
    return _CORE.ok(f"This installation runs as plain Python, which is slower. {core.why_absent}")


def unnamed_region(settings: Settings) -> Finding | None:
    if not settings.peers or settings.region != _UNNAMED:
        return None
    return SETTINGS.warning(
        f"This region has peers, and still has the name {_UNNAMED}. A peer of the same name takes "
        "its annotations for its own.",
        'Set region = "NAME", to the name that its peers have for it in their [peers.NAME].',
    )


def _settings_faults(settings: Settings, environment: Mapping[str, str]) -> Iterator[Finding]:
    if unnamed := unnamed_region(settings):
        yield unnamed
    for variable, meant in near_misses(environment, setting_names()).items():
        yield SETTINGS.warning(f"The variable {variable} is ignored.", f"Did you mean {meant}?")
    if settings.writer.blind_writes:
        yield SETTINGS.warning(
            "writer.blind_writes is on, so a conflict overwrites what is stored.",
            "Let the account read its tables, and turn it off.",
        )


def _check_cache(settings: Settings) -> Finding:
    own = settings.cache
    if not own.enabled:
        return _CACHE.ok("The region has no cache nodes.")
    if not own.identities and is_loopback(own.host):
        return _CACHE.ok("No cache node is set up. One would need cache.identities.")
    try:
        Authenticator(own)
        tls = worker_options(own, settings.status).tls
    except Misconfigured as error:
        return _CACHE.error(str(error))
    if tls is None and not is_loopback(own.host):
        return _CACHE.unchecked(
            "Cache nodes speak plain HTTP beyond loopback. Whether TLS is in front cannot be seen.",
            "If it is not, set cache.certificate.",
        )
    return _CACHE.ok("A node can start with its address, identities and certificate.")


def _check_status(settings: Settings) -> Finding:
    try:
        for own in (settings.writer, settings.link):
            worker_options(own, settings.status)
    except Misconfigured as error:
        return _STATUS.error(str(error))
    return _STATUS.ok("Writers and links can start with their addresses and certificate.")


async def check_redis(settings: RedisSettings, *, has_cache: bool = True) -> list[Finding]:
    try:
        client = open_client(settings)
    except AnnostreamError as error:
        return [REDIS.error(str(error)), *skipped([EVICTION], "It needs Redis.")]
    if client is None:
        text = "None is set. Every duplicate, and every read of a cache node, asks the store."
        return [REDIS.ok(text), EVICTION.ok("There is no Redis.")]
    try:
        faults = []
        for family in (family for family in REDIS_COMMANDS if has_cache or family != "cache"):
            faults += await _refusals(settings, client, family)
        found = REDIS.unless(faults, "It takes the login and runs scripts.")
        return [*found, await _eviction(settings, client)]
    except (RedisError, OSError) as error:
        failure = REDIS.warning(
            f"Redis cannot be used: {cause_of(error)} Workers go on without it, more slowly.",
            "Check redis.url, that it is a master of version 6.2 or later, and that its user may "
            f"run scripts on {settings.prefix}:*.",
        )
        return [failure, *skipped([EVICTION], "It needs Redis.")]
    finally:
        await client.aclose()


async def _refusals(settings: RedisSettings, client: Redis, family: str) -> list[Finding]:
    key, commands = f"{settings.prefix}:{family}:doctor", REDIS_COMMANDS[family].split()
    await _ask(settings, client, "EVAL", _TRIAL, 1, key)
    if not (refused := await _ask(settings, client, "EVAL", _REFUSED, 1, key, *commands)):
        if family == "mark":
            # Redis has it from 6.2 on.
            await _ask(settings, client, "SMISMEMBER", key, "")
        return []
    names = [command.decode() for command in refused]
    return [
        REDIS.warning(
            f"The user may not run {', '.join(names)} on {settings.prefix}:{family}:*, so workers "
            "go on without Redis, more slowly.",
            f"Add {' '.join(f'+{name.lower()}' for name in names)} with `ACL SETUSER`.",
        )
    ]


async def _eviction(settings: RedisSettings, client: Redis) -> Finding:
    try:
        memory = await _ask(settings, client, "INFO", "memory")
    except ResponseError:
        memory = {}
    limit, policy = memory.get("maxmemory"), memory.get("maxmemory_policy")
    if limit is None or policy is None:
        return EVICTION.unchecked(
            "Redis does not show this user its memory settings.",
            "See that it has a maxmemory, and a maxmemory-policy other than noeviction.",
        )
    if not limit:
        return EVICTION.warning(
            "Redis has no maxmemory, so it can grow until its machine runs out.",
            "In redis.conf, set a maxmemory, and `maxmemory-policy allkeys-lfu`.",
        )
    if policy == "noeviction":
        return EVICTION.warning(
            "Redis's policy is noeviction: once full, it takes no more marks or documents.",
            "In redis.conf, set `maxmemory-policy allkeys-lfu`.",
        )
    return EVICTION.ok(f"Redis evicts by {policy}, past {limit:,} bytes.")


async def _ask(settings: RedisSettings, client: Redis, *command: str | int) -> Any:
    async with asyncio.timeout(settings.timeout):
        return await client.execute_command(*command)  # type: ignore[no-untyped-call]
