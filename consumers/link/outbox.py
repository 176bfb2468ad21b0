"""Selects what a peer may have from its outbox, and packs it into new messages."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import StrEnum
from itertools import islice, zip_longest
from typing import NamedTuple

from annostream.streams.codec.messages import decode_message, joined, packable_groups
from annostream.streams.codec.retractions import decode_tombstones
from annostream.streams.errors import BadInput
from annostream.streams.model.clearance import (
    cleared_for,
    goes_to,
    tombstone_for,
    tombstone_goes_to,
)
from annostream.streams.model.envelope import (
    CORRECTS,
    REGION_ID,
    REGION_PATH,
    TARGET_CORRECTS,
    Envelope,
    EventKind,
)
from annostream.streams.model.identity import Identity
from annostream.streams.model.tombstones import (
    Parent,
    Tombstone,
    TombstoneEvent,
    as_target,
    digest_of,
    identity_of,
    targets_of,
)
from annostream.streams.proto.annotation_pb2 import Annotation
from annostream.streams.settings.workers import PeerSettings
from annostream.streams.subscriptions.gaps import Interest
from annostream.streams.telemetry.tracing import TraceContexts


class Skip(StrEnum):
    """Why an annotation was not sent to a peer."""

    TAGS = "tags"
    NOT_CLEARED = "not-cleared"
    OVERSIZED = "oversized"
    """Too large for the peer's broker, and parked here."""
    UNDECODABLE = "undecodable"
    """No writer sends such a message. It counts as one annotation."""


class _Serialized(NamedTuple):
    """An annotation with its bytes, which give both its size and its part of a message."""

    annotation: Annotation
    annotation_id: str
    data: bytes


@dataclass
class OutgoingBatch:
    """The messages to publish to a peer, and counts of what they hold and leave out."""

    bodies: list[bytes] = field(default_factory=list)
    sent: int = 0
    sources_withheld: int = 0
    skipped: Counter[Skip] = field(default_factory=Counter)
    contexts: list[list[str | None]] = field(default_factory=list)
    """For each body, the trace of each of its annotations. Empty if none is traced."""
    packed: list[tuple[Envelope, list[_Serialized]]] = field(default_factory=list)
    """What each body holds."""
    tombstones: list[TombstoneEvent] = field(default_factory=list)
    tombstone_places: set[int] = field(default_factory=set)
    """Which of the outbox's messages they came from."""
    updates_erased: bool = False
    """It has an update of an erased annotation's correction, which is dropped without that."""

    def identities(self) -> Iterator[Identity]:
        return (identity_of(own.annotation) for _, group in self.packed for own in group)

    def targets(self) -> set[Parent]:
        return {t for _, group in self.packed for own in group for t in targets_of(own.annotation)}

    def add(
        self, envelope: Envelope, group: list[_Serialized], traces: list[str | None] | None
    ) -> None:
        self.packed.append((envelope, group))
        self.bodies.append(joined(envelope, group))
        if traces is not None:
            self.contexts.append(traces)


