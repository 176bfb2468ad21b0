"""What a processor's output gets from its input. No I/O.

An output's id covers its metadata, so all that is added here follows from the input and the
processor's name alone. An input that is repeated then gives duplicates, which the writer absorbs.
"""

from collections.abc import Mapping
from functools import cached_property

from annostream.streams.errors import InvalidAnnotation
from annostream.streams.formats.protojson import from_dict
from annostream.streams.model.copies import RECLASSIFIED
from annostream.streams.model.metadata import DERIVED_FROM
from annostream.streams.model.record import Record, prepare_parts
from annostream.streams.model.tombstones import derived_from
from annostream.streams.model.validation import CREATED_DATE, VISIBILITY
from annostream.streams.model.visibility import strictest
from annostream.streams.proto.annotation_pb2 import Annotation

DERIVED_BY = "derivedBy"
"""Metadata that names every processor through which an annotation has come."""


def is_derived_by(annotation: Annotation, name: str) -> bool:
    named = annotation.metadata.get(DERIVED_BY)
    return named is not None and name in _items(named)


class Derivation:
    """Makes the outputs of one input ready to be published."""

    def __init__(self, processor: str, given: Annotation) -> None:
        self._processor = processor
        self._given = given

    def records(self, output: object) -> list[Record]:
        """More than one if it had to be split. Raises InvalidAnnotation."""
        made, given = _copy_of(output), self._given.metadata
        labels, label = made.metadata, given.get(VISIBILITY, "")
        labels[DERIVED_FROM] = _union(self._reference, labels.get(DERIVED_FROM, ""))
        labels[DERIVED_BY] = _union(
            self._processor, given.get(DERIVED_BY, ""), labels.get(DERIVED_BY, "")
        )
        labels[VISIBILITY] = strictest(label, labels.get(VISIBILITY, label))
        # A time of day would give each attempt another id.
        labels[CREATED_DATE] = given.get(CREATED_DATE) or "1970-01-01T00:00:00Z"
        # The copy that `reclassify` makes of an earlier output has this, and is then a duplicate.
        if change := given.get(RECLASSIFIED):
            labels[RECLASSIFIED] = change
        if made.HasField("source"):
            own = made.source.metadata
            own[VISIBILITY] = strictest(label, own.get(VISIBILITY, labels[VISIBILITY]))
            own.setdefault(CREATED_DATE, labels[CREATED_DATE])
            # The source may have been changed since it was hashed.
            if made.analyticSourceHash == made.source.analyticSourceHash:
                made.ClearField("analyticSourceHash")
        return prepare_parts(made)

    @cached_property
    def _reference(self) -> str:
        return derived_from(self._given)


def _copy_of(output: object) -> Annotation:
    if isinstance(output, Mapping):
        return from_dict(output)
    if not isinstance(output, Annotation):
        raise InvalidAnnotation(
            f"the processor gave a {type(output).__name__}. Give what annostream.annotation makes."
        )
    copy = Annotation()
    copy.CopyFrom(output)
    return copy


def _items(listed: str) -> set[str]:
    return set(filter(None, map(str.strip, listed.split(","))))


def _union(*lists: str) -> str:
    return ",".join(sorted(_items(",".join(lists))))
