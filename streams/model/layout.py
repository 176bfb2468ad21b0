"""DataWave's key layout, both ways. `·` is a NUL.

    table       row                 family              qualifier               value
    annotation  shard               dataType·uid·type   id·source·sourceHash
                                                        id·doc·documentId
                                                        id·md·key·value
                                                        id·seg·segmentHash      Segment
    source      analyticSourceHash  d                   engine·model·hash       AnnotationSource

Every cell has its object's own visibility, and its created_date as the timestamp.
"""

from bisect import bisect_left
from collections.abc import Iterable, Iterator, Mapping
from itertools import groupby
from operator import attrgetter
from typing import NamedTuple

from google.protobuf.message import DecodeError

from annostream.streams.cells import Cell, CellGroup, Key, Range
from annostream.streams.codec import core
from annostream.streams.errors import BadInput, InvalidAnnotation
from annostream.streams.model import visibility
from annostream.streams.model.identity import Identity
from annostream.streams.model.validation import CREATED_DATE, UPDATES, VISIBILITY, epoch_millis
from annostream.streams.proto.annotation_pb2 import Annotation, AnnotationSource
from annostream.streams.support.text import in_java_order, is_blank, mention, quote

# DataWave's code writes the first, and its documentation names the second.
SOURCE_FAMILIES = (b"d", b"data")
# How every family of `tombstone_layout` begins, in any version.
TOMBSTONE_FAMILIES = b"\0retraction\0"
_VISIBILITY_OF = attrgetter("visibility")
_USUAL_CELLS = 32

AnnotationKey = tuple[bytes, bytes, bytes]
"""The row, the family and the id that an annotation's cells share."""


class Damaged(NamedTuple):
    """Cells that should be an annotation or a source and cannot be read as one."""

    where: str
    cause: str

    def __str__(self) -> str:
        return f"{self.where}: {self.cause}"


def document_span(shard: str, data_type: str, uid: str) -> Range:
    return Range.of_families(_key(shard), _key(data_type), _key(uid))


def fields_span(shard: str, data_type: str, uid: str) -> Range:
    """The document's own cells, in the shard table."""
    row, family = _key(shard), _key(f"{data_type}\0{uid}")
    return Range(Key(row, family), Key(row, family + b"\0"))


def annotation_span(identity: Identity) -> Range:
    return Range.of_qualifiers(
        _key(identity.shard), _family(identity), _key(identity.annotation_id)
    )


def type_span(identity: Identity) -> Range:
    """All the annotations of its type on its document."""
    row, family = _key(identity.shard), _family(identity)
    return Range(Key(row, family), Key(row, family + b"\0"))


def source_span(source_hash: str) -> Range:
    return Range.of_row(_key(source_hash))


def annotation_cells(
    identity: Identity,
    *,
    document_id: str,
    source_hash: str,
    metadata: Mapping[str, str],
    segments: Mapping[str, bytes],
    visibility: bytes,
    timestamp: int,
) -> CellGroup:
    """An annotation's cells, with md·visibility first. `segments` is by segmentHash."""
    prefix = identity.annotation_id
    values = {
        f"{prefix}\0md\0{VISIBILITY}\0{metadata[VISIBILITY]}".encode(): b"",
        f"{prefix}\0source\0{source_hash}".encode(): b"",
        f"{prefix}\0doc\0{document_id}".encode(): b"",
    }
    for key, value in metadata.items():
        values[f"{prefix}\0md\0{key}\0{value}".encode()] = b""
    for segment_hash, data in segments.items():
        values[f"{prefix}\0seg\0{segment_hash}".encode()] = data
    return CellGroup(identity.shard.encode(), _family(identity), visibility, timestamp, values)


def condition_cell(identity: Identity, visibility: bytes) -> Cell:
    """The key of the md·visibility cell, whose presence stands for the whole annotation's."""
    qualifier = _key(f"{identity.annotation_id}\0md\0{VISIBILITY}\0") + visibility
    return Cell(_key(identity.shard), _family(identity), qualifier, visibility, 0, b"")


def source_cell(source: AnnotationSource, family: bytes, visibility: bytes, timestamp: int) -> Cell:
    row = source.analyticSourceHash.encode()
    qualifier = f"{source.engine}\0{source.model}\0{source.analyticHash}".encode()
    data = source.SerializeToString(deterministic=True)
    return Cell(row, family, qualifier, visibility, timestamp, data)


def annotation_key(cell: Cell) -> AnnotationKey:
    """Equal for the cells of one annotation id, which are adjacent in a sorted scan."""
    return cell.row, cell.family, cell.qualifier.partition(b"\0")[0]


def by_annotation(cells: list[Cell]) -> list[tuple[AnnotationKey, list[Cell]]]:
    """Sorted cells, cut wherever `annotation_key` changes, without a look at each.

    The cells of tombstones are left out.
    """
    found: list[tuple[AnnotationKey, list[Cell]]] = []
    start = 0
    while start < len(cells):
        row, family, qualifier, _, _, _ = cells[start]
        own_id = qualifier.partition(b"\0")[0]
        beyond, near = (row, family, own_id + b"\1"), min(start + _USUAL_CELLS, len(cells))
        if (end := bisect_left(cells, beyond, start + 1, near)) == near:
            end = bisect_left(cells, beyond, near)
        if not family.startswith(TOMBSTONE_FAMILIES):
            found.append(((row, family, own_id), cells[start:end]))
        start = end
    return found


