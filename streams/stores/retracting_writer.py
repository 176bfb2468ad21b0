"""Stores annotations and applies tombstones, with all that each does to the other.

An arrival that is retracted, or whose parent is, leaves its content with its tombstone, so that a
restore finds it whichever came first. A restored annotation is stored as a replay is.
"""

import time
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import replace

from annostream.streams.codec.decoder import Arrival, Rejected
from annostream.streams.codec.messages import joined, put_together
from annostream.streams.codec.retractions import encode_tombstones, local_envelope
from annostream.streams.errors import InvalidAnnotation
from annostream.streams.model.arrivals import Reason
from annostream.streams.model.envelope import ID_TYPE, REGION_ID, REGION_PATH, REPLAY, Envelope
from annostream.streams.model.events import mark_of
from annostream.streams.model.identity import Identity
from annostream.streams.model.record import Record, as_stored, prepare
from annostream.streams.model.tombstones import (
    Parent,
    Tombstone,
    TombstoneEvent,
    parents_of,
    targets_of,
)
from annostream.streams.model.visibility import implies, satisfies
from annostream.streams.proto.annotation_pb2 import Annotation
from annostream.streams.settings.schema import Settings
from annostream.streams.stores import tables
from annostream.streams.stores.copier import Copier, Keys
from annostream.streams.stores.erasure import (
    Eraser,
    rewrite_references,
    write_sources_past_erasures,
)
from annostream.streams.stores.protocol import Store
from annostream.streams.stores.replacements import Replacements
from annostream.streams.stores.retractor import Applied, Retractor
from annostream.streams.stores.tombstones import HeadFinder, Tombstones
from annostream.streams.stores.writer import Outcome, StoreWriter, without

_SENDER = "annostream"
# An update can follow a restored version of its target, while the id counts as retracted.
_MOST_DROPS = 8
_CALLS_A_BATCH = 4
_TAGS = (REGION_ID, REGION_PATH)
_REFUSED = "The store refused the tombstone, for its size or by a constraint of the table."


