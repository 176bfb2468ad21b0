"""The copy that replaces a reclassified annotation: its visibility, and what it points at.

The command and every region's writer follow the same rule, so their copies are duplicates.
"""

from collections.abc import Mapping
from typing import NamedTuple

from annostream.streams.errors import InvalidAnnotation
from annostream.streams.model.identity import Address
from annostream.streams.model.metadata import DERIVED_FROM, target_of
from annostream.streams.model.record import Record, prepare_parts
from annostream.streams.model.tombstones import (
    Parent,
    Replacement,
    address_of,
    digest_of,
    identity_of,
    parents_of,
)
from annostream.streams.model.validation import UPDATES, VISIBILITY
from annostream.streams.model.visibility import check as check_visibility
from annostream.streams.model.visibility import implies
from annostream.streams.proto.annotation_pb2 import Annotation

RECLASSIFIED = "reclassified"
"""The retraction's id. With it, a change back does not meet the original's erasure."""
RECLASSIFIED_FROM = "reclassified_from"
"""The original's digest, for a copy whose identity another annotation has taken."""


class Replaced(NamedTuple):
    """A parent's former visibility, and its copy."""

    visibility: bytes
    copy: Replacement


def copies_of(
    original: Annotation,
    parents: Mapping[Parent, Replaced],
    retraction: str,
    *,
    visibility: str | None = None,
    apart: bool = False,
    source_family: bytes = b"d",
) -> list[Record]:
    """Several if it has to be split. Without `visibility`, that follows from its parents'.

    Raises InvalidAnnotation if a writer would refuse it.
    """
    copy = Annotation()
    copy.CopyFrom(original)
    metadata = copy.metadata
    metadata[VISIBILITY] = visibility or _dependent_visibility(original, parents)
    metadata[RECLASSIFIED] = retraction
    if apart:
        metadata[RECLASSIFIED_FROM] = digest_of(original).hex()
    home = address_of(identity_of(original))
    if target := parents.get(Parent(home, target_of(copy))):
        metadata[UPDATES] = target.copy.annotation_id
    if DERIVED_FROM in metadata and parents:
        entries = metadata[DERIVED_FROM].split(",")
        metadata[DERIVED_FROM] = ",".join(_entry(text, home, parents) for text in entries)
    # The source's hash is computed again, and the reference must follow it.
    repeats_source = copy.analyticSourceHash == copy.source.analyticSourceHash
    records = prepare_parts(copy, source_family=source_family)
    if repeats_source and copy.analyticSourceHash not in ("", copy.source.analyticSourceHash):
        copy.analyticSourceHash = copy.source.analyticSourceHash
        records = prepare_parts(copy, source_family=source_family)
    return records


def replacement_by(copies: list[Record]) -> Replacement:
    first = copies[0]
    return Replacement(first.annotation_id, first.digest, first.condition_cell.visibility)


def _entry(text: str, home: Address, parents: Mapping[Parent, Replaced]) -> str:
    named = Parent.parse(text.strip(), home)
    if (parent := parents.get(named)) is None:
        return text
    copy = parent.copy
    return str(Parent(named.address, copy.annotation_id, copy.digest if named.digest else b""))


def _dependent_visibility(original: Annotation, parents: Mapping[Parent, Replaced]) -> str:
    """One that had its parents' visibility gets their new one. Any other needs both.

    Nothing says which of two visibilities is the stricter, so a label that may have a reason of
    its own, or that comes from a parent which stays, is never dropped.
    """
    label = original.metadata.get(VISIBILITY, "")
    old = {parent.visibility.decode() for parent in parents.values()}
    new = sorted({parent.copy.visibility.decode() for parent in parents.values()})
    if len(parents) == len(parents_of(original)) and len(old) == 1:
        if label in old:
            label = new.pop()
        elif RECLASSIFIED in original.metadata:
            label = _without(label, old.pop())
    for each in new:
        if not label:
            label = each
        elif not implies(label.encode(), each.encode()):
            label = f"({label})&({each})"
    return label


def _without(label: str, added: str) -> str:
    """The label before an earlier change joined `added` to it."""
    suffix = f")&({added})"
    if not (label.startswith("(") and label.endswith(suffix)):
        return label
    former = label[1 : -len(suffix)]
    try:
        check_visibility(former.encode())
    except InvalidAnnotation:
        return label
    return former
