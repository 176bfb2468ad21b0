"""Framed Thrift connections, a pool of them, and the limit on the size of their frames.

A connection serves one caller at a time. It goes back to the pool only between whole exchanges, so
that a cancelled or failed call can never leave its reply for the next caller.
"""

import asyncio
import random
from collections import defaultdict
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from math import inf
from ssl import SSLContext
from time import monotonic
from typing import Any, NamedTuple, TypeAlias, TypeVar

from annostream.streams.accumulo import sasl, thrift
from annostream.streams.accumulo.rpc import HungUp, Lost, Method, ServerFault, Transient
from annostream.streams.accumulo.tablets import Tablet
from annostream.streams.errors import Misconfigured, TooLarge, Unavailable
from annostream.streams.support.concurrency import groups
from annostream.streams.support.network import tls_remedy, write_or_reset

T = TypeVar("T")
Arguments: TypeAlias = Mapping[int, thrift.Value | None]
# Whether a call is answered that has a string of this length, in a frame of at least this size.
Probe = Callable[[int, int], Awaitable[bool]]

# Accumulo's own calls would not get through a lower limit.
SMALLEST_LIMIT = 4096
# More than a call's name, ids and list headers take.
CALL_OVERHEAD = 128
_TABLET_OVERHEAD = 8
_CONFIRMATIONS = 12

MAX_CONNECTIONS = 32
# Short, so that time is left to find the tablets of a host that has gone silent.
_CONNECT_SECONDS = 5.0
# Firewalls drop idle connections without telling either end.
_IDLE_SECONDS = 60.0
_READ_BUFFER = 1024 * 1024
_TLS_ALERT = b"\x15\x03"
# Thrift's SASL server hangs up on a framed message without a word, as a dying server does.
_PERHAPS_KERBEROS = " unanswered. If it always does, it requires Kerberos: set [store.kerberos]"


class FrameLimit(NamedTuple):
    """The largest frame that a server takes.

    Thrift's non-blocking server counts the frame, and then its longest string once more.
    """

    safe: int
    """A frame of this size fits whatever it holds."""
    most: int
    """A larger one fits if it stays within this together with its longest string."""

    def admits(self, message: bytes) -> bool:
        size = len(message)
        return size <= self.safe or (
            size <= self.most and size + _longest(thrift.read_message(message).body) <= self.most
        )


def _longest(value: object) -> int:
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list | tuple):
        return max(map(_longest, value), default=0)
    return len(value) if isinstance(value, bytes) else 0


