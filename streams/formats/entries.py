"""What reading a file yields: each record is an entry or a refusal."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from annostream.streams.cells import Cell
from annostream.streams.proto.annotation_pb2 import Annotation
from annostream.streams.support.text import mention

EMPTY = "the file is empty. Check the program that wrote it."


# Not frozen, which would make it slower to create.
@dataclass(slots=True)
class Entry:
    """An annotation as a file has it: parsed, but not yet validated or hashed."""

    annotation: Annotation
    where: str
    cells: Sequence[Cell] = field(default=(), compare=False, repr=False)
    """What it was read from, if that was a store."""
    size: int | None = field(default=None, compare=False, repr=False)
    """What it took in the file, if that is known. Measuring an annotation serializes it."""
    superseded: bool | None = field(default=None, compare=False, repr=False)
    """Whether `latest` would hide it. Known only if a store was asked."""
    data: bytes = field(default=b"", compare=False, repr=False)
    """The bytes that it was parsed from, if any. They do not follow a change to it."""


@dataclass(frozen=True, slots=True)
class Refusal:
    """A part of a file that gave no annotation."""

    where: str
    cause: str

    def __str__(self) -> str:
        return f"{self.where}: {self.cause}"


def locate(place: str, number: int, document_id: str = "") -> str:
    """As in `tags.json:41: annotation 3 (document 000000000017)`."""
    document = f" (document {mention(document_id)})" if document_id else ""
    return f"{place}: annotation {number}{document}"
