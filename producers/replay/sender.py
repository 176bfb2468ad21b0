"""Sends what was stored before, with each update of an erased id behind that id's correction.

A store lists a document's annotations by id, so the update can come first, and a writer would
then erase it.
"""

import asyncio
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from annostream.producers.publish.sender import Addressed, Sender
from annostream.streams.codec.messages import Packable
from annostream.streams.errors import AnnostreamError
from annostream.streams.model.envelope import TARGET_CORRECTS, Envelope
from annostream.streams.model.record import Record
from annostream.streams.model.tombstones import Parent, Tombstone, as_target, targets_of
from annostream.streams.settings.schema import Settings
from annostream.streams.stores.opening import narrowed
from annostream.streams.stores.protocol import Store
from annostream.streams.stores.tombstones import Tombstones

_LOOKUP_SECONDS = 10


class Erasures:
    """Knows the erasures that this region or a peer has, or is about to get."""

    def __init__(self, store: Store, settings: Settings, peer: str | None = None) -> None:
        self._store = store
        self._stored = Tombstones(store, settings.tables)
        self._auths = None if peer is None else settings.peers[peer].authorizations
        self._asks_store = peer is None or settings.peers[peer].tombstones
        # Hashes, since there can be millions.
        self._known: set[int] = set()

    def note_sent(self, tombstones: Iterable[Tombstone]) -> None:
        self._known |= _hashes(tombstones)

    def is_erased(self, id_or_digest: object) -> bool:
        """As far as the calls of `threatened` have shown."""
        return hash(id_or_digest) in self._known

    async def threatened(self, linked: Sequence[Record]) -> list[Record]:
        """Those that name an erased id, and have not been erased themselves."""
        targets = [(record, own) for record in linked if (own := targets_of(record.annotation))]
        asked = {each for record, own in targets for each in (*own, as_target(record.identity))}
        if asked and self._asks_store:
            try:
                async with asyncio.timeout(_LOOKUP_SECONDS):
                    auths = await narrowed(self._store, self._auths)
                    found = await self._stored.of_ids(asked, auths)
                self._known |= _hashes(own for some in found.values() for own in some)
            except (AnnostreamError, TimeoutError):
                # A replay needs only the broker.
                self._asks_store = False
        return [
            record
            for record, own in targets
            if any(map(self.is_erased, own)) and not self.is_erased(record.digest)
        ]


def _hashes(tombstones: Iterable[Tombstone]) -> set[int]:
    erased = (own for own in tombstones if own.erases_dependents)
    return {hash(key) for own in erased for key in (as_target(own.identity), own.digest)}


class ReplaySender(Sender):
    """Keeps such updates until their document ends, and marks them so that writers wait too."""

    def __init__(self, erasures: Erasures, *how: Any) -> None:
        super().__init__(*how)
        self._erasures = erasures
        self._held: list[tuple[Envelope, Record]] = []
        self._previous: Sequence[Record] = ()
        self._is_old: dict[Parent, bool] = {}
        """For the erased ids that have just passed, whether no correction was among them."""

    async def send(self, addressed: Addressed, then: Callable[[], None] | None = None) -> None:
        """`then` is dropped while any is held, so that no checkpoint passes it."""
        records = [record for _, own in addressed for record in own if isinstance(record, Record)]
        linked = [record for record in records if record.has_links]
        late = {id(record): record for record in await self._erasures.threatened(linked)}
        if records and (late or self._held):
            self._note_versions([*self._previous, *records])
            self._held += (
                (sent, late[id(r)]) for sent, own in addressed for r in own if id(r) in late
            )
            rest = [(sent, [r for r in own if id(r) not in late]) for sent, own in addressed]
            addressed = [*rest, *self._release(but=records[-1].identity[:3])]
        self._previous = records or self._previous
        await super().send(addressed, None if self._held else then)

    async def __aexit__(self, kind: object, error: object, trace: object) -> None:
        if self._held and error is None:
            await super().send(self._release())
        await super().__aexit__(kind, error, trace)

    def _note_versions(self, records: Iterable[Record]) -> None:
        is_erased = self._erasures.is_erased
        for record in records:
            if is_erased(own := as_target(record.identity)):
                self._is_old[own] = self._is_old.get(own, True) and is_erased(record.digest)

    def _release(self, but: tuple[str, ...] = ()) -> Addressed:
        due: dict[Envelope, list[Packable]] = {}
        for envelope, record in self._held:
            if record.identity[:3] != but:
                # One that came with the erased version gets a tombstone, which its dependents need.
                is_old = any(map(self._is_old.get, targets_of(record.annotation)))
                mark = {} if is_old else {TARGET_CORRECTS: "1"}
                due.setdefault(envelope.with_parameters(mark), []).append(record)
        self._held = [own for own in self._held if own[1].identity[:3] == but]
        self._is_old = {own: is_old for own, is_old in self._is_old.items() if own.address == but}
        return [*due.items()]
