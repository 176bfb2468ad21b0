"""Turns message bodies into arrivals (decoded, validated and hashed) and rejections."""

from collections.abc import Iterable, Iterator
from itertools import groupby, islice
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from annostream.streams.codec import core
from annostream.streams.codec.batches import prepare_many
from annostream.streams.codec.messages import MAX_PACKED_BYTES, IncomingMessage
from annostream.streams.codec.records import Preparer, preparer
from annostream.streams.errors import BadInput, InvalidAnnotation
from annostream.streams.model.arrivals import Reason
from annostream.streams.model.envelope import Envelope, EventKind
from annostream.streams.model.events import mark_of, mark_tags
from annostream.streams.model.limits import MAX_ANNOTATIONS_PER_MESSAGE, Oversized
from annostream.streams.model.record import Record
from annostream.streams.proto.annotation_pb2 import Annotation

# Annotations whose hashes are checked at once.
_HASHED_AT_ONCE = 32
# Annotations prepared between pauses. The last batch commits on the same event loop, and each of
# its round trips takes several turns of the loop, so the number is small.
_STRIDE = 8
# The same for the compiled core, which pauses only between messages.
_COMPILED_STRIDE = 128


class Arrival(Struct, gc=False):
    """One valid annotation, as one message brought it."""

    record: Record
    envelope: Envelope
    mark: bytes
    """A hash of all that the arrival brings."""
    body: bytes
    position: int
    came_before: bool = False
    """A writer may have worked on it before, so its write is read back."""
    is_expected: bool = False
    """It is thought to be stored already. The store clears this if it finds otherwise."""
    is_changed: bool = False
    """The record is not the annotation in the body, but a part of it, or has another id."""
    has_own_id: bool = False
    settled_as: str = ""
    """If it is a conflict that has been settled, the id of the update that settled it."""
    is_early: bool = False
    """Earlier ones may yet bring its source or its settlement, so a rival is left undecided."""

    def under_own_id(self, record: Record) -> "Arrival":
        """What was expected of the old id says nothing about the new one."""
        changed = replace(self, record=record, is_changed=True, has_own_id=True, is_expected=False)
        changed.came_before |= self.is_expected
        return changed

    def refuse(self, reason: Reason, detail: str) -> "Rejected":
        # A conflict is settled by its identity, so it must be parked with the one that it had.
        changed = self.record.data if self.is_changed else None
        return Rejected(self.body, self.position, reason, detail, self.envelope.origin, changed)


class Rejected(NamedTuple):
    """What to park: the annotation at a position of a body or, with no position, all of it."""

    body: bytes
    position: int | None
    reason: Reason
    detail: str
    origin: str
    changed: bytes | None = None
    """The annotation to park in place of the one at that position."""
    terms: str = ""
    """For a conflict, the encoded `Terms` on which it would be settled."""


class _Route(NamedTuple):
    """What the compiled core needs for the messages that have one envelope."""

    envelope: Envelope
    tags: bytes
    preparer: Preparer


_Opened = tuple[IncomingMessage, Envelope, bytes, bool]
_Placed = tuple[Annotation, Envelope, bytes, int, bool]
_Prepared = Arrival | Rejected


