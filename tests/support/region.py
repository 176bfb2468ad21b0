"""A region on the shared servers, with what tests need to look behind its API."""

import json
import uuid
from contextlib import AsyncExitStack, asynccontextmanager

import aio_pika
import tomli_w
from yarl import URL

import annostream
from annostream.streams.amqp.parked_queue import between_passes
from annostream.streams.amqp.publisher import Outgoing, Publisher
from annostream.streams.cells import Mutation, Range
from annostream.streams.model.record import prepare
from annostream.streams.proto.annotation_pb2 import AnnotationMessage
from annostream.streams.stores.opening import open_store
from annostream.streams.stores.tables import own_tables
from tests.support import commands
from tests.support.waiting import TIMEOUT_SECONDS, eventually

AUTHS = ("PUBLIC", "PRIVATE")
IDLE_SECONDS = 0.3


class Site:
    """`api` is the public API. `values` are the settings, as in the file `config`."""

    def __init__(self, folder, values):
        self.folder = folder
        self.values = values
        self.config = self.config_with()
        self.settings = annostream.load_settings(self.config)
        self.api = annostream.connect(self.settings)
        self.store = open_store(self.settings.store)
        self._publisher = Publisher(self.settings.broker)
        self._closing = AsyncExitStack()
        for connection in (self.api, self.store, self._publisher):
            self._closing.push_async_callback(connection.close)

    @property
    def vhost(self):
        return URL(self.values["broker"]["url"]).name

    async def close(self):
        await self._closing.aclose()

    def config_with(self, **sections):
        """A settings file with some keys changed; None removes one."""
        path = self.folder / f"settings-{uuid.uuid4().hex[:8]}.toml"
        path.write_text(tomli_w.dumps(with_changes(self.values, sections)))
        return path

    async def send(self, *bodies, headers=None):
        broker = self.settings.broker
        await self._publisher.publish(
            Outgoing(broker.exchange, broker.routing_key, body, headers or {}) for body in bodies
        )

    async def drain(self, **sections):
        """Run a writer in this process until the queue is empty, and return its summary."""
        async with annostream.connect(self.config_with(**sections)) as api:
            summary = await api.run_writer(until_idle=IDLE_SECONDS)
        if await self.depth(self.settings.broker.queue):
            # A busy machine can keep the first delivery waiting for longer than the idle time.
            more = await self.drain(**sections)
            return type(summary)(
                **{name: count + getattr(more, name) for name, count in vars(summary).items()}
            )
        return summary

    async def put_through(self, annotations, **options):
        """Publish, and drain."""
        await self.api.publish(annotations, **options)
        return await self.drain()

    async def drop_tables(self):
        for table in own_tables(self.settings.tables):
            await self.store.delete_table(table)

    async def run(self, *arguments, config=None, **options):
        return await commands.run("--config", config or self.config, *arguments, **options)

    async def start(self, *arguments, config=None, kind=commands.Running, **options):
        """A command that goes on running, until the test ends at the latest."""
        running = await kind.start("--config", config or self.config, *arguments, **options)
        self._closing.push_async_callback(running.kill)
        return running

    async def start_worker(self, job="writer", *arguments, ready=True, afresh=False, **sections):
        config = self.config_with(**sections)
        options = {"config": config, "kind": commands.RunningWorker, "afresh": afresh}
        worker = await self.start("run", job, "--json", *arguments, **options)
        if ready:
            await worker.until_ready()
        return worker

    async def stored(self):
        return [annotation async for annotation in self.api.read()]

    async def write_directly(self, annotations, kind="bulk_", family=b"d"):
        """As another program would: without marks, conditions or the index."""
        table, source_table = (self.values["tables"][kind + t] for t in ("annotations", "sources"))
        records = [prepare(annotation, source_family=family) for annotation in annotations]
        sources = {record.source_cell for record in records}
        await self.store.create_table(table)
        await self.store.create_table(source_table)
        await self.store.write(table, [Mutation(r.condition_cell.row, r.cells) for r in records])
        await self.store.write(source_table, [Mutation(cell.row, [cell]) for cell in sources])

    async def cells(self, table=None, auths=None):
        table = table or self.settings.tables.annotations
        auths = await self.store.authorizations() if auths is None else auths
        return [cell async for cells in self.store.scan(table, Range(), auths) for cell in cells]

    @asynccontextmanager
    async def channel(self):
        async with await aio_pika.connect(self.values["broker"]["url"]) as connection:
            yield await connection.channel()

    async def depth(self, queue):
        """Messages that wait in a queue, without those that a consumer holds."""
        async with self.channel() as channel:
            return (
                await channel.declare_queue(queue, passive=True)
            ).declaration_result.message_count

    async def take(self, queue):
        """Empty a queue, and return its messages."""
        messages = []
        async with self.channel() as channel:
            source = await channel.get_queue(queue)
            while message := await source.get(fail=False):
                await message.ack()
                messages.append(message)
        return messages

    async def parked(self):
        async with between_passes(self.settings.broker, TIMEOUT_SECONDS):
            return await self.take(self.settings.broker.parked)

    async def tap(self, exchange):
        """A new queue that gets all that goes to an exchange from now on."""
        async with self.channel() as channel:
            queue = await channel.declare_queue(f"tap-{uuid.uuid4().hex}", durable=True)
            await queue.bind(exchange, "#")
        return queue.name

    async def invalidated(self, tap):
        """The documents named by the events in a tap."""
        events = [annostream.Invalidation.decode(m.body) for m in await self.take(tap)]
        return [document for event in events for document in event.documents]

    async def journal(self, documents):
        """The journal's first messages, once they name this many documents."""
        messages, named = [], set()

        async def keep(message):
            messages.append(AnnotationMessage.FromString(message.body))
            named.update(annotation.documentId for annotation in messages[-1].annotations)
            await message.ack()

        async with self.channel() as channel:
            await channel.set_qos(100)
            journal = await channel.get_queue(self.settings.broker.journal)
            await journal.consume(keep, arguments={"x-stream-offset": "first"})
            await eventually(lambda: len(named) >= documents)
        return messages

    def write_file(self, name, annotations):
        path = self.folder / name
        path.write_text("".join(json.dumps(annostream.to_dict(a)) + "\n" for a in annotations))
        return path


def with_changes(values, sections):
    """Settings with some keys of their sections replaced; None removes one."""
    values = dict(values)
    for name, changes in sections.items():
        if isinstance(changes, dict):
            merged = values.get(name, {}) | changes
            changes = {key: value for key, value in merged.items() if value is not None}
        values[name] = changes
    return values


def login_of(accumulo):
    return {key: getattr(accumulo, key) for key in ("instance", "zookeepers", "user", "password")}


def restricted_url(rabbitmq, site, *, configure="", write="", read=""):
    """With the login of a new user, who has these rights on the site's virtual host."""
    user, password = uuid.uuid4().hex, "hunter2"
    rabbitmq.manage("PUT", f"users/{user}", {"password": password, "tags": ""})
    rights = {"configure": configure, "write": write, "read": read}
    rabbitmq.manage("PUT", f"permissions/{site.vhost}/{user}", rights)
    return str(URL(site.values["broker"]["url"]).with_user(user).with_password(password))


def sqlite_store(folder):
    return {"kind": "sqlite", "path": str(folder / "store.sqlite"), "authorizations": list(AUTHS)}


def table_names(prefix):
    names = ("annotations", "sources", "documents", "bulk_annotations", "bulk_sources")
    return {name: f"{prefix}_{name}" for name in names}
