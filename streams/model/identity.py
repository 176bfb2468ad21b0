"""What tells annotations apart: an identity says which one, a digest what it holds."""

import struct
from collections.abc import Sequence
from hashlib import blake2b
from itertools import chain
from typing import Any, NamedTuple

from annostream.streams.cells import Cell
from annostream.streams.codec import core

_TIMESTAMPS = slice(Cell._fields.index("timestamp"), None, len(Cell._fields))


class Address(NamedTuple):
    """Where DataWave keeps a document."""

    shard: str
    data_type: str
    uid: str

    @classmethod
    def parse(cls, text: str) -> "Address | None":
        """Read `shard/dataType/uid` or `shard:dataType:uid`."""
        for separator in "/:":
            parts = text.split(separator)
            if len(parts) == len(cls._fields) and all(parts) and "\0" not in text:
                return cls(*parts)
        return None


class Identity(NamedTuple):
    """The key under which an annotation is stored at most once."""

    shard: str
    data_type: str
    uid: str
    annotation_type: str
    annotation_id: str


def digest(cells: Sequence[Cell]) -> bytes:
    """128 bits over cells, in whatever order they come.

    Timestamps are left out: the created_date that they repeat is in a cell of its own.
    """
    if core.compiled and (computed := core.compiled.digest(cells)):
        return computed
    parts: list[Any] = list(chain.from_iterable(sorted(cells)))
    del parts[_TIMESTAMPS]
    lengths = struct.pack(f"<{len(parts) + 1}I", len(parts), *map(len, parts))
    return blake2b(lengths + b"".join(parts), digest_size=16).digest()