class Decoder:
    """Decodes one batch. What it has taken is in its lists only after `prepare_pending`."""

    def __init__(self, region: str, source_family: str) -> None:
        self.arrivals: list[Arrival] = []
        self.refusals: list[Rejected] = []
        self.taken = 0
        """Annotations, and messages that were refused whole."""
        self._region = region
        self._source_family = source_family.encode()
        self._envelopes: dict[tuple[object, ...], Envelope] = {}
        self._opened: list[_Opened] = []
        self._routes: dict[tuple[bytes, bool], _Route | None] = {}
        self._since_pause = 0

    @property
    def is_behind(self) -> bool:
        if not self._opened:
            return self._since_pause >= _COMPILED_STRIDE
        return self.taken - len(self.arrivals) - len(self.refusals) >= _HASHED_AT_ONCE

    def take(self, body: bytes, federated: bool, came_before: bool) -> None:
        """`federated` says that the broker's federation brought it."""
        # Arrivals keep their order, so none may pass those that wait.
        if not self._opened and self._take_compiled(body, federated, came_before):
            return
        try:
            message = IncomingMessage(body)
            if not message.count:
                raise BadInput("The body holds no annotation.")
        except BadInput as error:
            reason = Reason.OVERSIZED if isinstance(error, Oversized) else Reason.UNDECODABLE
            self._refuse_whole(body, reason, error)
            return
        try:
            envelope = self._envelope(message, federated)
        except BadInput as error:
            self._refuse_whole(body, Reason.OVERSIZED, error)
            return
        self._opened.append((message, envelope, body, came_before))
        self.taken += message.count

    def prepare_pending(self) -> Iterator[None]:
        """Yields wherever the caller should let other work run."""
        opened, self._opened = self._opened, []
        if self._since_pause >= _COMPILED_STRIDE:
            self._since_pause = 0
            yield
        for (kind, is_large), run in groupby(opened, lambda o: (o[1].kind, o[0].whole is None)):
            prepare = self._prepare_large if is_large else self._prepare_whole
            for number, item in enumerate(prepare(run, kind), 1):
                if isinstance(item, Arrival):
                    self.arrivals.append(item)
                else:
                    self.refusals.append(item)
                if number % _STRIDE == 0:
                    yield

    def _take_compiled(self, body: bytes, federated: bool, again: bool) -> bool:
        """False unless the core takes the message and every annotation in it."""
        if core.compiled is None or len(body) > MAX_PACKED_BYTES:
            return False
        if (head := core.compiled.envelope_of(body, MAX_ANNOTATIONS_PER_MESSAGE)) is None:
            return False
        if (route := self._routes.get((head, federated))) is None:
            route = self._routes[head, federated] = self._route(head, federated)
        if route is None or (marked := route.preparer.marked(body, route.tags)) is None:
            return False
        for position, (record, mark) in enumerate(marked):
            self.arrivals.append(Arrival(record, route.envelope, mark, body, position, again))
        self.taken += len(marked)
        self._since_pause += len(marked)
        return True

    def _route(self, head: bytes, federated: bool) -> _Route | None:
        try:
            envelope = self._envelope(IncomingMessage(head), federated)
        except BadInput:
            return None
        compiled = preparer(envelope.kind.keeps_ids, self._source_family)
        return _Route(envelope, mark_tags(envelope), compiled) if compiled else None

    def _refuse_whole(self, body: bytes, reason: Reason, error: BadInput) -> None:
        self.refusals.append(Rejected(body, None, reason, str(error), ""))
        self.taken += 1

    def _envelope(self, message: IncomingMessage, federated: bool) -> Envelope:
        parameters = message.parameters
        key = (federated, message.source, *[(name, parameters[name]) for name in parameters])
        if (envelope := self._envelopes.get(key)) is None:
            sent = Envelope.of(message.source, parameters)
            sent.check_size()
            envelope = self._envelopes[key] = sent.arrived_in(self._region, federated=federated)
        return envelope

    def _prepare_whole(self, run: Iterable[_Opened], kind: EventKind) -> Iterator[_Prepared]:
        placed = _placed(run)
        while some := list(islice(placed, _HASHED_AT_ONCE)):
            yield from self._prepare(some, kind)

    def _prepare_large(self, run: Iterable[_Opened], kind: EventKind) -> Iterator[_Prepared]:
        for message, envelope, body, again in run:
            position = 0
            for group in message.in_groups(_HASHED_AT_ONCE):
                if isinstance(group, Oversized):
                    yield Rejected(body, position, Reason.OVERSIZED, str(group), envelope.origin)
                    position += 1
                    continue
                yield from self._prepare(
                    [(one, envelope, body, at, again) for at, one in enumerate(group, position)],
                    kind,
                )
                position += len(group)
                # Otherwise it would stay in memory while the next is decoded.
                group.clear()

    def _prepare(self, some: list[_Placed], kind: EventKind) -> Iterator[_Prepared]:
        records = prepare_many(
            [each[0] for each in some], keep_ids=kind.keeps_ids, source_family=self._source_family
        )
        for parts, (_, envelope, body, position, again) in zip(records, some, strict=True):
            if isinstance(parts, InvalidAnnotation):
                reason = Reason.OVERSIZED if isinstance(parts, Oversized) else Reason.INVALID
                yield Rejected(body, position, reason, str(parts), envelope.origin)
                continue
            self.taken += len(parts) - 1
            for part in parts:
                arrival = Arrival(part, envelope, mark_of(part, envelope), body, position, again)
                arrival.is_changed = len(parts) > 1
                yield arrival


def _placed(opened: Iterable[_Opened]) -> Iterator[_Placed]:
    for message, envelope, body, again in opened:
        assert message.whole is not None
        for position, annotation in enumerate(message.whole.annotations[:]):
            yield annotation, envelope, body, position, again
