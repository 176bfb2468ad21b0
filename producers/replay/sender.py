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
from annostream.streams.model.tombstones import Tombstone, as_target, targets_of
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
        self._sent: set[int] = set()

    def note_sent(self, tombstones: Iterable[Tombstone]) -> None:
        self._sent |= _hashes(tombstones)

    async def threatened(self, linked: Sequence[Record]) -> list[Record]:
        """Those that name an erased id, and have not been erased themselves."""
        targets = [(record, own) for record in linked if (own := targets_of(record.annotation))]
        asked = {each for record, own in targets for each in (*own, as_target(record.identity))}
        stored: set[int] = set()
        if asked and self._asks_store:
            try:
                async with asyncio.timeout(_LOOKUP_SECONDS):
                    auths = await narrowed(self._store, self._auths)
                    found = await self._stored.of_ids(asked, auths)
                stored = _hashes(own for some in found.values() for own in some)
            except (AnnostreamError, TimeoutError):
                # A replay needs only the broker.
                self._asks_store = False

        def is_erased(key: object) -> bool:
            return hash(key) in stored or hash(key) in self._sent

        return [
            record
            for record, own in targets
            if any(map(is_erased, own)) and not is_erased(record.digest)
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

    async def send(self, addressed: Addressed, then: Callable[[], None] | None = None) -> None:
        """`then` is dropped while any is held, so that no checkpoint passes it."""
        records = [record for _, own in addressed for record in own if isinstance(record, Record)]
        linked = [record for record in records if record.has_links]
        late = {id(record): record for record in await self._erasures.threatened(linked)}
        if records and (late or self._held):
            self._held += (
                (sent, late[id(r)]) for sent, own in addressed for r in own if id(r) in late
            )
            rest = [(sent, [r for r in own if id(r) not in late]) for sent, own in addressed]
            addressed = [*rest, *self._release(but=records[-1].identity[:3])]
        await super().send(addressed, None if self._held else then)

    async def __aexit__(self, kind: object, error: object, trace: object) -> None:
        if self._held and error is None:
            await super().send(self._release())
        await super().__aexit__(kind, error, trace)

    def _release(self, but: tuple[str, ...] = ()) -> Addressed:
        due: dict[Envelope, list[Packable]] = {}
        for envelope, record in self._held:
            if record.identity[:3] != but:
                due.setdefault(envelope.with_parameters({TARGET_CORRECTS: "1"}), []).append(record)
        self._held = [own for own in self._held if own[1].identity[:3] == but]
        return [*due.items()]
