"""One call of the client's: its retries, and its faults turned into errors that name the cause."""

import asyncio
import random
from collections.abc import Awaitable, Callable, Collection, Mapping
from contextlib import suppress
from time import monotonic
from typing import TypeVar

from annostream.streams.accumulo.cluster import Cluster
from annostream.streams.accumulo.rpc import (
    Denied,
    RefusalKind,
    Refused,
    Security,
    ServerFault,
    Stalled,
    Transient,
)
from annostream.streams.accumulo.tablets import Server
from annostream.streams.errors import AnnostreamError, Misconfigured, MissingTable, Unavailable
from annostream.streams.support.concurrency import gather_or_cancel

T = TypeVar("T")

_FIRST_PAUSE = 0.01
_LONGEST_PAUSE = 0.5
_TICK_SECONDS = 0.5


class Operation:
    """Retries one call of the client's until the timeout, and turns its faults into errors."""

    def __init__(
        self, cluster: Cluster, action: str, table: str = "", auths: Collection[str] = ()
    ) -> None:
        """`action` completes "could not ...", and is followed by the table if there is one."""
        self._cluster = cluster
        self._action = f"{action} table {table}" if table else action
        self._table = table
        self._auths = auths
        self._table_id: str | None = None
        self._deadline = self._next_tick = 0.0
        self._ticker: asyncio.TimerHandle | None = None
        self._pause = _FIRST_PAUSE

    async def run(self, attempt: Callable[[], Awaitable[T]]) -> T:
        """Repeat the attempt while its faults are transient, until the timeout."""
        self._next_tick = monotonic()
        self._deadline, self._pause = self._next_tick + self._cluster.timeout, _FIRST_PAUSE
        self._tick()
        try:
            return await self._repeat(attempt)
        finally:
            self._stop_ticking()

    def _tick(self) -> None:
        """Time in which the event loop stood still, as behind a pager, is not the server's."""
        self._stop_ticking()
        now = monotonic()
        self._deadline += max(0, now - self._next_tick)
        self._next_tick = now + _TICK_SECONDS
        self._ticker = asyncio.get_running_loop().call_later(_TICK_SECONDS, self._tick)

    def _stop_ticking(self) -> None:
        if self._ticker:
            self._ticker.cancel()

    async def _repeat(self, attempt: Callable[[], Awaitable[T]]) -> T:
        while True:
            try:
                return await attempt()
            except Transient as fault:
                await self._wait(fault)
            except Stalled as fault:
                raise self._unavailable(str(fault)) from None
            except (Denied, Refused, ServerFault) as fault:
                if not await self._is_server_behind(fault):
                    raise await self._explain(fault) from None
                await self._wait(Transient("a server does not know the table yet"))

    async def table_id(self) -> str:
        """The table's id. Raises if the table was recreated since an earlier attempt."""
        table = await self._cluster.registry.table(self._table)
        if table is None:
            raise self._missing()
        if self._table_id not in (None, table.id):
            raise self._unavailable("the table was deleted and made again meanwhile")
        self._table_id = table.id
        if table.offline:
            raise Transient("the table is offline")
        return table.id

    def check_time(self) -> None:
        """A scan that is stuck on its server answers for ever, each time with nothing."""
        self._tick()
        if monotonic() > self._deadline:
            raise Transient("a tablet server is still scanning. Its log says if a file is damaged")

    async def fence(self, server: Server, end_session: Callable[[], Awaitable[bool]]) -> None:
        """Return once a session whose reply was lost can write no more."""
        while True:
            try:
                if not await self._cluster.registry.is_live(server) or await end_session():
                    return
                raise Transient(f"{server.address} is still busy with a write")
            except Transient as fault:
                await self._wait(fault)

    async def _wait(self, fault: Transient) -> None:
        self._tick()
        left = self._deadline - monotonic()
        if left <= 0:
            raise self._unavailable(f"after {self._cluster.timeout:g} s, {fault}") from fault
        await asyncio.sleep(min(left, self._pause * random.uniform(0.5, 1)))
        self._pause = min(self._pause * 2, _LONGEST_PAUSE)

    async def _is_server_behind(self, fault: Denied | Refused | ServerFault) -> bool:
        """Each server caches the tables' names, so for a moment it may deny one that is new."""
        is_denied = isinstance(fault, Denied) and fault.code == Security.NO_TABLE
        is_refused = isinstance(fault, Refused) and fault.kind == RefusalKind.NO_TABLE
        if self._table and (is_denied or is_refused):
            self._cluster.registry.forget()
            with suppress(Transient):
                table = await self._cluster.registry.table(self._table)
                return table is not None and self._table_id in (None, table.id)
        return False

    async def _explain(self, fault: Denied | Refused | ServerFault) -> AnnostreamError:
        if isinstance(fault, Refused):
            if self._table and fault.kind in (RefusalKind.NO_TABLE, RefusalKind.NO_NAMESPACE):
                return self._missing()
            return Misconfigured(f"Accumulo refused to {self._action}: {fault}")
        # A table that is being deleted also shows as a lack of permission, or as a server's fault.
        if self._table_id is not None:
            self._cluster.registry.forget()
            with suppress(Transient):
                await self.table_id()
        if isinstance(fault, ServerFault):
            return self._unavailable(f"{fault}. That server's log has the reason")
        return self._denial(fault.code)

    def _denial(self, code: int) -> AnnostreamError:
        if self._table and code in (Security.NO_TABLE, Security.NO_NAMESPACE):
            return self._missing()
        user, instance = self._cluster.user, self._cluster.registry.instance
        causes: dict[int, str] = {
            Security.BAD_CREDENTIALS: f"The login of user {user} was refused. "
            "Check the user and the password.",
            Security.DENIED: f"User {user} lacks the permission. Have it granted.",
            Security.NO_USER: "There is no such user.",
            Security.BAD_AUTHORIZATIONS: f"User {user} does not hold all of the authorizations "
            f"{', '.join(sorted(self._auths))}. Ask for fewer, or have them granted.",
            Security.WRONG_INSTANCE: "The server belongs to another instance. "
            "Check the instance's name and the ZooKeepers.",
            Security.INVALID_TOKEN: "The instance takes no passwords. Set [store.kerberos].",
        }
        cause = causes.get(code, f"Security error {code}, as user {user}. See the server's log.")
        return Misconfigured(f"Accumulo instance {instance} refused to {self._action}. {cause}")

    def _missing(self) -> MissingTable:
        return MissingTable(
            f"Accumulo instance {self._cluster.registry.instance} has no table {self._table}. "
            "Check the name, or run `annostream init`."
        )

    def _unavailable(self, cause: str) -> Unavailable:
        instance = self._cluster.registry.instance
        return Unavailable(f"Accumulo instance {instance} could not {self._action}: {cause}.")


async def on_each_server(
    work: Mapping[Server, T], call: Callable[[Server, T], Awaitable[None]]
) -> None:
    """In parallel. A transient fault waits for the other servers, so that their work is kept."""
    faults: list[Transient] = []

    async def call_one(server: Server) -> None:
        try:
            await call(server, work[server])
        except Transient as fault:
            faults.append(fault)

    if len(work) == 1:
        await call_one(*work)
    else:
        await gather_or_cancel(*map(call_one, work))
    try:
        if faults:
            raise faults[0]
    finally:
        # The traceback holds this frame, so they would be a cycle that keeps the call's data.
        faults.clear()
