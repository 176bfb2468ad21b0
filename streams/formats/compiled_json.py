"""Has the compiled core read and print lines of JSON, and gives it the schema."""

from collections.abc import Callable
from functools import cache
from types import SimpleNamespace
from typing import Any, Protocol

from google.protobuf.descriptor import FieldDescriptor

from annostream.streams.codec import core
from annostream.streams.formats.protojson import is_tidy
from annostream.streams.proto.annotation_pb2 import Annotation, Point, VectorPayload

_SCALARS = {
    FieldDescriptor.TYPE_STRING: "text",
    FieldDescriptor.TYPE_INT32: "int",
    FieldDescriptor.TYPE_FLOAT: "float",
}
_ALWAYS_PRINTED = [Point.DESCRIPTOR.fields_by_name[name] for name in "xy"]


class _Json(Protocol):
    def line_of(self, data: bytes) -> bytes | None: ...

    def parse(self, line: bytes) -> bytes | None: ...


def line_of(data: bytes) -> bytes | None:
    """What `to_dict` gives for a serialized annotation, as a line. None leaves it to that."""
    return _json(core.compiled.Json).line_of(data) if core.compiled else None


def annotation_in(line: str) -> tuple[Annotation | None, bytes]:
    """What `from_dict` gives, and its bytes, if the line is spelled as protobuf spells it."""
    if core.compiled is None:
        return None, b""
    data = _json(core.compiled.Json).parse(line.encode(errors="surrogatepass"))
    return (own, data) if data and is_tidy(own := Annotation.FromString(data)) else (None, b"")


@cache
def _json(make: Callable[..., _Json]) -> _Json:
    return make(_fields(Annotation.DESCRIPTOR))


def _fields(message: Any) -> list[SimpleNamespace]:
    """A vector is left out, so the core takes it for an unknown field."""
    return [
        SimpleNamespace(
            name=field.name,
            number=field.number,
            kind=(kind := _kind(field)),
            is_repeated=field.is_repeated and hasattr(kind, "fields"),
            has_presence=field.has_presence,
            is_always_printed=field in _ALWAYS_PRINTED,
        )
        for field in sorted(message.fields, key=lambda field: field.number)
        if field.message_type is not VectorPayload.DESCRIPTOR
    ]


def _kind(field: Any) -> SimpleNamespace:
    if field.enum_type:
        return SimpleNamespace(names=[(own.number, own.name) for own in field.enum_type.values])
    if field.message_type is None:
        return SimpleNamespace(scalar=_SCALARS[field.type])
    if field.message_type.GetOptions().map_entry:
        return SimpleNamespace(scalar="map")
    return SimpleNamespace(fields=_fields(field.message_type))
