"""The real writer, link, cache node and bulk loader on in-memory servers, restarted as they die.

Faust and the web server are left out. The batch pipelines are the real ones.
"""

import asyncio
import json
import random
import secrets
from contextlib import nullcontext, suppress
from functools import cache, lru_cache, partial
from types import SimpleNamespace
from unittest import mock

from annostream.consumers.cache.access import Authenticator
from annostream.consumers.cache.http.audit import RequestContext
from annostream.consumers.cache.service import CacheNode, Connections
from annostream.consumers.cache.store import CacheStore
from annostream.consumers.link.forwarder import Forwarder, PeerConnections
from annostream.consumers.link.metrics import LinkMetrics
from annostream.consumers.link.service import Link, catch_up_of
from annostream.consumers.writer import settled_copies
from annostream.consumers.writer.metrics import WriterMetrics
from annostream.consumers.writer.service import Writer
from annostream.producers.bulk.load.loader import Loader
from annostream.producers.bulk.outcomes import Failed
from annostream.streams.amqp.topology import outbox_of
from annostream.streams.errors import Unavailable
from annostream.streams.formats.protojson import from_dict, to_dict
from annostream.streams.redis.connection import OptionalRedis
from annostream.streams.subscriptions.catch_up import Timing
from annostream.streams.subscriptions.subscription import Subscription
from annostream.streams.worker.pipeline import BatchPipeline
from tests.simulation.broker import (
    MemoryConsumer,
    MemoryInspector,
    MemoryParkedQueue,
    MemoryPublisher,
)
from tests.simulation.loop import Process
from tests.simulation.network import Fate, Wire
from tests.simulation.redis import MemoryRedis
from tests.simulation.store import MemoryStore

_PROBE_SECONDS = 2
_LISTING_SECONDS = 0.03
_TIMING = Timing(look=0.2, grace=0.3, lease=0.5)
_EPOCH = 1_800_000_000
# Nothing reads the metrics, and making them for each life takes a fourteenth of the time.
_link_metrics, _writer_metrics = cache(LinkMetrics), cache(WriterMetrics)


def sharing_metrics():
    return mock.patch("annostream.consumers.writer.service.WriterMetrics", _writer_metrics)


class Worker:
    """One place for a process. `region` has the settings and the servers."""

    kind: str

    def __init__(self, number, region, world):
        self.name = f"{self.kind} {region.name}{number}"
        self.region = region
        self.process = self.job = None
        self._world = world
        self._clock = asyncio.get_running_loop().time
        skew = world.network.weather.skew
        self._dice = random.Random(f"{self.name} {skew}")
        self._clock_error = self._dice.uniform(-skew, skew)

    def start(self):
        self.process = Process(self.name, self._on_death)
        with mock.patch.object(secrets, "token_hex", lambda size: self._dice.randbytes(size).hex()):
            self.job = self._job(self.region.settings)
        self.pipelines = [BatchPipeline(consumer) for consumer in self.job.consumers]
        for pipeline in self.pipelines:
            channel = _Channel()
            self._spawn(pipeline.consumer.run())
            self._spawn(pipeline.commit_batches(channel))
            self._spawn(pipeline.prepare_batches(channel.put))
        self._spawn(self._probe())

    def problems(self):
        return self.job.problems()

    def _wall_clock(self):
        return _EPOCH + self._clock() + self._clock_error

    def _on_death(self, where):
        self._world.on_death(self, where)

    def _spawn(self, work):
        self.process.spawn(work).add_done_callback(self._world.on_task_end)

    async def _probe(self):
        while True:
            await self.job.probe()
            await asyncio.sleep(_PROBE_SECONDS)

    def _wire(self, server):
        return Wire(self._world.network, self.process, server)

    def _consumer(self, queue, prefetch):
        return MemoryConsumer(self._wire(self.region.broker), queue, prefetch=prefetch)

    def _store(self):
        return MemoryStore(self._wire(self.region.store), self.region.settings.store.authorizations)

    def _redis(self):
        return (
            MemoryRedis(self._wire(self.region.redis)) if self.region.settings.redis.url else None
        )


class WriterWorker(Worker):
    kind = "writer"

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self._disk = {}

    def problems(self):
        """A batch from a lost connection is in no queue, and may still be announced or parked."""
        return self.job.problems() + ["Committing."] * self.is_committing()

    def is_committing(self):
        return any(pipeline.in_flight.count for pipeline in self.pipelines)

    async def store_overtaken(self):
        """The one step of its sweeper that the ledger depends on. Returns how many it stored."""
        settings = self.region.settings
        parked = MemoryParkedQueue(self.region.broker.queue(settings.broker.parked))
        with mock.patch.object(settled_copies, "ParkedQueue", return_value=nullcontext(parked)):
            again = self.job._store_overtaken
            return await settled_copies.store_overtaken(settings, self._store(), again)

    def _job(self, settings):
        return Writer(
            settings,
            self._consumer(settings.broker.queue, settings.writer.prefetch),
            self._store(),
            MemoryPublisher(self._wire(self.region.broker)),
            OptionalRedis(settings.redis, self._clock, self._redis()),
            _Notes(self._disk, self.process),
            clock=self._wall_clock,
            retractions=self._consumer(settings.broker.retraction_queue, settings.writer.prefetch),
        )


