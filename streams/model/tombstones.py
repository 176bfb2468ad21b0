"""Tombstones, which say that an annotation is retracted, and the rule by which two are merged.

A tombstone names an identity and a digest. Merging is commutative and can be repeated, so regions
agree whatever the order of delivery: an erasure beats every generation, and otherwise the highest
generation wins. An annotation is also retracted for as long as one of its parents is. No I/O.
"""

import re
import secrets
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Self
from urllib.parse import quote, unquote

from annostream.streams.cells import Cell
from annostream.streams.errors import BadInput, InvalidAnnotation
from annostream.streams.model import layout
from annostream.streams.model.envelope import Envelope
from annostream.streams.model.identity import Address, Identity, digest
from annostream.streams.model.metadata import DERIVED_FROM
from annostream.streams.model.record import prepare
from annostream.streams.model.validation import UPDATES, VISIBILITY
from annostream.streams.model.visibility import satisfies
from annostream.streams.proto.annotation_pb2 import Annotation

MAX_NOTE_CHARACTERS = 1000
"""For each of a retraction's id, who and why, since every tombstone repeats them."""

_REFERENCE = re.compile(r"([^/@]+)/([^/@]+)/([^/@]+)/([^/@]+)(?:@([0-9a-f]{32}))?")


class Retraction(NamedTuple):
    """Who retracted some annotations, when and why. `when` is in milliseconds since the epoch."""

    id: str = ""
    who: str = ""
    when: int = 0
    why: str = ""

    @classmethod
    def new(cls, who: str, why: str) -> "Retraction":
        return cls(secrets.token_hex(8), who, int(time.time() * 1000), why).checked()

    def checked(self) -> Self:
        for name, text in (("id", self.id), ("author", self.who), ("reason", self.why)):
            if len(text) > MAX_NOTE_CHARACTERS:
                raise BadInput(
                    f"The retraction's {name} has {len(text):,} characters; the limit is "
                    f"{MAX_NOTE_CHARACTERS:,}. Shorten it."
                )
            if text.encode(errors="replace").decode() != text:
                raise BadInput(f"The retraction's {name} is not UTF-8 text. Type it again.")
        return self


class Parent(NamedTuple):
    """An annotation that another updates or was derived from."""

    address: Address
    annotation_id: str
    digest: bytes = b""
    """Without one, it is whichever annotation has the id."""

    def __str__(self) -> str:
        place = "/".join(quote(part, safe="") for part in (*self.address, self.annotation_id))
        return f"{place}@{self.digest.hex()}" if self.digest else place

    @classmethod
    def parse(cls, text: str, home: Address) -> "Parent":
        """What is not a whole reference is an id on the document `home`."""
        if match := _REFERENCE.fullmatch(text):
            *address, annotation_id = parts = [unquote(part) for part in match.groups()[:4]]
            if "\0" not in "".join(parts):
                return cls(Address(*address), annotation_id, bytes.fromhex(match[5] or ""))
        return cls(home, text)


class Replacement(NamedTuple):
    """The copy that took a reclassified annotation's place, on its document and with its type."""

    annotation_id: str
    digest: bytes
    visibility: bytes


@dataclass(frozen=True, slots=True)
class Tombstone:
    """Whether one annotation, with exactly this content, is retracted."""

    identity: Identity
    digest: bytes
    visibility: bytes
    document_id: str
    source_hash: str
    generation: int = 0
    """Odd is retracted, and even is restored. 0 if only a parent has been retracted."""
    erased: bool = False
    retraction: Retraction = field(default_factory=Retraction)
    restored_by: str = ""
    restored_at: int = 0
    parents: frozenset[Parent] = frozenset()
    inherited: str = ""
    """The id of the retraction that took a parent. Each region works this out for itself."""
    marker: int | None = None
    """The timestamp of the delete markers over its cells, in this region's store."""
    content: bytes = field(default=b"", compare=False, repr=False)
    """The serialized annotation, where it is at hand."""
    replaced: bool = False
    """It was erased only because a copy took its place, so its dependents are to be copied too."""
    replacement: Replacement | None = field(default=None, compare=False, repr=False)
    """That copy, where it is at hand. Only readers who are cleared for it may learn of it."""

    @classmethod
    def of(cls, annotation: Annotation, known_digest: bytes = b"") -> "Tombstone":
        """One that does not yet retract the annotation."""
        return cls(
            identity_of(annotation),
            known_digest or digest_of(annotation),
            annotation.metadata.get(VISIBILITY, "").encode(),
            annotation.documentId,
            annotation.analyticSourceHash or annotation.source.analyticSourceHash,
            parents=parents_of(annotation),
        )

    @property
    def key(self) -> tuple[Identity, bytes]:
        return self.identity, self.digest

    @property
    def is_retracted(self) -> bool:
        return self.is_retracted_itself or bool(self.inherited)

    @property
    def is_retracted_itself(self) -> bool:
        """Otherwise it is shown wherever its parents are, so other regions need its content."""
        return self.erased or self.generation % 2 == 1

    @property
    def erases_dependents(self) -> bool:
        return self.erased and not self.replaced

    @property
    def annotation(self) -> Annotation | None:
        return Annotation.FromString(self.content) if self.content else None

    def retracted(self, retraction: Retraction, *, erase: bool = False) -> "Tombstone":
        return replace(
            self,
            generation=(self.generation + 1) | 1,
            erased=erase or self.erased,
            retraction=retraction,
            restored_by="",
            restored_at=0,
            content=b"",
            replaced=False,
            replacement=None,
        )

    def replaced_by(self, copy: Replacement) -> "Tombstone":
        return replace(self, erased=True, content=b"", replaced=True, replacement=copy)

    def without_hidden_replacement(self, auths: frozenset[str]) -> "Tombstone":
        if self.replacement is None or satisfies(self.replacement.visibility, auths):
            return self
        return replace(self, replacement=None)

    def restored(self, who: str, annotation: Annotation | None = None) -> "Tombstone":
        """Undoes this generation, and no later one."""
        return replace(
            self,
            generation=self.generation + self.generation % 2,
            restored_by=who[:MAX_NOTE_CHARACTERS],
            restored_at=int(time.time() * 1000),
            content=annotation.SerializeToString() if annotation else self.content,
        )

    def is_for(self, cells: Sequence[Cell]) -> bool:
        """Whether these cells, all of one id and one visibility, are the annotation it names."""
        if digest(cells) == self.digest:
            return True
        # Another program's bytes may differ from ours for the same content.
        [read] = layout.read_one_id(sorted(cells))
        return isinstance(read, Annotation) and digest_of(read) == self.digest


