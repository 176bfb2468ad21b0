"""A broker in memory, with a consumer, a publisher and an inspector for it.

They pass `test_broker_contract.py`. Only a queue with `drop-head` keeps to its limits.
"""

import asyncio
import math
from collections import deque
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from pamqp.commands import Basic
from pamqp.header import ContentHeader

from annostream.streams.amqp.dead_letters import read_parked
from annostream.streams.amqp.delivery import ConsumerState, Delivery
from annostream.streams.amqp.inspector import Depth
from annostream.streams.amqp.topology import Queue
from annostream.streams.errors import Blocked, Misconfigured, MissingOnBroker, Unavailable
from tests.simulation.network import Fate

_RECONNECT_SECONDS = 0.2
_UNSYNCED_ACKNOWLEDGEMENTS = 4
_HARMLESS = (Fate.ANSWERED, Fate.REPEATED, Fate.SLOW)


class Message(NamedTuple):
    body: bytes
    headers: dict
    redelivered: bool = False


class MemoryQueue:
    def __init__(self, network, binding, on_drop):
        self._on_drop = on_drop
        self.binding = binding
        self.ready = deque()
        self.sessions = []
        self.acknowledged = deque(maxlen=_UNSYNCED_ACKNOWLEDGEMENTS)
        self._network = network

    def add(self, message):
        network, place = self._network, len(self.ready)
        if place and network.dice.random() < network.weather.reordering:
            network.faults["reordering"] += 1
            place = network.dice.randrange(place)
        self.ready.insert(place, message)
        self.dispatch()
        while self._is_over_its_limit():
            self._network.faults["overflow"] += 1
            self._on_drop(self.ready.popleft())

    def _is_over_its_limit(self):
        limits = self.binding.arguments
        return limits.get("x-overflow") == "drop-head" and (
            len(self.ready) > limits.get("x-max-length", math.inf)
            or sum(len(one.body) for one in self.ready) > limits.get("x-max-length-bytes", math.inf)
        )

    def put_back(self, messages):
        messages = [message._replace(redelivered=True) for message in messages]
        if self._network.dice.random() < self._network.weather.reordering:
            self._network.dice.shuffle(messages)
        self.ready.extendleft(reversed(messages))
        self.dispatch()

    def dispatch(self):
        while self.ready and (free := [one for one in self.sessions if one.has_room()]):
            self._network.dice.choice(free).deliver(self.ready.popleft())

    def is_empty(self):
        return not self.ready and not any(session.held for session in self.sessions)


class BrokerServer:
    refusals = Misconfigured

    def __init__(self, name, network, on_publish=lambda outgoing: None):
        self.name = name
        self.exchanges, self.queues = {}, {}
        self.published = 0
        self.has_alarm = False
        self._network = network
        self._on_publish = on_publish

    def declare(self, parts):
        for part in parts:
            if isinstance(part, Queue):
                on_drop = partial(self.dead_letter, part.name, reason="maxlen")
                self.queues[part.name] = MemoryQueue(self._network, part, on_drop)
            else:
                self.exchanges[part.name] = part.type

    def publish(self, outgoing):
        exchange, key = outgoing.exchange, outgoing.routing_key
        any_key = self.exchange(exchange) == "fanout"
        queues = [
            queue
            for queue in self.queues.values()
            if queue.binding.exchange == exchange
            and (any_key or queue.binding.binding_key in ("#", key))
        ]
        if outgoing.mandatory and not queues:
            raise Misconfigured(f"No queue is bound to the exchange {exchange}.")
        self.published += 1
        self._on_publish(outgoing)
        for queue in queues:
            queue.add(Message(outgoing.body, outgoing.headers))

    def dead_letter(self, source, message, reason="rejected"):
        exchange = self.queue(source).binding.arguments.get("x-dead-letter-exchange")
        for queue in self.queues.values():
            if (queue.binding.exchange, queue.binding.binding_key) == (exchange, source):
                queue.add(Message(message.body, {"x-death": [{"reason": reason}]}))

    def exchange(self, name):
        if name not in self.exchanges:
            raise MissingOnBroker(f"There is no exchange {name}.")
        return self.exchanges[name]

    def queue(self, name):
        if name not in self.queues:
            raise MissingOnBroker(f"There is no queue {name}.")
        return self.queues[name]

    def sessions(self):
        return [session for queue in self.queues.values() for session in queue.sessions]

    def crash(self):
        """Every connection breaks, and the last acknowledgements are forgotten."""
        for session in self.sessions():
            session.cut()
        for queue in self.queues.values():
            forgotten = list(queue.acknowledged)
            queue.acknowledged.clear()
            queue.put_back(forgotten)


