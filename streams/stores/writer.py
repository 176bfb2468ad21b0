"""Writes arrivals to a store: sources and the document index first, then the annotations.

Nothing is overwritten, and nothing stored points at something that this batch has yet to write.
Every step is safe to repeat.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from operator import attrgetter

from annostream.streams.cells import Cell, Mutation
from annostream.streams.codec.decoder import Arrival, Rejected
from annostream.streams.errors import TooLarge
from annostream.streams.model.arrivals import (
    Fate,
    Held,
    Reason,
    conflict_of,
    judge,
    sourceless_identity,
    with_own_id,
)
from annostream.streams.model.clearance import with_fitting_source
from annostream.streams.model.identity import Identity
from annostream.streams.model.limits import Oversized
from annostream.streams.model.record import Record
from annostream.streams.model.tombstones import Tombstone, TombstoneEvent
from annostream.streams.model.visibility import satisfies
from annostream.streams.proto.annotation_pb2 import Annotation
from annostream.streams.settings.kinds import MIB
from annostream.streams.settings.schema import Settings
from annostream.streams.stores import source_writer
from annostream.streams.stores.conflicts import resolve
from annostream.streams.stores.erasure import rewrite_references, write_sources_past_erasures
from annostream.streams.stores.identities import (
    ConditionalWriter,
    PutResult,
    analytic_hashes,
    read_cells,
    sourceless_identities,
)
from annostream.streams.stores.indexes import index_cell
from annostream.streams.stores.protocol import Store
from annostream.streams.stores.reader import Reader
from annostream.streams.stores.tables import own_tables, require_table
from annostream.streams.stores.tombstones import Heads, tombstones_in
from annostream.streams.support.concurrency import gather_or_cancel, groups, halves

_MUTATION_BYTES = 8 * MIB
# Reading back every write would cost a sixth of the rate. The oldest are the first that an age-off
# filter hides, and a writer below its full rate has no more than this in a batch.
_ALWAYS_READ_BACK = 64
_OVER_FRAME_LIMIT = (
    "Its cells need a larger request than the tablet server takes. Split it, or raise Accumulo's "
    "rpc.message.size.max and redrive it."
)

_TIMESTAMP = attrgetter("record.condition_cell.timestamp")

_Held = dict[Identity, list[list[Cell]]]


@dataclass
class Outcome:
    """What became of the arrivals of a batch."""

    stored: list[Arrival] = field(default_factory=list)
    duplicates: list[Arrival] = field(default_factory=list)
    expected: list[Arrival] = field(default_factory=list)
    """Duplicates that the caller had expected, and settled conflicts. Not in `duplicates`."""
    unstored: list[Arrival] = field(default_factory=list)
    """Not stored under the id that they came with: refused, or given another."""
    refusals: list[Rejected] = field(default_factory=list)
    retracted: list[Arrival] = field(default_factory=list)
    """Dropped. They are also among the unstored."""
    undecided: list[Arrival] = field(default_factory=list)
    """Early ones whose identity holds other content. The caller offers them again in their turn."""
    corrected: list[Tombstone] = field(default_factory=list)
    """The tombstones on the changes' identities. A retracted one is of other content."""
    tombstones: list[TombstoneEvent] = field(default_factory=list)
    """Those that were applied, each as it now stands."""
    unapplied: list[Rejected] = field(default_factory=list)
    """Messages of tombstones to park."""
    superseded: list[TombstoneEvent] = field(default_factory=list)
    """Erasures of what the writer has copied. They are due once the copies are announced."""

    @property
    def changes(self) -> list[Arrival]:
        """What is now stored, and was not known to be. A crash may have hidden our own write."""
        return self.stored + self.duplicates

    def refuse(self, arrival: Arrival, reason: Reason, detail: str) -> None:
        self.unstored.append(arrival)
        self.refusals.append(arrival.refuse(reason, detail))

    def withdraw(self, arrivals: Sequence[Arrival]) -> None:
        """They no longer count as stored."""
        self.stored = without(self.stored, arrivals)
        self.duplicates = without(self.duplicates, arrivals)

    def drop(self, arrivals: Sequence[Arrival]) -> "Outcome":
        self.withdraw(arrivals)
        self.retracted += arrivals
        self.unstored += arrivals
        return self

    def extend(self, other: "Outcome") -> None:
        for name, own in vars(self).items():
            own.extend(getattr(other, name))


def without(arrivals: Sequence[Arrival], others: Sequence[Arrival]) -> list[Arrival]:
    ids = set(map(id, others))
    return [arrival for arrival in arrivals if id(arrival) not in ids] if ids else list(arrivals)