async def find_limit(lost: int, answers: Probe) -> FrameLimit | None:
    """The limit that explains why a frame of `lost` bytes went unanswered, if one does.

    A server does not tell its limit to an ordinary user. It hangs up on a larger frame, as it does
    when it dies. So a limit is believed only once the server has answered a harmless call of
    exactly that size, and hung up on one that is a byte larger, many times and in a random order.
    An outage does not depend on one byte, so it passes that test less than once in two million.
    """
    fits, too_large = SMALLEST_LIMIT, lost
    if lost <= fits or not await answers(fits, 0) or await answers(lost, 0):
        return None
    while too_large - fits > 1:
        # Doubling first keeps the probes near the limit, however large the lost frame was.
        size = min(2 * fits, (fits + too_large) // 2)
        if await answers(size, 0):
            fits = size
        else:
            too_large = size
    counts_twice = await answers(0, 2 * fits)
    for size in random.sample([fits, too_large] * _CONFIRMATIONS, 2 * _CONFIRMATIONS):
        if await answers(size, 0) != (size == fits):
            return None
    if await answers(0, 2 * fits) != counts_twice:
        return None
    return FrameLimit(fits, 2 * fits if counts_twice else fits)


def calls(
    work: Mapping[Tablet, Sequence[T]], size_of: Callable[[T], int], room: int
) -> Iterator[dict[Tablet, list[T]]]:
    """The work in its order, cut into calls. An item that exceeds `room` is alone in its call."""
    call: dict[Tablet, list[T]] = {}
    total = 0
    for tablet, items in work.items():
        overhead = len(tablet.extent().data) + _TABLET_OVERHEAD
        for group in groups(items, size_of, room - overhead):
            size = overhead + sum(map(size_of, group))
            if call and total + size > room:
                yield call
                call, total = {}, 0
            call[tablet] = group
            total += size
    if call:
        yield call


class Connection:
    """One socket to a server, which carries one call at a time."""

    def __init__(
        self,
        address: str,
        reader: asyncio.StreamReader,
        writer: asyncio.StreamWriter,
        timeout: float,
        layer: sasl.Layer | None = None,
    ) -> None:
        self.layer = layer
        """What was agreed on, if the connection has a Kerberos login."""
        self.frame_limit: FrameLimit | None = None
        """The server's, if it is known. A larger call raises `TooLarge`, and is not sent."""
        self.largest_unanswered = 0
        """The largest frame that was sent since the last reply."""
        self._address = address
        self._reader = reader
        self._writer = writer
        self._timeout = timeout
        self._sequence = 0
        self._unread_replies = 0
        self._in_step = True
        self._last_used = monotonic()
        # A server checks a ticket only once, so a locked principal could otherwise work for ever.
        self._expiry = monotonic() + (layer.seconds if layer else inf)

    @property
    def reusable(self) -> bool:
        closed = self._writer.is_closing() or self._reader.at_eof()
        fresh = monotonic() < min(self._last_used + _IDLE_SECONDS, self._expiry)
        return self._in_step and not closed and fresh

    async def call(self, method: Method, arguments: Arguments) -> Any:
        """The method's result, or the fault that stands for what it threw."""
        message = self._message(method, arguments)
        async with self._exchange():
            await self._write(message)
            while self._unread_replies:
                await self._read_frame()
                self._unread_replies -= 1
            reply = thrift.read_message(await self._read_frame(), method.shortcuts)
            if reply.sequence != self._sequence:
                raise thrift.Malformed("it answers another request")
        self.largest_unanswered = 0
        if reply.kind == thrift.EXCEPTION:
            raise ServerFault(f"{self._address}: {reply.body.get(1, b'').decode(errors='replace')}")
        for field, thrown in reply.body.items():
            if field > len(method.throws):
                raise ServerFault(f"{self._address}: {method.name} threw exception {field}")
            if field:
                raise method.throws[field - 1](thrown)
        return reply.body.get(0)

    async def send(self, method: Method, arguments: Arguments) -> None:
        """Does not wait for a reply. If the method has one, the next call skips it."""
        message = self._message(method, arguments)
        async with self._exchange():
            await self._write(message)
            self._unread_replies += not method.oneway

    async def answers(self, method: Method, arguments: Arguments, size: int) -> bool:
        """Whether a call is answered in a frame padded to this size. It ends the connection."""
        message = self._message(method, arguments).ljust(size, b"\0")
        try:
            async with self._exchange():
                await self._write(message)
                await self._read_frame()
        except HungUp:
            return False
        finally:
            self.abort()
        return True

    def abort(self) -> None:
        self._writer.transport.abort()

    async def closed(self) -> None:
        with suppress(OSError):
            await self._writer.wait_closed()

    @asynccontextmanager
    async def _exchange(self) -> AsyncIterator[None]:
        self._in_step = False
        try:
            async with asyncio.timeout(self._timeout):
                yield
        except TimeoutError as error:
            raise Lost(f"{self._address} did not answer") from error
        except (OSError, EOFError) as error:
            # With TLS 1.3, a client learns only now that its certificate was refused.
            _refuse_bad_tls(self._address, error)
            hint = _PERHAPS_KERBEROS if self._sequence == 1 and not self.layer else ""
            raise HungUp(f"{self._address} closed the connection{hint}") from error
        except thrift.Malformed as error:
            raise Lost(f"{self._address} sent a bad reply: {error}") from error
        self._in_step = True
        self._last_used = monotonic()

    def _message(self, method: Method, arguments: Arguments) -> bytes:
        self._sequence = self._sequence % (2**31 - 1) + 1
        kind = thrift.ONEWAY if method.oneway else thrift.CALL
        message = thrift.message(kind, self._sequence, method.name, thrift.struct(arguments))
        if self.frame_limit and not self.frame_limit.admits(message):
            raise TooLarge(
                f"It needs a request of {len(message):,} bytes, and Accumulo at {self._address} "
                f"takes such a request only up to {self.frame_limit.safe:,}. Make it smaller, "
                "or raise Accumulo's rpc.message.size.max."
            )
        return message

    async def _write(self, message: bytes) -> None:
        self.largest_unanswered = max(self.largest_unanswered, len(message))
        if self.layer and self.layer.wraps:
            message = self.layer.wrap(message)
        # Not `writelines`: in Python 3.12, it raises TypeError once the connection is lost.
        write_or_reset(self._writer, len(message).to_bytes(4) + message)
        await self._writer.drain()

    async def _read_frame(self) -> bytes:
        # With the message's first byte, so as not to wait for a length that is no length.
        head = await self._reader.readexactly(5)
        size = int.from_bytes(head[:4])
        if self.layer and self.layer.wraps and size:
            return self.layer.unwrap(head[4:] + await self._reader.readexactly(size - 1))
        if head[4] == thrift.PROTOCOL_ID and size:
            return head[4:] + await self._reader.readexactly(size - 1)
        if head.startswith(_TLS_ALERT):
            raise Misconfigured(f"Accumulo at {self._address} requires TLS. Set store.tls.")
        raise thrift.Malformed("it is not framed Thrift")


class Pool:
    """Lends connections by address, and keeps idle ones for reuse."""

    def __init__(
        self, timeout: float, ssl: SSLContext | None, kerberos: sasl.Login | None = None
    ) -> None:
        self._timeout = timeout
        self._ssl = ssl
        self._kerberos = kerberos
        self._idle: defaultdict[str, list[Connection]] = defaultdict(list)
        self._open: set[Connection] = set()
        self._slots: defaultdict[str, asyncio.Semaphore] = defaultdict(
            lambda: asyncio.Semaphore(MAX_CONNECTIONS)
        )
        self._closed = False

    @asynccontextmanager
    async def borrow(self, address: str, *, new: bool = False) -> AsyncIterator[Connection]:
        slots = self._slots[address]
        try:
            async with asyncio.timeout(self._timeout):
                await slots.acquire()
        except TimeoutError as error:
            raise Transient(f"all connections to {address} are busy") from error
        try:
            idle = None if new else self._take_idle(address)
            connection = idle or await self._connect(address)
            try:
                yield connection
            finally:
                if connection.reusable:
                    self._idle[address].append(connection)
                else:
                    self._drop(connection)
        finally:
            slots.release()

    async def close(self) -> None:
        self._closed = True
        connections = list(self._open)
        self._idle.clear()
        for connection in connections:
            self._drop(connection)
        for connection in connections:
            await connection.closed()

    def _take_idle(self, address: str) -> Connection | None:
        idle = self._idle[address]
        while idle:
            if (connection := idle.pop()).reusable:
                return connection
            self._drop(connection)
        return None

    def _drop(self, connection: Connection) -> None:
        self._open.discard(connection)
        connection.abort()

    def _drop_stale(self) -> None:
        """Nobody asks again for a connection to a server that has left."""
        for idle in self._idle.values():
            for connection in [each for each in idle if not each.reusable]:
                idle.remove(connection)
                self._drop(connection)

    async def _connect(self, address: str) -> Connection:
        self._drop_stale()
        host, _, port = address.rpartition(":")
        host = host.strip("[]")
        context = await self._kerberos.begin(host, self._timeout) if self._kerberos else None
        seconds = min(self._timeout, _CONNECT_SECONDS)
        try:
            async with asyncio.timeout(seconds):
                reader, writer = await asyncio.open_connection(
                    host, int(port), ssl=self._ssl, limit=_READ_BUFFER
                )
        except OSError as error:
            _refuse_bad_tls(address, error)
            how = f"{address} with TLS" if self._ssl else address
            raise Transient(f"cannot connect to {how} ({str(error) or 'no answer'})") from error
        handshake = sasl.Handshake(address, reader, writer, context) if context else None
        try:
            layer = await handshake.run(seconds) if handshake else None
        except BaseException:
            writer.transport.abort()
            raise
        connection = Connection(address, reader, writer, self._timeout, layer)
        if self._closed:
            connection.abort()
            raise Unavailable("The Accumulo client is closed.")
        self._open.add(connection)
        return connection


def _refuse_bad_tls(address: str, error: Exception) -> None:
    if remedy := tls_remedy(error):
        raise Misconfigured(f"TLS with Accumulo at {address} failed: {error}. {remedy}") from error
