"""`reclassify`: stores copies under another visibility, and then erases the originals.

An original is erased only once its copy, and the copies of all that are related to it, have been
read back from the store. The erasure names the copy, so that each region's writer can copy the
dependents that this command does not find: see `stores/replacements.py`.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from contextlib import aclosing
from dataclasses import dataclass
from functools import partial

from annostream.producers.inputs.selection import listed_auths
from annostream.producers.publish.checking import Stamp
from annostream.producers.publish.sender import (
    DEFAULT_PER_MESSAGE,
    SENDER,
    Addressed,
    RateLimits,
    Sender,
    id_type_tag,
    open_sender,
)
from annostream.producers.retract import reach
from annostream.producers.retract.copies import (
    Key,
    Original,
    generations,
    link,
    related,
)
from annostream.producers.retract.job import (
    Attempt,
    Job,
    is_by_log,
    is_undated,
    matches,
)
from annostream.producers.retract.retraction import kept_matches
from annostream.producers.retract.sender import (
    Effect,
    TombstoneSender,
    Waiter,
    not_stored,
    open_tombstone_sender,
    versions,
)
from annostream.streams.cells import Cell
from annostream.streams.errors import InvalidAnnotation, Misconfigured, Unavailable
from annostream.streams.model import layout, tombstone_layout
from annostream.streams.model.copies import replacement_by
from annostream.streams.model.envelope import REGION_ID, Envelope
from annostream.streams.model.filter import Filter, tests_of
from annostream.streams.model.identity import Identity, digest
from annostream.streams.model.record import Record
from annostream.streams.model.tombstones import Tombstone, address_of, parents_of
from annostream.streams.model.validation import VISIBILITY
from annostream.streams.model.visibility import satisfies
from annostream.streams.proto.annotation_pb2 import Annotation
from annostream.streams.stores.dependents import DOCUMENTS_AT_ONCE
from annostream.streams.stores.indexes import entry_cell, id_types_of
from annostream.streams.stores.reader import Reader, Stored
from annostream.streams.support.concurrency import groups
from annostream.streams.support.text import quote


@dataclass(frozen=True)
class ReclassifySummary:
    """What `reclassify` found, and how far that has taken effect in this region."""

    matched: int
    dependents: int
    """Updates and derived annotations that are copied with them."""
    unchanged: int
    """Originals that were left as they are, since a copy could not be stored."""
    retraction: str | None
    """The id of the originals' erasure, which the copies have as `reclassified`."""
    pending: int
    """Copied, but the original's erasure is not yet applied by a writer."""
    peers_left_out: tuple[str, ...]


async def reclassify(
    job: Job, where: Filter, visibility: str, reason: str, *, resume: bool
) -> ReclassifySummary:
    Stamp(visibility=visibility)
    attempt = Attempt(job, where, reason, ("reclassify", visibility), resume=resume)
    if not satisfies(visibility.encode(), job.auths):
        raise Misconfigured(
            f"Nothing was changed. The store's account does not satisfy {quote(visibility)}, so "
            f"it could not read the copies back. It has {listed_auths(job.auths)}. Check the "
            "spelling, or grant it and the writer's account the authorizations."
        )
    broker = job.settings.broker
    async with (
        open_tombstone_sender(job) as eraser,
        open_sender(
            broker, DEFAULT_PER_MESSAGE, RateLimits(), job.notify, job.on_refusal
        ) as sender,
        aclosing(matches(job, where)) as batches,
    ):
        queue = await eraser.inspector.depth()
        if not (queue.readers or job.dry_run):
            raise Unavailable(
                f"Nothing was changed. No writer is reading {queue.queue}, so no copy would be "
                "stored. Start one with `annostream run writer`."
            )
        change = _Change(job, where, visibility, attempt, sender, eraser)
        async for annotations in batches:
            await change.make(annotations)
        # Copies that are only late must be recognised by the next run, and not made a second time.
        if not (job.dry_run or change.unchanged):
            attempt.end()
        await reach.tell_unsearched(job, where, eraser.inspector, queue.messages)
        await _tell_of_retracted(job, where, visibility.encode())
        await reach.tell_of_parked(job)
        left_out = await reach.tell_of_peers(job, eraser)
        eraser.report_pending()
    for peer in job.settings.peers:
        if lost := reach.not_cleared(job, peer, change.visibilities):
            job.notify(
                f"Peer {peer} is not cleared for {lost:,} of the copies. Updates and derived "
                "annotations that only it holds are kept there, out of sight."
            )
    pending = eraser.effects[Effect.PENDING]
    return ReclassifySummary(
        change.matched, change.dependents, change.unchanged, attempt.id, pending, left_out
    )


