"""From an annotation as it arrives to all that a writer needs: validated, hashed, in cells."""

from collections.abc import Iterable
from contextlib import suppress
from functools import cached_property, lru_cache
from typing import TypeAlias

from msgspec import Struct

from annostream.streams.cells import Cell, CellGroup
from annostream.streams.errors import InvalidAnnotation
from annostream.streams.model import hashes, layout
from annostream.streams.model.hashes import segment_hash
from annostream.streams.model.identity import Identity, digest
from annostream.streams.model.limits import (
    MAX_KEY_BYTES,
    MAX_PARTS,
    Oversized,
    check_hashed_entries,
    check_key_sizes,
    check_size,
    check_split,
    checked_repetition,
)
from annostream.streams.model.metadata import LINKS, PART
from annostream.streams.model.validation import (
    CREATED_DATE,
    UPDATES,
    VISIBILITY,
    check_boundary,
    check_key_part,
    check_key_parts,
    check_metadata_entries,
    check_value,
    epoch_millis,
    timestamp_of,
    visibility_of,
)
from annostream.streams.proto.annotation_pb2 import Annotation, AnnotationSource, Segment
from annostream.streams.support.text import is_blank, quote, walkable

# A key holds nothing of the annotation more than twice, so the keys of a small one need no look.
LONGEST_UNCHECKED = MAX_KEY_BYTES // 4
_LARGEST_CACHED_SOURCE = 4096
_SURELY_SMALL = 64 * 1024
_KEY_FIELDS = ("shard", "dataType", "uid", "documentId", "annotationType")

Segments: TypeAlias = dict[str, bytes]
"""Each segment's bytes by its hash."""


class HashCollision(InvalidAnnotation):
    """Different boundaries have one segmentHash, so the annotation must be split to be stored.

    The hash has 32 bits and is the key of a segment's cell, so one annotation cannot hold both.
    """


class Record(Struct, dict=True):
    """A valid annotation and its stored form.

    Storing a new one needs neither the parsed annotation nor the digest, so both wait for a need.
    """

    identity: Identity
    document_id: str
    cell_group: CellGroup
    # The md·visibility cell, whose presence stands for the whole annotation's.
    condition_cell: Cell
    source_cell: Cell | None
    data: bytes
    """The annotation, serialized."""
    repeated_bytes: int
    """What its cells take in a mutation, beyond `size`."""
    has_links: bool
    """Its metadata has one of `LINKS`. This spares parsing nearly every annotation."""

    @property
    def annotation_id(self) -> str:
        return self.identity.annotation_id

    @property
    def cells(self) -> list[Cell]:
        return self.cell_group.cells()

    @property
    def size(self) -> int:
        return len(self.data)

    @cached_property
    def annotation(self) -> Annotation:
        return Annotation.FromString(self.data)

    @cached_property
    def digest(self) -> bytes:
        return digest(self.cells)


def prepare(
    annotation: Annotation,
    *,
    keep_ids: bool = False,
    source_family: bytes = b"d",
    rough_size: int | None = None,
) -> Record:
    """Validate an annotation and recompute its hashes in place, or raise InvalidAnnotation.

    With `keep_ids`, only blank hashes are computed, and segments stay in their order. A refused
    annotation may have been hashed and sorted, and is otherwise as it was. A small `rough_size`
    spares measuring it before the work; it is measured afterwards in any case.
    """
    if rough_size is None or rough_size > _SURELY_SMALL:
        check_size(annotation.SerializeToString())
    return prepare_measured(annotation, b"", None, keep_ids, source_family)


def prepare_parts(
    annotation: Annotation,
    *,
    keep_ids: bool = False,
    source_family: bytes = b"d",
    rough_size: int | None = None,
) -> list[Record]:
    """`prepare`, for what comes in: one record, or several if the annotation must be split."""
    try:
        return [
            prepare(
                annotation, keep_ids=keep_ids, source_family=source_family, rough_size=rough_size
            )
        ]
    except HashCollision:
        # The traceback holds all that the attempt made, so the split waits until it is gone.
        pass
    return prepare_split(annotation, keep_ids, source_family)


def as_stored(annotation: Annotation, timestamp: int, source_family: bytes) -> Record:
    """For putting back what another program had stored, though we would have refused it.

    Raises InvalidAnnotation unless its cells read back as it is. `timestamp` is for the undated.
    """
    own = annotation
    identity = Identity(own.shard, own.dataType, own.uid, own.annotationType, own.annotationId)
    metadata = {key: own.metadata[key] for key in own.metadata}
    label = metadata.get(VISIBILITY, "")
    millis = epoch_millis(metadata.get(CREATED_DATE, ""))
    segments = {
        s.segmentHash or segment_hash(s.boundary): s.SerializeToString(deterministic=True)
        for s in own.segments
    }
    repeated = checked_repetition(identity, label.encode(), len(segments) + len(metadata))
    group = layout.annotation_cells(
        identity,
        document_id=own.documentId,
        source_hash=own.analyticSourceHash,
        metadata={VISIBILITY: label} | metadata,
        segments=segments,
        visibility=label.encode(),
        timestamp=timestamp if millis is None else millis,
    )
    condition = group.first()
    had = (VISIBILITY in metadata, own.analyticSourceHash, own.documentId)
    added = {own for own, was_there in zip(group.values, had, strict=False) if not was_there}
    group = group._replace(values={q: value for q, value in group.values.items() if q not in added})
    check_key_sizes(cells := sorted(group.cells()))
    [read] = layout.read_one_id(cells) if cells else [None]
    if not isinstance(read, Annotation) or len(read.segments) < len(own.segments):
        raise InvalidAnnotation("its cells would not read back as this annotation.")
    source_cell = None
    with suppress(InvalidAnnotation):
        source_cell, _ = _prepare_source(own, True, source_family)
    data, links = _serialized(own), not metadata.keys().isdisjoint(LINKS)
    return Record(identity, own.documentId, group, condition, source_cell, data, repeated, links)


