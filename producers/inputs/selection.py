"""Narrows an input's batches to the annotations that a command works on."""

import asyncio
from collections.abc import (
    AsyncGenerator,
    Awaitable,
    Callable,
    Collection,
    Iterable,
    Iterator,
    Sequence,
)
from contextlib import aclosing
from dataclasses import replace

from annostream.producers.inputs.protocol import Gap, Input, InputBatch, Progress
from annostream.producers.publish.checking import Stamp, check_each
from annostream.streams.codec.batches import prepare_many
from annostream.streams.errors import InvalidAnnotation
from annostream.streams.formats.entries import Entry, Refusal
from annostream.streams.model.clearance import cleared_for, with_fitting_source
from annostream.streams.model.filter import Filter, tests_of
from annostream.streams.model.record import Record, prepare_parts
from annostream.streams.model.validation import VISIBILITY
from annostream.streams.proto.annotation_pb2 import Annotation
from annostream.streams.support.concurrency import groups
from annostream.streams.support.text import mention

# Annotations worked on between turns of the event loop, which is sending the previous batch.
YIELD_EVERY = 50
_BATCH_ANNOTATIONS = 1000
# Visibilities are few. Past this many, the rest are counted together.
_MAX_VISIBILITIES = 100
_OTHER_VISIBILITIES = "(others)"
Inspect = Callable[[Sequence[Annotation]], Awaitable[Sequence[Refusal]]]
"""Finds further faults that concern the annotations that were selected."""


class Selection:
    """Leaves out what does not pass the filter, or what `auths` do not satisfy.

    With a stamp, annotations are first made what `publish` makes of them, ids included.
    With `fitting_sources`, each keeps its source only if all its readers can see that too.
    """

    def __init__(
        self,
        input: Input,
        where: Filter,
        on_refusal: Callable[[Refusal], None],
        on_progress: Callable[[Progress], None] | None = None,
        auths: frozenset[str] | None = None,
        stamp: Stamp | None = None,
        *,
        fitting_sources: bool = False,
        inspect: Inspect | None = None,
    ) -> None:
        self.input = input
        self.name = f"{input.name} {where} {auths if auths is None else sorted(auths)}"
        self.invalid = 0
        self.refusals = 0
        """The invalid, and the gaps in the input."""
        self.sources_left_out = 0
        self._fitting_sources = fitting_sources
        self._inspect = inspect
        self._tests = tests_of(where)
        self._latest = where.latest
        self._on_refusal = on_refusal
        self._on_progress = on_progress or (lambda _: None)
        self._reader = ClearanceFilter(auths)
        self._stamp = stamp

    async def batches(self, count: int) -> AsyncGenerator[InputBatch, None]:
        read = 0
        async with aclosing(self.input.batches(count)) as batches:
            async for batch in batches:
                parts = [(tags, self._kept(own)) for tags, own in batch.parts]
                if self._inspect:
                    kept = [i.annotation for _, own in parts for i in own if isinstance(i, Entry)]
                    for refusal in await self._inspect(kept):
                        self.refuse(refusal)
                yield batch._replace(parts=parts)
                read += sum(len(items) for _, items in batch.parts)
                self._on_progress(Progress(read, batch.share))

    async def entries(self) -> AsyncGenerator[list[Entry], None]:
        """For a reader that needs neither tags nor positions. The rest is refused."""
        async with aclosing(self.batches(_BATCH_ANNOTATIONS)) as batches:
            async for batch in batches:
                entries = []
                for item in (item for _, items in batch.parts for item in items):
                    if isinstance(item, Refusal):
                        self.refuse(item)
                    else:
                        entries.append(item)
                yield entries

    async def restorable(
        self, entries: Iterable[Entry | Refusal], clearance: "ClearanceFilter"
    ) -> list[Record]:
        """Those that are valid and cleared, as the writer will take them in a replay."""
        records = []
        for some in groups(entries, lambda _: 1, YIELD_EVERY):
            # First, so that a missing or malformed visibility is refused and not withheld.
            annotations = [entry.annotation for entry in some if isinstance(entry, Entry)]
            prepared = prepare_many(annotations, keep_ids=True)
            for entry in some:
                if isinstance(entry, Refusal):
                    self.refuse(entry)
                elif isinstance(parts := next(prepared), InvalidAnnotation):
                    self.refuse(Refusal(entry.where, str(parts)))
                else:
                    records += self._cleared(entry, parts, clearance)
            if len(some) == YIELD_EVERY:
                await asyncio.sleep(0)
        return records

    def _cleared(
        self, entry: Entry, parts: list[Record], clearance: "ClearanceFilter"
    ) -> list[Record]:
        if (cleared := clearance.of(entry)) is entry:
            return parts
        try:
            return prepare_parts(cleared.annotation, keep_ids=True) if cleared else []
        except InvalidAnnotation as error:
            self.refuse(Refusal(entry.where, str(error)))
            return []

    def refuse(self, refusal: Refusal) -> None:
        self.invalid += not isinstance(refusal, Gap)
        self.refusals += 1
        self._on_refusal(refusal)

    def _kept(self, items: Sequence[Entry | Refusal]) -> Sequence[Entry | Refusal]:
        if self._latest:
            items = [item for item in items if isinstance(item, Refusal) or not item.superseded]
        if self._stamp is not None:
            items = [part for item in items for part in _as_published(item, self._stamp)]
        if self._reader.auths is not None:
            seen = (i if isinstance(i, Refusal) else self._reader.of(i) for i in items)
            items = [item for item in seen if item is not None]
        for test in self._tests:
            items = [item for item in items if isinstance(item, Refusal) or test(item.annotation)]
        if self._fitting_sources:
            items = [item if isinstance(item, Refusal) else self._fitted(item) for item in items]
        return items

    def _fitted(self, entry: Entry) -> Entry:
        if (fitted := with_fitting_source(entry.annotation)) is entry.annotation:
            return entry
        self.sources_left_out += 1
        return replace(entry, annotation=fitted, size=None, data=b"")


