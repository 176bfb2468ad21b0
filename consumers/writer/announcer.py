"""All that the writer publishes: invalidations, stored annotations, and what it parks."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import chain, groupby
from operator import attrgetter
from typing import NamedTuple

from annostream.consumers.writer.batch import onward_headers
from annostream.consumers.writer.deferral import DeferringPublisher
from annostream.consumers.writer.recorder import Recorded
from annostream.streams.amqp.dead_letters import parked_message
from annostream.streams.amqp.invalidations import invalidation_message
from annostream.streams.amqp.publisher import Outgoing, divisible
from annostream.streams.codec.decoder import Arrival, Rejected
from annostream.streams.codec.messages import (
    MAX_PACKED_BYTES,
    joined,
    packable_groups,
    put_together,
    taken_apart,
)
from annostream.streams.errors import TooLarge
from annostream.streams.model.arrivals import Reason
from annostream.streams.model.envelope import MAX_ENVELOPE_CHARACTERS
from annostream.streams.model.events import (
    ID_BYTES,
    ArrivalIds,
    Document,
    Invalidation,
    may_have_copy,
)
from annostream.streams.settings.schema import Settings
from annostream.streams.stores.protocol import Store
from annostream.streams.stores.writer import Outcome
from annostream.streams.support.concurrency import groups
from annostream.streams.telemetry.tracing import Hop

# Readers of the journal hold a fixed number of messages, so this sets their memory.
STORED_PER_MESSAGE = 1000
# A character takes up to 4 bytes.
_MAX_EVENT_CHARACTERS = MAX_PACKED_BYTES // 4
_DOCUMENT_FRAMING = 8
# A document with more is named again, so that any event can be cut to fit the broker.
_MOST_ID_BYTES = 1000 * ID_BYTES
_MAX_REPEATED_BYTES = 4 * MAX_PACKED_BYTES
# An estimate that avoids measuring each message. What it misses is caught when it is announced.
_MOST_ENVELOPE_BYTES = 2 * MAX_ENVELOPE_CHARACTERS
_NOT_STORED = "With its hashes and tags it is too large for the journal, so it was not stored."
_NOT_JOURNALLED = "It is stored, but is too large for the journal and the peers."

_Entry = tuple[Document, bytes]
"""A document, and the ids of the arrivals on it that may have provisional copies."""
_BodyOf = Callable[[Sequence[Rejected]], bytes]


class Announced(NamedTuple):
    """The result of announcing a batch."""

    invalidations: int
    too_large: list[Rejected]
    """What is stored, and turned out to be too large for the journal."""


class Announcer:
    """Builds the writer's outgoing messages, and publishes them with confirms."""

    def __init__(
        self,
        publisher: DeferringPublisher,
        store: Store,
        settings: Settings,
        clock: Callable[[], float] = time.time,
    ) -> None:
        self._store = store
        self._has_caches = settings.cache.enabled
        self._publisher = publisher
        self._broker = settings.broker
        self._region = settings.region
        self._clock = clock

    async def screen(
        self, arrivals: Sequence[Arrival]
    ) -> tuple[Sequence[Arrival], list[tuple[Arrival, str]]]:
        """Those that fit in a message to the journal; and the others, each with the cause."""
        refusal_of = partial(self._publisher.refusal_of, self._broker.stored_exchange)
        largest = max([len(arrival.record.data) for arrival in arrivals], default=0)
        if not largest or not await refusal_of(largest + _MOST_ENVELOPE_BYTES):
            return arrivals, []
        fitting, too_large = [], []
        for arrival in arrivals:
            body = joined(arrival.envelope.stored_in(self._region), [arrival.record])
            is_exempt = arrival.is_expected or not arrival.envelope.kind.is_journalled
            if not is_exempt and (error := await refusal_of(len(body))):
                too_large.append((arrival, f"{_NOT_STORED} {error}"))
            else:
                fitting.append(arrival)
        return fitting, too_large

    async def announce(
        self, outcome: Outcome, logged: Sequence[Recorded], hop: Hop | None = None
    ) -> Announced:
        """Publish the invalidations, and the changes for the journal and the peers.

        What is not stored invalidates too, since a cache may be showing it. A marked duplicate
        does so only if a cache node may have a provisional copy of it.
        """
        changes = outcome.changes
        too_large: list[Rejected] = []

        def refuse(arrival: Arrival, error: TooLarge) -> None:
            too_large.append(arrival.refuse(Reason.OVERSIZED, f"{_NOT_JOURNALLED} {error}"))

        documents = await self._documents([*changes, *outcome.unstored], outcome.expected)
        events = list(self._invalidations(documents))
        stored = (message for run in logged for message in self._stored(run, hop, refuse))
        await self._publisher.publish(chain(events, stored))
        return Announced(len(events), too_large)

    async def park(self, refusals: Sequence[Rejected]) -> set[bytes]:
        """Returns the bodies, as they arrived, of which a part is too large to publish."""
        unparked: set[bytes] = set()
        await self._publisher.publish(
            divisible(group, partial(self._parked, body_of), lambda own, _: unparked.add(own.body))
            for group, body_of in _to_park(refusals)
        )
        return unparked

    def _parked(self, body_of: _BodyOf, group: Sequence[Rejected]) -> Outgoing:
        own = group[0]
        return parked_message(
            self._broker, body_of(group), own.reason, own.detail, own.origin, own.terms
        )

    async def _documents(
        self, changed: Sequence[Arrival], marked: Sequence[Arrival]
    ) -> list[_Entry]:
        ids: dict[Document, bytes] = {}
        full: list[_Entry] = []
        instance_id = ""
        for arrivals in (changed, marked):
            for envelope, run in groupby(arrivals, attrgetter("envelope")):
                if self._has_caches and may_have_copy(envelope, self._region):
                    instance_id = instance_id or await self._store.instance_id()
                    _add_ids(run, ArrivalIds(instance_id, envelope), ids, full)
                elif arrivals is changed:
                    for arrival in run:
                        ids.setdefault(_document(arrival), b"")
        return [*full, *ids.items()]

    def _invalidations(self, entries: Iterable[_Entry]) -> Iterator[Outgoing]:
        now = int(self._clock() * 1000)
        for group in groups(entries, _characters, _MAX_EVENT_CHARACTERS):
            documents, handled = zip(*group, strict=True)
            event = Invalidation(documents, region=self._region, announced_at=now)
            yield invalidation_message(self._broker, event.encode(handled))

    def _stored(
        self, run: Recorded, hop: Hop | None, refuse: Callable[[Arrival, TooLarge], None]
    ) -> Iterator[Outgoing]:
        """The messages for the journal. Each is a range of positions, so its halves have stamps."""
        envelope, arrivals, stamp = run
        if stamp is None:
            return
        records, start = [arrival.record for arrival in arrivals], 0

        def message_of(positions: Sequence[int]) -> Outgoing:
            own = slice(positions[0], positions[-1] + 1)
            headers = stamp.part(own.start, len(positions)).headers()
            if hop:
                headers |= onward_headers(hop, arrivals[own])
            body = joined(envelope, records[own])
            return Outgoing(self._broker.stored_exchange, self._broker.routing_key, body, headers)

        for group in packable_groups(envelope, records, STORED_PER_MESSAGE):
            positions = range(start, start + len(group))
            yield divisible(positions, message_of, lambda at, error: refuse(arrivals[at], error))
            start = positions.stop