async def _tell_of_retracted(job: Job, where: Filter, visibility: bytes) -> None:
    count = 0
    if not is_by_log(where):
        async with aclosing(kept_matches(job, where, erase=True)) as batches:
            async for kept in batches:
                count += sum(own.visibility != visibility for own in kept)
    if count:
        job.notify(
            f"Not changed: the matches that are retracted ({count:,}), unless they depend on one "
            "that is reclassified. `restore` would bring them back under their old visibility. "
            "Run this again after a restore, or erase them."
        )


class _Change:
    """Replaces one batch of matches after another, with their dependents."""

    def __init__(
        self,
        job: Job,
        where: Filter,
        visibility: str,
        attempt: Attempt,
        sender: Sender,
        eraser: TombstoneSender,
    ) -> None:
        self.matched = self.dependents = self.unchanged = 0
        self.visibilities: Counter[bytes] = Counter()
        """Of the copies."""
        self._job = job
        self._where = where
        self._tests = tests_of(where)
        self._visibility = visibility
        self._attempt = attempt
        self._sender = sender
        self._eraser = eraser
        self._reader = Reader(job.store, job.settings.tables)
        broker = job.settings.broker
        self._waiter = Waiter(eraser.inspector, broker.queue, broker.timeout)

    async def make(self, annotations: Sequence[Annotation]) -> None:
        job, due = self._job, list(filter(self._is_due, annotations))
        # The scan reads ahead, and an earlier batch may have replaced some as its dependents.
        gone = await job.tombstones.retracted(due, job.auths)
        found = [Original(a, True) for a, is_gone in zip(due, gone, strict=True) if not is_gone]
        originals = {own.tombstone.key: own for own in found}
        await self._add_dependents(originals)
        if job.dry_run:
            # The scan will come to the other matches by itself.
            others = [own for own in originals.values() if not own.is_matched]
            await self._conclude(found + others)
            return
        failed: set[Original] = set()
        while fresh := [own for own in originals.values() if not (own.copies or own in failed)]:
            self._attempt.begin()
            link(originals.values())
            failed = related(failed | await self._copy(originals.values()), originals.values())
            failed |= await self._store([own for own in fresh if own not in failed])
            # More may have been stored meanwhile, and the erasure would take those too.
            await self._add_dependents(originals)
        failed = related(failed, originals.values())
        self.unchanged += len(failed)
        self.matched += sum(own.is_matched for own in failed)
        await self._conclude([own for own in originals.values() if own not in failed])

    def _is_due(self, annotation: Annotation) -> bool:
        return annotation.metadata.get(VISIBILITY) != self._visibility

    def _passes(self, annotation: Annotation) -> bool:
        if is_by_log(self._where) or is_undated(annotation, self._where):
            return False
        return self._is_due(annotation) and all(test(annotation) for test in self._tests)

    async def _add_dependents(self, originals: dict[Key, Original]) -> None:
        parents = [own.tombstone for own in originals.values()]
        while parents:
            found = []
            for some in groups(parents, lambda _: 1, DOCUMENTS_AT_ONCE):
                for annotation in await self._dependents_of(some):
                    own = Original(annotation, self._passes(annotation))
                    if originals.setdefault(own.tombstone.key, own) is own:
                        found.append(own.tombstone)
            parents = found

    async def _dependents_of(self, parents: Sequence[Tombstone]) -> list[Annotation]:
        """On their documents, and on those that the writer has noted beside them."""
        job, identities = self._job, {own.identity for own in parents}
        spans = [tombstone_layout.dependents_span(identity) for identity in identities]
        entries = await job.store.lookup(job.settings.tables.annotations, spans, job.auths)
        places = {layout.document_span(*address_of(identity)) for identity in identities}
        elsewhere = filter(None, map(tombstone_layout.dependent_in, entries))
        places.update(map(layout.annotation_span, elsewhere))
        names = {
            (address_of(own.identity), own.identity.annotation_id, digest)
            for own in parents
            for digest in (own.digest, b"")
        }
        found = [
            item.annotation
            for item in await self._reader.within(sorted(places), job.auths)
            if isinstance(item, Stored) and not names.isdisjoint(parents_of(item.annotation))
        ]
        if found:
            await self._reader.inline_sources(found, job.auths)
        return found

    async def _copy(self, originals: Collection[Original]) -> set[Original]:
        """Give a copy to each that has none yet. Returns those that cannot have one."""
        taken = {r.identity: r.digest for own in originals for r in own.copies}
        unreached = set(originals)
        for generation in generations(originals):
            unreached.difference_update(generation)
            due = [
                o for o in generation if not o.copies and all(p.copies for p in o.parents.values())
            ]
            for own in due:
                self._try_copy(own, apart=False)
            held = await versions(self._job, {r.identity for own in due for r in own.copies})
            for own in due:
                if any(_is_taken(record, taken, held) for record in own.copies):
                    self._try_copy(own, apart=True)
                taken.update((record.identity, record.digest) for record in own.copies)
        for own in unreached:
            self._job.refuse(own.annotation, "it depends on itself, so it was left as it is.")
        return {own for own in originals if not own.copies}

    def _try_copy(self, own: Original, *, apart: bool) -> None:
        try:
            own.copy(self._visibility, self._attempt.retraction.id, apart=apart)
        except InvalidAnnotation as error:
            own.copies = []
            self._job.refuse(
                own.annotation, f"it was left as it is, since a copy is invalid: {error}"
            )

    async def _store(self, originals: Sequence[Original]) -> set[Original]:
        """Publish their copies. Returns those of which a copy could not be read back."""
        job = self._job
        async with self._sender as sender:
            await sender.send(await self._addressed(originals))
        copies = {own: [Tombstone.of(r.annotation) for r in own.copies] for own in originals}
        awaited = [copy for own in copies.values() for copy in own]
        missing = set(await self._waiter.wait(awaited, partial(not_stored, job)))
        failed = {own for own in originals if not missing.isdisjoint(copies[own])}
        for own in failed:
            job.refuse(
                own.annotation,
                f"it is still under {quote(own.visibility)}, since its copy was not stored. "
                "See `annostream parked list`, and then run the same command again.",
            )
        return failed

    async def _addressed(self, originals: Sequence[Original]) -> Addressed:
        """Each copy goes under the types of id that the document index has for its original."""
        job = self._job
        by_entry: dict[Cell, list[Record]] = defaultdict(list)
        for own in originals:
            named = own.tombstone
            entry = entry_cell(named.document_id, "", named.identity[:3], named.visibility, 0)
            by_entry[entry] += own.copies
        types = await id_types_of(job.store, job.settings.tables.documents, by_entry, job.auths)
        by_type: dict[str, list[Record]] = defaultdict(list)
        for entry, copies in by_entry.items():
            for id_type in types[entry]:
                by_type[id_type] += copies
        region = {REGION_ID: job.settings.region}
        return [(Envelope.of(SENDER, region | id_type_tag(t)), own) for t, own in by_type.items()]

    async def _conclude(self, originals: Sequence[Original]) -> None:
        job, matched = self._job, [own.tombstone for own in originals if own.is_matched]
        self.matched += len(matched)
        self.dependents += len(originals) - len(matched)
        job.show([own.tombstone for own in originals])
        self.visibilities.update(
            (own.new_visibility if own.copies else self._visibility).encode() for own in originals
        )
        annotations, retraction = [own.annotation for own in originals], self._attempt.retraction
        erasures = await job.tombstones.retracting(annotations, retraction, job.auths, erase=True)
        naming = [
            erasure.replaced_by(replacement_by(own.copies)) if own.copies else erasure
            for own, erasure in zip(originals, erasures, strict=True)
        ]
        # Dependents first, or a writer would make a second copy of one that matched the filters.
        await self._eraser.send(naming[::-1])
        # The next batch must find the copies among its dependents, and not these as well.
        await self._eraser.flush()


def _is_taken(
    copy: Record, planned: dict[Identity, bytes], held: dict[Identity, list[list[Cell]]]
) -> bool:
    """Two originals that differed only in visibility and content would have one identity."""
    if planned.get(copy.identity, copy.digest) != copy.digest:
        return True
    return any(digest(cells) != copy.digest for cells in held.get(copy.identity, ()))
