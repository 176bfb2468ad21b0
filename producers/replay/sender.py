"""Sends what was stored before, with each update of an erased id behind that id's correction.

A store lists annotations by id, so the update can come first, and a writer would then erase it.
"""

import asyncio
from collections.abc import Callable, Collection, Iterable
from typing import Any

from annostream.producers.publish.sender import Addressed, Sender
from annostream.streams.codec.messages import Packable
from annostream.streams.errors import AnnostreamError
from annostream.streams.model.envelope import TARGET_CORRECTS, Envelope
from annostream.streams.model.identity import Identity
from annostream.streams.model.record import Record
from annostream.streams.model.tombstones import Tombstone, target_of
from annostream.streams.settings.schema import TableSettings
from annostream.streams.stores.protocol import Store
from annostream.streams.stores.tombstones import Tombstones

_LOOKUP_SECONDS = 10


class Erasures:
    """Knows which identities have an erasure, in the store or on its way there."""

    def __init__(self, store: Store, names: TableSettings) -> None:
        self._store = store
        self._stored = Tombstones(store, names)
        self._has_answered = True
        # Hashes, since there can be millions. A false match only delays an update.
        self._sent: set[int] = set()

    def note_sent(self, tombstones: Iterable[Tombstone]) -> None:
        self._sent.update(hash(own.identity) for own in tombstones if own.erases_dependents)

    async def among(self, identities: Collection[Identity]) -> set[Identity]:
        """A replay needs only the broker, so it goes on without the store's answer."""
        erased = {own for own in identities if hash(own) in self._sent}
        if identities and self._has_answered:
            try:
                async with asyncio.timeout(_LOOKUP_SECONDS):
                    found = await self._stored.of(identities, await self._store.authorizations())
                erased |= {
                    key for key, some in found.items() if any(own.erases_dependents for own in some)
                }
            except (AnnostreamError, TimeoutError):
                self._has_answered = False
        return erased


class ReplaySender(Sender):
    """Keeps such updates for the end, and marks them so that a writer waits for the others."""

    def __init__(self, erasures: Erasures, *how: Any) -> None:
        super().__init__(*how)
        self._erasures = erasures
        self._held: dict[Envelope, list[Packable]] = {}

    async def send(self, addressed: Addressed, then: Callable[[], None] | None = None) -> None:
        """`then` is dropped once any is held, so that no checkpoint passes it."""
        linked = (r for _, own in addressed for r in own if isinstance(r, Record) and r.has_links)
        updates = [
            (record, target) for record in linked if (target := target_of(record.annotation))
        ]
        erased = await self._erasures.among({i for r, t in updates for i in (r.identity, t)})
        late = {id(r) for r, target in updates if target in erased and r.identity not in erased}
        if late:
            for envelope, own in addressed:
                marked = envelope.with_parameters({TARGET_CORRECTS: "1"})
                self._held.setdefault(marked, []).extend(r for r in own if id(r) in late)
            addressed = [(sent, [r for r in own if id(r) not in late]) for sent, own in addressed]
        await super().send(addressed, None if self._held else then)

    async def __aexit__(self, kind: object, error: object, trace: object) -> None:
        if self._held and error is None:
            await super().send([*self._held.items()])
        await super().__aexit__(kind, error, trace)