class TombstoneEvent(NamedTuple):
    """A tombstone, with the envelope of the message that brought it or caused it."""

    tombstone: Tombstone
    envelope: Envelope
    travels: bool = True
    """Whether peers and subscribers are told. A dependent's must not reveal its parent's."""


def merged(stored: Tombstone, arrived: Tombstone) -> Tombstone:
    """Two tombstones of one key as one. What is local to a region comes from `stored`."""
    winner = max(stored, arrived, key=_rank)
    return replace(
        winner,
        parents=stored.parents | arrived.parents,
        inherited=stored.inherited,
        marker=stored.marker,
        content=b"" if winner.erased else arrived.content or stored.content,
        replacement=(arrived.replacement or stored.replacement) if winner.replaced else None,
    )


def _rank(own: Tombstone) -> tuple[int, int, int, Retraction, int, str]:
    retraction, finality = own.retraction, own.erased + own.erases_dependents
    return finality, own.generation, retraction.when, retraction, own.restored_at, own.restored_by


def retracting(tombstones: Iterable[Tombstone], cells: Sequence[Cell]) -> Tombstone | None:
    """The tombstone that retracts the annotation with these cells, if one does."""
    return next((own for own in tombstones if own.is_retracted and own.is_for(cells)), None)


def identity_of(annotation: Annotation) -> Identity:
    own = annotation
    return Identity(own.shard, own.dataType, own.uid, own.annotationType, own.annotationId)


def without_source(annotation: Annotation) -> Annotation:
    """A copy that names its source by hash only."""
    copy = Annotation()
    copy.CopyFrom(annotation)
    copy.analyticSourceHash = annotation.analyticSourceHash or annotation.source.analyticSourceHash
    copy.ClearField("source")
    return copy


def digest_of(annotation: Annotation) -> bytes:
    """The digest of the cells that a replay would give it, whoever wrote it and however."""
    copy = without_source(annotation)
    try:
        return prepare(copy, keep_ids=True).digest
    except InvalidAnnotation:
        # What another program stored can be retracted even if we would have refused it.
        return digest([Cell(b"", b"", b"", b"", 0, copy.SerializeToString(deterministic=True))])


def derived_from(*inputs: Annotation) -> str:
    """The value of the metadata `derivedFrom` for what is computed from these stored annotations.

    It has their digests, so what is computed from a correction is a new annotation.
    """
    parents = (Parent(address_of(identity_of(a)), a.annotationId, digest_of(a)) for a in inputs)
    return ",".join(sorted(set(map(str, parents))))


def parents_of(annotation: Annotation) -> frozenset[Parent]:
    metadata = annotation.metadata
    if DERIVED_FROM not in metadata and UPDATES not in metadata:
        return frozenset()
    home = address_of(identity_of(annotation))
    named = filter(None, map(str.strip, metadata.get(DERIVED_FROM, "").split(",")))
    parents = {Parent.parse(text, home) for text in named}
    if target := metadata.get(UPDATES, "").strip():
        parents.add(Parent(home, target))
    return frozenset(p for p in parents if p[:2] != (home, annotation.annotationId))


def targets_of(annotation: Annotation) -> list[Parent]:
    """The parents that it names by id alone, so that a correction can take their place."""
    return [parent for parent in parents_of(annotation) if not parent.digest]


def as_target(identity: Identity) -> Parent:
    return Parent(address_of(identity), identity.annotation_id)


def address_of(identity: Identity) -> Address:
    return Address(*identity[:3])
