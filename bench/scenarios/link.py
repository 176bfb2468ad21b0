"""A link beside the writer that feeds it.

A writer stores annotations that come one a message, which fills two outboxes. Then a link moves
each to its peer: one packed, and one an annotation a message, as a peer on DataWave needs.
Last, for its memory, a link finds a million annotations waiting, as after a peer's outage.
"""

import asyncio
from collections import defaultdict
from pathlib import Path

from annostream.streams.amqp.consumer import AmqpConsumer
from annostream.streams.amqp.topology import outbox_of
from annostream.streams.proto.annotation_pb2 import AnnotationMessage
from annostream.streams.settings.kinds import MIB
from annostream.streams.settings.schema import BrokerSettings, Settings
from bench import checks, filling, workload
from bench.draining import PEAK, RATE, Figures, drain
from bench.harness import Harness, changed
from bench.report import Column, Report, Row
from bench.timing import rate
from bench.worker import worker

_WRITER = "writer, one a message"
_LINKS = {"link": {}, "link, one a message": {"per_message": 1}}
_BACKLOG = 1_000_000
_SILENCE_SECONDS = 30
RATIO = Column("times_writer", "Times\nwriter", ".2f")
CPU = Column("cpu_us_per_annotation", "CPU µs\neach")
_BROKER_CPU = Column("cpu_us_rabbitmq", "\nRabbitMQ")
_COLUMNS = (
    Column("worker", "Worker", "s"),
    Column("annotations", "Annotations"),
    RATE,
    RATIO,
    PEAK,
    CPU,
    _BROKER_CPU,
)
_NOTES = (
    "The peers are virtual hosts of the same broker, so no network's delay is measured.",
    "The writer starts on empty tables, where it is fastest.",
    "The backlog runs once. It is put straight into the outbox, packed as a busy writer packs.",
)


def run(harness: Harness) -> Report:
    sent = harness.fresh(harness.options.warmup + harness.options.annotations)
    results: dict[str, list[Figures]] = defaultdict(list)
    for repeat in range(harness.options.repeats):
        for name, figures in _in_turn(harness, sent).items():
            results[name].append(figures)
            harness.say(f"Repeat {repeat + 1}, {name}: {figures[RATE.key]:,.0f} a second")
    rows = [Row({"worker": name, "annotations": len(sent)}, runs) for name, runs in results.items()]
    harness.say(f"Filling an outbox with {_BACKLOG:,} annotations")
    rows.append(Row({"worker": "link, backlog", "annotations": _BACKLOG}, [_backlog(harness)]))
    return Report("Annotations sent to a peer", _COLUMNS, rows, _NOTES)


def _in_turn(harness: Harness, sent: range) -> dict[str, Figures]:
    warmup = harness.options.warmup
    with harness.region(loaded=False) as first, harness.region(loaded=False) as second:
        peers = dict(zip(_LINKS, (first.settings, second.settings), strict=True))
        sections = {peer.region: peer_section(peer) | _LINKS[name] for name, peer in peers.items()}
        with harness.region(loaded=False, peers=sections) as region:
            harness.fill_idle(region, sent, per_message=1)
            writer, summary = drain(harness, region, len(sent), warmup)
            checks.expect("Stored", summary["stored"], len(sent))
            own = {key: writer[key] for key in (RATE.key, PEAK.key)}
            figures = {_WRITER: own | {CPU.key: writer["cpu_us_writer"]}}
            for name, peer in peers.items():
                others = dict.fromkeys(sections.keys() - {peer.region})
                config = changed(region, {"peers": others})
                figures[name] = measure_link(harness, config, peer, len(sent), warmup)
    for name in _LINKS:
        figures[name][RATIO.key] = figures[name][RATE.key] / writer[RATE.key]
    return figures


def _backlog(harness: Harness) -> Figures:
    with harness.region(loaded=False) as far:
        peer = far.settings
        with harness.region(loaded=False, peers={peer.region: peer_section(peer)}) as region:
            outbox = outbox_of(region.settings, peer.region)
            asyncio.run(filling.fill_as_stored(region.settings, outbox, _BACKLOG))
            return measure_link(harness, region.config, peer, _BACKLOG, harness.options.warmup)


def peer_section(peer: Settings) -> dict[str, object]:
    return {"url": peer.broker.url.get_secret_value(), "authorizations": [workload.VISIBILITY]}


def measure_link(
    harness: Harness,
    config: Path,
    peer: Settings,
    count: int,
    warmup: int,
    counter: str = "annostream_link_sent_total",
) -> Figures:
    broker_clock = harness.server_clocks["rabbitmq"]
    with worker("link", config) as link:
        before = broker_clock()
        progress = link.watch(counter, count)
        sent = progress.wall[-1].count - progress.wall[0].count
        figures = {
            RATE.key: rate(progress.wall, warmup),
            PEAK.key: link.peak_rss() / 1e6,
            CPU.key: 1e6 / rate(progress.cpu, warmup),
            _BROKER_CPU.key: 1e6 * (broker_clock() - before) / sent,
        }
        checks.expect("Sent", link.finish()["sent"], count)
    arrived = asyncio.run(_documents_queued(peer.broker, count))
    checks.expect("Annotations in the peer's queue", arrived, count)
    return figures


async def _documents_queued(broker: BrokerSettings, enough: int) -> int:
    documents: set[str] = set()
    consumer = AmqpConsumer(broker, broker.queue, prefetch=2000, prefetch_bytes=32 * MIB)
    reading = asyncio.create_task(consumer.run())
    try:
        while len(documents) < enough:
            try:
                await asyncio.wait_for(consumer.wait(), _SILENCE_SECONDS)
            except TimeoutError:
                break
            if deliveries := list(iter(consumer.poll, None)):
                for delivery in deliveries:
                    annotations = AnnotationMessage.FromString(delivery.body).annotations
                    documents.update(annotation.documentId for annotation in annotations)
                await consumer.acknowledge(deliveries[-1])
    finally:
        reading.cancel()
        await asyncio.gather(reading, return_exceptions=True)
    return len(documents)