def read_annotations(cells: Iterable[Cell]) -> Iterator[Annotation | Damaged]:
    """The annotations in sorted cells. Each names its source by hash only."""
    own = (cell for cell in cells if not cell.family.startswith(TOMBSTONE_FAMILIES))
    for _, same_id in groupby(own, annotation_key):
        yield from read_one_id(list(same_id))


def read_one_id(cells: list[Cell]) -> list[Annotation | Damaged]:
    """An annotation for each visibility among cells of equal `annotation_key`."""
    if core.compiled and (data := core.compiled.assemble(cells, VISIBILITY)):
        return [Annotation.FromString(data)]
    if len(set(map(_VISIBILITY_OF, cells))) == 1:
        return [_read_annotation(cells)]
    return list(map(_read_annotation, by_visibility(cells).values()))


def by_visibility(cells: Iterable[Cell]) -> dict[bytes, list[Cell]]:
    found: dict[bytes, list[Cell]] = {}
    for cell in cells:
        found.setdefault(cell.visibility, []).append(cell)
    return found


def read_source(cell: Cell) -> AnnotationSource | None:
    """The copy of a source that the cell holds; None if it holds no readable one."""
    if cell.family not in SOURCE_FAMILIES:
        return None
    try:
        source = AnnotationSource.FromString(cell.value)
        _adopt_visibility(source, cell)
    except (DecodeError, UnicodeDecodeError):
        return None
    # Bytes that were cut short or overwritten often still parse. The metadata comes last.
    is_its_own = cell.qualifier.startswith(f"{source.engine}\0{source.model}\0".encode())
    return source if is_its_own and CREATED_DATE in source.metadata else None


def _read_annotation(cells: list[Cell]) -> Annotation | Damaged:
    try:
        return _assemble(cells)
    except BadInput as error:
        cause = str(error)
    except DecodeError:
        cause = "a segment's cell does not hold a protobuf Segment."
    except UnicodeDecodeError:
        cause = "a key is not UTF-8."
    first = cells[0]
    parts = [first.row, *first.family.split(b"\0", 2), first.qualifier.partition(b"\0")[0]]
    advice = "Delete its cells, compact the table, and publish it again."
    return Damaged(_path(*parts), f"{cause} {advice}")


def _assemble(cells: list[Cell]) -> Annotation:
    first = cells[0]
    family = first.family.decode().split("\0")
    if len(family) != 3:
        raise BadInput(f"the family {quote(first.family)} is not a data type, a uid and a type.")
    annotation = Annotation(
        shard=first.row.decode(), dataType=family[0], uid=family[1], annotationType=family[2]
    )
    # DataWave's overwrites can leave two doc or source cells. As in its reader, the last wins.
    segments, metadata = annotation.segments, annotation.metadata
    has_mask = False
    for cell in cells:
        match cell.qualifier.decode().split("\0", 2):
            case [_, "md", entry] if entry.count("\0") == 1:
                key, value = entry.split("\0")
                metadata[key] = value
            case [_, "seg", _]:
                (segment := segments.add()).MergeFromString(cell.value)
                if not segment.HasField("boundary"):
                    raise BadInput("a segment's cell holds no boundary.")
                has_mask |= not segment.values
            case [_, "doc", document_id]:
                annotation.documentId = document_id
            case [_, "source", source_hash]:
                annotation.analyticSourceHash = source_hash
            case _:
                raise BadInput(
                    f"the qualifier {quote(cell.qualifier)} is not in DataWave's layout."
                )
    if not segments:
        raise BadInput("it has no segment cell.")
    if has_mask and is_blank(metadata.get(UPDATES, "")):
        raise BadInput("a segment's cell holds no value, and the annotation is not an update.")
    annotation.annotationId = first.qualifier.partition(b"\0")[0].decode()
    _adopt_visibility(annotation, first)
    return annotation


def _adopt_visibility(owner: Annotation | AnnotationSource, cell: Cell) -> None:
    # Whoever passes the object on filters by this entry, so it must be what the store enforced.
    if cell.visibility:
        owner.metadata[VISIBILITY] = cell.visibility.decode()


def _path(*parts: bytes) -> str:
    return "/".join(mention(part.decode(errors="replace")) for part in parts)


def _family(identity: Identity) -> bytes:
    return _key(f"{identity.data_type}\0{identity.uid}\0{identity.annotation_type}")


def _key(text: str) -> bytes:
    # A name from a command line can hold lone surrogates. It then matches nothing.
    return text.encode(errors="surrogatepass")


def merge_sources(first: AnnotationSource, second: AnnotationSource) -> AnnotationSource:
    """One source that is stored under two visibilities, read as one.

    It gets either visibility and the later created_date. In all else the first wins.
    """
    merged = AnnotationSource()
    merged.CopyFrom(first)
    for key, theirs in second.metadata.items():
        ours = first.metadata.get(key)
        if ours is None:
            merged.metadata[key] = theirs
        elif key == VISIBILITY:
            merged.metadata[key] = _either(ours, theirs)
        elif key == CREATED_DATE:
            merged.metadata[key] = max(ours, theirs, key=_age_order)
    return merged


def _either(first: str, second: str) -> str:
    if not first or not second or first == second:
        return first or second
    left, right = in_java_order((first, second))
    plain = f"({left}|{right})"
    try:
        visibility.check(plain.encode())
    except InvalidAnnotation:
        # DataWave returns (A&B|C) here, which is malformed and so would hide the source.
        return f"({_enclosed(left)}|{_enclosed(right)})"
    return plain


def _enclosed(expression: str) -> str:
    return f"({expression})" if "&" in expression else expression


def _age_order(text: str) -> float:
    millis = epoch_millis(text)
    return float("-inf") if millis is None else millis
