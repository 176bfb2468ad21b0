"""Tombstones in a backup: `export` writes them, and `replay` and a repair send them first.

Only those that the store lacks are sent, so an intact store needs no right to retract.
"""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Collection, Sequence
from contextlib import aclosing, asynccontextmanager, suppress
from dataclasses import replace
from pathlib import Path

from annostream.producers.inputs.given import GivenInput, annotations_or_paths
from annostream.producers.inputs.journal import JournalInput
from annostream.producers.inputs.opening import STORE, InputRequest, is_files
from annostream.producers.inputs.protocol import Input
from annostream.producers.publish.sender import SENDER
from annostream.producers.replay.sender import Erasures
from annostream.producers.reporting import Notify
from annostream.streams.amqp.inspector import QueueInspector
from annostream.streams.amqp.publisher import Publisher
from annostream.streams.amqp.retractions import publish_tombstones, unaware_writers
from annostream.streams.codec.retractions import local_envelope
from annostream.streams.errors import Misconfigured, MissingTable
from annostream.streams.formats.input_file import STDIN
from annostream.streams.formats.tombstone_file import is_tombstone_file, read_tombstones
from annostream.streams.model.clearance import cleared_for
from annostream.streams.model.envelope import REGION_ID, Envelope
from annostream.streams.model.filter import Filter
from annostream.streams.model.tombstones import Tombstone
from annostream.streams.model.visibility import satisfies
from annostream.streams.proto.annotation_pb2 import Annotation
from annostream.streams.settings.schema import Settings
from annostream.streams.stores.opening import narrowed
from annostream.streams.stores.protocol import Store
from annostream.streams.stores.tombstones import Tombstones

_PAUSE_SECONDS = 0.1
_LONGEST_WAIT_SECONDS = 30


def require_backup(request: InputRequest) -> None:
    if request.spec != STORE:
        raise Misconfigured("Tombstones are exported from the store. Make SOURCE `store`.")
    if replace(request.where, stored_since=None) != Filter():
        raise Misconfigured(
            "A file of tombstones holds all of them, with what is retracted. Leave out the "
            "filters, other than --auths and --stored-since, or leave out --tombstones."
        )


def tombstone_files(request: InputRequest, named: Path | None) -> tuple[InputRequest, list[Path]]:
    """Such a file may also be among the source's. The request comes back without it."""
    files = [] if named is None else [named]
    if isinstance(request.spec, Settings) or not is_files(request.spec):
        return request, files
    given = annotations_or_paths(request.spec)
    if isinstance(given, GivenInput):
        return replace(request, spec=given.annotations), files
    found = [own for own in given if own != STDIN and is_tombstone_file(Path(own))]
    rest = [own for own in given if own not in found]
    return replace(request, spec=rest), [*files, *map(Path, found)]


async def export_tombstones(
    settings: Settings,
    store: Store,
    auths: Collection[str] | None,
    write: Callable[[Sequence[Tombstone]], None],
) -> int:
    """With the content that a restore needs. Returns a count."""
    stored, held, count = Tombstones(store, settings.tables), await narrowed(store, auths), 0
    # Dependents last: one that reached a writer before its parent would be readable for a while.
    for dependents in (False, True):
        async with aclosing(stored.scan(held, content=True)) as batches:
            async for batch in batches:
                some = [own for own in batch if _is_dependent(own) == dependents]
                write(await stored.with_sources(some, held))
                count += len(some)
    return count


