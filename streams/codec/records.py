"""Has the compiled core make records, and gives it the limits and the rules that stay in Python."""

from collections.abc import Callable, ItemsView, Iterator, Mapping, Sequence
from functools import lru_cache, partial
from types import SimpleNamespace
from typing import Protocol, TypeVar

from google.protobuf.message import DecodeError

from annostream.streams.cells import Cell, CellGroup
from annostream.streams.codec import core
from annostream.streams.errors import InvalidAnnotation
from annostream.streams.model import limits
from annostream.streams.model.identity import Identity
from annostream.streams.model.layout import SOURCE_FAMILIES
from annostream.streams.model.metadata import LINKS
from annostream.streams.model.record import LONGEST_UNCHECKED, Record, source_cell_of
from annostream.streams.model.validation import (
    CREATED_DATE,
    VISIBILITY,
    epoch_millis,
    visibility_of,
)
from annostream.streams.proto.annotation_pb2 import Annotation, AnnotationSource

K = TypeVar("K", str, bytes)
V = TypeVar("V")


class Preparer(Protocol):
    """`prepare` for annotations that are still serialized. None leaves the work to that."""

    def record(self, data: bytes) -> Record | None: ...

    def marked(self, body: bytes, tags: bytes) -> list[tuple[Record, bytes]] | None:
        """For all the annotations of a message, each with its mark. `tags` are its `mark_tags`."""


class PackedValues(Mapping[bytes, bytes]):
    """The values of a `CellGroup`, in one object that the core can put straight into a mutation."""

    __slots__ = ("_unpacked", "packed")

    def __init__(self, packed: bytes) -> None:
        self.packed = packed
        self._unpacked: dict[bytes, bytes] | None = None

    def _all(self) -> dict[bytes, bytes]:
        if self._unpacked is None:
            assert core.compiled is not None
            self._unpacked = core.compiled.unpack(self.packed)
        return self._unpacked

    def are_in(self, stored: Sequence[Cell], visibility: bytes) -> bool:
        """Whether the sorted cells of one id hold just these values, under that visibility."""
        assert core.compiled is not None
        return core.compiled.are_packed(stored, visibility, self.packed)

    def __getitem__(self, qualifier: bytes) -> bytes:
        return self._all()[qualifier]

    def __iter__(self) -> Iterator[bytes]:
        return iter(self._all())

    def __len__(self) -> int:
        return len(self._all())

    def __eq__(self, other: object) -> bool:
        return self._all() == other

    def items(self) -> ItemsView[bytes, bytes]:
        return self._all().items()


def compiled_record(
    annotation: Annotation, data: bytes = b"", *, keep_ids: bool = False
) -> Record | None:
    """What `prepare` gives, without changing the annotation. None leaves the work to that.

    `data`, if it is at hand, is what the annotation was parsed from.
    """
    compiled = preparer(keep_ids, SOURCE_FAMILIES[0])
    return compiled.record(data or annotation.SerializeToString()) if compiled else None


def preparer(keep_ids: bool, source_family: bytes) -> Preparer | None:
    """None without the compiled core."""
    return _preparer(core.compiled.Preparer, keep_ids, source_family) if core.compiled else None


@lru_cache
def _preparer(make: Callable[..., Preparer], keep_ids: bool, source_family: bytes) -> Preparer:
    probe = Annotation(metadata={"a": "", "ab": ""}).SerializeToString(deterministic=True)
    rules = SimpleNamespace(
        # Up to this size, no key can be too long, and no count of objects too high.
        most_bytes=min(LONGEST_UNCHECKED, limits.TOO_SMALL_TO_COUNT),
        most_entries=limits.MAX_HASHED_ENTRIES,
        most_id_bytes=limits.MAX_ID_CHARACTERS,
        most_repeated_bytes=limits.MAX_REPEATED_KEY_BYTES,
        prefix_last=probe.index(b"a") == probe.index(b"ab"),
        visibility_key=VISIBILITY,
        date_key=CREATED_DATE,
        link_keys=LINKS,
        # The core remembers the recent answers of these five.
        visibility=partial(_answer, lambda text: visibility_of({VISIBILITY: text})),
        timestamp=partial(_answer, epoch_millis),
        source_cell=partial(_answer, partial(_source_cell, keep_ids, source_family)),
        # So records share their shards and types, which makes them quicker to hash and compare.
        shared_text=str,
        shared_bytes=bytes,
        record=Record,
        packed_values=PackedValues,
        identity=Identity,
        cell=Cell,
        cell_group=CellGroup,
    )
    return make(rules, keep_ids)


def _answer(rule: Callable[[K], V], question: K) -> V | None:
    """None is a refusal."""
    try:
        return rule(question)
    except (InvalidAnnotation, DecodeError):
        return None


def _source_cell(keep_ids: bool, family: bytes, data: bytes) -> Cell | None:
    source = AnnotationSource.FromString(data)
    size = source.ByteSize()
    source.DiscardUnknownFields()
    # Unknown fields may nest to protobuf's limit, which they would pass inside a message.
    return source_cell_of(source, keep_ids, family) if source.ByteSize() == size else None
