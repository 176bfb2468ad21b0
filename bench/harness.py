"""What every scenario stands on: real servers, and regions that start from the same state."""

import asyncio
import itertools
import math
import shutil
import subprocess
import tempfile
import time
import tomllib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

import psutil
import redis
import tomli_w

import annostream
from annostream.dev.accumulo import Memory
from annostream.dev.environment import LocalRegion, prepare_regions
from annostream.dev.install import Say, toolchain
from annostream.dev.server import LocalServer
from annostream.dev.stack import Stack
from annostream.streams.settings.schema import Settings
from annostream.streams.stores.tables import own_tables
from bench import filling, workload
from bench.java import launch
from bench.java.build import Programs, native_maps, programs
from bench.worker import worker

# The map holds a whole run, so that no writer happens to pay for a flush that another is spared.
MEMORY = Memory(heap_mb=3072, map_mb=1024, optimise=True, silence_seconds=30)
# The most files of equal size that a tablet keeps without compacting them into one.
FILES_PER_TABLET = 3
_SETTLE_SECONDS, _IDLE_SHARE = 2, 0.15

Sections = dict[str, dict[str, Any]]
_region_numbers = itertools.count(1)


@dataclass(frozen=True)
class Options:
    annotations: int
    warmup: int
    loaded: int
    per_message: tuple[int, ...]
    repeats: int
    baseline: str | None = None
    native_maps: bool = False