def prepare_split(annotation: Annotation, keep_ids: bool, family: bytes) -> list[Record]:
    """The records of the parts of an annotation that raised `HashCollision`."""
    parts = split(annotation, sorted(annotation.segments, key=_by_position))
    return [prepare(part, keep_ids=keep_ids, source_family=family) for part in parts]


def split(annotation: Annotation, segments: Iterable[Segment]) -> list[Annotation]:
    """Copies of an annotation that share out `segments`, each to the first copy that has room."""
    parts: list[dict[str, Segment]] = []
    for segment in segments:
        key = segment_hash(segment.boundary)
        for part in parts:
            if key not in part:
                part[key] = segment
                break
        else:
            if len(parts) == MAX_PARTS:
                raise Oversized(
                    f"over {MAX_PARTS} of its boundaries have the segmentHash {key}. "
                    "Split it into several annotations."
                )
            parts.append({key: segment})
    check_split((len(parts) - 1) * _part(annotation, 1, {}).ByteSize())
    return [_part(annotation, number, own) for number, own in enumerate(parts, 1)]


def _by_position(segment: Segment) -> tuple[int, int, int, bytes]:
    """An order that does not depend on the one in which the segments came."""
    own = segment.boundary
    return own.boundaryType, own.start, own.end, own.SerializeToString(deterministic=True)


def _part(annotation: Annotation, number: int, segments: dict[str, Segment]) -> Annotation:
    # Clearing the segments of a whole copy would not free their memory.
    fields = {field.name: value for field, value in annotation.ListFields()}
    part = Annotation(**{**fields, "annotationId": None, "segments": None})
    part.segments.extend(segments[key] for key in sorted(segments))
    if number > 1:
        # Without it, two parts could have the same hashes, and so the same id.
        given = part.metadata.get(PART)
        part.metadata[PART] = f"{given}.{number}" if given else str(number)
    return part


def prepare_measured(
    annotation: Annotation,
    data: bytes,
    hashed: Segments | None,
    keep_ids: bool,
    source_family: bytes,
) -> Record:
    """`prepare`, for an annotation whose size has been checked.

    `hashed` are its segments, if they are known to be right, and `data` is then its bytes.
    """
    shard, data_type, uid = annotation.shard, annotation.dataType, annotation.uid
    annotation_type, document_id = annotation.annotationType, annotation.documentId
    check_key_parts(_KEY_FIELDS, (shard, data_type, uid, document_id, annotation_type))
    entries = annotation.metadata
    check_hashed_entries(len(entries), "metadata")
    metadata = {key: entries[key] for key in entries}
    check_metadata_entries(metadata)
    visibility, timestamp = visibility_of(metadata), timestamp_of(metadata)

    source_cell, same_source = _prepare_source(annotation, keep_ids, source_family)
    source_hash = _source_reference(annotation, source_cell)
    given_id = annotation.annotationId
    segments = hashed or _prepare_segments(annotation, keep_ids, metadata)
    if keep_ids and not is_blank(given_id):
        check_key_part("annotationId", annotation_id := given_id)
    elif keep_ids:
        annotation_id = hashes.computed_id(annotation)
    else:
        annotation_id = hashes.annotation_id(annotation_type, segments, metadata)
    if not (hashed and same_source and annotation_id == given_id):
        annotation.annotationId = annotation_id
        if not keep_ids and list(segments) != sorted(segments):
            hashes.sort_segments(annotation)
        data = _serialized(annotation)

    identity = Identity(shard, data_type, uid, annotation_type, annotation_id)
    repeated = checked_repetition(identity, visibility, len(segments) + len(metadata))
    cell_group = layout.annotation_cells(
        identity,
        document_id=document_id,
        source_hash=source_hash,
        metadata=metadata,
        segments=segments,
        visibility=visibility,
        timestamp=timestamp,
    )
    if len(data) > LONGEST_UNCHECKED:
        longest = cell_group.first()._replace(qualifier=max(cell_group.values, key=len))
        check_key_sizes([longest, *filter(None, [source_cell])])
    condition, links = cell_group.first(), not metadata.keys().isdisjoint(LINKS)
    return Record(identity, document_id, cell_group, condition, source_cell, data, repeated, links)


def _serialized(annotation: Annotation) -> bytes:
    data = annotation.SerializeToString(deterministic=True)
    check_size(data)
    return data


