"""The writer while its broker, or the way there, fails: it is unready, and then goes on."""

import asyncio
from contextlib import contextmanager

import aiormq
import pytest
from yarl import URL

import annostream
from annostream.consumers.writer.batch import COMMITS_AT_ONCE
from annostream.dev.rabbitmq import RabbitMQ
from annostream.streams.amqp.consumer import AmqpConsumer
from annostream.streams.amqp.publisher import Outgoing, Publisher
from annostream.streams.proto.annotation_pb2 import AnnotationMessage
from tests.consumers.writer.support import until_stored, until_waiting, writes_hanging, writing
from tests.support.annotations import METADATA, annotation, body, sample, samples
from tests.support.proxy import Proxy
from tests.support.region import restricted_url
from tests.support.servers import closed_after, started
from tests.support.waiting import eventually

PREFETCH = 3


class WatchfulRabbitMQ(RabbitMQ):
    """Looks for consumers past their timeout five times a second, not once a minute."""

    def _environment(self, prefix):
        environment = super()._environment(prefix)
        environment["RABBITMQ_SERVER_ADDITIONAL_ERL_ARGS"] += " -rabbit channel_tick_interval 200"
        return environment


@pytest.fixture(scope="module")
def own_broker(tmp_path_factory, say):
    node = WatchfulRabbitMQ(tmp_path_factory.mktemp("broker"), say=say)
    with started(node):
        yield node


@pytest.fixture(autouse=True)
def short_pauses(monkeypatch):
    monkeypatch.setattr("annostream.streams.amqp.consumer._RECONNECT_SECONDS", 0.1)
    monkeypatch.setattr("annostream.streams.worker.runner._PROBE_SECONDS", 0.2)


