"""Runs `sync`: asks a peer about each batch of annotations, and sends those that it lacks.

Most annotations are equal, so the first question is made from the cells as they were read. Only
the rest are validated and asked about again, in the form in which a writer would store them.
"""

import asyncio
import time
from collections import Counter, deque
from collections.abc import Callable, Collection, Sequence
from contextlib import aclosing
from dataclasses import dataclass, field
from functools import partial

from annostream.producers.inputs.protocol import Progress, Tagged, Tags
from annostream.producers.inputs.selection import ClearanceFilter, Selection, listed_auths
from annostream.producers.publish.sender import (
    SENDER,
    RateLimits,
    Sender,
    message_size,
    open_sender,
)
from annostream.producers.replay.sender import Erasures, ReplaySender
from annostream.producers.reporting import Notify, OnRefusal
from annostream.producers.sync.coverage import Coverage, identity_of
from annostream.producers.sync.tombstones import TombstoneComparison
from annostream.producers.verify.verification import Difference
from annostream.streams.amqp.publisher import peer_broker
from annostream.streams.amqp.questions import Asker, open_asker
from annostream.streams.errors import AnnostreamError
from annostream.streams.formats.entries import Entry, Refusal
from annostream.streams.model.envelope import REGION_PATH, REPLAY, SCHEDULED, SYNC, Envelope
from annostream.streams.model.filter import Filter
from annostream.streams.model.identity import digest
from annostream.streams.model.record import Record
from annostream.streams.model.sync import MAX_CLAIMS, MAX_LIST_BYTES, Claim, Finding, Question
from annostream.streams.model.tombstones import Tombstone
from annostream.streams.model.validation import VISIBILITY
from annostream.streams.settings.schema import Settings
from annostream.streams.stores.change_log import ChangeLog
from annostream.streams.stores.opening import narrowed
from annostream.streams.stores.protocol import Store
from annostream.streams.stores.sync_times import record_sync
from annostream.streams.stores.tombstones import Tombstones
from annostream.streams.subscriptions.records import note_all_sent
from annostream.streams.support.concurrency import groups

_BATCHES_AT_ONCE = 2
_MISSING = (Finding.MISSING, Finding.SOURCE_MISSING)
_KINDS = {
    Finding.MISSING: "missing",
    Finding.SOURCE_MISSING: "source-missing",
    Finding.DIFFERENT: "different",
}
_SENT_BY_DEFAULT = (*_KINDS, Finding.UNCHECKED)
_Parts = Sequence[tuple[Tags, Sequence[Entry | Refusal]]]


@dataclass(frozen=True)
class SyncSummary:
    """What `sync` found and sent, in annotations."""

    checked: int
    missing: int
    """With those that the peer has without their source."""
    different: int
    sent: int
    """Confirmed by the peer's broker. They are stored once its writer has taken them."""
    unchecked: int
    """The peer would not say whether it has them, or could not store them."""
    invalid: int
    compared_bytes: int
    """The size of the questions and the answers."""
    retracted: int = 0
    """Retracted at the peer, and not here. They are not sent."""
    tombstones_missing: int = 0
    """Retractions, restores and erasures that the peer has missed."""
    tombstones_sent: int = 0

    @property
    def is_equal(self) -> bool:
        lacking = self.missing or self.different or self.tombstones_missing
        return not (lacking or self.unchecked or self.invalid)


@dataclass(frozen=True, kw_only=True)
class SyncRequest:
    """What to compare with which peer, and whom to tell how it goes."""

    peer: str
    on_refusal: OnRefusal
    notify: Notify
    where: Filter = field(default_factory=Filter)
    everything: bool = False
    auths: Collection[str] | None = None
    limits: RateLimits = field(default_factory=RateLimits)
    sends: Collection[Finding] = _SENT_BY_DEFAULT
    """With none, it is a dry run."""
    is_scheduled: bool = False
    """The peer then does not park what it cannot store."""
    on_difference: Callable[[Difference], None] | None = None
    on_progress: Callable[[Progress], None] | None = None