class Session:
    """One subscription. When it breaks, each end finds out in its own time."""

    def __init__(self, wire, prefetch, take):
        self.wire = wire
        self.held = {}
        self.ended = asyncio.Event()
        self._prefetch = prefetch
        self._take = take
        self._queue = None
        self._is_cut = False
        self._tag = 0
        self._under_way = []

    def open(self, queue_name):
        if self._queue is None and not self._is_cut:
            self._queue = self.wire.server.queue(queue_name)
            self._queue.sessions.append(self)
            self._queue.dispatch()

    def has_room(self):
        return len(self.held) < self._prefetch

    def deliver(self, message):
        self._tag += 1
        self.held[self._tag] = message
        if not self._under_way:
            self.wire.network.after(self.wire.network.delay(), self._arrive)
        self._under_way.append((self._tag, message))

    def acknowledge(self, tag):
        fate = self.wire.fate("acknowledge")
        if fate in (*_HARMLESS, Fate.UNANSWERED) and not self._is_cut:
            self.wire.network.after(self.wire.network.delay(), self._settle, tag)
        if fate not in _HARMLESS:
            self.cut()

    def cut(self):
        if not self._is_cut:
            self._is_cut, network = True, self.wire.network
            network.after(2 * network.delay(), self._close)
            network.after(2 * network.delay(), self.ended.set)

    def _arrive(self):
        arrived, self._under_way = self._under_way, []
        if not self._is_cut:
            self._take(arrived)

    def _settle(self, last):
        self._queue.acknowledged += [self.held.pop(tag) for tag in list(self.held) if tag <= last]
        self._queue.dispatch()

    def reject(self, tag, on_dead_letter):
        if not self._is_cut:
            on_dead_letter(self.held.pop(tag))
            self._queue.dispatch()

    def _close(self):
        if self._queue is not None:
            self._queue.sessions.remove(self)
            held, self.held = self.held, {}
            self._queue.put_back(held.values())


class MemoryConsumer:
    def __init__(self, wire, queue, *, prefetch):
        self.problem = f"Not yet subscribed to {queue}."
        self._wire = wire
        self._queue = queue
        self._prefetch = prefetch
        self._session = None
        self._number = self._received = self._acknowledged = 0
        self._inbox = deque()
        self._arrived = asyncio.Event()

    @property
    def state(self):
        has_room = not self.problem and self._received - self._acknowledged < self._prefetch
        return ConsumerState(self._number, self._received, self._acknowledged, has_room)

    async def depth(self):
        def count():
            return len(self._wire.server.queue(self._queue).ready)

        return await self._wire.ask(f"depth {self._queue}", count)

    async def run(self):
        while True:
            with suppress(Unavailable, MissingOnBroker):
                await self._consume()
            await asyncio.sleep(_RECONNECT_SECONDS)

    async def wait(self):
        while not self._inbox:
            self._arrived.clear()
            await self._arrived.wait()

    def poll(self):
        return self._inbox.popleft() if self._inbox else None

    async def acknowledge(self, last):
        if self._session is not None and last.session == self._number:
            self._session.acknowledge(last.tag)
            self._acknowledged = last.tag
            await asyncio.sleep(0)

    async def dead_letter(self, delivery):
        if self._session is not None and delivery.session == self._number:
            self._session.reject(delivery.tag, partial(self._wire.server.dead_letter, self._queue))
            await asyncio.sleep(0)

    async def _consume(self):
        session = self._session = Session(self._wire, self._prefetch, self._take)
        try:
            await self._wire.ask(f"consume {self._queue}", partial(session.open, self._queue))
            self.problem = None
            await session.ended.wait()
        finally:
            session.cut()
            self.problem = f"No longer subscribed to {self._queue}."
            self._session = None
            self._number += 1
            self._received = self._acknowledged = 0
            self._inbox.clear()

    def _take(self, arrived):
        for tag, message in arrived:
            properties = Basic.Properties(headers=message.headers)
            header = ContentHeader(properties=properties).marshal() if message.headers else b""
            delivery = Delivery(message.body, self._number, tag, header, message.redelivered)
            self._inbox.append(delivery)
            self._received = tag
        self._arrived.set()


class MemoryParkedQueue:
    """One pass over the parked messages, which meets no fault."""

    def __init__(self, queue):
        self._ready = queue.ready
        self._messages = [(read_parked(m.body, m.headers, None), m) for m in queue.ready]

    async def __aiter__(self):
        yield [parked for parked, _ in self._messages]

    def remove(self, done):
        for parked in done:
            self._ready.remove(next(message for own, message in self._messages if own is parked))


class MemoryPublisher:
    def __init__(self, wire):
        self._wire = wire

    async def publish(self, messages, patience=None):
        if messages := list(messages):
            if self._wire.server.has_alarm:
                await self._wire.ask("publish under an alarm", lambda: None)
                refusal = Blocked(await self.alarm() or "The alarm has just ended.")
                refusal.unsent = messages
                raise refusal
            what = f"publish {' '.join(message.exchange for message in messages)}"
            await self._wire.call(what, [partial(self._wire.server.publish, m) for m in messages])

    async def refusal_of(self, exchange, size):
        return None

    async def alarm(self):
        return "The broker has an alarm." if self._wire.server.has_alarm else None

    async def close(self):
        pass


class MemoryInspector:
    def __init__(self, wire, exchange):
        self._wire = wire
        self._broker = wire.server
        self._exchange = exchange

    async def find_exchange(self):
        await self._wire.ask("find exchange", partial(self._broker.exchange, self._exchange))

    async def depth(self, queue):
        messages = await self._wire.ask("depth", lambda: len(self._broker.queue(queue).ready))
        return Depth(queue, messages, readers=0)

    async def purge(self, queue):
        await self._wire.ask("empty", lambda: self._broker.queue(queue).ready.clear())

    async def close(self):
        pass
