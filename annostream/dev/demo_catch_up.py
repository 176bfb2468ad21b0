"""The demo's step in which a region is cut off, its outbox overflows, and it catches up."""

import logging
from collections.abc import Iterator
from contextlib import aclosing, contextmanager

from annostream import builders
from annostream.client import Region, connect
from annostream.dev.demo_steps import Narrator, send_all, write_all
from annostream.ops.status.gaps import read_gaps
from annostream.streams.amqp.connection import bare_connection
from annostream.streams.amqp.inspector import QueueInspector
from annostream.streams.amqp.topology import outbox_of
from annostream.streams.proto.annotation_pb2 import Annotation
from annostream.streams.settings.schema import Settings

_READINGS = 200
_OUTBOX_BYTES = 1000
_TYPE = "tide"
_EXPECTED_EVENTS = ("link.outbox_overflowed", "subscription.gap_found")


async def show_catch_up(home: Region, far: Region, narrator: Narrator) -> None:
    """The outbox for `far` must be empty. It stays small afterwards."""
    settings, name = home.settings, far.settings.region
    await _shrink_outbox(settings, name)
    await home.publish([_reading(number) for number in range(_READINGS)])
    await write_all(home)
    inspector = QueueInspector(settings.broker)
    try:
        left = (await inspector.depth(outbox_of(settings, name))).messages
    finally:
        await inspector.close()
    had_gap, before = await _has_gap(settings, name), await _readings_in(far)
    with _overflow_unlogged():
        await send_all(home)
    await write_all(far)
    has_gap, after = await _has_gap(settings, name), await _readings_in(far)
    counts = {"published": _READINGS, "left_in_outbox": left, "before": before, "after": after}
    narrator.tell(
        {"step": "catch-up", **counts, "had_gap": had_gap, "has_gap": has_gap},
        f"Stopped the link and shrank the outbox for {name} to {_OUTBOX_BYTES:,} bytes. "
        f"{settings.region} then stored {_READINGS} annotations, and {name} had {before}.\n"
        f"The outbox kept {left:,} messages, and `status` showed {_gap(had_gap)}.\n"
        f"Started the link, with no other command. {name} now has {after}, "
        f"and `status` shows {_gap(has_gap)}.",
    )


@contextmanager
def _overflow_unlogged() -> Iterator[None]:
    """The demo causes it and tells of it, so an error in the log would only alarm its reader."""

    def is_news(record: logging.LogRecord) -> bool:
        return record.__dict__["fields"]["event"] not in _EXPECTED_EVENTS

    logger = logging.getLogger("annostream")
    logger.addFilter(is_news)
    try:
        yield
    finally:
        logger.removeFilter(is_news)


async def _shrink_outbox(settings: Settings, peer: str) -> None:
    """A queue's limit is fixed when it is made."""
    async with bare_connection(settings.broker, "demo") as connection:
        await (await connection.channel()).queue_delete(outbox_of(settings, peer))
    link = settings.link.model_copy(update={"outbox_max_bytes": _OUTBOX_BYTES})
    async with connect(settings.model_copy(update={"link": link})) as region:
        await region.init(queue_type="classic")


def _reading(number: int) -> Annotation:
    document = builders.document(f"tide-gauge-{number}", "2026-04-12", data_type="text")
    source, level = builders.source("demo", "gauge"), builders.whole(f"{number} cm")
    return builders.annotation(document, _TYPE, source, level, visibility="PUBLIC")


async def _has_gap(settings: Settings, peer: str) -> bool:
    return (await read_gaps(settings)).by_peer[peer].is_open


async def _readings_in(region: Region) -> int:
    async with aclosing(region.read()) as annotations:
        return sum([one.documentId.startswith("tide-gauge-") async for one in annotations])


def _gap(is_open: bool) -> str:
    return "a gap" if is_open else "no gap"