class RetractingWriter:
    """Decides what becomes of batches of arrivals and of tombstones. It takes concurrent calls."""

    def __init__(
        self, store: Store, settings: Settings, clock: Callable[[], float] = time.time
    ) -> None:
        self.sees_tombstones = True
        """False for `blind_writes` with an account that may not read. See `check_sight`."""
        self._store = store
        self._names = names = settings.tables
        self._settings = settings
        self._writer = StoreWriter(store, settings)
        sighted = settings.writer.model_copy(update={"blind_writes": False})
        self._sighted_settings = settings.model_copy(update={"writer": sighted})
        self._sighted = StoreWriter(store, self._sighted_settings)
        self._retractor = Retractor(store, names, clock)
        self._tombstones = Tombstones(store, names)
        self._heads = HeadFinder(store, names.annotations)
        self._eraser = Eraser(store, names)
        self._replacements = Replacements(store, names)
        self._local = Envelope.of(_SENDER, {REGION_ID: settings.region})
        self._copier = Copier(self._replacements, names, self._local, self._settle)
        self._expects_erased = 0
        """For this many more calls."""

    async def scope(self) -> str:
        return await self._writer.scope()

    async def check_sight(self) -> None:
        if self._settings.writer.blind_writes:
            needs = tables.of_writer(self._sighted_settings)
            self.sees_tombstones = not await tables.lacking(self._store, needs)

    async def add(self, arrivals: Sequence[Arrival]) -> Outcome:
        if not self.sees_tombstones:
            return await self._writer.add(arrivals)
        outcome = await self._settle(list(arrivals), [])
        met_erased = any(event.tombstone.erased for event in outcome.tombstones)
        self._expects_erased = _CALLS_A_BATCH if met_erased else max(0, self._expects_erased - 1)
        return outcome

    async def apply(self, events: Sequence[TombstoneEvent]) -> Outcome:
        auths = await self._store.authorizations()
        cleared, refusals = [], []
        for event in events:
            own = event.tombstone
            # Without the copy's, it would erase an original whose copy it cannot store.
            needed = [own.visibility, *([own.replacement.visibility] if own.replacement else [])]
            if lacking := [each for each in needed if not satisfies(each, auths)]:
                refusals.append(_refusal(event, Reason.NOT_CLEARED, _not_cleared(lacking[0])))
            else:
                cleared.append(event)
        outcome = await self._settle([], cleared)
        outcome.unapplied += refusals
        return outcome

    async def awaits_tombstones(self, corrections: Sequence[Arrival]) -> bool:
        """Whether one of them has fewer tombstones on its identity than were sent ahead of it."""
        if not (corrections and self.sees_tombstones):
            return False
        identities = [arrival.record.identity for arrival in corrections]
        found = await self._tombstones.of(identities, await self._store.authorizations())
        return any(
            sum(own.digest != a.record.digest for own in found.get(a.record.identity, ()))
            < a.envelope.corrects
            for a in corrections
        )

    async def awaits_tombstones_of_targets(self, updates: Sequence[Arrival]) -> bool:
        """The same for the ids that these updates name."""
        if not (updates and self.sees_tombstones):
            return False
        targets = [targets_of(arrival.record.annotation) for arrival in updates]
        auths = await self._store.authorizations()
        found = await self._tombstones.of_ids([each for own in targets for each in own], auths)
        return any(
            sum(len(found.get(each, ())) for each in own) < arrival.envelope.target_corrects
            for arrival, own in zip(updates, targets, strict=True)
        )

    async def awaiting_corrections(self, updates: Sequence[Arrival]) -> list[Arrival]:
        """Those that would now be erased, because no correction holds the id that they name."""
        if not (updates and self.sees_tombstones):
            return []
        auths = await self._store.authorizations()
        targets = {each for a in updates for each in targets_of(a.record.annotation)}
        taken = await self._retractor.dependents.retracted(targets, auths)
        erased = {target for target, own in taken.items() if own.erases_dependents}
        orphans = [arrival for arrival in updates if not erased.isdisjoint(_parents(arrival))]
        return without(orphans, await self._heads.retracted(orphans, auths))

    async def _settle(
        self, arrivals: list[Arrival], events: list[TombstoneEvent], copying: Keys = frozenset()
    ) -> Outcome:
        """`copying` are those of which these are copies, since replacements could form a circle."""
        outcome = Outcome()
        seen: set[tuple[Identity, bytes]] = set()
        drops: Counter[tuple[Identity, bytes]] = Counter()
        while arrivals or events:
            if events:
                arrivals += await self._apply(events, seen, outcome, copying)
            step, arrivals = await self._store_some(arrivals)
            outcome.extend(step)
            events = list(map(_offer, step.retracted))
            # If it has been restored again since, nobody else may have its content.
            drops.update(dropped := {event.tombstone.key for event in events})
            seen -= {key for key in dropped if drops[key] < _MOST_DROPS}
            corrected = [own for own in step.corrected if own.is_retracted]
            # What was held back for want of a target comes back when a correction takes the id.
            events += [
                TombstoneEvent(own, self._local, travels=False)
                for own in corrected
                if own.key not in seen
            ]
            seen.update(own.key for own in corrected)
        return outcome

    async def _apply(
        self,
        events: Sequence[TombstoneEvent],
        seen: set[tuple[Identity, bytes]],
        outcome: Outcome,
        copying: Keys,
    ) -> list[Arrival]:
        """Returns the annotations that are restored."""
        auths = await self._store.authorizations()
        await self._replacements.note((e.tombstone for e in events), self._retractor.now())
        applied = await self._retractor.apply(events, auths)
        await self._erase_copies(applied, auths)
        outcome.unapplied += [_refusal(e, Reason.CONSTRAINT, _REFUSED) for e in applied.refused]
        standing = {event.tombstone.key: event.tombstone for event in applied.events}
        erased = await self._keep_sources([event.tombstone for event in events], standing, auths)
        await self._eraser.clear(erased + [own for own in standing.values() if own.erased], auths)
        back = [own for own in standing.values() if not own.is_retracted]
        back = await self._tombstones.with_content(back, auths)
        restored = {own.key: own for own in await self._tombstones.with_sources(back, auths)}
        id_types = await self._replacements.id_types(restored.values(), auths)
        arrivals = []
        offered = {event.tombstone.key for event in events if event.tombstone.content}
        copied = await self._copier.copy(applied.events, auths, outcome, copying)
        late = await self._late(
            [standing[key] for key in standing.keys() & offered - copied], auths
        )
        replaced = [own for own in standing.values() if own.replaced]
        named = {own.key: own for own in await self._tombstones.with_replacements(replaced, auths)}
        for event in applied.events:
            key = event.tombstone.key
            if key in late and event.envelope.kind.is_journalled:
                whole, may_travel = late[key]
                if may_travel or not event.travels:
                    outcome.tombstones.append(TombstoneEvent(whole, event.envelope, may_travel))
                    continue
            own = restored.get(key) or named.get(key) or replace(event.tombstone, content=b"")
            # An arrival that was restored while it was being dropped has not been announced yet.
            travels = event.travels or (key in offered and key in restored)
            outcome.tombstones.append(TombstoneEvent(own, event.envelope, travels))
            if own.content and key not in seen:
                seen.add(key)
                # An entry without a type would let every type of id find the document.
                id_type = event.envelope.id_type or id_types[key][0]
                arrivals += self._arrival_of(own, event.envelope, id_type, outcome)
        return arrivals

    async def _erase_copies(self, applied: Applied, auths: frozenset[str]) -> None:
        """An erasure follows its annotation through each reclassification. It adds to `applied`."""
        events = list(applied.events)
        while events:
            done = {own.key for own, _, _ in applied.events if own.erases_dependents}
            copies = await self._replacements.erased_copies((e.tombstone for e in events), auths)
            due = [TombstoneEvent(own, self._local) for own in copies if own.key not in done]
            events = (await self._retractor.apply(due, auths)).events
            applied.events += events

    async def _late(
        self, arrived: Sequence[Tombstone], auths: frozenset[str]
    ) -> dict[tuple[Identity, bytes], tuple[Tombstone, bool]]:
        """Dependents that came after their parent's retraction, and whether each may travel.

        They are announced with their content, or a restore would bring them back in this region
        alone. Only the journal gets one that would tell its readers of a parent they may not see.
        """
        late = [own for own in arrived if own.inherited and not own.is_retracted_itself]
        above = {own.key: set(own.parents) for own in late}
        seen: dict[Parent, Tombstone] = {}
        asked: set[Parent] = set()
        while unasked := {parent for own in above.values() for parent in own} - asked:
            asked |= unasked
            seen |= await self._retractor.dependents.retracted(unasked, auths)
            for parents in above.values():
                parents.update(*[seen[p].parents for p in parents if p in seen])

        def may_travel(own: Tombstone) -> bool:
            labels = (seen[parent].visibility for parent in above[own.key] if parent in seen)
            return all(implies(own.visibility, label) for label in labels)

        whole = await self._tombstones.as_announced(late, auths, for_peer=True)
        return {own.key: (own, may_travel(own)) for own in whole}

    async def _keep_sources(
        self,
        arrived: Sequence[Tombstone],
        standing: dict[tuple[Identity, bytes], Tombstone],
        auths: frozenset[str],
    ) -> list[Tombstone]:
        """Kept content names its source by hash, so a restore needs that source in its table.

        Returns those that were erased meanwhile, whose sources it may have brought back.
        """
        cells, kept = set(), set()
        for own in arrived:
            now = standing.get(own.key)
            if own.content and now and now.is_retracted and not now.erased:
                kept.add(own.identity)
                with suppress(InvalidAnnotation):
                    source = self._record_of(own).source_cell
                    cells |= {source} if source and satisfies(source.visibility, auths) else set()
        names = self._names
        await write_sources_past_erasures(self._store, names, names.sources, sorted(cells), auths)
        found = await self._tombstones.of(kept, auths)
        return [own for tombstones in found.values() for own in tombstones if own.erased]

    def _record_of(self, own: Tombstone) -> Record:
        family = self._names.source_family.encode()
        try:
            return prepare(Annotation.FromString(own.content), keep_ids=True, source_family=family)
        except InvalidAnnotation:
            return as_stored(Annotation.FromString(own.content), own.retraction.when, family)

    def _arrival_of(
        self, own: Tombstone, cause: Envelope, id_type: str, outcome: Outcome
    ) -> list[Arrival]:
        tags = {name: value for name, value in cause.parameters if name in _TAGS}
        tags |= {ID_TYPE: id_type} if id_type else {}
        envelope = Envelope.of(cause.sender, {**tags, REPLAY: "true"})
        try:
            record = self._record_of(own)
        except InvalidAnnotation as error:
            body = put_together(joined(envelope, []), [own.content])
            outcome.refusals.append(Rejected(body, None, Reason.INVALID, str(error), cause.origin))
            return []
        # It comes back under its id or not at all.
        body, mark = joined(envelope, [record]), mark_of(record, envelope)
        return [Arrival(record, envelope, mark, body, 0, has_own_id=True)]

    async def _store_some(self, arrivals: Sequence[Arrival]) -> tuple[Outcome, list[Arrival]]:
        """Also returns those whose turn has not come, since they may depend on these."""
        dependent = [a for a in arrivals if a.record.has_links and _parents(a)]
        if self._expects_erased and arrivals:
            # Storing them would first bring back their sources and index entries.
            auths = await self._store.authorizations()
            if gone := await self._heads.retracted(arrivals, auths):
                return Outcome().drop(gone), without(arrivals, gone)
        if len(dependent) < len(arrivals):
            return await self._write(without(arrivals, dependent)), dependent
        if not dependent:
            return Outcome(), []
        auths = await self._store.authorizations()
        cleared = [a for a in dependent if satisfies(a.record.condition_cell.visibility, auths)]
        if orphans := await self._orphans(cleared, auths):
            return Outcome().drop(orphans), without(dependent, orphans)
        await self._retractor.dependents.register(
            map(_links_abroad, cleared), self._retractor.now()
        )
        outcome = await self._write(dependent)
        return outcome.drop(await self._orphans(outcome.changes, auths)), []

    async def _orphans(self, arrivals: Sequence[Arrival], auths: Collection[str]) -> list[Arrival]:
        parents = {parent for arrival in arrivals for parent in _parents(arrival)}
        taken = await self._retractor.dependents.retracted(parents, auths)
        return [a for a in arrivals if taken and not _parents(a).isdisjoint(taken)]

    async def _write(self, arrivals: Sequence[Arrival]) -> Outcome:
        """A blind write has no condition, so it is used only in shards without tombstones."""
        if not self._settings.writer.blind_writes:
            return await self._writer.add(arrivals)
        auths = await self._store.authorizations()
        careful = await self._in_marked_shards(arrivals, auths)
        outcome = await self._writer.add(without(arrivals, careful))
        await rewrite_references(self._store, self._names, outcome.changes, (), auths)
        overtaken = await self._in_marked_shards(outcome.changes, auths)
        outcome.withdraw(overtaken)
        outcome.extend(await self._sighted.add(careful + overtaken))
        return outcome

    async def _in_marked_shards(
        self, arrivals: Sequence[Arrival], auths: Collection[str]
    ) -> list[Arrival]:
        rows = await self._heads.rows({a.record.condition_cell.row for a in arrivals}, auths)
        return [arrival for arrival in arrivals if arrival.record.condition_cell.row in rows]


def _parents(arrival: Arrival) -> frozenset[Parent]:
    return parents_of(arrival.record.annotation)


def _links_abroad(arrival: Arrival) -> tuple[Identity, bytes, list[Parent]]:
    """A parent on the same document finds its dependents by reading that."""
    identity, visibility = arrival.record.identity, arrival.record.condition_cell.visibility
    return identity, visibility, [p for p in _parents(arrival) if p.address != identity[:3]]


def _offer(arrival: Arrival) -> TombstoneEvent:
    record = arrival.record
    own = replace(Tombstone.of(record.annotation), content=record.data)
    return TombstoneEvent(own, arrival.envelope, travels=False)


def _refusal(event: TombstoneEvent, reason: Reason, detail: str) -> Rejected:
    envelope = event.envelope if event.travels else local_envelope(event.envelope)
    body = encode_tombstones(envelope, [event.tombstone])
    return Rejected(body, None, reason, detail, event.envelope.origin)


def _not_cleared(visibility: bytes) -> str:
    return (
        "The writer's account does not satisfy the tombstone's visibility, "
        f"{visibility.decode()}. Grant it the authorizations, and redrive it."
    )
