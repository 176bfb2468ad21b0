"""Which annotations of the journal are retracted, by the store's tombstones and the journal's own.

The journal's count too, since it is read when the store has lost its latest writes or its tables.
A tombstone follows its annotation there, so they are collected in a pass of their own.
"""

from collections.abc import AsyncGenerator, Collection, Sequence
from contextlib import aclosing, suppress
from dataclasses import replace
from hashlib import blake2b

from annostream.streams.amqp.journal import Journal
from annostream.streams.amqp.retractions import has_retractions
from annostream.streams.codec.retractions import decode_tombstones
from annostream.streams.errors import BadInput, MissingOnBroker, MissingTable
from annostream.streams.model.envelope import RETRACTION
from annostream.streams.model.identity import Identity
from annostream.streams.model.tombstones import Parent, Tombstone, digest_of, identity_of
from annostream.streams.proto.annotation_pb2 import Annotation
from annostream.streams.settings.schema import Settings
from annostream.streams.stores.protocol import Store
from annostream.streams.stores.tombstones import Tombstones

_ERASED = 1 << 63


def tombstones_of(body: bytes) -> list[Tombstone]:
    """None, if it is another kind of message."""
    if RETRACTION.encode() in body:
        with suppress(BadInput):
            return decode_tombstones(body, local=True)[1]
    return []


class JournalTombstones:
    """Holds a hash and a number for each tombstone in a range of the journal."""

    def __init__(self, journal: Journal, store: Store, settings: Settings) -> None:
        self._journal = journal
        self._store = store
        self._broker = settings.broker
        self._stored = Tombstones(store, settings.tables)
        self._auths: Collection[str] = ()
        self._ranks: dict[bytes, int] = {}
        self._inherited: dict[bytes, frozenset[Parent]] = {}
        self._identities: set[int] = set()
        self._offsets = range(0)

    async def collect(self, start: int, end: int) -> None:
        self._auths = await self._store.authorizations()
        # Most regions have none, and are spared the pass.
        with suppress(MissingOnBroker):
            if not await has_retractions(self._broker):
                return
        async with aclosing(self._journal.read(start, end)) as messages:
            async for message in messages:
                for own in tombstones_of(message.body):
                    name = _name(*own.key)
                    self._ranks[name] = max(self._ranks.get(name, 0), _rank(own))
                    self._identities.add(hash(own.identity))
                    self._inherited.pop(name, None)
                    if own.inherited and not own.erased:
                        self._inherited[name] = own.parents
                    first = self._offsets.start if self._offsets else message.offset
                    self._offsets = range(first, message.offset + 1)

    async def retracted(self, annotations: Sequence[Annotation]) -> list[bool]:
        found = [False] * len(annotations)
        with suppress(MissingTable):
            found = await self._stored.retracted(annotations, self._auths) if annotations else []
        if not self._ranks:
            return found
        return [gone or self._names(own) for gone, own in zip(found, annotations, strict=True)]

    def offer(self, annotation: Annotation) -> Tombstone | None:
        """What a later restore needs of a retracted annotation. None if it is erased."""
        own = Tombstone.of(annotation)
        if self._ranks.get(_name(*own.key)) == _ERASED:
            return None
        return replace(self._with_versions(own), content=annotation.SerializeToString())

    async def latest(self) -> AsyncGenerator[list[Tombstone], None]:
        """Without those that a later one overrules, and those that every writer works out.

        A dependent that came after its parent's retraction is here only as a tombstone's content.
        """
        if not self._offsets:
            return
        async with aclosing(self._journal.read(self._offsets[0], self._offsets[-1])) as messages:
            async for message in messages:
                found = (own for own in tombstones_of(message.body) if _rank(own) or own.content)
                if some := [own for own in found if _rank(own) == self._ranks.get(_name(*own.key))]:
                    yield list(map(self._with_versions, some))

    def _with_versions(self, own: Tombstone) -> Tombstone:
        """With the version that an update went with, so that no correction brings it back."""
        return replace(own, parents=own.parents.union(self._inherited.get(_name(*own.key), ())))

    def _names(self, annotation: Annotation) -> bool:
        if hash(identity := identity_of(annotation)) not in self._identities:
            return False
        name = _name(identity, digest_of(annotation))
        rank = self._ranks.get(name, 0)
        return rank == _ERASED or rank % 2 == 1 or name in self._inherited


def _rank(own: Tombstone) -> int:
    return _ERASED if own.erased else own.generation


def _name(identity: Identity, digest: bytes) -> bytes:
    return blake2b("\0".join(identity).encode() + digest, digest_size=16).digest()
