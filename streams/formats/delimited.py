"""`.pb` files: each Annotation after its length as a varint, as Java's `writeDelimitedTo`."""

from collections.abc import Iterator
from itertools import count

from google.protobuf.message import DecodeError
from google.protobuf.wrappers_pb2 import BytesValue

from annostream.streams.codec.wire import decode_annotation, document_id_in, is_surely_small
from annostream.streams.formats.entries import EMPTY, Entry, Refusal, locate
from annostream.streams.formats.input_file import InputFile
from annostream.streams.model.limits import Oversized
from annostream.streams.proto.annotation_pb2 import Annotation

MAX_RECORD_BYTES = 64 * 1024 * 1024

# Nothing marks where a record starts, so after a wrong length all that follows is noise.
_MOST_FAILURES_IN_A_ROW = 3
_LONGEST_LENGTH = 5
_GIVING_UP = (
    "The rest of the file was not read: it is damaged, or is not length-delimited protobuf."
)


class _Unframed(Exception):
    """The next record's length is wrong or cut, so its end is unknown."""


def delimited(annotation: Annotation) -> bytes:
    """With its maps sorted, so that equal exports are equal files."""
    data = annotation.SerializeToString(deterministic=True)
    # A field of bytes is a tag of one byte, and then just what is wanted.
    return BytesValue(value=data).SerializeToString()[1:] or b"\0"


def read_delimited(file: InputFile) -> Iterator[Entry | Refusal]:
    name, offset, failures = file.name, 0, 0
    for number in count(1):
        place = f"{name}: byte {offset}"
        try:
            frame = _next_frame(file)
        except _Unframed as fault:
            yield Refusal(locate(place, number), file.failure or str(fault))
            return
        if frame is None:
            break
        data, size = frame
        offset += size
        item = decode_record(data, place, number)
        # An annotation that may only be oversized is no sign of a wrong length.
        is_noise = isinstance(item, Refusal) and is_surely_small(data)
        failures = failures + 1 if is_noise else 0
        if isinstance(item, Refusal) and failures == _MOST_FAILURES_IN_A_ROW:
            yield Refusal(item.where, f"{item.cause} {_GIVING_UP}")
            return
        yield item
    if file.failure is not None:
        yield Refusal(place, file.failure)
    elif number == 1:
        yield Refusal(name, EMPTY)


def decode_record(data: bytes | None, place: str, number: int) -> Entry | Refusal:
    try:
        annotation = decode_annotation(data or b"")
    except Oversized as error:
        return Refusal(locate(place, number, document_id_in(data or b"")), str(error))
    except DecodeError:
        return Refusal(locate(place, number), "the record is not a protobuf Annotation.")
    if not (annotation.shard or annotation.ListFields()):
        return Refusal(locate(place, number), "the record has none of an annotation's fields.")
    where = locate(place, number, annotation.documentId)
    return Entry(annotation, where, size=len(data or b""), data=data or b"")


def _next_frame(file: InputFile) -> tuple[bytes, int] | None:
    """The next record and the bytes that it takes with its length, or None at the end."""
    length = 0
    for index in range(_LONGEST_LENGTH):
        byte = file.read(1)
        if not byte:
            if index == 0:
                return None
            raise _Unframed("the file is cut short inside a record's length. Copy it again.")
        length |= (byte[0] & 0x7F) << 7 * index
        if byte[0] < 0x80:
            break
    if byte[0] >= 0x80 or length > MAX_RECORD_BYTES:
        raise _Unframed(
            f"the record's length is over the limit of {MAX_RECORD_BYTES:,} bytes. {_GIVING_UP}"
        )
    data = file.read(length)
    if len(data) < length:
        raise _Unframed(
            f"the record is cut short after {len(data):,} of {length:,} bytes, "
            "or the file is not length-delimited protobuf."
        )
    return data, index + 1 + length
