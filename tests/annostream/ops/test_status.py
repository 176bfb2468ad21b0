"""`status`, and the page, of real workers."""

import asyncio
from contextlib import aclosing, asynccontextmanager

import aiohttp
import lxml.html
import pytest
from prometheus_client.parser import text_string_to_metric_families

import annostream
from annostream.dev.rabbitmq import RabbitMQ
from annostream.dev.server import free_port
from annostream.ops.status import heartbeats, metrics, overviews, page, queues, watch
from annostream.ops.status.queues import ParkedCounts
from annostream.streams.amqp.connection import bare_connection
from tests.annostream.ops.browser import render
from tests.consumers.cache.support import identity
from tests.consumers.link.mesh import Mesh
from tests.streams.amqp.support import numbered, park, reasons_parked
from tests.support.annotations import body, sample
from tests.support.servers import started
from tests.support.waiting import TIMEOUT_SECONDS, eventually

CONTENT = "harbour-secret"


@pytest.fixture(autouse=True)
def quick_reports(monkeypatch):
    for module in (heartbeats, watch):
        monkeypatch.setattr(module, "REPORT_SECONDS", 0.25)
    monkeypatch.setattr(metrics, "_POLL_SECONDS", 0.1)


@asynccontextmanager
async def serving(run):
    """Runs a worker, and gives its page's address."""
    stop, port = asyncio.Event(), free_port()
    async with asyncio.TaskGroup() as group:
        group.create_task(run(port=port, stop=stop))
        yield f"http://127.0.0.1:{port}/status"
        stop.set()


async def page_saying(url, *texts):
    async def look():
        try:
            async with aiohttp.request("GET", url) as response:
                html = await response.text()
        except aiohttp.ClientConnectionError:
            return None
        shown = " ".join(lxml.html.fromstring(html).find(".//main").itertext())
        return all(text in shown for text in texts) and html

    return await eventually(look)


async def view_where(settings, holds):
    async with (
        asyncio.timeout(TIMEOUT_SECONDS),
        aclosing(overviews(settings, keep_trying=True)) as views,
    ):
        async for view in views:
            if holds(view):
                return view
    return None


async def until_parked(region, count):
    async def there():
        return await region.depth(region.settings.broker.parked) == count

    await eventually(there)


async def until_exported(url, **depths):
    async def is_so():
        try:
            async with aiohttp.request("GET", url.replace("status", "metrics")) as response:
                families = text_string_to_metric_families(await response.text())
        except aiohttp.ClientConnectionError:
            return False
        found = {one.name: one.value for family in families for one in family.samples}
        return all(found.get(f"annostream_{n}_queue_messages") == depths[n] for n in depths)

    await eventually(is_so)


async def test_any_worker_exports_the_depths_and_none_that_it_cannot_see(make_region, caplog):
    region = await make_region(cache={"identities": identity("me", "PUBLIC")})
    broker = region.settings.broker
    await region.send(*numbered(3))
    await park(region, *numbered(2), reason="conflict")

    async with serving(region.api.run_cache) as url:
        await until_exported(url, writer=3, parked=2)
        async with serving(region.api.run_writer) as writers_url:
            await until_exported(writers_url, writer=0, parked=2)
        await until_exported(url, writer=0, parked=2)

        async with bare_connection(broker, "test") as connection:
            await (await connection.channel()).queue_delete(broker.parked)
        await region.send(*numbered(1))
        await until_exported(url, writer=1, parked=None)
        await region.api.init()
        await until_exported(url, writer=1, parked=0)
    assert caplog.text.count("worker.depth_unknown") == 1