async def sync(settings: Settings, store: Store, request: SyncRequest) -> SyncSummary:
    name, where, notify, began = request.peer, request.where, request.notify, time.time()
    broker = peer_broker(settings, name)
    size = min(message_size(None, request.limits), settings.peers[name].per_message)
    auths = await narrowed(store, request.auths)
    coverage = Coverage(settings, store, name, where, auths, everything=request.everything)
    await coverage.open(None)
    selection = Selection(
        coverage,
        where,
        request.on_refusal,
        request.on_progress,
        fitting_sources=VISIBILITY in where.metadata,
    )
    make = partial(ReplaySender, Erasures(store, settings, name))
    async with (
        open_asker(broker, settings.region, name) as asker,
        open_sender(broker, size, request.limits, notify, request.on_refusal, make) as sender,
    ):
        comparison = Comparison(settings, request, selection, asker, auths)
        summary = await comparison.run(sender, Tombstones(store, settings.tables))
    for notice in comparison.notices():
        notify(notice)
    if coverage.unlogged and not settings.peers[name].relay:
        notify(
            f"The change log does not say where {coverage.unlogged:,} of the stored annotations "
            f"began. They counted as this region's own, so peers.{name}.relay did not apply."
        )
    if coverage.not_relayed:
        notify(
            f"Left out: {coverage.not_relayed:,} that came from a third region, because "
            f"peers.{name}.relay is false. Run `annostream sync {name} --all` in that region."
        )
    table = settings.tables.changes
    if not request.everything and await ChangeLog(store, table).start() != 0:
        notify("The change log does not reach back to the oldest annotations. Add --all for those.")
    if where == Filter() and request.auths is None:
        try:
            await record_sync(store, table, name, began, equal=summary.is_equal)
            if request.everything and comparison.has_sent_all:
                await note_all_sent(store, table, settings.link.outbox(name), int(began * 1000))
        except AnnostreamError as error:
            notify(f"`status` will not show this comparison. {error}")
    return summary