class Harness:
    def __init__(self, stack: Stack, options: Options, say: Say) -> None:
        self.stack = stack
        self.options = options
        self.say = say
        [self._base] = prepare_regions(stack, [workload.VISIBILITY])
        self.loaded = range(options.loaded)
        """The numbers of the annotations that a loaded region holds."""

    @cached_property
    def java(self) -> Programs:
        return programs(self.say)

    def scaled(self, factor: int) -> "Harness":
        """On the same servers, with that many times the annotations in tables and in queues."""
        if factor == 1:
            return self
        old = self.options
        backlog = factor * (old.warmup + old.annotations)
        options = replace(old, annotations=backlog - old.warmup, loaded=factor * old.loaded)
        return Harness(self.stack, options, self.say)

    def fresh(self, count: int) -> range:
        """The numbers of annotations that no region holds at its start."""
        return range(self.loaded.stop, self.loaded.stop + count)

    @contextmanager
    def region(self, *, loaded: bool = True, **sections: dict[str, Any]) -> Iterator[LocalRegion]:
        """A virtual host, tables and Redis keys of its own, removed afterwards.

        Loaded tables are clones of one set that was flushed to files. `sections` are laid over the
        settings, as in `writer={"prefetch": 10}`; a value of None unsets.
        """
        template = self._template if loaded else None
        region = self._new_region(sections)
        tables = list(own_tables(region.settings.tables))
        if template:
            pairs = zip(own_tables(template.settings.tables), tables, strict=True)
            self.tables("clone", *itertools.chain(*pairs))
        asyncio.run(_init(region.settings))
        if not self.options.native_maps:
            self._collect_garbage()
        yield region
        # Not after a failure: the servers are about to be stopped, and may be what failed.
        self.tables("delete", *tables)
        self.stack.rabbitmq.delete_vhost(region.settings.region)
        with redis.Redis.from_url(self.stack.redis.url) as client:
            keys = client.scan_iter(f"{region.settings.redis.prefix}:*", count=10_000)
            while some := list(itertools.islice(keys, 10_000)):
                client.delete(*some)

    def bulk_tables(self) -> Sections:
        """Settings under which a region has loaded tables as its bulk tables too."""
        names = self._template.settings.tables
        return {"tables": {"bulk_annotations": names.annotations, "bulk_sources": names.sources}}

    def fill(self, region: LocalRegion, numbers: range, per_message: int) -> None:
        """Publish these annotations, and return when the broker has them all."""

        async def publish() -> None:
            async with annostream.connect(region.settings) as connection:
                await connection.publish(workload.annotations(numbers), per_message=per_message)

        asyncio.run(publish())

    def fill_idle(self, region: LocalRegion, numbers: Sequence[int], per_message: int) -> None:
        """Quicker than `fill`, for a queue that nothing reads yet. `numbers` must be hashable."""
        asyncio.run(filling.fill(region.settings.broker, _messages(numbers, per_message)))

    @cached_property
    def server_clocks(self) -> dict[str, Callable[[], float]]:
        """For Accumulo and RabbitMQ, the CPU seconds that they have used."""
        servers = filter(None, (self.stack.accumulo, self.stack.rabbitmq))
        return {server.name.lower(): _cpu_clock(server) for server in servers}

    def settle(self) -> None:
        """Wait for the compactions that follow a load, or the next measurement would pay."""
        clock, used = self.server_clocks["accumulo"], math.inf
        while used > _IDLE_SHARE * _SETTLE_SECONDS:
            before = clock()
            time.sleep(_SETTLE_SECONDS)
            used = clock() - before

    def tables(self, verb: str, *names: str) -> list[str]:
        """Flush, clone, count or delete tables with Accumulo's Java client."""
        return launch.run(self.java, self._base.settings, "Tables", verb, *names)

    def _collect_garbage(self) -> None:
        """Or every second run would pay for collecting the map that the run before it left."""
        assert self.stack.accumulo is not None
        jcmd = toolchain(self.say).java.with_name("jcmd")
        for process in self.stack.accumulo.processes():
            if process.name.startswith("tserver"):
                subprocess.run([jcmd, str(process.pid), "GC.run"], check=True, capture_output=True)

    @cached_property
    def _template(self) -> LocalRegion:
        self.say(f"Loading tables with {len(self.loaded):,} annotations, and flushing them")
        region = self._new_region({"redis": {"url": None}})
        asyncio.run(_init(region.settings))
        with worker("writer", region.config) as writer:
            size = -(-len(self.loaded) // FILES_PER_TABLET)
            for start in self.loaded[::size]:
                part = self.loaded[start : start + size]
                self.fill(region, part, per_message=100)
                writer.watch("annostream_stored_total", part.stop)
                self.tables("flush", *own_tables(region.settings.tables))
        self.stack.rabbitmq.delete_vhost(region.settings.region)
        self.settle()
        return region

    def _new_region(self, sections: Sections) -> LocalRegion:
        name = f"bench{next(_region_numbers)}"
        self.stack.rabbitmq.add_vhost(name)
        values = tomllib.loads(self._base.config.read_text(encoding="utf-8"))
        values["region"] = name
        own = {
            "broker": {"url": self.stack.rabbitmq.url(name)},
            "redis": {"prefix": name},
            "tables": {
                table: f"{name}_{table}" for table in ("annotations", "sources", "documents")
            },
        }
        values = _overlaid(_overlaid(values, own), sections)
        config = self.stack.directory / name / "annostream.toml"
        config.parent.mkdir()
        config.write_text(tomli_w.dumps(values), encoding="utf-8")
        return LocalRegion(config, Settings(**values))


@contextmanager
def harness(options: Options, say: Say) -> Iterator[Harness]:
    """Servers in a temporary folder. After a failure its logs are kept, since errors name them."""
    directory = Path(tempfile.mkdtemp(prefix="annostream-bench-"))
    maps = "native" if options.native_maps else "Java"
    say(f"Starting RabbitMQ, Redis, and Accumulo with {maps} maps")
    memory = MEMORY._replace(native_maps=native_maps(say) if options.native_maps else None)
    try:
        with Stack(directory, with_accumulo=True, detached=False, say=say, memory=memory) as stack:
            yield Harness(stack, options, say)
    finally:
        for data in directory.glob("*/data"):
            shutil.rmtree(data, ignore_errors=True)
    shutil.rmtree(directory)


def changed(region: LocalRegion, sections: Sections) -> Path:
    """A second settings file for the region. The next call overwrites it."""
    values = _overlaid(tomllib.loads(region.config.read_text(encoding="utf-8")), sections)
    config = region.config.with_name("changed.toml")
    config.write_text(tomli_w.dumps(values), encoding="utf-8")
    return config


def _overlaid(values: dict[str, Any], sections: Sections) -> dict[str, Any]:
    merged = {name: values.get(name, {}) | changes for name, changes in sections.items()}
    return values | {
        name: {key: value for key, value in own.items() if value is not None}
        for name, own in merged.items()
    }


@lru_cache(maxsize=4)
def _messages(numbers: Sequence[int], per_message: int) -> list[bytes]:
    return list(filling.bodies(map(workload.annotation, numbers), per_message))


def _cpu_clock(server: LocalServer) -> Callable[[], float]:
    roots = [psutil.Process(process.pid) for process in server.processes()]
    processes = roots + [child for root in roots for child in root.children(recursive=True)]
    used: dict[psutil.Process, float] = {}

    def clock() -> float:
        for process in processes:
            # RabbitMQ starts short-lived helpers. One that has ended keeps its last reading.
            with suppress(psutil.NoSuchProcess):
                used[process] = sum(process.cpu_times()[:2])
        return sum(used.values())

    return clock


async def _init(settings: Settings) -> None:
    async with annostream.connect(settings) as connection:
        await connection.init(splits=workload.SPLITS)