class LinkWorker(Worker):
    kind = "link"

    def problems(self):
        """It is level only if it has looked since the last entry, which may have no message."""
        has_looked = self._clock() > self.region.logged_at + 1.2 * _TIMING.look
        is_level = has_looked and all(catch_up.is_level for catch_up in self._catch_ups)
        return self.job.problems() + ["Not level."] * (not is_level)

    def _job(self, settings):
        self._catch_ups = []
        metrics = _link_metrics()
        forwarders = [
            Forwarder(
                settings,
                peer,
                self._route(settings, peer),
                metrics,
                wait_forever=True,
                clock=self._wall_clock,
            )
            for peer in settings.peers
        ]
        inspector = MemoryInspector(self._wire(self.region.broker), settings.broker.exchange)
        return Link(settings, forwarders, inspector, metrics)

    def _route(self, settings, peer):
        subscribe = partial(self._consumer, outbox_of(settings, peer), settings.link.prefetch)
        wire = self._wire(self._world.regions[peer].broker)
        inspector = MemoryInspector(wire, settings.peers[peer].exchange)
        parking = MemoryPublisher(self._wire(self.region.broker))
        own = MemoryInspector(self._wire(self.region.broker), settings.broker.exchange)
        catch_up = catch_up_of(settings, peer, own, self._store(), _TIMING, self._wall_clock)
        self._catch_ups.append(catch_up)
        outbox = Subscription(subscribe, catch_up)
        return PeerConnections(outbox, MemoryPublisher(wire), inspector, parking)


class CacheWorker(Worker):
    kind = "node"

    def _job(self, settings):
        connections = Connections(
            self._consumer(settings.cache.invalidation_queue, settings.writer.prefetch),
            self._consumer(settings.cache.queue, settings.writer.prefetch),
            self._store(),
            MemoryPublisher(self._wire(self.region.broker)),
            CacheStore(settings, self._clock, self._redis()),
            audit=SimpleNamespace(close=lambda: None, deleted_at=0),
        )
        return CacheNode(settings, Authenticator(settings.cache), connections, self._clock)

    async def read(self, document_id, auths):
        answer = await self._request("GET", "", document_id, auths)
        return _annotations_in(answer.body) if answer.status == 200 else []

    async def write(self, annotation, auths):
        body = json.dumps(to_dict(annotation)).encode()
        await self._request("POST", "/annotation", annotation.documentId, auths, body)

    async def _request(self, method, suffix, document_id, auths, body=b""):
        """Skips the middleware, which only finds the caller's authorizations and audits."""

        async def chunks():
            yield body

        request = SimpleNamespace(
            raw_path=f"/UUID/{document_id}{suffix}",
            match_info={"idType": "UUID", "id": document_id},
            query={},
            content_type="application/json",
            content_length=len(body),
            content=SimpleNamespace(iter_any=chunks),
        )
        wanted = (method, "/{idType}/{id}" + suffix)
        [route] = (entry[2] for entry in self.job.routes.table() if entry[:2] == wanted)
        return await route(
            request, RequestContext(method, request.raw_path, "", auths=frozenset(auths))
        )


class _ImportWire(Wire):
    """No import lands after its retry: Accumulo resumes the transaction, and SQLite keeps order."""

    def __init__(self, network, process, server, table):
        super().__init__(network, process, server)
        self._importing = f"write {table}"

    def fate(self, what):
        fate = super().fate(what)
        return Fate.UNANSWERED if fate is Fate.LATE and what == self._importing else fate


class LoaderWorker(Worker):
    """Without the product's watcher, which goes by the real clock."""

    kind = "loader"

    def start(self):
        self.process = Process(self.name, self._on_death)
        publisher = MemoryPublisher(self._wire(self.region.broker))
        settings, network = self.region.settings, self._world.network
        wire = _ImportWire(
            network, self.process, self.region.store, settings.tables.bulk_annotations
        )
        store = MemoryStore(wire, settings.store.authorizations)
        loader = Loader(settings, store, publisher, self._wall_clock)
        self._spawn(self._load(loader))

    def problems(self):
        return self.region.jobs.waiting()

    async def _load(self, loader):
        while True:
            await self.region.until_there_is_a_job()
            for job in self._world.dice.sample(jobs := self.region.jobs.waiting(), len(jobs)):
                with suppress(Unavailable):
                    outcome = await loader.take(job)
                    assert not isinstance(outcome, Failed), outcome
            await asyncio.sleep(_LISTING_SECONDS)


def _annotations_in(body):
    return [_annotation(json.dumps(one)) for one in json.loads(body)]


@lru_cache(maxsize=4096)
def _annotation(text):
    return from_dict(json.loads(text))


class _Notes:
    """The writer's files, which a dead process can no longer change."""

    def __init__(self, disk, process):
        self.get = disk.get
        self._disk = disk
        self._process = process

    def __setitem__(self, name, number):
        if not self._process.is_dead:
            self._disk[name] = number

    def __delitem__(self, name):
        if not self._process.is_dead:
            self._disk.pop(name, None)


class _Channel(asyncio.Queue):
    """What a pipeline needs of a Faust channel."""

    def __aiter__(self):
        return self

    def __anext__(self):
        return self.get()