class Comparison:
    """One pass over a selection, which reports each difference and counts the findings."""

    def __init__(
        self,
        settings: Settings,
        request: SyncRequest,
        selection: Selection,
        asker: Asker,
        auths: frozenset[str],
    ) -> None:
        self._settings = settings
        self._request = request
        self._selection = selection
        self._asker = asker
        self._auths = auths
        self._granted = frozenset(settings.peers[request.peer].authorizations)
        self._clearance = ClearanceFilter(self._granted)
        self._found: Counter[Finding] = Counter()
        self._exact_only = False
        self._tombstones = TombstoneComparison(
            settings, request.peer, self._ask, request.sends, self._report_tombstone
        )

    async def run(self, sender: Sender, tombstones: Tombstones) -> SyncSummary:
        # A peer that would refuse says so at once, also when there is nothing to compare.
        await self._ask_once([])
        if self._settings.peers[self._request.peer].tombstones:
            await self._tombstones.run(tombstones, self._request.where, self._auths)
        pending: deque[asyncio.Task[list[Tagged]]] = deque()
        try:
            async with sender, aclosing(self._selection.batches(MAX_CLAIMS)) as batches:
                async for batch in batches:
                    if len(pending) == _BATCHES_AT_ONCE:
                        await self._send(await pending.popleft(), sender)
                    pending.append(asyncio.create_task(self._compare(batch.parts)))
                while pending:
                    await self._send(await pending.popleft(), sender)
        finally:
            for task in pending:
                task.cancel()
            await asyncio.gather(*pending, return_exceptions=True)
        found = self._found
        unchecked = found[Finding.UNCHECKED] + found[Finding.NOT_CLEARED]
        return SyncSummary(
            checked=found.total() - unchecked,
            missing=sum(found[finding] for finding in _MISSING),
            different=found[Finding.DIFFERENT],
            sent=sender.confirmed,
            unchecked=unchecked + self._unchecked_tombstones,
            invalid=self._selection.invalid + sender.refused,
            compared_bytes=self._asker.bytes_exchanged,
            retracted=found[Finding.RETRACTED],
            tombstones_missing=self._tombstones.found[Finding.MISSING],
            tombstones_sent=self._tombstones.sent,
        )

    @property
    def has_sent_all(self) -> bool:
        """Whether nothing is left that the peer may lack and that another run would send."""
        unsent = set(_SENT_BY_DEFAULT).difference(self._request.sends)
        found = self._found + self._tombstones.found
        return not (self._tombstones.problem or any(found[finding] for finding in unsent))

    @property
    def _unchecked_tombstones(self) -> int:
        found = self._tombstones.found
        return found[Finding.UNCHECKED] + found[Finding.NOT_CLEARED]

    def notices(self) -> list[str]:
        peer, region = self._request.peer, self._settings.region
        found = self._found + self._tombstones.found
        grant = f"set link.askers.{region}.authorizations in the settings of {peer}"
        notices = list(self._clearance.notices("Withheld", peer))
        if unseen := self._granted - self._auths:
            notices.append(
                f"Not checked: whatever needs {listed_auths(unseen)}. "
                f"This region's store was read with {listed_auths(self._auths)}."
            )
        if count := found[Finding.UNCHECKED]:
            notices.append(
                f"Not checked: {count:,}, because {peer} does not clear {region} for their "
                f"visibility, and so does not say whether it has them. To compare them, {grant}."
            )
        if count := found[Finding.NOT_CLEARED]:
            notices.append(
                f"Not checked or sent: {count:,}, because the writer of {peer} would park them. "
                f"Grant its store account the authorizations in peers.{peer}.authorizations."
            )
        if self._tombstones.problem:
            notices.append(self._tombstones.problem)
        if count := found[Finding.RETRACTED]:
            notices.append(
                f"Retracted in {peer} and still shown here: {count:,}. To get those retractions, "
                f"run `annostream sync {region}` in {peer}."
            )
        if self._exact_only and self._found[Finding.MISSING]:
            notices.append(
                f"{peer} does not know this region, so it reports a conflict as missing. "
                f"To tell the two apart, {grant}."
            )
        return notices

    def _report_tombstone(self, own: Tombstone) -> None:
        if report := self._request.on_difference:
            report(Difference("tombstone-missing", *own.identity, own.document_id))

    async def _compare(self, parts: _Parts) -> list[Tagged]:
        """Returns what is to be sent."""
        claims = [self._claim(item) for _, items in parts for item in items]
        findings = iter(await self._ask(list(filter(None, claims))))
        equal = [claim is not None and next(findings) is Finding.EQUAL for claim in claims]
        self._found[Finding.EQUAL] += sum(equal)
        is_equal = iter(equal)
        lacking: list[Tagged] = []
        sends = set(self._request.sends)
        if self._tombstones.problem:
            # It may be a correction, which would be parked for want of its retraction.
            sends.discard(Finding.DIFFERENT)
        for tags, items in parts:
            doubtful = [item for item in items if not next(is_equal)]
            records = await self._selection.restorable(doubtful, self._clearance)
            again = await self._ask(list(map(_claim_of, records)))
            found = list(zip(records, again, strict=True))
            for record, finding in found:
                self._found[finding] += 1
                if (report := self._request.on_difference) and (kind := _KINDS.get(finding)):
                    report(Difference(kind, *record.identity, record.document_id))
            if own := [record for record, finding in found if finding in sends]:
                lacking.append((tags, own))
        return lacking

    def _claim(self, item: Entry | Refusal) -> Claim | None:
        """None for all that needs a closer look."""
        if not (isinstance(item, Entry) and item.cells and self._clearance.passes_whole(item)):
            return None
        own, source = item.annotation, item.annotation.source
        visibility = own.metadata[VISIBILITY].encode()
        cells = [cell for cell in item.cells if cell.visibility == visibility]
        named = b"", b""
        if own.HasField("source"):
            named = own.analyticSourceHash.encode(), source.metadata[VISIBILITY].encode()
        return Claim(identity_of(own), digest(cells), visibility, named)

    async def _ask(self, claims: Sequence[Claim]) -> list[Finding]:
        parts = groups(claims, lambda claim: claim.size, MAX_LIST_BYTES, MAX_CLAIMS)
        return [finding for part in parts for finding in await self._ask_once(part)]

    async def _ask_once(self, claims: Sequence[Claim]) -> list[Finding]:
        question = Question(self._request.peer, claims)
        answer = question.read_answer(await self._asker.ask(question.body))
        self._exact_only = answer.exact_only
        return answer.findings

    async def _send(self, lacking: Sequence[Tagged], sender: Sender) -> None:
        """The path starts again here, since the regions on the old one may have lost it too."""
        if lacking:
            onward = {REGION_PATH: self._settings.region, REPLAY: "true", SYNC: "true"}
            if self._request.is_scheduled:
                onward[SCHEDULED] = "true"
            tagged = await self._selection.input.add_tags(lacking)
            await sender.send([(Envelope.of(SENDER, {**t, **onward}), own) for t, own in tagged])


def _claim_of(record: Record) -> Claim:
    cell = record.source_cell
    source = (cell.row, cell.visibility) if cell else (b"", b"")
    return Claim(record.identity, record.digest, record.condition_cell.visibility, source)
