"""Invalidation events, and their form on the wire (`proto/invalidation.proto`).

A cache node keeps a provisional copy of what is written to it and of what other regions send. Nodes
and writers each compute the same id for such an arrival. The writer lists that id in an
invalidation once it has handled the arrival, and the node then drops its copy.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from hashlib import blake2b
from itertools import zip_longest
from typing import NamedTuple

from google.protobuf.message import DecodeError

from annostream.streams.codec import core
from annostream.streams.model.envelope import Envelope
from annostream.streams.model.record import Record
from annostream.streams.proto import invalidation_pb2 as wire

FORMAT_VERSION = 1
NODE_SENDER = "annostream-cache"
ID_BYTES = 8


def is_federated(envelope: Envelope, region: str) -> bool:
    """Whether it comes from another region, and is of a kind that cache nodes copy."""
    return envelope.origin != region and envelope.kind.is_cached_early


def may_have_copy(envelope: Envelope, region: str) -> bool:
    return envelope.sender == NODE_SENDER or is_federated(envelope, region)


def mark_of(record: Record, envelope: Envelope) -> bytes:
    """Covers all that an arrival can add, so a copy that brings anything new is announced."""
    return blake2b(mark_tags(envelope) + record.data, digest_size=16).digest()


def mark_tags(envelope: Envelope) -> bytes:
    id_type, origin = envelope.id_type, envelope.origin
    return f"{len(id_type)}:{id_type}{len(origin)}:{origin}".encode()


class ArrivalIds:
    """The ids of what came under one envelope.

    They are salted with the store's id, so that access to the invalidations is not enough to test
    a guess at an annotation. The path keeps apart the copies that came by different routes.
    """

    def __init__(self, instance_id: str, envelope: Envelope) -> None:
        salt = "\0".join((instance_id, *envelope.path, ""))
        self._salted = blake2b(salt.encode(), digest_size=ID_BYTES)

    def of(self, mark: bytes) -> bytes:
        own = self._salted.copy()
        own.update(mark)
        return own.digest()


class Document(NamedTuple):
    """A document, named both ways. `id_type` is empty when it is not known."""

    document_id: str
    id_type: str
    shard: str
    data_type: str
    uid: str


@dataclass(frozen=True)
class Invalidation:
    """Forget `documents`; or, if `reset` is set, everything, since events may have been missed."""

    documents: tuple[Document, ...] = ()
    reset: bool = False
    region: str = ""
    announced_at: int = 0
    """Milliseconds since the epoch, by the sender's clock."""

    def encode(self, handled: Sequence[bytes] = (), *, erases: bool = False) -> bytes:
        """`handled` has the ids of arrivals, joined, for each of the documents in turn."""
        event = wire.Invalidation(
            version=FORMAT_VERSION,
            kind=wire.Invalidation.RESET if self.reset else wire.Invalidation.CHANGED,
            region=self.region,
            announced_at=self.announced_at,
            erases=erases,
        )
        compiled = None if erases or any(handled) else core.compiled
        if listed := compiled and compiled.repeated(event.DOCUMENTS_FIELD_NUMBER, self.documents):
            return event.SerializeToString() + listed
        add = event.documents.add
        for (name, id_type, shard, data_type, uid), ids in zip_longest(self.documents, handled):
            add(
                document_id=name,
                id_type=id_type,
                shard=shard,
                data_type=data_type,
                uid=uid,
                handled=ids or None,
            )
        return event.SerializeToString()

    @classmethod
    def decode(cls, body: bytes) -> "Invalidation":
        """An event that cannot be understood is a reset, the one reading that is always safe."""
        try:
            event = wire.Invalidation.FromString(body)
        except DecodeError:
            return cls(reset=True)
        if event.version != FORMAT_VERSION or event.kind != wire.Invalidation.CHANGED:
            return cls(reset=True, region=event.region, announced_at=event.announced_at)
        documents = tuple(map(_document, event.documents))
        return cls(documents, region=event.region, announced_at=event.announced_at)


def handled_in(body: bytes) -> Iterator[tuple[Document, bytes]]:
    """The id of each arrival that the writer has dealt with. Subscribers have no use for them."""
    try:
        event = wire.Invalidation.FromString(body)
    except DecodeError:
        return
    for changed in event.documents:
        if ids := changed.handled:
            document = _document(changed)
            yield from ((document, ids[at : at + ID_BYTES]) for at in range(0, len(ids), ID_BYTES))


def erased_in(body: bytes) -> list[Document]:
    """The documents of which a cache is to keep no outdated bytes."""
    try:
        event = wire.Invalidation.FromString(body)
    except DecodeError:
        return []
    return list(map(_document, event.documents)) if event.erases else []


def _document(own: wire.ChangedDocument) -> Document:
    return Document(own.document_id, own.id_type, own.shard, own.data_type, own.uid)
