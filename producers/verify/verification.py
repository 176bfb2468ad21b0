"""Finds what an input has that the store lacks or holds otherwise, and can send what it lacks.

Three batches are looked up while the next is read, so memory does not grow with the input.
"""

import asyncio
from collections import Counter, deque
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import aclosing
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby
from operator import attrgetter
from typing import NamedTuple

from annostream.producers.inputs.opening import (
    STORE,
    InputRequest,
    foreign_grants,
    is_files,
    limit_to,
    select,
)
from annostream.producers.inputs.protocol import Tags
from annostream.producers.inputs.selection import (
    YIELD_EVERY,
    ClearanceFilter,
    Selection,
    listed_auths,
)
from annostream.producers.inputs.store import StoreInput
from annostream.producers.publish.checking import Stamp, check, entry_of
from annostream.producers.publish.sender import RateLimits, Sender, message_size, open_sender
from annostream.producers.replay.replay import as_replay, default_tags
from annostream.producers.replay.sender import ReplaySender
from annostream.producers.replay.tombstones import sending_tombstones
from annostream.producers.verify.comparison import Comparer, Outline, Presence, outline
from annostream.producers.verify.updates import Compared, UndecidedUpdates
from annostream.streams.errors import Misconfigured
from annostream.streams.formats.entries import Entry, Refusal
from annostream.streams.model.changes import REPAIR
from annostream.streams.model.clearance import crossing, reference_to
from annostream.streams.model.envelope import REGION_ID
from annostream.streams.model.record import Record
from annostream.streams.proto.annotation_pb2 import Annotation
from annostream.streams.settings.schema import Settings
from annostream.streams.stores.protocol import Store
from annostream.streams.stores.reader import Reader
from annostream.streams.stores.tables import require_namespace
from annostream.streams.support.concurrency import rebatch

_BATCH_ANNOTATIONS = 1000
_BATCHES_AT_ONCE = 3
_MAX_REMEMBERED_SOURCES = 50_000
_REPAIRABLE = (Presence.MISSING, Presence.SOURCE_MISSING)
_STORED = (Presence.PRESENT, Presence.SOURCE_MISSING)
_RETRACTED = (Presence.RETRACTED, Presence.TARGET_RETRACTED)
_IN_ORDER = (Presence.PRESENT, *_RETRACTED)
_Parts = Sequence[tuple[Tags, Sequence[Entry | Refusal]]]


class Difference(NamedTuple):
    """An annotation of the input that the store lacks, or holds with other content."""

    kind: str
    """`missing`, `source-missing` or `different`."""
    shard: str
    data_type: str
    uid: str
    annotation_type: str
    annotation_id: str
    document_id: str


@dataclass(frozen=True)
class VerifySummary:
    """What `verify` found, in annotations."""

    checked: int
    missing: int
    """With those that are stored without their source."""
    different: int
    published: int
    """Sent by a repair. They are stored once a writer has taken them."""
    invalid: int
    unchecked: Mapping[str, int]
    """What this region is not cleared for, by visibility."""
    rehashed: int
    """Stored, but under the id that `publish` gives them and not the one in their file."""
    retracted: int = 0
    """Not stored, on purpose. They are not missing, and a repair leaves them out."""


