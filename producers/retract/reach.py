"""Tells the caller what a command did not reach: other visibilities, queues, and some peers."""

import asyncio
from collections import Counter
from contextlib import suppress

from annostream.producers.inputs.selection import listed_auths
from annostream.producers.remains import where_bytes_remain
from annostream.producers.retract.job import Job
from annostream.producers.retract.sender import TombstoneSender
from annostream.streams.amqp.connection import Hidden, connect, disconnect
from annostream.streams.amqp.inspector import QueueInspector
from annostream.streams.amqp.nodes import on_any_node
from annostream.streams.amqp.parked_queue import between_passes
from annostream.streams.amqp.probes import may_publish
from annostream.streams.amqp.publisher import peer_broker
from annostream.streams.amqp.retractions import unaware_writers
from annostream.streams.amqp.topology import outbox_of
from annostream.streams.errors import AnnostreamError, MissingOnBroker
from annostream.streams.model.filter import Filter
from annostream.streams.model.visibility import satisfies
from annostream.streams.settings.schema import BrokerSettings

_PEER_SECONDS = 5
_PASS_SECONDS = 2


def unseen(job: Job) -> str:
    """It gives no count, and is the same whether or not anything is hidden."""
    return (
        f"Searched with {listed_auths(job.auths)}. What these authorizations do not satisfy was "
        "neither matched nor counted."
    )


async def tell_unsearched(job: Job, where: Filter, inspector: QueueInspector, before: int) -> None:
    """`before` is the depth of the writers' queue when the search began."""
    broker = job.settings.broker
    sources = " --model also misses annotations whose source they do not satisfy."
    job.notify(unseen(job) + (sources if where.models else ""))
    if waiting := max(before, (await inspector.depth()).messages):
        job.notify(
            f"Not searched: the messages that were waiting in {broker.queue} ({waiting:,}). "
            "Run this again once a writer has stored them."
        )


async def tell_of_parked(job: Job) -> None:
    """The command's own tombstones make the writers pass over that queue, which hides it."""
    broker = job.settings.broker

    async def count() -> int:
        async with between_passes(broker, _PASS_SECONDS) as parked:
            return parked

    try:
        if not (parked := await on_any_node(broker, count)):
            return
        which = f"the parked messages ({parked:,})."
    except MissingOnBroker:
        # A region that DataWave set up may keep its parked messages elsewhere.
        return
    except AnnostreamError as error:
        which = f"any parked messages, which could not be counted. {error}"
    job.notify(
        f"Not searched: {which} "
        "Look for matches with `annostream parked list` before you redrive them."
    )


def tell_of_remains(job: Job) -> None:
    places = "".join(f"\n- {place}" for place in where_bytes_remain(job.settings))
    job.notify(f"Erased bytes {'could' if job.dry_run else 'may'} remain in these places:{places}")


async def tell_of_peers(job: Job, sender: TombstoneSender) -> tuple[str, ...]:
    """Returns the peers that will not get all of the tombstones."""
    settings, left_out = job.settings, []
    if not sender.visibilities:
        return ()
    brokers = {name: peer_broker(settings, name) for name in settings.peers}
    obstacles = await asyncio.gather(*(_obstacle(*peer) for peer in brokers.items()))
    for name, (obstacle, is_lasting) in zip(brokers, obstacles, strict=True):
        withheld = not_cleared(job, name, sender.visibilities)
        if withheld:
            job.notify(
                f"Peer {name} will not be told of {withheld:,}, whose visibility it is not "
                "cleared for. If it got them in another way, run this there too."
            )
        if obstacle:
            job.notify(obstacle)
        elif withheld < sender.visibilities.total():
            await _tell_of_link(job, name, sender.inspector)
        if withheld or is_lasting:
            left_out.append(name)
    return tuple(left_out)


def not_cleared(job: Job, peer: str, visibilities: Counter[bytes]) -> int:
    granted = frozenset(job.settings.peers[peer].authorizations)
    return sum(count for own, count in visibilities.items() if not satisfies(own, granted))


async def _tell_of_link(job: Job, peer: str, inspector: QueueInspector) -> None:
    with suppress(AnnostreamError):
        if (await inspector.depth(outbox_of(job.settings, peer))).readers:
            return
    job.notify(f"No link is sending to {peer}, so it is not told until one runs.")


async def _obstacle(name: str, broker: BrokerSettings) -> tuple[str | None, bool]:
    """Why the peer takes no tombstones, and whether that lasts until someone acts."""
    try:
        async with asyncio.timeout(_PEER_SECONDS):
            if await unaware_writers(broker):
                return (
                    f"Peer {name} runs a writer that knows no tombstones, such as DataWave's. "
                    "It needs its own deletion."
                ), True
            if not await _may_retract(broker):
                return (
                    f"Peer {name} does not let our login write to {broker.retractions}, so it is "
                    "not told until it grants that."
                ), True
    except MissingOnBroker:
        return (
            f"Peer {name} has no queue {broker.retraction_queue}: it runs DataWave or an earlier "
            "annostream. It needs its own deletion."
        ), True
    except Hidden:
        return (
            f"Peer {name} does not let our login ask about {broker.queue} and "
            f"{broker.retraction_queue}, so whether its writers know tombstones is unknown. The "
            "link tells it, unless it runs DataWave, which needs its own deletion."
        ), False
    except (AnnostreamError, TimeoutError):
        return (
            f"Peer {name} cannot be asked just now. The link tells it when it can, unless it runs "
            "DataWave, which needs its own deletion."
        ), False
    return None, False


async def _may_retract(broker: BrokerSettings) -> bool:
    connection = await connect(broker, "retract")
    try:
        return await may_publish(broker, connection, broker.retractions)
    finally:
        await disconnect(connection)