class StoreWriter:
    """Stores batches of arrivals, and decides what becomes of each."""

    def __init__(self, store: Store, settings: Settings) -> None:
        self._store = store
        self._names = settings.tables
        self._region = settings.region
        self._blind = settings.writer.blind_writes
        self._conditional = ConditionalWriter(store, settings.tables.annotations)

    async def scope(self) -> str:
        """Changes when any of the tables is made again."""
        return " ".join([await require_table(self._store, t) for t in own_tables(self._names)])

    async def add(self, arrivals: Sequence[Arrival]) -> Outcome:
        try:
            return await self._add(arrivals)
        except TooLarge as error:
            # A source or a key is too large for the server, and the store does not say whose.
            outcome = Outcome()
            if len(arrivals) == 1:
                outcome.refuse(arrivals[0], Reason.OVERSIZED, str(error))
            else:
                for half in halves(arrivals):
                    outcome.extend(await self.add(half))
            return outcome

    async def _add(self, arrivals: Sequence[Arrival]) -> Outcome:
        outcome = Outcome()
        if not arrivals:
            return outcome
        auths = await self._store.authorizations()
        if not self._blind:
            arrivals = _cleared(arrivals, auths, outcome)
        arrivals = await self._write_references(arrivals, auths, outcome)
        heads: Heads = {}
        while arrivals:
            arrivals = await self._write_annotations(arrivals, heads, auths, outcome)
        finder, changes = self._conditional.heads, [] if self._blind else outcome.changes
        if await rewrite_references(self._store, self._names, changes, finder.marked, auths):
            outcome.drop(await finder.retracted(changes, auths))
        for arrival in outcome.changes if heads else ():
            outcome.corrected += tombstones_in(heads, arrival.record.identity)
        return outcome

    async def _write_annotations(
        self, arrivals: Sequence[Arrival], heads: Heads, auths: frozenset[str], outcome: Outcome
    ) -> list[Arrival]:
        """Returns those that have yet to compete for an identity. It adds to `heads`."""
        held = await self._look(arrivals, auths)
        # Of several versions of an identity in one batch, the first is the one that competes.
        free = [a for a in arrivals if self._judge(a, (), heads) is Fate.NEW] if heads else arrivals
        free = [a for a in free if a.record.identity not in held] if held else free
        firsts = {a.record.identity: a for a in reversed(free)}
        result = await self._put([a.record for a in reversed(firsts.values())], heads, auths)
        held.update((identity, [cells]) for identity, cells in result.found.items())
        are_all_new = len(result.written) == len(arrivals)
        new = arrivals if are_all_new else [firsts[identity] for identity in result.written]
        hidden = await self._hidden(new, auths)
        if are_all_new and not hidden:
            outcome.stored += arrivals
            return []
        written = set(result.written) - hidden
        # A tombstone comes first even if cells remain, and may be what hid a write.
        found = await self._conditional.heads.of(held.keys() | hidden, auths)
        changed = result.changed | {i: own for i, own in found.items() if own != heads.get(i)}
        heads.update(changed)
        untried, rivals, conflicts = [], [], []
        for arrival in arrivals:
            record = arrival.record
            if (identity := record.identity) in written:
                if arrival is firsts[identity]:
                    outcome.stored.append(arrival)
                    continue
                held[identity] = held.get(identity) or [sorted(firsts[identity].record.cells)]
            match self._judge(arrival, held.get(identity, ()), heads):
                case Fate.RETRACTED:
                    outcome.retracted.append(arrival)
                    outcome.unstored.append(arrival)
                case Fate.DUPLICATE:
                    (outcome.expected if arrival.is_expected else outcome.duplicates).append(
                        arrival
                    )
                case Fate.OTHER_SOURCE:
                    rivals.append(arrival)
                case Fate.CONFLICT if not self._blind:
                    conflicts.append((arrival, held[identity]))
                case Fate.CONFLICT:
                    outcome.refuse(
                        arrival, Reason.CONFLICT, conflict_of(record.cells, held[identity])
                    )
                case Fate.NEW if (
                    identity in changed or record.digest != firsts[identity].record.digest
                ):
                    untried.append(arrival)
                case Fate.NEW:
                    outcome.refuse(arrival, *self._why_unwritten(identity, result, hidden))
        return untried + await self._decide(rivals, conflicts, auths, outcome)

    async def _decide(
        self,
        rivals: list[Arrival],
        conflicts: list[tuple[Arrival, list[list[Cell]]]],
        auths: frozenset[str],
        outcome: Outcome,
    ) -> list[Arrival]:
        """Of arrivals whose identity holds other content. Returns those that get their own ids."""
        # A blind writer sees only the rivals in one call, and would not see them again.
        if not self._blind:
            met = [*rivals, *(arrival for arrival, _ in conflicts)]
            outcome.undecided += (arrival for arrival in met if arrival.is_early)
            rivals = [arrival for arrival in rivals if not arrival.is_early]
            conflicts = [own for own in conflicts if not own[0].is_early]
        ended = await resolve(self._store, self._names, conflicts, auths, self._region)
        outcome.expected += ended.settled
        outcome.unstored += (arrival for arrival, _ in ended.parked)
        outcome.refusals += (refusal for _, refusal in ended.parked)
        return await self._with_own_ids(rivals, ended.moved, auths, outcome)

    def _why_unwritten(
        self, identity: Identity, result: PutResult, hidden: set[Identity]
    ) -> tuple[Reason, str]:
        if identity in result.oversized:
            return Reason.OVERSIZED, _OVER_FRAME_LIMIT
        if identity in hidden:
            return Reason.HIDDEN, _hiding(self._names.annotations)
        return Reason.CONSTRAINT, _violation(self._names.annotations)

    def _judge(self, arrival: Arrival, held: Held, heads: Heads) -> Fate:
        began_here = arrival.envelope.origin == self._region and not arrival.has_own_id
        tombstones = tombstones_in(heads, arrival.record.identity)
        return judge(arrival.record.cells, held, began_here=began_here, tombstones=tombstones)

    async def _look(self, arrivals: Sequence[Arrival], auths: frozenset[str]) -> _Held:
        """What both tables hold of the identities for which a conditional write is not enough.

        No condition reaches the bulk table. An id that is kept need not follow from the visibility,
        so its cells may be under another. An expected duplicate is cheaper to read than to write.
        """
        held: _Held = defaultdict(list)
        if self._blind:
            return held
        own, bulk = self._names.annotations, self._names.bulk_annotations
        if bulk != own and await self._store.has_table(bulk):
            everything = [arrival.record.identity for arrival in arrivals]
            for identity, cells in (await self._read(bulk, everything, auths)).items():
                held[identity].append(cells)
        likely = [a.record.identity for a in arrivals if a.is_expected or a.envelope.kind.keeps_ids]
        for identity, cells in (await self._read(own, [*likely, *held], auths)).items():
            held[identity].insert(0, cells)
        for arrival in arrivals if likely else ():
            # Before the write, so that a second try does not take it for an old duplicate.
            if arrival.is_expected and arrival.record.identity not in held:
                arrival.is_expected, arrival.came_before = False, True
        return held

    async def _hidden(self, written: Sequence[Arrival], auths: frozenset[str]) -> set[Identity]:
        """Accumulo accepts a write that a delete marker or an age-off filter then hides."""
        if self._blind:
            return set()
        doubtful = [a for a in written if a.came_before or a.envelope.kind.is_read_back]
        doubtful += sorted(written, key=_TIMESTAMP)[:_ALWAYS_READ_BACK]
        hidden = await self._unreadable(doubtful, auths)
        return await self._unreadable(written, auths) if hidden else hidden

    async def _unreadable(self, written: Sequence[Arrival], auths: frozenset[str]) -> set[Identity]:
        records = {arrival.record.identity: arrival.record for arrival in written}
        shown = await self._read(self._names.annotations, list(records), auths)
        unreadable, strays = records.keys() - shown.keys(), []
        for identity, cells in shown.items():
            own = records[identity].cells
            if judge(own, [cells], began_here=False) is not Fate.DUPLICATE:
                unreadable.add(identity)
                # Cells that the deleted annotation did not have, such as that of another source,
                # are under no marker. By themselves they would read as a damaged annotation.
                if set(cells) < set(own):
                    strays += cells
        if strays:
            await self._store.delete(self._names.annotations, strays)
        return unreadable

    async def _read(
        self, table: str, identities: Sequence[Identity], auths: frozenset[str]
    ) -> dict[Identity, list[Cell]]:
        return await read_cells(self._store, table, identities, auths)

    async def _with_own_ids(
        self, local: list[Arrival], moved: list[Arrival], auths: frozenset[str], outcome: Outcome
    ) -> list[Arrival]:
        records = [] if self._blind else [arrival.record for arrival in local + moved]
        known = await analytic_hashes(self._store, self._names, records, auths)
        taken = await sourceless_identities(self._store, self._names, records, auths)
        # A region that is not cleared for a source knows only its long hash, and ids must agree.
        copies = [Annotation.FromString(arrival.record.data) for arrival in moved]
        if referring := [own for own in copies if not own.HasField("source")]:
            await Reader(self._store, self._names).inline_sources(referring, auths)
        for arrival, own in zip(moved, copies, strict=True):
            if with_fitting_source(own) is not own:
                taken.add(sourceless_identity(arrival.record))
        changed = []
        for arrival in local + moved:
            try:
                changed.append(arrival.under_own_id(with_own_id(arrival.record, known, taken)))
            except Oversized as error:
                outcome.refuse(arrival, Reason.OVERSIZED, str(error))
            else:
                outcome.unstored.append(arrival)
        return changed

    async def _put(
        self, records: Sequence[Record], heads: Heads, auths: frozenset[str]
    ) -> PutResult:
        result = PutResult()
        # Every cell repeats the key, so a small batch can make huge mutations.
        for group in groups(records, lambda r: len(r.data) + r.repeated_bytes, _MUTATION_BYTES):
            own = await (
                self._write_blindly(group)
                if self._blind
                else self._conditional.put_if_absent(group, auths, heads)
            )
            result.written += own.written
            result.found |= own.found
            result.oversized |= own.oversized
            result.changed |= own.changed
        return result

    async def _write_blindly(self, records: Sequence[Record]) -> PutResult:
        mutations = [Mutation(record.condition_cell.row, record.cells) for record in records]
        refused = await source_writer.write_mutations(
            self._store, self._names.annotations, mutations
        )
        return PutResult(written=[r.identity for r in records if r.condition_cell not in refused])

    async def _write_references(
        self, arrivals: Sequence[Arrival], auths: frozenset[str], outcome: Outcome
    ) -> list[Arrival]:
        """Write sources and index entries. Returns the arrivals for which both are in place."""
        names = self._names
        entries = [index_cell(a.record, a.envelope.id_type) for a in arrivals]
        sources, index = await gather_or_cancel(
            self._write_sources(arrivals, auths),
            source_writer.write_cells(self._store, names.documents, dict.fromkeys(entries)),
        )
        if not (sources.refused or sources.hidden or index.refused):
            return list(arrivals)
        ready = []
        for arrival, entry in zip(arrivals, entries, strict=True):
            source = arrival.record.source_cell and arrival.record.source_cell[:4]
            if source in sources.refused:
                outcome.refuse(arrival, Reason.CONSTRAINT, _violation(names.sources))
            elif source in sources.hidden:
                outcome.refuse(arrival, Reason.HIDDEN, _hiding(names.sources))
            elif entry[:4] in index.refused:
                outcome.refuse(arrival, Reason.CONSTRAINT, _violation(names.documents))
            else:
                ready.append(arrival)
        return ready

    async def _write_sources(
        self, arrivals: Sequence[Arrival], auths: frozenset[str]
    ) -> source_writer.Unwritten:
        cells = [arrival.record.source_cell for arrival in arrivals]
        table, offered = self._names.sources, dict.fromkeys(filter(None, cells))
        if self._blind:
            return await source_writer.write_cells(
                self._store, table, source_writer.newest(offered).values()
            )
        return await write_sources_past_erasures(
            self._store, self._names, table, offered, auths, partial(_distrust_marks, arrivals)
        )