async def verify(
    settings: Settings,
    store: Store,
    request: InputRequest,
    *,
    stamp: Stamp | None,
    repair: bool,
    limits: RateLimits,
    id_type: str | None,
    on_difference: Callable[[Difference], None],
) -> VerifySummary:
    """Compare the input with this store. `stamp` is what its files were published with."""
    if stamp is not None and not is_files(request.spec):
        raise Misconfigured(
            "--run and --visibility say how files were published. Leave them out, "
            "or choose from this source with --metadata."
        )
    await require_namespace(store, settings.tables)
    tags, held = default_tags(settings, id_type), await store.authorizations()
    # Reading this store reports its damage already.
    damage = SourceDamage(Reader(store, settings.tables), held)
    inspect = None if request.spec == STORE else damage.find
    notify, size = request.notify, message_size(None, limits)
    async with (
        select(settings, store, request, stamp, inspect) as selection,
        sending_tombstones(settings, store, request.auths, dry_run=not repair) as carrier,
    ):
        input, theirs = selection.input, foreign_grants(request, selection.input)
        # The account must read what it compares, even if its writers write blindly.
        limit = crossing(here=settings.region, to=None, ours={}, theirs=theirs, blind_writes=False)
        clearance = limit_to(input, limit.within(held))
        await input.open(None)
        await carrier.send_journal(input)
        await carrier.until_applied(notify)
        is_input = request.spec == STORE and isinstance(input, StoreInput) and input.auths == held
        verification = Verification(
            selection,
            clearance,
            Comparer(store, settings.tables, held, is_input=is_input),
            UndecidedUpdates(store, settings.tables, held),
            on_difference,
            maybe_rehashed=stamp is None and is_files(request.spec),
        )
        make = partial(ReplaySender, carrier.erasures)
        sending = open_sender(settings.broker, size, limits, notify, request.on_refusal, make)
        async with sending as sender, sender:
            summary = await verification.run(sender if repair else None, tags)
    for notice in clearance.notices("Not checked", settings.region):
        notify(notice)
    if isinstance(input, StoreInput) and (unseen := held - input.auths):
        notify(
            f"Not checked: whatever needs {listed_auths(unseen)}. "
            f"The source was read with {listed_auths(input.auths)}."
        )
    refused = sender.refused
    return replace(
        summary, published=summary.published - refused, invalid=summary.invalid + refused
    )


