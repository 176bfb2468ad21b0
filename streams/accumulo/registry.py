"""What an instance publishes in ZooKeeper: its id, its tables and its live servers."""

import asyncio
import json
import random
import re
from collections.abc import Awaitable, Callable, Collection
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple, TypeVar, cast

from kazoo.client import KazooClient
from kazoo.exceptions import KazooException, NoAuthError, NoNodeError
from kazoo.protocol.states import KazooState

from annostream.streams.accumulo.rpc import Transient
from annostream.streams.accumulo.tablets import Server
from annostream.streams.errors import Misconfigured, Unavailable
from annostream.streams.support.concurrency import gather_or_cancel

T = TypeVar("T")

_RECONNECT = {"max_tries": -1, "delay": 0.05, "max_delay": 1.0}
_INSTANCES = "/accumulo/instances"
_LOCK = re.compile(r"zlock#.+#\d{10}")


class Node(NamedTuple):
    """A ZooKeeper node's content."""

    data: bytes
    # The session that keeps an ephemeral node alive.
    owner: int


class ZooKeeper:
    """Reads ZooKeeper through kazoo's threads, and caches each answer until a watch fires."""

    def __init__(self, hosts: str, timeout: float) -> None:
        self.hosts = hosts
        self._timeout = timeout
        self._client: KazooClient | None = None
        self._connected = asyncio.Event()
        self._closed = False
        self._known: dict[tuple[str, str], Any] = {}
        self._absences = 0

    async def node(self, path: str) -> Node | None:
        if (found := await self._read("get_async", path)) is None:
            return None
        return Node(found[0] or b"", found[1].ephemeralOwner % 2**64)

    async def children(self, path: str, *, fresh: bool = False) -> list[str]:
        return list(await self._read("get_children_async", path, fresh=fresh) or ())

    async def derived(
        self, name: str, derive: Callable[[], Awaitable[T | None]], *, trusts_none: bool
    ) -> T | None:
        """What `derive` works out from nodes, cached for as long as they all are."""
        known, absences, key = self._known, self._absences, ("derived", name)
        if key not in known or (known[key] is None and not trusts_none):
            found = await derive()
            if absences == self._absences:
                known[key] = found
            else:
                known.pop(key, None)
            return found
        return cast(T | None, known[key])

    def forget(self, _event: object = None) -> None:
        """Kazoo's threads call this too. A read under way then fills a dict that nobody uses."""
        self._known = {}

    async def close(self) -> None:
        self._closed = True
        self.forget()
        client, self._client = self._client, None
        if client is not None:
            await asyncio.to_thread(_stop, client)

    async def _read(self, request: str, path: str, *, fresh: bool = False) -> Any:
        if not fresh and (found := self._known.get((request, path))) is not None:
            return found
        try:
            async with asyncio.timeout(self._timeout):
                client = self._started()
                await self._connected.wait()
                known = self._known
                found = await _outcome(getattr(client, request)(path, watch=self.forget))
        except NoNodeError:
            # No watch is left on a missing node, so its absence cannot be remembered.
            self._absences += 1
            return None
        except NoAuthError as error:
            raise Misconfigured(
                f"ZooKeeper at {self.hosts} does not let clients read {path}. Check its ACL."
            ) from error
        except (KazooException, TimeoutError) as error:
            raise Transient(f"ZooKeeper at {self.hosts} does not answer") from error
        known[request, path] = found
        return found

    def _started(self) -> KazooClient:
        if self._closed:
            raise Unavailable("The Accumulo client is closed.")
        if self._client is None:
            try:
                client = KazooClient(self.hosts, connection_retry=dict(_RECONNECT))
            except ValueError as error:
                raise Misconfigured(
                    f"{self.hosts!r} is not a list of ZooKeepers. Write HOST:PORT,HOST:PORT."
                ) from error
            loop = asyncio.get_running_loop()

            def changed(state: str) -> None:
                # Watches do not outlive a connection.
                self.forget()
                up = state == KazooState.CONNECTED
                _hand_over(loop, self._connected.set if up else self._connected.clear)

            client.add_listener(changed)
            client.start_async()
            self._client = client
        return self._client


async def _outcome(result: Any) -> Any:
    loop, done = asyncio.get_running_loop(), asyncio.Event()
    result.rawlink(lambda _: _hand_over(loop, done.set))
    await done.wait()
    return result.get_nowait()


def _hand_over(loop: asyncio.AbstractEventLoop, callback: Callable[[], None]) -> None:
    # Kazoo's threads may outlive the loop.
    with suppress(RuntimeError):
        loop.call_soon_threadsafe(callback)


def _stop(client: KazooClient) -> None:
    # It complains if its thread is still trying to connect. That thread ends by itself.
    with suppress(KazooException):
        client.stop()
        client.close()


class VersionCheck:
    """Refuses an instance that is not Accumulo 2.1, the only version whose RPC we speak.

    A server of another could not be asked for its version, but each lays out ZooKeeper differently.
    """

    def __init__(self, instance: str, zookeeper: ZooKeeper) -> None:
        self._instance = instance
        self._zookeeper = zookeeper
        self._passed: str | None = None

    async def require(self, instance_id: str) -> None:
        """Undecided while no manager runs. It then looks again at the next call."""
        if instance_id == self._passed:
            return
        root = f"/accumulo/{instance_id}"
        # 2.1 renamed the master.
        if await self._zookeeper.node(f"{root}/managers") is None:
            if await self._zookeeper.node(f"{root}/masters") is not None:
                raise self._refusal("2.0 or older")
            return
        for child in await self._zookeeper.children(f"{root}/managers/lock"):
            if lock := await self._zookeeper.node(f"{root}/managers/lock/{child}"):
                # From 3.0 on, a lock holds JSON instead of an address.
                if lock.data.startswith(b"{"):
                    raise self._refusal("3.0 or newer")
                self._passed = instance_id
                return

    def _refusal(self, version: str) -> Misconfigured:
        return Misconfigured(
            f"Accumulo instance {self._instance} is version {version}. Only 2.1 is supported."
        )


