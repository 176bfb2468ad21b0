"""Marks: hashes in Redis which say that an arrival was stored and announced recently.

A duplicate with a mark is not announced again. It is still looked up in the store, which may have
been restored from a backup since. The scope names the tables, so marks are ignored after the tables
are recreated.

`marks.lua` keeps them in a few large sets, each of which expires as a whole. So a mark lasts for
`mark_ttl`, or up to a quarter longer. Losing any key can only make marks be missed.
"""

from collections.abc import Sequence
from hashlib import blake2b
from pathlib import Path

from annostream.streams.codec.decoder import Arrival
from annostream.streams.redis.connection import OptionalRedis
from annostream.streams.settings.schema import RedisSettings

FORMAT_VERSION = 3
_LUA = Path(__file__).with_suffix(".lua").read_bytes()
# Redis serves nobody else while a script runs.
_CALL_MARKS = 2000
_MEMBER = slice(2, None)
"""The part of a mark that `marks.lua` keeps in a set."""


def marks_of(arrivals: Sequence[Arrival]) -> list[bytes]:
    """What was not sent to peers has no mark, or it would keep a later arrival from being sent."""
    return [arrival.mark for arrival in arrivals if arrival.envelope.kind.is_journalled]


class Marks:
    """Reads and sets marks, which are hashes of 16 bytes. Without Redis, no mark is found."""

    def __init__(self, redis: OptionalRedis, settings: RedisSettings) -> None:
        self._redis = redis
        self._settings = settings

    async def expect_duplicates(self, scope: str, arrivals: Sequence[Arrival]) -> None:
        """Set `is_expected` on the arrivals that have a mark."""
        if marked := await self.finished(scope, marks_of(arrivals)):
            for arrival in arrivals:
                # A writer that died may have stored it again after a restore, and not announced it.
                counts = arrival.envelope.kind.is_journalled and not arrival.came_before
                arrival.is_expected = counts and arrival.mark in marked

    async def finished(self, scope: str, marks: Sequence[bytes]) -> set[bytes]:
        """Those of the marks that are set."""
        members = set(await self._run("find", scope, marks))
        return {mark for mark in marks if mark[_MEMBER] in members} if members else set()

    async def finish(self, scope: str, marks: Sequence[bytes]) -> None:
        await self._run("set", scope, marks)

    async def _run(self, operation: str, scope: str, marks: Sequence[bytes]) -> list[bytes]:
        short_scope = blake2b(scope.encode(), digest_size=8).hexdigest()
        key = f"{self._settings.prefix}:mark:{FORMAT_VERSION}:{short_scope}"
        command = ("EVAL", _LUA, 1, key, operation, self._settings.mark_ttl)
        found: list[bytes] = []
        for start in range(0, len(marks), _CALL_MARKS):
            some = b"".join(marks[start : start + _CALL_MARKS])
            found += await self._redis.call(*command, some) or ()
        return found