class Verification:
    """One pass over a selection, which reports each difference and counts the findings."""

    def __init__(
        self,
        selection: Selection,
        clearance: ClearanceFilter,
        comparer: Comparer,
        undecided: UndecidedUpdates,
        on_difference: Callable[[Difference], None],
        *,
        maybe_rehashed: bool,
    ) -> None:
        self._selection = selection
        self._clearance = clearance
        self._comparer = comparer
        self._undecided = undecided
        self._on_difference = on_difference
        self._maybe_rehashed = maybe_rehashed
        self._found: Counter[Presence] = Counter()
        self._rehashed = 0

    async def run(self, repair: Sender | None, defaults: Tags) -> VerifySummary:
        """The input must be open."""
        selection = self._selection
        # The store always has the next batch to work on, and findings are reported in order.
        pending: deque[asyncio.Task[None]] = deque()
        try:
            async with aclosing(selection.batches(_BATCH_ANNOTATIONS)) as batches:
                # One message of the journal can hold several batches.
                cut = (
                    part
                    async for batch in batches
                    for part in rebatch(batch.parts, _BATCH_ANNOTATIONS)
                )
                async for parts in cut:
                    outlines = await self._outlines(parts)
                    if len(pending) == _BATCHES_AT_ONCE:
                        await pending.popleft()
                    before = pending[-1] if pending else None
                    comparing = self._compare(parts, outlines, before, repair, defaults)
                    pending.append(asyncio.create_task(comparing))
            while pending:
                await pending.popleft()
        finally:
            for task in pending:
                task.cancel()
            await asyncio.gather(*pending, return_exceptions=True)
        async for decided in self._undecided.decide():
            await self._conclude(decided, repair, defaults)
        missing = self._found[Presence.MISSING] + self._found[Presence.SOURCE_MISSING]
        return VerifySummary(
            checked=self._found.total(),
            missing=missing,
            different=self._found[Presence.DIFFERENT],
            published=missing if repair else 0,
            invalid=selection.invalid,
            unchecked=self._clearance.withheld,
            rehashed=self._rehashed,
            retracted=self._found[Presence.RETRACTED],
        )

    async def _outlines(self, parts: _Parts) -> list[Outline | None]:
        """One for each item. None sends it down the slow path."""
        items, auths = [item for _, own in parts for item in own], self._clearance.auths
        assert auths is not None
        outlines: list[Outline | None] = []
        for start in range(0, len(items), YIELD_EVERY):
            some = items[start : start + YIELD_EVERY]
            outlines += [outline(own, auths) if isinstance(own, Entry) else None for own in some]
            await asyncio.sleep(0)
        return outlines

    async def _compare(
        self,
        parts: _Parts,
        outlines: list[Outline | None],
        before: Awaitable[None] | None,
        repair: Sender | None,
        defaults: Tags,
    ) -> None:
        held = await self._comparer.hold_exactly(outlines)
        if before is not None:
            await before
        self._found[Presence.PRESENT] += sum(held)
        is_held = iter(held)
        doubtful = [(tags, [item for item in own if not next(is_held)]) for tags, own in parts]
        restorable = self._selection.restorable
        tagged = [(tags, await restorable(own, self._clearance)) for tags, own in doubtful]
        records = [record for _, own in tagged for record in own]
        here = defaults[REGION_ID]
        began_here = [tags.get(REGION_ID, here) == here for tags, own in tagged for _ in own]
        found = await self._comparer.findings(records, began_here)
        if self._maybe_rehashed:
            await self._find_rehashed(records, found)
        for given, (record, finding) in zip(records, found, strict=True):
            self._rehashed += record is not given and finding in _STORED
        each = zip((tags for tags, own in tagged for _ in own), found, strict=True)
        compared = [Compared(tags, *own) for tags, own in each]
        await self._conclude(await self._undecided.take(compared), repair, defaults)

    async def _conclude(
        self, compared: Sequence[Compared], repair: Sender | None, defaults: Tags
    ) -> None:
        for _, record, finding in compared:
            self._found[finding] += 1
            if finding not in _IN_ORDER:
                self._on_difference(Difference(finding.value, *record.identity, record.document_id))
        if repair:
            runs = groupby((c for c in compared if c.finding in _REPAIRABLE), attrgetter("tags"))
            lacking = [(tags, [own.record for own in run]) for tags, run in runs]
            restored = await self._selection.input.add_tags(lacking)
            await repair.send(as_replay(restored, {**defaults, REPAIR: "true"}))

    async def _find_rehashed(
        self, records: list[Record], found: list[tuple[Record, Presence]]
    ) -> None:
        """A file may have been published, which recomputes its ids. A repair would double it.

        What is stored under its recomputed id takes the place of what was found.
        """
        as_published: dict[int, Record] = {}
        for index, record in enumerate(records):
            if found[index][1] not in _IN_ORDER:
                parts = check(entry_of(record.annotation, 0), Stamp())
                if not isinstance(parts, Refusal) and parts[0].digest != record.digest:
                    as_published[index] = parts[0]
        again = await self._comparer.findings([*as_published.values()], [True] * len(as_published))
        for index, (record, finding) in zip(as_published, again, strict=True):
            if finding in (*_STORED, *_RETRACTED) and finding is not found[index][1]:
                found[index] = record, finding


class SourceDamage:
    """Finds damaged sources in this store.

    It looks at every copy, since a damaged one fails a read whichever the annotation came with.
    """

    def __init__(self, reader: Reader, auths: frozenset[str]) -> None:
        self._reader = reader
        self._auths = auths
        self._seen = {""}

    async def find(self, annotations: Sequence[Annotation]) -> list[Refusal]:
        """Of the sources that these name, and that no recent call has looked at."""
        if len(self._seen) > _MAX_REMEMBERED_SOURCES:
            self._seen = {""}
        hashes = set(map(_source_hash, annotations)) - self._seen
        self._seen |= hashes
        found = await self._reader.sources(hashes, self._auths)
        return [Refusal(f"this region's {where}", cause) for where, cause in found.damaged]


def _source_hash(annotation: Annotation) -> str:
    named = annotation.analyticSourceHash
    return named or (reference_to(annotation.source) if annotation.HasField("source") else "")
