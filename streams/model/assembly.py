"""Puts a new annotation together from its parts, and decides what an update takes over."""

from collections.abc import Iterable, Mapping

from annostream.streams.errors import InvalidAnnotation
from annostream.streams.model.events import Document
from annostream.streams.model.hashes import rehash_source
from annostream.streams.model.metadata import (
    ANALYTIC,
    DERIVED_FROM,
    FORMER_ANALYTIC,
    PART,
    REVISION,
    REVISION_OF,
)
from annostream.streams.model.record import prepare_parts
from annostream.streams.model.validation import CREATED_DATE, UPDATES, VISIBILITY
from annostream.streams.proto.annotation_pb2 import Annotation, AnnotationSource, Segment

# These say how the original came to be, which is not true of an update of it.
_NOT_INHERITED = frozenset(
    (FORMER_ANALYTIC, PART, REVISION, REVISION_OF, DERIVED_FROM, "derivedBy", "reclassified")
)


def document_of(annotation: Annotation) -> Document:
    own = annotation
    return Document(own.documentId, "", own.shard, own.dataType, own.uid)


def assemble(
    document: Document,
    annotation_type: str,
    source: AnnotationSource,
    segments: Iterable[Segment],
    metadata: Mapping[str, str],
) -> Annotation:
    """A valid, hashed annotation. Segments with one boundary become one, with all their values."""
    made = Annotation(
        shard=document.shard,
        dataType=document.data_type,
        uid=document.uid,
        documentId=document.document_id,
        annotationType=annotation_type,
        source=source,
        metadata=metadata,
    )
    for key in metadata.keys() & {VISIBILITY, CREATED_DATE}:
        made.source.metadata.setdefault(key, metadata[key])
    rehash_source(made.source)
    made.metadata[ANALYTIC] = made.source.analyticHash
    by_boundary: dict[bytes, Segment] = {}
    for segment in segments:
        place = segment.boundary.SerializeToString()
        if place not in by_boundary:
            by_boundary[place] = made.segments.add()
        by_boundary[place].MergeFrom(Segment(values=segment.values, metadata=segment.metadata))
        by_boundary[place].boundary.CopyFrom(segment.boundary)
    first, *others = prepare_parts(made)
    # One that has to be split stays whole here, without an id, and is split when it is sent.
    return made if others else first.annotation


def update_of(
    original: Annotation,
    source: AnnotationSource,
    segments: Iterable[Segment],
    metadata: Mapping[str, str],
) -> Annotation:
    """What replaces `original`, with its metadata and then `metadata`.

    An annotation needs a segment, so with none it gets the original's boundaries, without values.
    """
    if not original.annotationId.strip():
        raise InvalidAnnotation(
            "the annotation to update has no annotationId. Pass it as `get` returns it."
        )
    kept = {key: text for key, text in original.metadata.items() if key not in _NOT_INHERITED}
    own = [*segments] or [Segment(boundary=segment.boundary) for segment in original.segments]
    entries = {**kept, **metadata, UPDATES: original.annotationId}
    return assemble(document_of(original), original.annotationType, source, own, entries)
