"""A rate counts only if the work was done. These look at the servers, not at a writer's word."""

import asyncio
from random import Random
from typing import cast

import aio_pika
import redis

import annostream
from annostream.dev.environment import LocalRegion
from annostream.streams.model.record import prepare
from annostream.streams.proto.annotation_pb2 import AnnotationMessage
from annostream.streams.settings.schema import Settings
from bench import workload
from bench.errors import BenchFailed
from bench.harness import Harness

_READ_BACK = 50
_JOURNAL_SILENCE_SECONDS = 30


def expect(what: str, found: int, wanted: int) -> None:
    if found != wanted:
        raise BenchFailed(f"{what}: found {found:,}, expected {wanted:,}. The run does not count.")


def all_stored(harness: Harness, region: LocalRegion, sent: range, *, indexed: bool) -> None:
    """Count the cells of a loaded region, and read a sample of what was sent back."""
    names = region.settings.tables
    cells, entries = map(int, harness.tables("count", names.annotations, names.documents))
    expect("Cells", cells, workload.cell_count(harness.loaded) + workload.cell_count(sent))
    expect("Index entries", entries, len(harness.loaded) + (len(sent) if indexed else 0))
    asyncio.run(_read_back(region.settings, sent))


def all_marked(harness: Harness, region: LocalRegion, count: int) -> None:
    """A writer goes on without Redis, so only the marks show that it was in use."""
    with redis.Redis.from_url(harness.stack.redis.url) as client:
        sets = set(client.scan_iter(f"{region.settings.redis.prefix}:mark:*:*:*", count=10_000))
        marks = sum(cast(int, client.scard(own)) for own in sets)
    expect("Marks", marks, count)


def all_journalled(region: LocalRegion, count: int) -> None:
    expect("Annotations in the journal", asyncio.run(_journalled(region.settings, count)), count)


async def _read_back(settings: Settings, sent: range) -> None:
    async with annostream.connect(settings) as connection:
        for number in Random(0).sample(sent, min(_READ_BACK, len(sent))):
            wanted = prepare(workload.annotation(number)).annotation
            wanted.analyticSourceHash = wanted.source.analyticSourceHash
            address = f"{wanted.shard}/{wanted.dataType}/{wanted.uid}"
            if await connection.get(address) != [wanted]:
                raise BenchFailed(f"Document {address} does not read back as it was sent.")


async def _journalled(settings: Settings, enough: int) -> int:
    documents: set[str] = set()
    async with await aio_pika.connect(settings.broker.url.get_secret_value()) as connection:
        channel = await connection.channel()
        await channel.set_qos(prefetch_count=10)
        journal = await channel.get_queue(settings.broker.journal)
        inbox: asyncio.Queue[aio_pika.abc.AbstractIncomingMessage] = asyncio.Queue()
        await journal.consume(inbox.put, arguments={"x-stream-offset": "first"})
        while len(documents) < enough:
            try:
                message = await asyncio.wait_for(inbox.get(), _JOURNAL_SILENCE_SECONDS)
            except TimeoutError:
                break
            stored = AnnotationMessage.FromString(message.body).annotations
            documents.update(annotation.documentId for annotation in stored)
            await message.ack()
    return len(documents)