def _distrust_marks(arrivals: Sequence[Arrival], changing: set[source_writer.CellKey]) -> None:
    """A duplicate that changes its source is news, whatever mark has outlived a backup."""
    for arrival in arrivals:
        if arrival.is_expected and (own := arrival.record.source_cell) and own[:4] in changing:
            arrival.is_expected, arrival.came_before = False, True


def _cleared(arrivals: Sequence[Arrival], auths: frozenset[str], outcome: Outcome) -> list[Arrival]:
    """A cell that the account cannot see counts as absent, so writing it could overwrite."""
    labels = {arrival.record.condition_cell.visibility for arrival in arrivals}
    labels |= {own.visibility for arrival in arrivals if (own := arrival.record.source_cell)}
    if all(satisfies(label, auths) for label in labels):
        return list(arrivals)
    cleared = []
    for arrival in arrivals:
        own, source = arrival.record.condition_cell, arrival.record.source_cell
        if not satisfies(own.visibility, auths):
            outcome.refuse(arrival, Reason.NOT_CLEARED, _not_cleared("annotation", own))
        elif source is not None and not satisfies(source.visibility, auths):
            outcome.refuse(arrival, Reason.NOT_CLEARED, _not_cleared("source", source))
        else:
            cleared.append(arrival)
    return cleared


def _not_cleared(owner: str, cell: Cell) -> str:
    return (
        f"The writer's account does not satisfy the {owner}'s visibility, "
        f"{cell.visibility.decode()}. Grant it the authorizations."
    )


def _violation(table: str) -> str:
    return f"A constraint of table {table} refused it."


def _hiding(table: str) -> str:
    return (
        f"Table {table} took it, but does not show it: another program has deleted it, or an "
        "age-off filter hides its created_date. If it was deleted and should come back, compact "
        "the table, and then redrive it."
    )
