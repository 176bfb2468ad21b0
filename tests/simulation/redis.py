"""A Redis in memory, with the commands that we use. It runs our own Lua scripts, on Lua 5.1 as
Redis does, and passes `test_store_contract.py`.
"""

import copy
import math
import weakref
from fnmatch import fnmatchcase
from functools import cache, partial
from hashlib import sha1

from lupa import lua51
from redis.exceptions import ConnectionError, NoScriptError

from annostream.streams.errors import Unavailable

_LUA = lua51.LuaRuntime(encoding=None)


class RedisServer:
    refusals = NoScriptError

    def __init__(self, name, clock):
        self.name = name
        self._clock = clock
        self._values, self._expiries, self._scripts = {}, {}, {}
        self._snapshot = ({}, {})
        # Python cannot collect a cycle that passes through Lua, so each run would stay in memory.
        method = weakref.WeakMethod(self._call_from_lua)

        def call(*arguments):
            return method()(*arguments)

        self._in_lua = _LUA.table_from({b"call": call, b"pcall": call})

    def flush(self):
        self._values, self._expiries = {}, {}

    def evict(self, chance):
        self._del(*[key for key in sorted(self._values) if chance() < 0.3])

    def save(self):
        self._snapshot = copy.deepcopy((self._values, self._expiries))

    def restart(self):
        """From the last snapshot, and with no script."""
        self._values, self._expiries = copy.deepcopy(self._snapshot)
        self._scripts = {}

    def execute(self, name, *arguments):
        now = self._clock()
        self._del(*[key for key, expiry in self._expiries.items() if expiry <= now])
        return self._dispatch(_encoded(name), arguments)

    def _dispatch(self, name, arguments):
        return getattr(self, f"_{name.decode().lower()}")(*map(_encoded, arguments))

    def _call_from_lua(self, name, *arguments):
        return _to_lua(self._dispatch(name, arguments))

    def _eval(self, source, *rest):
        sha = sha1(source).hexdigest().encode()
        self._scripts[sha] = _compiled(source)
        return self._evalsha(sha, *rest)

    def _evalsha(self, sha, key_count, *rest):
        if sha not in self._scripts:
            raise NoScriptError("No matching script.")
        keys, arguments = rest[: int(key_count)], rest[int(key_count) :]
        return _from_lua(
            self._scripts[sha](_LUA.table(*keys), _LUA.table(*arguments), self._in_lua)
        )

    def _time(self):
        return [b"%d" % part for part in divmod(int(self._clock() * 1e6), 10**6)]

    def _get(self, key):
        return self._values.get(key)

    def _set(self, key, value, option=None, seconds=None):
        if option == b"NX" and key in self._values:
            return None
        self._del(key)
        self._values[key] = value
        if option == b"EX":
            self._expire(key, seconds)
        return {b"ok": b"OK"}

    def _del(self, *keys):
        for key in keys:
            self._expiries.pop(key, None)
        return sum(self._values.pop(key, None) is not None for key in keys)

    _unlink = _del

    def _rename(self, key, new):
        value, expiry = self._values[key], self._expiries.get(key)
        self._del(key, new)
        self._values[new] = value
        if expiry is not None:
            self._expiries[new] = expiry
        return {b"ok": b"OK"}

    def _expire(self, key, seconds):
        if key in self._values:
            self._expiries[key] = self._clock() + int(seconds)
        return int(key in self._values)

    def _ttl(self, key):
        if key not in self._expiries:
            return -1 if key in self._values else -2
        return math.ceil(self._expiries[key] - self._clock())

    def _scan(self, cursor, match, pattern, *count):
        return [b"0", [key for key in self._values if fnmatchcase(key, pattern)]]

    def _sadd(self, key, *members):
        return self._hset(key, *(part for member in members for part in (member, b"")))

    def _smismember(self, key, *members):
        return [int(member in self._values.get(key, ())) for member in members]

    def _hget(self, key, field):
        return self._values.get(key, {}).get(field)

    def _hgetall(self, key):
        return [part for pair in self._values.get(key, {}).items() for part in pair]

    def _hkeys(self, key):
        return list(self._values.get(key, ()))

    def _hlen(self, key):
        return len(self._values.get(key, ()))

    def _hstrlen(self, key, field):
        return len(self._hget(key, field) or b"")

    def _hset(self, key, *pairs):
        before = self._hlen(key)
        self._values.setdefault(key, {}).update(zip(pairs[::2], pairs[1::2], strict=True))
        return self._hlen(key) - before

    def _hsetnx(self, key, field, value):
        return self._hset(key, field, value) if self._hget(key, field) is None else 0

    def _hincrby(self, key, field, growth):
        total = int(self._hget(key, field) or 0) + int(growth)
        self._hset(key, field, b"%d" % total)
        return total

    def _hdel(self, key, *fields):
        held = self._values.get(key, {})
        removed = sum(held.pop(field, None) is not None for field in fields)
        if not held:
            self._del(key)
        return removed


class MemoryRedis:
    """Stands in for the driver's client."""

    def __init__(self, wire):
        self._wire = wire

    async def execute_command(self, *command):
        what = command[3 + command[2]] if command[0] == "EVALSHA" else command[0]
        try:
            return await self._wire.ask(what, partial(self._wire.server.execute, *command))
        except Unavailable as error:
            raise ConnectionError(str(error)) from None

    async def aclose(self):
        pass


@cache
def _compiled(source):
    return _LUA.eval(b"function(KEYS, ARGV, redis)\n%b\nend" % source)


def _encoded(value):
    if isinstance(value, bytes):
        return value
    return value.encode() if isinstance(value, str) else b"%d" % value


def _to_lua(reply):
    if isinstance(reply, list):
        return _LUA.table(*map(_to_lua, reply))
    if isinstance(reply, dict):
        return _LUA.table_from(reply)
    return False if reply is None else reply


def _from_lua(value):
    if lua51.lua_type(value) == "table":
        return [_from_lua(value[index + 1]) for index in range(len(value))]
    if value is None or value is False:
        return None
    return value if isinstance(value, bytes) else int(value)