class TombstoneSender:
    """Sends this region's writers the tombstones that its store lacks."""

    def __init__(
        self, settings: Settings, store: Store, auths: Collection[str] | None, *, dry_run: bool
    ) -> None:
        self.lacking = 0
        self.erasures = Erasures(store, settings)
        self._broker = settings.broker
        self._store = store
        self._stored = Tombstones(store, settings.tables)
        self._auths = None if auths is None else frozenset(auths)
        self._dry_run = dry_run
        self._envelope = Envelope.of(SENDER, {REGION_ID: settings.region})
        self._publisher = Publisher(settings.broker)
        self._inspector = QueueInspector(settings.broker)
        self._last: Sequence[Tombstone] = ()

    async def send_files(self, paths: Sequence[Path]) -> None:
        # A damaged file changes nothing.
        for path in paths:
            await asyncio.to_thread(_check, path)
        for path in paths:
            for batch in read_tombstones(path):
                await self.send(batch)

    async def send_journal(self, input: Input) -> None:
        """If that is the input. What it then leaves out is sent as content for a later restore."""
        if not isinstance(input, JournalInput):
            return

        async def keep(retracted: Sequence[Annotation]) -> None:
            offers = filter(None, map(input.tombstones.offer, retracted))
            await self._publish(await self._lacking(list(offers)))

        async with aclosing(input.tombstones.latest()) as batches:
            async for batch in batches:
                await self.send(batch)
        input.on_retracted = keep

    async def send(self, tombstones: Sequence[Tombstone]) -> None:
        lacking = await self._lacking(tombstones)
        self.lacking += len(lacking)
        await self._publish(lacking)

    async def until_applied(self, notify: Notify) -> None:
        """A correction that overtook its retraction would be parked as a conflict."""
        if self.lacking:
            did = "The store lacks" if self._dry_run else "Sent the writers"
            notify(f"{did} {self.lacking:,} of the source's tombstones.")
        held = await self._store.authorizations() if self._last else frozenset()
        waiting = [own for own in self._last if satisfies(own.visibility, held)]
        deadline = time.monotonic() + _LONGEST_WAIT_SECONDS
        while waiting := await self._lacking(waiting):
            if time.monotonic() > deadline or not await self._has_writers():
                notify(
                    "The writers have yet to apply them. Until then, what they retract may be "
                    "readable. If a correction is parked as a conflict, redrive it."
                )
                return
            await asyncio.sleep(_PAUSE_SECONDS)

    async def close(self) -> None:
        await self._publisher.close()
        await self._inspector.close()

    async def _has_writers(self) -> bool:
        return bool((await self._inspector.depth(self._broker.retraction_queue)).readers)

    async def _lacking(self, tombstones: Sequence[Tombstone]) -> list[Tombstone]:
        auths = self._auths
        chosen = [own for own in tombstones if auths is None or satisfies(own.visibility, auths)]
        stored = {}
        with suppress(MissingTable):
            if chosen:
                held, identities = await self._store.authorizations(), [t.identity for t in chosen]
                found = await self._stored.of(identities, held, content=True)
                stored = {own.key: own for some in found.values() for own in some}
        return [self._cleared(own) for own in chosen if _adds(own, stored.get(own.key))]

    def _cleared(self, own: Tombstone) -> Tombstone:
        """An inline source can have a stricter visibility than its annotation."""
        if self._auths is not None:
            own = own.without_hidden_replacement(self._auths)
        if self._auths is None or (annotation := own.annotation) is None:
            return own
        cleared = cleared_for(annotation, self._auths)
        return replace(own, content=cleared.SerializeToString() if cleared else b"")

    async def _publish(self, tombstones: Sequence[Tombstone]) -> None:
        if self._dry_run or not tombstones:
            return
        if not self._last and await unaware_writers(self._broker):
            raise Misconfigured(
                "The source has tombstones, and a writer that knows none is running. It would "
                "store what is retracted. Upgrade or stop it, and run this again."
            )
        # One that only follows its parent could reveal that to a peer which may not see it.
        inherited = [own for own in tombstones if own.parents and not own.generation]
        others = [own for own in tombstones if own.generation or not own.parents]
        for sent, some in ((self._envelope, others), (local_envelope(self._envelope), inherited)):
            await publish_tombstones(self._publisher, self._broker, sent, some)
        self.erasures.note_sent(tombstones)
        self._last = tombstones


@asynccontextmanager
async def sending_tombstones(
    settings: Settings, store: Store, auths: Collection[str] | None, *, dry_run: bool
) -> AsyncIterator[TombstoneSender]:
    sender = TombstoneSender(settings, store, auths, dry_run=dry_run)
    try:
        yield sender
    finally:
        await sender.close()


def _check(path: Path) -> None:
    for _ in read_tombstones(path):
        pass


def _is_dependent(own: Tombstone) -> bool:
    return not (own.generation or own.erased)


def _adds(own: Tombstone, stored: Tombstone | None) -> bool:
    if stored is None:
        return bool(own.content) or not _is_dependent(own)
    if stored.erased:
        names_copy = own.replacement is not None and stored.replacement is None
        return stored.replaced and (names_copy or own.erases_dependents)
    lacks_content = bool(own.content) and stored.is_retracted and not stored.content
    return own.erased or own.generation > stored.generation or lacks_content