def _document(arrival: Arrival) -> Document:
    record = arrival.record
    shard, data_type, uid, _, _ = record.identity
    fields = record.document_id, arrival.envelope.id_type, shard, data_type, uid
    return tuple.__new__(Document, fields)


def _add_ids(
    arrivals: Iterable[Arrival], salted: ArrivalIds, ids: dict[Document, bytes], full: list[_Entry]
) -> None:
    for arrival in arrivals:
        document = _document(arrival)
        if len(own := ids.get(document, b"")) == _MOST_ID_BYTES:
            full.append((document, own))
            own = b""
        # One that was given another id is also among the unstored, as it came.
        ids[document] = own if arrival.has_own_id else own + salted.of(arrival.mark)


def _characters(entry: _Entry) -> int:
    return len("".join(entry[0])) + len(entry[1]) + _DOCUMENT_FRAMING


def _to_park(refusals: Iterable[Rejected]) -> Iterator[tuple[list[Rejected], _BodyOf]]:
    """The refusals of each parked message, and what makes its body."""
    by_body: dict[bytes, list[Rejected]] = defaultdict(list)
    for refusal in refusals:
        if refusal.position is None:
            yield [refusal], lambda whole: whole[0].body
        else:
            by_body[refusal.body].append(refusal)
    for body, own in by_body.items():
        head, annotations = taken_apart(body)
        for group in _grouped(own, len(head)):
            yield group, partial(_excerpt, head, annotations)


def _excerpt(head: bytes, annotations: list[bytes], group: Sequence[Rejected]) -> bytes:
    """Each annotation as it arrived, before any hashing, with the rest of its message."""
    theirs = [refusal.changed or annotations[refusal.position or 0] for refusal in group]
    return group[0].body if theirs == annotations else put_together(head, theirs)


def _grouped(refusals: list[Rejected], head_size: int) -> Iterable[list[Rejected]]:
    """Singly; or by reason, if a copy of the message's head for each would flood the broker."""
    if head_size * len(refusals) <= _MAX_REPEATED_BYTES:
        return [[refusal] for refusal in refusals]
    by_reason: dict[Reason, list[Rejected]] = defaultdict(list)
    for refusal in refusals:
        by_reason[refusal.reason].append(refusal)
    return by_reason.values()
