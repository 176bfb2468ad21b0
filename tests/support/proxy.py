"""A TCP proxy on loopback, in front of a test's own server, that fails as a network does."""

import asyncio
import math
from contextlib import suppress

from yarl import URL

from annostream.dev.server import LOOPBACK


class Proxy:
    """Use it in `async with`. `url` is the server's URL, by way of the proxy."""

    def __init__(self, server_url, tls=None):
        self._tls = tls
        self._target = URL(server_url)
        assert self._target.host == LOOPBACK
        self.forwarded = 0
        """Bytes that reached the server."""
        self.replies_until = math.inf
        """Once `forwarded` is above this, replies are held back."""
        self._is_cut = False
        self._allowance = None
        self._flowing = {"requests": asyncio.Event(), "replies": asyncio.Event()}
        self._transports = set()
        self._relays = set()
        self.heal()

    async def __aenter__(self):
        self._listener = await asyncio.start_server(self._relay, LOOPBACK, 0, ssl=self._tls)
        self.port = self._listener.sockets[0].getsockname()[1]
        self.url = str(self._target.with_port(self.port))
        return self

    async def __aexit__(self, *exception):
        self._listener.close()
        self.cut()
        await asyncio.gather(*self._relays)
        await self._listener.wait_closed()

    @property
    def is_cut(self):
        return self._is_cut

    def cut(self):
        """Drop every connection with whatever is in flight, and each new one."""
        self._is_cut, self._allowance = True, None
        for transport in self._transports:
            transport.abort()
        self._flow()

    def cut_after(self, size):
        """Cut once this many more bytes have reached the server, even within a message."""
        self._allowance = size

    def go_silent(self, *, replies_only=False):
        """Keep connections open, and pass nothing on. With `replies_only` the server still acts."""
        self._flowing["replies"].clear()
        if not replies_only:
            self._flowing["requests"].clear()

    def heal(self):
        """What silence held back is passed on."""
        self._is_cut, self._allowance = False, None
        self._flow()

    def _flow(self):
        for flowing in self._flowing.values():
            flowing.set()

    async def _relay(self, from_client, to_client):
        self._relays.add(asyncio.current_task())
        ends = {to_client.transport}
        try:
            with suppress(OSError):
                from_server, to_server = await asyncio.open_connection(LOOPBACK, self._target.port)
                ends.add(to_server.transport)
                self._transports |= ends
                if not self._is_cut:
                    await asyncio.gather(
                        self._pump(from_client, to_server, "requests"),
                        self._pump(from_server, to_client, "replies"),
                    )
        finally:
            for transport in ends:
                transport.abort()
            self._transports -= ends
            self._relays.discard(asyncio.current_task())

    async def _pump(self, source, sink, direction):
        with suppress(OSError):
            while data := await source.read(65536):
                await self._flowing[direction].wait()
                if sink.is_closing():
                    break
                if direction == "requests":
                    self._pass_request(data, sink)
                else:
                    sink.write(data)
                await sink.drain()
        await self._flowing[direction].wait()
        sink.close()

    def _pass_request(self, data, sink):
        data = data[: self._allowance]
        sink.write(data)
        self.forwarded += len(data)
        if self.forwarded > self.replies_until:
            self.go_silent(replies_only=True)
        if self._allowance is not None:
            self._allowance -= len(data)
            if not self._allowance:
                self.cut()
