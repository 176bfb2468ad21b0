"""Finds what was derived from a reclassified input before the change.

Those outputs are copied with their input, or stay retracted. Derived again, one would be doubled if
its visibility differs from its copy's, and would come back if it had been erased. An erased output
leaves only its tombstone, so outputs are matched by what that holds: document, type and source.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from annostream.consumers.processor.derivation import is_derived_by
from annostream.streams.cells import Range
from annostream.streams.model import layout, tombstone_layout
from annostream.streams.model.copies import RECLASSIFIED, RECLASSIFIED_FROM
from annostream.streams.model.identity import Address, Identity
from annostream.streams.model.metadata import DERIVED_FROM
from annostream.streams.model.tombstones import Parent, Tombstone, address_of, identity_of
from annostream.streams.model.validation import UPDATES, VISIBILITY
from annostream.streams.proto.annotation_pb2 import Annotation
from annostream.streams.settings.schema import TableSettings
from annostream.streams.stores.dependents import DOCUMENTS_AT_ONCE
from annostream.streams.stores.protocol import Store
from annostream.streams.stores.reader import Reader, Stored
from annostream.streams.stores.tombstones import Tombstones, heads_in, tombstones_in
from annostream.streams.support.concurrency import groups

_CHANGED_IN_A_COPY = (VISIBILITY, RECLASSIFIED, RECLASSIFIED_FROM, UPDATES, DERIVED_FROM)


class Signature(NamedTuple):
    """What an output shares with its copy."""

    address: Address
    annotation_type: str
    source_hash: str

    @classmethod
    def of(cls, own: Tombstone) -> "Signature":
        return cls(address_of(own.identity), own.identity.annotation_type, own.source_hash)


class Earlier(NamedTuple):
    """The outputs of an input's originals."""

    signatures: set[Signature]
    are_copied: bool
    """Whether the copy of one of this processor's is stored, so that a call would give nothing."""

    def has(self, output: Annotation) -> bool:
        return Signature.of(Tombstone.of(output)) in self.signatures


class EarlierOutputs:
    """Reads them for one processor, under the account's authorizations."""

    def __init__(self, store: Store, names: TableSettings, processor: str) -> None:
        self._store = store
        self._table = names.annotations
        self._reader = Reader(store, names)
        self._tombstones = Tombstones(store, names)
        self._processor = processor

    async def of(self, inputs: Iterable[Annotation], *, are_new: bool) -> dict[Identity, Earlier]:
        """For those that are copies. The original of a new one may not be erased yet."""
        found: dict[Identity, Earlier] = {}
        copies = (own for own in inputs if RECLASSIFIED in own.metadata)
        for some in groups(copies, lambda _: 1, DOCUMENTS_AT_ONCE):
            found |= await self._of(some, are_new)
        return found

    async def _of(self, copies: Sequence[Annotation], are_new: bool) -> dict[Identity, Earlier]:
        """Annotations are read before tombstones, so that one which is being erased is found."""
        auths = await self._store.authorizations()
        homes = sorted({address_of(identity_of(own)) for own in copies})
        stored = await self._stored([layout.document_span(*home) for home in homes], auths)
        spans = list(map(tombstone_layout.heads_of_document, homes))
        heads = heads_in(await self._store.lookup(self._table, spans, auths))
        gone = [own for identity in heads for own in tombstones_in(heads, identity)]
        replaced = defaultdict(list)
        for own in await self._tombstones.with_replacements(gone, auths):
            if new := own.replacement:
                replaced[Parent(address_of(own.identity), *new[:2])].append(own)
        alike = defaultdict(list)
        for annotation in stored if are_new else ():
            alike[_unlabelled(annotation)].append(annotation)
        originals = {}
        for copy in copies:
            direct = replaced.get(_name(Tombstone.of(copy))) or [
                Tombstone.of(other)
                for other in alike[_unlabelled(copy)]
                if other.metadata.get(RECLASSIFIED) != copy.metadata[RECLASSIFIED]
            ]
            originals[identity_of(copy)] = dict(_lineage(direct, replaced))

        spans = [
            tombstone_layout.dependents_span(identity)
            for identity in {own.identity for each in originals.values() for own in each.values()}
        ]
        entries = await self._store.lookup(self._table, spans, auths) if spans else []
        listed = set(filter(None, map(tombstone_layout.dependent_in, entries)))
        stored += await self._stored(list(map(layout.annotation_span, listed)), auths)
        outputs = [Tombstone.of(own) for own in stored if is_derived_by(own, self._processor)]
        taken = await self._tombstones.of(listed, auths)
        shown, known = _by_parent(outputs), _by_parent(outputs, *taken.values())
        found = {}
        for copy in copies:
            signatures = {own for name in originals[identity_of(copy)] for own in known[name]}
            are_copied = not signatures.isdisjoint(shown[_name(Tombstone.of(copy))])
            found[identity_of(copy)] = Earlier(signatures, are_copied)
        return found

    async def _stored(self, spans: Sequence[Range], auths: frozenset[str]) -> list[Annotation]:
        found = await self._reader.within(spans, auths) if spans else []
        return [item.annotation for item in found if isinstance(item, Stored)]


def _name(own: Tombstone) -> Parent:
    return Parent(address_of(own.identity), own.identity.annotation_id, own.digest)


def _lineage(
    direct: Iterable[Tombstone], replaced: dict[Parent, list[Tombstone]]
) -> Iterator[tuple[Parent, Tombstone]]:
    """These, and all that they replaced in turn."""
    waiting, seen = list(direct), set()
    while waiting:
        if (name := _name(own := waiting.pop())) not in seen:
            seen.add(name)
            waiting += replaced.get(name, ())
            yield name, own


def _by_parent(*lists: Iterable[Tombstone]) -> dict[Parent, set[Signature]]:
    found: dict[Parent, set[Signature]] = defaultdict(set)
    for own in (own for some in lists for own in some):
        for parent in own.parents:
            found[parent].add(Signature.of(own))
    return found


def _unlabelled(own: Annotation) -> tuple[object, ...]:
    """Equal for an annotation and its copy."""
    metadata = sorted(item for item in own.metadata.items() if item[0] not in _CHANGED_IN_A_COPY)
    segments = sorted(segment.SerializeToString(deterministic=True) for segment in own.segments)
    source = own.analyticSourceHash or own.source.analyticSourceHash
    return identity_of(own)[:4], source, *metadata, *segments