@contextmanager
def hastily(settings):
    """The short timeout is only for calls that are meant to fail: others may just be slow."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(vars(settings.broker), "timeout", 0.3)
        yield


def url_of(region):
    return URL(region.values["broker"]["url"])


async def goes_on_with_its_prefetch(region, writer, stored):
    await writer.until_ready()
    await until_stored(region, samples(stored))
    if stored:
        # Or the lock could come before its entry in the log, and it would take up the prefetch.
        await region.journal(stored)
    more = samples(PREFETCH + 4, start=stored)
    with writes_hanging(region):
        await region.send(*map(body, more))
        await until_waiting(region, 4)
    await until_stored(region, samples(stored) + more)
    assert await region.parked() == []


async def test_a_connection_that_drops_just_before_the_acknowledgement(lite_region, monkeypatch):
    acknowledge, attempts = AmqpConsumer.acknowledge, []

    async def too_late(queue, last):
        if not attempts:
            network.cut()
        await acknowledge(queue, last)
        attempts.append(last)

    monkeypatch.setattr(AmqpConsumer, "acknowledge", too_late)
    async with (
        Proxy(url_of(lite_region)) as network,
        writing(lite_region, broker={"url": network.url}, writer={"prefetch": PREFETCH}) as writer,
    ):
        await lite_region.send(body(sample(0)))
        problem = await writer.until_problem("cannot be reached")
        assert url_of(lite_region).password not in problem
        await until_waiting(lite_region, 1)
        network.heal()
        await eventually(lambda: len(attempts) == 2)
        await goes_on_with_its_prefetch(lite_region, writer, stored=1)
    assert (writer.summary.stored, writer.summary.duplicates) == (PREFETCH + 5, 1)


async def test_a_network_that_goes_silent_and_fails_the_first_reconnect(lite_region, monkeypatch):
    monkeypatch.setattr(aiormq.Connection, "HEARTBEAT_GRACE_MULTIPLIER", 1)
    async with Proxy(url_of(lite_region)) as network:
        broker = {"url": str(URL(network.url).with_query(heartbeat=1)), "timeout": 1}
        async with writing(lite_region, broker=broker, writer={"prefetch": PREFETCH}) as writer:
            network.go_silent()
            await lite_region.send(body(sample(0)))
            await writer.until_problem("did not answer")
            assert await lite_region.stored() == []
            network.heal()
            await goes_on_with_its_prefetch(lite_region, writer, stored=1)


async def test_a_publish_that_silence_catches_in_mid_message_fails_in_time(lite_region):
    async with Proxy(url_of(lite_region)) as network:
        settings = annostream.load_settings(lite_region.config_with(broker={"url": network.url}))
        async with closed_after(Publisher(settings.broker)) as publisher:
            await publisher.publish([Outgoing("", "nowhere", b"", mandatory=False)])
            network.go_silent()
            # More than the sockets on the way can hold.
            large = Outgoing("", "nowhere", bytes(15 * 2**20), mandatory=False)
            with hastily(settings):
                publishing = asyncio.create_task(publisher.publish([large]))
                in_time, _ = await asyncio.wait([publishing], timeout=20)
            network.heal()
            with pytest.raises(annostream.Unavailable, match="did not answer"):
                await publishing
    assert in_time


@pytest.mark.parametrize("queue_type", ["quorum", "classic"])
async def test_a_queue_that_is_deleted_and_made_again(make_region, queue_type):
    region = await make_region(init=False)
    await region.api.init(queue_type=queue_type)
    queue = region.settings.broker.queue
    async with writing(region, writer={"prefetch": PREFETCH}) as writer:
        async with region.channel() as channel:
            await channel.queue_delete(queue)
        await writer.until_problem(f"no queue '{queue}'")
        await region.api.init(queue_type=queue_type)
        await goes_on_with_its_prefetch(region, writer, stored=0)


@pytest.mark.parametrize("lacking", ["read", "write"])
async def test_a_missing_permission_on_the_broker_is_named(lite_region, rabbitmq, lacking):
    await lite_region.send(body(sample()))
    rights = {"configure": ".*", "write": ".*", "read": ".*", lacking: ""}

    with pytest.raises(annostream.Misconfigured, match=f"{lacking} access to .*annotation"):
        await lite_region.drain(broker={"url": restricted_url(rabbitmq, lite_region, **rights)})

    await until_waiting(lite_region, 1)


async def test_a_store_that_is_down_past_the_consumer_timeout(make_region, own_broker, caplog):
    region = await make_region(broker_node=own_broker)
    policy = {"pattern": "accumulo$", "definition": {"consumer-timeout": 300}}
    own_broker.manage("PUT", f"policies{url_of(region).path}/hasty", policy)
    async with writing(region, writer={"batch_annotations": 2}) as writer:
        with writes_hanging(region):
            await region.send(*map(body, samples(9)))
            await eventually(lambda: caplog.text.count("intake.lost") >= 2)
        await until_stored(region, samples(9))
        await writer.until_ready()
    await region.drain()

    assert writer.summary.stored == 9
    assert await region.parked() == []


async def test_a_writer_drains_its_queue_during_an_alarm_and_another_sends_what_it_owed(
    make_region, own_broker, caplog, monkeypatch
):
    monkeypatch.setattr("annostream.consumers.writer.resender._LOOK_SECONDS", 0.05)
    region = await make_region(broker_node=own_broker)
    broker = region.settings.broker
    tap, journal = [
        await region.tap(x) for x in (broker.invalidation_exchange, broker.stored_exchange)
    ]
    barred = body(annotation(9, metadata=METADATA | {"visibility": "ELSEWHERE"}))
    await region.api.publish(samples(5))
    await region.send(b"\xff", barred)

    await asyncio.to_thread(own_broker.ctl, "set_vm_memory_high_watermark", "absolute", "1MB")
    try:
        for _ in range(2):
            with hastily(region.settings), pytest.raises(annostream.Unavailable, match="has a mem"):
                await region.api.publish(sample(5))
        async with writing(region, ready=False) as first:
            await first.until_problem("has a memory or disk alarm")
            await eventually(lambda: "writer.dead_lettered" in caplog.text)
        assert "broker.alarm" in caplog.text
        assert (first.summary.stored, await region.depth(tap)) == (5, 0)
        assert await region.depth(broker.queue) == 0
    finally:
        await asyncio.to_thread(own_broker.ctl, "set_vm_memory_high_watermark", "0.6")

    await region.api.publish(sample(6))
    second = await region.drain()

    # The second try to publish waited for the alarm to end, and left no copy with the broker.
    assert (second.stored, second.duplicates) == (2, 0)
    assert len(set(await region.invalidated(tap))) == 8
    sent = [AnnotationMessage.FromString(message.body) for message in await region.take(journal)]
    assert len({one.documentId for message in sent for one in message.annotations}) == 7
    parked = {one.body: one.reason async for one in region.api.parked.read()}
    assert parked == {b"\xff": "undecodable", barred: "rejected"}


async def test_an_alarm_delays_receipts_but_not_the_writer(make_region, own_broker):
    region = await make_region(broker_node=own_broker)
    # Batches overlap, but the last is stored only after the first two have been committed.
    others = samples(COMMITS_AT_ONCE, start=2)
    given = [sample(), sample(values=["dog"]), *others]
    publishing = asyncio.create_task(region.api.publish(given, per_message=1, wait=True))
    await until_waiting(region, len(given))

    await asyncio.to_thread(own_broker.ctl, "set_vm_memory_high_watermark", "absolute", "1MB")
    async with writing(region, ready=False, writer={"batch_annotations": 1}):
        try:
            await until_stored(region, [sample(), *others])
            assert not publishing.done()
        finally:
            await asyncio.to_thread(own_broker.ctl, "set_vm_memory_high_watermark", "0.6")
        summary = await publishing
    fates = [receipt.fate for receipt in summary.receipts]
    assert fates == ["stored", "parked"] + ["stored"] * len(others)