def _prepare_segments(annotation: Annotation, keep_ids: bool, metadata: dict[str, str]) -> Segments:
    """In the order given."""
    segments: Segments = {}
    is_update = not is_blank(metadata.get(UPDATES, ""))
    for index, segment in enumerate(walkable(annotation.segments)):
        try:
            segment_hash = _prepare_segment(segment, keep_ids, is_update)
        except InvalidAnnotation as error:
            raise InvalidAnnotation(f"segments[{index}].{error}") from None
        segments[segment_hash] = segment.SerializeToString(deterministic=True)
    if not segments:
        raise InvalidAnnotation("segments is missing or empty. Add at least one segment.")
    if len(segments) < len(annotation.segments):
        raise _shared_hash(annotation)
    return segments


def _shared_hash(annotation: Annotation) -> InvalidAnnotation:
    by_boundary: dict[bytes, int] = {}
    by_hash: dict[str, tuple[int, str]] = {}
    for index, segment in enumerate(annotation.segments):
        boundary = segment.boundary.SerializeToString(deterministic=True)
        if (first := by_boundary.setdefault(boundary, index)) != index:
            return InvalidAnnotation(
                f"segments[{first}] and segments[{index}] have the same segmentHash "
                f"{quote(segment.segmentHash)}, so one would overwrite the other. "
                "Their boundaries are equal: put their values in one segment."
            )
        true_hash = hashes.segment_hash(segment.boundary)
        first, firsts_hash = by_hash.setdefault(segment.segmentHash, (index, true_hash))
        if firsts_hash != true_hash:
            return InvalidAnnotation(
                f"segments[{first}] and segments[{index}] were given the same segmentHash "
                f"{quote(segment.segmentHash)}. Leave it out, and it is computed."
            )
    return HashCollision("segments with different boundaries have the same segmentHash.")


def _prepare_segment(segment: Segment, keep_ids: bool, is_update: bool) -> str:
    boundary, values = segment.boundary, walkable(segment.values)
    check_boundary(boundary)
    # In an update, a segment without values masks the target's.
    if not values and not is_update:
        raise InvalidAnnotation("values is missing or empty. Add at least one value.")
    for index, value in enumerate(values):
        # Text alone is always valid, and by far the most common.
        is_text = (text := value.value).strip() and not value.HasField("vector")
        if not is_text:
            try:
                check_value(value)
            except InvalidAnnotation as error:
                raise InvalidAnnotation(f"values[{index}].{error}") from None
        if not keep_ids or is_blank(value.valueHash):
            value.valueHash = hashes.text_hash(text) if is_text else hashes.value_hash(value)
    if keep_ids and not is_blank(segment.segmentHash):
        check_key_part("segmentHash", segment.segmentHash)
        return segment.segmentHash
    segment.segmentHash = segment_hash = hashes.segment_hash(boundary)
    return segment_hash


def _prepare_source(
    annotation: Annotation, keep_ids: bool, family: bytes
) -> tuple[Cell | None, bool]:
    """The inline source's cell, and whether the source is still as it came."""
    if not annotation.HasField("source"):
        return None, True
    source = annotation.source
    data = source.SerializeToString(deterministic=True)
    # A stream has few sources and repeats them in every annotation.
    convert = _source_cell if len(data) <= _LARGEST_CACHED_SOURCE else _source_cell.__wrapped__
    try:
        cell, short, long = convert(data, keep_ids, family)
    except InvalidAnnotation as error:
        raise type(error)(f"source.{error}") from None
    if cell.value == data:
        return cell, True
    source.analyticHash, source.analyticSourceHash = short, long
    return cell, False


@lru_cache(maxsize=256)
def _source_cell(data: bytes, keep_ids: bool, family: bytes) -> tuple[Cell, str, str]:
    source = AnnotationSource.FromString(data)
    cell = source_cell_of(source, keep_ids, family)
    return cell, source.analyticHash, source.analyticSourceHash


def source_cell_of(source: AnnotationSource, keep_ids: bool, family: bytes) -> Cell:
    """Validates the source, and computes its hashes in place."""
    check_key_part("engine", source.engine)
    check_key_part("model", source.model)
    check_hashed_entries(len(source.configuration), "configuration")
    short, long = hashes.source_hashes(source)
    if not keep_ids or is_blank(source.analyticHash):
        source.analyticHash = short
    if not keep_ids or is_blank(source.analyticSourceHash):
        source.analyticSourceHash = long
    check_key_part("analyticHash", source.analyticHash)
    check_key_part("analyticSourceHash", source.analyticSourceHash)
    visibility, timestamp = visibility_of(source.metadata), timestamp_of(source.metadata)
    return layout.source_cell(source, family, visibility, timestamp)


def _source_reference(annotation: Annotation, source_cell: Cell | None) -> str:
    reference = annotation.analyticSourceHash
    if not is_blank(reference):
        check_key_part("analyticSourceHash", reference)
        return reference
    if source_cell is None:
        raise InvalidAnnotation(
            "source is missing. Add a source, or the analyticSourceHash of a stored one."
        )
    return source_cell.row.decode()