def _as_published(item: Entry | Refusal, stamp: Stamp) -> list[Entry | Refusal]:
    checked = check_each([item], stamp)
    return [c if isinstance(c, Refusal) else Entry(c.annotation, item.where) for c in checked]


class ClearanceFilter:
    """Passes what `auths` satisfy, and counts the rest. With None it passes everything."""

    def __init__(self, auths: frozenset[str] | None) -> None:
        self.auths = auths
        self.withheld: dict[str, int] = {}
        """Annotations, by their visibility."""
        self.sources_withheld = 0
        """Annotations that were let through with only a reference to their source."""

    def passes_whole(self, entry: Entry) -> bool:
        return self.auths is None or cleared_for(entry.annotation, self.auths) is entry.annotation

    def of(self, entry: Entry) -> Entry | None:
        if self.auths is None:
            return entry
        cleared = cleared_for(entry.annotation, self.auths)
        if cleared is entry.annotation:
            return entry
        if cleared is not None:
            self.sources_withheld += 1
            return Entry(cleared, entry.where)
        visibility = entry.annotation.metadata.get(VISIBILITY, "")
        if visibility not in self.withheld and len(self.withheld) >= _MAX_VISIBILITIES:
            visibility = _OTHER_VISIBILITIES
        self.withheld[visibility] = self.withheld.get(visibility, 0) + 1
        return None

    def notices(self, outcome: str, region: str) -> Iterator[str]:
        """What was held back, for a person. `region` is the one that these authorizations limit."""
        reason = f"Region {region} is cleared for {listed_auths(self.auths or ())}."
        if self.withheld:
            counts = ", ".join(f"{n:,} under {mention(v)}" for v, n in self.withheld.items())
            yield f"{outcome}: {counts}. {reason}"
        if self.sources_withheld:
            yield f"{outcome}: the inline source of {self.sources_withheld:,} more. {reason}"


def listed_auths(auths: Collection[str]) -> str:
    return ", ".join(map(mention, sorted(auths))) or "no authorization"