async def test_under_an_alarm_status_leads_with_it(make_region, tmp_path, say):
    with started(RabbitMQ(tmp_path / "broker", say=say)) as node:
        region = await make_region(broker_node=node)
        broker = region.settings.broker
        tap = await region.tap(broker.dead_letter_exchange)
        await region.send(body(sample()))

        async def limit_memory(*limit):
            await asyncio.to_thread(node.ctl, "set_vm_memory_high_watermark", *limit)

        def leads(view):
            return bool(view.problems) and view.problems[0].startswith("RabbitMQ has a memory")

        async with (
            asyncio.timeout(4 * TIMEOUT_SECONDS),
            aclosing(overviews(region.settings, keep_trying=True)) as views,
        ):
            assert "Start one" in (await anext(views)).problems[0]
            await limit_memory("absolute", "1MB")
            while not leads(await anext(views)):
                pass
            # No worker has published, so only the command itself can have seen the alarm.
            alone = (await region.run("status", "--json")).summary["problems"]
            async with serving(region.api.run_writer) as url:
                while not (view := await anext(views)).has("writer"):
                    pass
                await page_saying(url, "rabbitmq-diagnostics alarms")
                while not (view := await anext(views)).owed["announcement"]:
                    pass
                await limit_memory("0.6")
                while (await anext(views)).problems:
                    pass

        assert "memory or disk alarm" in alone[0]
        assert leads(view)
        assert "Start one" in alone[1]
        assert view.owed == {"invalidation": 1, "announcement": 1, "parked": 0}
        assert "1 invalidation and 1 announcement in the store" in view.problems[-1]
        assert (await region.depth(tap), await region.depth(broker.parked)) == (0, 0)
        await region.close()


async def test_status_shows_depths_and_reasons_and_takes_nothing(make_region):
    region = await make_region()
    await region.send(*numbered(3))
    await park(region, *numbered(2), reason="conflict")
    await park(region, b"x", reason=CONTENT)
    await until_parked(region, 3)

    shown, data = await region.run("status"), (await region.run("status", "--json")).summary

    assert shown.status == 0
    assert "0 reading, 3 waiting" in shown.stdout
    assert "3: 2 conflict, 1 other" in shown.stdout
    assert "No writer is reading" in shown.stdout
    assert "store cannot be read" not in shown.stdout
    assert (data["waiting"], data["parked"], data["stored_per_second"]) == (3, 3, None)
    assert data["parked_by_reason"] == {"conflict": 2, "other": 1}
    assert await reasons_parked(region) == {"conflict": 2, CONTENT: 1}


async def test_status_says_when_it_cannot_read_the_store(lite_region):
    config = lite_region.config_with(tables={"annotations": "absent"})
    shown = await lite_region.run("status", config=config)
    assert shown.status == 0
    assert "The store cannot be read" in shown.stdout


async def test_without_a_broker_status_fails_but_watching_goes_on(lite_region):
    config = lite_region.config_with(broker={"url": f"amqp://me:hunter2@127.0.0.1:{free_port()}"})
    once = await lite_region.run("status", config=config)
    watching = await lite_region.start("status", "--watch", "--json", config=config)
    await eventually(lambda: b"\n" in watching.stdout)
    ended = await watching.end()

    assert (once.status, ended.status) == (2, 0)
    assert "cannot be reached" in once.stderr
    assert "cannot be reached" in ended.summary["problems"][0]
    assert ended.summary["waiting"] is None
    assert "hunter2" not in once.stderr + ended.stdout + ended.stderr


async def test_rates_and_lag_come_from_every_worker_and_the_page_works_in_chromium(
    make_region, tmp_path, monkeypatch
):
    async with Mesh(make_region) as mesh:
        await mesh.add("ab")
        await mesh.join(["ab"])
        down = {"url": f"amqp://me:hunter2@127.0.0.1:{free_port()}", "authorizations": ["PUBLIC"]}
        mesh.change("a", peers={"far": down})
        site = mesh["a"]
        await site.api.init()
        await park(site, b"x", reason=f"<img src=x>{CONTENT}")

        async def publish():
            for number in range(10_000):
                await site.send(body(sample(number, values=[CONTENT])))
                await asyncio.sleep(0.1)

        async with (
            serving(site.api.run_writer) as url,
            serving(site.api.run_link),
        ):
            await site.send(b"not a message")
            await until_parked(site, 2)
            publishing = asyncio.create_task(publish())
            view = await view_where(
                site.settings, lambda now: now.rates.stored and now.peers[0].sent
            )
            publishing.cancel()
            assert [(peer.name, peer.state) for peer in view.peers] == [
                ("b", "up"),
                ("far", "down"),
            ]
            assert [worker.job for worker in view.workers] == ["link", "writer"]
            await view_where(site.settings, lambda now: now.peers[1].waiting)

            html = await page_saying(url, "2 in all", "unreachable")
            assert CONTENT not in html
            assert "hunter2" not in html
            served, make_page = [], page.region_page
            monkeypatch.setattr(page, "region_page", lambda *a: served.append(1) or make_page(*a))
            dom, console = await render(url, tmp_path / "profile", seconds=5)

    assert console == []
    assert len(served) > 1, "the page did not fetch itself again"
    assert dom.find(".//h1").text == "Region a"
    assert dom.get_element_by_id("stale").get("hidden") is not None
    links = {link.findtext(".//title"): link.get("class") for link in dom.find_class("link")}
    assert links == {"b": "link up", "far": "link down"}
    assert "2 in all" in dom.get_element_by_id("parked").text_content()
    stored = dom.xpath("//svg[@aria-label='Annotations a second']/path/@d")[0]
    assert len({step.split()[1] for step in stored.split("L")[1:]}) > 1, "the line is flat"
    assert not dom.xpath("//@src | //@href")