class Packer:
    """Selects the annotations that one peer may have, and packs them into new messages."""

    def __init__(self, region: str, name: str, peer: PeerSettings) -> None:
        self._region = region
        self._name = name
        self._peer = peer
        self._authorizations = frozenset(peer.authorizations)

    @property
    def interest(self) -> Interest:
        return Interest(self._authorizations, self._is_of_interest, every_source=True)

    def pack(self, bodies: Iterable[bytes], traces: TraceContexts | None = None) -> OutgoingBatch:
        outgoing = OutgoingBatch()
        by_envelope: dict[Envelope, list[Annotation]] = defaultdict(list)
        contexts: dict[Envelope, list[str | None]] = defaultdict(list)
        for place, body in enumerate(bodies):
            try:
                message = decode_message(body)
            except BadInput:
                outgoing.skipped[Skip.UNDECODABLE] += 1
                continue
            envelope = Envelope.of(message.source, message.parameters)
            if envelope.kind is EventKind.RETRACTION:
                self._add_tombstones(body, place, outgoing)
            elif self._goes_to_peer(envelope):
                cleared = self._cleared(message.annotations[:], outgoing)
                by_envelope[envelope] += cleared.values()
                if traces:
                    contexts[envelope] += [traces.at(body, position) for position in cleared]
            else:
                outgoing.skipped[Skip.TAGS] += len(message.annotations)
        for envelope, annotations in by_envelope.items():
            serialized = (
                _Serialized(a, a.annotationId, a.SerializeToString()) for a in annotations
            )
            own = iter(contexts[envelope])
            for group in packable_groups(envelope, serialized, self._peer.per_message):
                outgoing.add(envelope, group, list(islice(own, len(group))) if traces else None)
            outgoing.sent += len(annotations)
        return outgoing

    def with_corrections_marked(
        self, outgoing: OutgoingBatch, stored: Iterable[Tombstone]
    ) -> OutgoingBatch:
        """Corrections and their updates get messages of their own, behind their tombstones."""
        marked = replace(outgoing, bodies=[], contexts=[], packed=[])
        marked.tombstones = list(outgoing.tombstones)
        gone: dict[Parent, list[Tombstone]] = defaultdict(list)
        for own in stored:
            if own.is_retracted:
                gone[as_target(own.identity)].append(own)
        for (envelope, annotations), traces in zip_longest(outgoing.packed, outgoing.contexts):
            places: dict[tuple[int, int], list[int]] = defaultdict(list)
            for place, (annotation, _, _) in enumerate(annotations):
                of_targets, earlier = self._earlier(annotation, gone)
                marked.updates_erased |= any(own.erases_dependents for own in of_targets)
                for own in of_targets + earlier:
                    marked.tombstones.append(TombstoneEvent(own, _tags(envelope)))
                places[len(of_targets), len(earlier)].append(place)
            for counts, some in sorted(places.items()):
                named = zip((TARGET_CORRECTS, CORRECTS), counts, strict=True)
                tagged = envelope.with_parameters({name: str(n) for name, n in named if n})
                own_traces = None if traces is None else [traces[place] for place in some]
                marked.add(tagged, [annotations[place] for place in some], own_traces)
        return marked

    def _earlier(
        self, annotation: Annotation, gone: Mapping[Parent, Sequence[Tombstone]]
    ) -> tuple[list[Tombstone], list[Tombstone]]:
        """The retracted versions of what it updates, and its own."""
        identity = identity_of(annotation)
        versions = [own for own in gone.get(as_target(identity), ()) if own.identity == identity]
        digest = digest_of(annotation) if versions else b""
        others = [own for own in versions if own.digest != digest]
        # If it is retracted itself, its target need not have a correction.
        targets = targets_of(annotation) if len(others) == len(versions) else []
        return self._to_send(own for t in targets for own in gone.get(t, ())), self._to_send(others)

    def _to_send(self, gone: Iterable[Tombstone]) -> list[Tombstone]:
        cleared = (tombstone_for(own, self._authorizations, with_content=False) for own in gone)
        return [own for own in cleared if own]

    def _add_tombstones(self, body: bytes, place: int, outgoing: OutgoingBatch) -> None:
        try:
            envelope, tombstones = decode_tombstones(body)
        except BadInput:
            outgoing.skipped[Skip.UNDECODABLE] += 1
            return
        with_content = self._goes_to_peer(envelope)
        for own in tombstones if self._is_of_interest(envelope) else ():
            if cleared := tombstone_for(own, self._authorizations, with_content=with_content):
                outgoing.tombstones.append(TombstoneEvent(cleared, envelope))
                outgoing.tombstone_places.add(place)

    def _is_of_interest(self, envelope: Envelope) -> bool:
        if envelope.kind is not EventKind.RETRACTION:
            return self._goes_to_peer(envelope)
        return self._peer.tombstones and tombstone_goes_to(
            self._name, envelope, region=self._region
        )

    def _goes_to_peer(self, envelope: Envelope) -> bool:
        return goes_to(self._name, envelope, region=self._region, relay=self._peer.relay)

    def _cleared(
        self, annotations: list[Annotation], outgoing: OutgoingBatch
    ) -> dict[int, Annotation]:
        """The annotations that the peer is cleared for, by their position in the message."""
        kept = {}
        for position, annotation in enumerate(annotations):
            cleared = cleared_for(annotation, self._authorizations)
            if cleared is None:
                outgoing.skipped[Skip.NOT_CLEARED] += 1
            else:
                outgoing.sources_withheld += cleared is not annotation
                kept[position] = cleared
        return kept


def _tags(envelope: Envelope) -> Envelope:
    tags = {REGION_ID: envelope.origin, REGION_PATH: ",".join(envelope.path)}
    return Envelope.of(envelope.sender, tags)