class Table(NamedTuple):
    """A table's id and state."""

    id: str
    offline: bool


class Registry:
    """Looks up one instance in ZooKeeper: its id, its tables and the holders of its locks."""

    def __init__(self, instance: str, zookeeper: ZooKeeper) -> None:
        self.instance = instance
        self._zookeeper = zookeeper
        self._version = VersionCheck(instance, zookeeper)
        # Only hints: each is checked when it is used.
        self._table_ids: dict[str, str] = {}

    async def instance_id(self) -> str:
        node = await self._zookeeper.node(f"{_INSTANCES}/{self.instance}")
        if node is None or not node.data:
            known = ", ".join(sorted(await self._zookeeper.children(_INSTANCES))) or "none"
            raise Misconfigured(
                f"ZooKeeper at {self._zookeeper.hosts} knows no Accumulo instance "
                f"{self.instance!r} (it has: {known}). Check the instance's name."
            )
        await self._version.require(instance_id := node.data.decode())
        return instance_id

    async def table(self, name: str, *, fresh: bool = True) -> Table | None:
        """Unless `fresh`, a table's absence is cached too, until ZooKeeper reports a change."""
        find = partial(self._find_table, name, fresh)
        return await self._zookeeper.derived(f"table {name}", find, trusts_none=not fresh)

    async def _find_table(self, name: str, fresh: bool) -> Table | None:
        if (hint := self._table_ids.get(name)) and (table := await self._table_if(hint, name)):
            return table
        self._table_ids.pop(name, None)
        # Usually fresh, since a table that was just made must not be called missing.
        ids = await self._children("tables", fresh=fresh)
        for table in await gather_or_cancel(*(self._table_if(each, name) for each in ids)):
            if table:
                self._table_ids[name] = table.id
                return table
        return None

    async def tables_named(self, names: Collection[str]) -> set[str]:
        found = set()
        for table_id in await self._children("tables"):
            if (bare := await self._text(f"tables/{table_id}/name")) in names:
                namespace_id = await self._text(f"tables/{table_id}/namespace")
                namespace = await self._text(f"namespaces/{namespace_id}/name")
                if await self._table_if(table_id, name := f"{namespace}.{bare}".lstrip(".")):
                    found.add(name)
        return found

    async def has_namespace(self, name: str) -> bool:
        ids = await self._children("namespaces", fresh=True)
        return name in await gather_or_cancel(
            *(self._text(f"namespaces/{each}/name") for each in ids)
        )

    async def root_server(self) -> Server | None:
        """Where the root tablet was last put. That server may have died since."""
        text = await self._text("root_tablet")
        locations = json.loads(text)["columnValues"].get("loc", {}) if text else {}
        return next((tablet_server(address, hexed) for hexed, address in locations.items()), None)

    async def manager(self) -> Server:
        holder = await self._holder("managers/lock")
        # A manager takes the lock first, and fills in its address once it listens.
        if holder is None or not re.fullmatch(rb".+:[1-9]\d*", holder.data):
            raise Transient("no manager is running")
        return Server(holder.data.decode(), "managers/lock", holder.owner)

    async def any_tablet_server(self) -> Server:
        addresses = await self._children("tservers")
        random.shuffle(addresses)
        for address in addresses:
            if holder := await self._holder(f"tservers/{address}"):
                return Server(address, f"tservers/{address}", holder.owner)
        raise Transient("no tablet server is running")

    async def is_live(self, server: Server) -> bool:
        holder = await self._holder(server.lock)
        return holder is not None and holder.owner == server.session

    def forget(self) -> None:
        self._zookeeper.forget()

    async def _table_if(self, table_id: str, name: str) -> Table | None:
        namespace, dot, bare = name.rpartition(".")
        path = f"tables/{table_id}"
        if await self._text(f"{path}/name") != bare or (dot and not namespace):
            return None
        namespace_id = await self._text(f"{path}/namespace")
        if await self._text(f"namespaces/{namespace_id}/name") != namespace:
            return None
        state = await self._text(f"{path}/state")
        return None if state in (None, "DELETING") else Table(table_id, state == "OFFLINE")

    async def _holder(self, lock: str) -> Node | None:
        waiting = [child for child in await self._children(lock) if _LOCK.fullmatch(child)]
        if not waiting:
            return None
        return await self._node(f"{lock}/{min(waiting, key=lambda child: child[-10:])}")

    async def _text(self, path: str) -> str | None:
        node = await self._node(path)
        return None if node is None else node.data.decode()

    async def _node(self, path: str) -> Node | None:
        return await self._zookeeper.node(f"/accumulo/{await self.instance_id()}/{path}")

    async def _children(self, path: str, *, fresh: bool = False) -> list[str]:
        root = f"/accumulo/{await self.instance_id()}"
        return await self._zookeeper.children(f"{root}/{path}", fresh=fresh)


def tablet_server(address: str, session_hex: str) -> Server:
    return Server(address, f"tservers/{address}", int(session_hex, 16))