async def test_a_stuck_writer_shows_its_lag(lite_region, monkeypatch):
    stuck = asyncio.Event()

    async def wait_for_ever(*_):
        await stuck.wait()
        raise annostream.Unavailable("down")

    monkeypatch.setattr("annostream.streams.stores.writer.StoreWriter.add", wait_for_ever)
    config = lite_region.config_with(writer={"drain_timeout": 0.01})
    await lite_region.send(body(sample()))
    async with annostream.connect(config) as api, serving(api.run_writer):
        assert await view_where(api.settings, lambda now: (now.lag or 0) > 0.5)


async def test_a_cache_nodes_page_names_nothing_that_its_metrics_do_not(make_region, amqp_url):
    peers = {"far-shore": {"url": amqp_url, "authorizations": ["PUBLIC"]}}
    region = await make_region(
        region="near-shore", peers=peers, cache={"identities": identity("app")}
    )
    await park(region, b"x", reason="conflict")
    async with (
        serving(region.api.run_writer) as whole,
        serving(region.api.run_cache) as own,
    ):
        await page_saying(whole, "near-shore", "far-shore", "parked", "Cache nodes")
        await page_saying(whole, "never compared")
        html = await page_saying(own, "All is well", "hits")
    shown = lxml.html.tostring(lxml.html.fromstring(html).find(".//main"), encoding=str)
    assert "shore" not in html
    assert not [word for word in ("conflict", "arked", "waiting", "ready") if word in shown]


async def test_a_page_view_reads_no_parked_message_and_only_get_is_served(lite_region):
    await park(lite_region, *numbered(5))
    async with serving(lite_region.api.run_writer) as url:
        await asyncio.gather(*(page_saying(url, "5 messages are parked") for _ in range(10)))
        await park(lite_region, b"one more")
        await page_saying(url, "6 messages are parked")
        async with aiohttp.request("POST", url) as response:
            assert response.status == 405
    assert [(message.body, message.redelivered) for message in await lite_region.parked()] == [
        (own, False) for own in (*numbered(5), b"one more")
    ]


async def test_beside_a_reader_of_the_parked_the_page_gives_no_count(lite_region):
    await park(lite_region, *numbered(5))
    async with serving(lite_region.api.run_writer) as url:
        async with aclosing(lite_region.api.parked.read()) as messages:
            await anext(messages)
            assert "in all" not in await page_saying(url, "cannot be counted just now")
        await page_saying(url, "5 in all")


async def test_a_count_is_bounded_and_repeated_only_after_a_change_and_a_rest(
    lite_region, monkeypatch
):
    monkeypatch.setattr("annostream.streams.amqp.parked_queue.PAGE_MESSAGES", 4)
    monkeypatch.setattr(queues, "MOST_MESSAGES", 8)
    await park(lite_region, *numbered(20))
    await until_parked(lite_region, 20)
    now = 0
    counter = ParkedCounts(lite_region.settings.broker, lambda: now)
    assert counter.is_due(20)
    await counter.take()

    assert counter.reasons == {"invalid": 8}
    assert not counter.is_due(21)
    now = queues.PAUSE_SECONDS
    assert (counter.is_due(20), counter.is_due(21)) == (False, True)
    assert len({message.body for message in await lite_region.parked()}) == 20
