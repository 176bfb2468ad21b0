"""Annotations in JSON text: on lines, in arrays, or in `{"annotations": [...]}` wrappers.

A wrapper is walked like an array, so that it may be of any size, and its other known fields are
passed over. A line that is spelled just as protobuf spells it takes a fast path, `plain_arguments`.
Whatever that does not accept goes to `protojson.from_dict`, which alone says what is wrong. A long
record goes to it in pieces, so that one which is oversized is refused before it fills the memory.
"""

import json
import re
from collections.abc import Iterator
from typing import Annotated, Any, Literal, TypedDict, cast
from zoneinfo import ZoneInfo

import msgspec
from google.protobuf.descriptor import Descriptor, FieldDescriptor
from google.protobuf.message import Message

from annostream.streams.errors import InvalidAnnotation
from annostream.streams.formats.compiled_json import annotation_in
from annostream.streams.formats.entries import Entry, Refusal, locate
from annostream.streams.formats.input_file import InputFile
from annostream.streams.formats.json_cursor import MAX_RECORD_CHARS, Decode, Unparsable
from annostream.streams.formats.json_pieces import PIECE_SIZE, PieceParser
from annostream.streams.formats.json_scanner import MAX_NESTING, JsonScanner
from annostream.streams.formats.protojson import (
    Members,
    Numeral,
    describe,
    fold,
    from_arguments,
    from_dict,
    unknown_field,
)
from annostream.streams.proto.annotation_pb2 import (
    Annotation,
    AnnotationList,
    AnnotationMessage,
    Point,
    Segment,
    SegmentBoundary,
    SegmentValue,
)

_SCALARS: dict[int, Any] = {
    FieldDescriptor.TYPE_STRING: str,
    FieldDescriptor.TYPE_INT32: Annotated[int, msgspec.Meta(ge=-(2**31), lt=2**31)],
    FieldDescriptor.TYPE_FLOAT: Annotated[float, msgspec.Meta(gt=-1e38, lt=1e38)],
    FieldDescriptor.TYPE_BOOL: bool,
}

_WRAPPER_HEAD_CHARS = 64 * 1024
_LONGEST_PLAIN_LINE = 64 * 1024
_LONGEST_PARSED_WHOLE = 1024 * 1024
# Far more than the brackets and the wrappers' fields around one annotation need.
_MOST_STEPS = 1000
_LONGEST_WRAPPER_FIELD = 1024 * 1024
_NOT_SPACE = re.compile(r"\S")
_FIRST_KEY = re.compile(r'\{\s*+"([^"\n]*+)"')
_KEY = re.compile(r'"([^"\n]*+)"\s*+:')
_STRING = r'"(?:[^"\\\n]|\\.)*+"'
_WRAPPER_HEAD = re.compile(
    rf"\{{(?:\s*+{_STRING}\s*+:\s*+(?:{_STRING}|[\w.+-]++|[{{\[](?:{_STRING}|[^{{}}\[\]\"])*+[}}\]])"
    r'\s*+,)*?\s*+"\s*(?i:annotations)\s*"\s*+:'
)

_LABEL_STUDIO = re.compile(r'\[\s*+\{\s*+"id": ?\d++,\s*+"annotations": ?\[\s*+(?:\]|\{\s*+"id")')

_LOOKAHEAD = 2048
# Annotations and segments both have metadata, so the key after it decides.
_TELLING_KEY = re.compile(r'\{\s*+(?:"(?i:metadata)"\s*:\s*\{[^{}]*+\}\s*,\s*)?"([^"\n]*+)"\s*:')
_DOCUMENT = re.compile(r'"document[_ -]?id"\s*:\s*"([^"\\\n]*)"', re.IGNORECASE)


def _names(*messages: type[Message]) -> dict[str, str]:
    return {fold(field.name): field.name for each in messages for field in each.DESCRIPTOR.fields}


def _dict_type(descriptor: Descriptor) -> Any:
    fields = {
        field.name: _type_of(field)
        for field in descriptor.fields
        if field.type != FieldDescriptor.TYPE_BYTES
    }
    return cast(Any, TypedDict)(descriptor.name, fields, total=False)


def _type_of(field: FieldDescriptor) -> Any:
    single: Any
    if field.message_type is not None:
        if field.message_type.GetOptions().map_entry:
            return dict[str, str]
        single = _dict_type(field.message_type)
    elif field.enum_type is not None:
        single = Literal[tuple(value.name for value in field.enum_type.values)]
    else:
        single = _SCALARS[field.type]
    return list[single] if field.is_repeated else single


_decode_plain = msgspec.json.Decoder(_dict_type(cast(Descriptor, Annotation.DESCRIPTOR))).decode
_encode = msgspec.json.Encoder().encode
_decode = json.JSONDecoder(object_pairs_hook=Members, parse_float=Numeral).raw_decode
_skim = json.JSONDecoder(object_hook=len, parse_float=len).raw_decode
_ANNOTATION_FIELDS = _names(Annotation)
_WRAPPER_FIELDS = _names(AnnotationMessage, AnnotationList)
_INNER_FIELDS = _names(Segment, SegmentValue, Point)
_INNER_KEYS = "|".join(
    {*_names(Segment, SegmentBoundary, SegmentValue, Point).values()} - {"metadata"}
)
# Many objects in a row that are empty or part of a segment, on one line or on indented lines.
_INNER_OBJECTS = re.compile(
    rf'(?:\{{(?=\s*+(?:\}}|"(?:{_INNER_KEYS})"))(?:[^{{\n]++|\n[ \t])*+){{100,}}+'
)


def plain_arguments(line: str) -> dict[str, Any] | None:
    """The keyword arguments of the Annotation that the line holds, or None."""
    try:
        arguments: dict[str, Any] = _decode_plain(line)
    except (ValueError, RecursionError):
        return None
    if (again := _encode(arguments)) == line.encode():
        return arguments
    # A key that is unknown or given twice is dropped without a word, but its quotes are missed.
    if again.count(b'"') != line.count('"') or "\\u0022" in line:
        return None
    return arguments


class JsonFile(JsonScanner[Entry]):
    """The annotations in a JSON file. `timezone` is that of a created_date that names none."""

    EXPECTED = "an annotation"
    NOT_TEXT = " End the name of a protobuf file in .pb, and of a Parquet file in .parquet."
    WRONG_FORMAT = " Annotation files are JSON, .pb or .parquet, not CSV or plain text."
    REFUSES_EACH_LINE = True
    INSIDE_RECORD = _INNER_OBJECTS

    def __init__(
        self, file: InputFile, timezone: ZoneInfo | None, decode: Decode | None = None
    ) -> None:
        super().__init__(file, decode or _decode_record)
        self._timezone = timezone

    def __iter__(self) -> Iterator[Entry | Refusal]:
        if self._cursor.peek(1) == "[" and _LABEL_STUDIO.match(self._cursor.peek(128)):
            cause = "this is an export of Label Studio. Publish it with --format label-studio."
            return iter([Refusal(self._name, cause)])
        return super().__iter__()

    def _item(self, record: Members | str, place: str, length: int) -> Entry | Refusal:
        try:
            if isinstance(record, str):
                annotation = PieceParser(record).annotation(self._timezone)
            else:
                annotation = from_dict(record, timezone=self._timezone)
        except InvalidAnnotation as error:
            if isinstance(record, str):
                return Refusal(self._locate_broken(place, record), str(error))
            return Refusal(locate(place, self._count, _document_id(record)), str(error))
        return Entry(annotation, locate(place, self._count, annotation.documentId), size=length)

    def _locate_broken(self, place: str, text: str) -> str:
        document = _DOCUMENT.search(text)
        return locate(place, self._count, document[1] if document else "")

    def _plain_line(self) -> Entry | None:
        line = self._cursor.rest_of_line(_LONGEST_PLAIN_LINE)
        if not line.endswith("}"):
            return None
        annotation, data = annotation_in(line)
        if annotation is None:
            if (arguments := plain_arguments(line)) is None:
                return None
            try:
                annotation = from_arguments(arguments, self._timezone)
            except InvalidAnnotation:
                return None
        place = self._place()
        self._cursor.next_line(len(line))
        self._count += 1
        where = locate(place, self._count, annotation.documentId)
        return Entry(annotation, where, size=len(line), data=data)

    def _step(self, token: str) -> Entry | Refusal | None:
        if token == "{" and len(self._open) < MAX_NESTING and self._at_wrapper():
            self._open.append("}")
            self._cursor.advance(1)
            return None
        if token == '"' and self._open[-1:] == ["}"]:
            return self._wrapper_field()
        return super()._step(token)

    def _at_wrapper(self) -> bool:
        first = _FIRST_KEY.match(self._cursor.ahead(256))
        key = fold(first[1]) if first else ""
        if key in _ANNOTATION_FIELDS and key not in _WRAPPER_FIELDS:
            return False
        return _WRAPPER_HEAD.match(self._cursor.ahead(_WRAPPER_HEAD_CHARS)) is not None

    def _wrapper_field(self) -> Refusal | None:
        cursor, place = self._cursor, self._place()
        key = _KEY.match(cursor.ahead(256)) or _KEY.match(cursor.peek(256))
        if key is None:
            return self._stray_text()
        cursor.advance(key.end())
        holds_annotations = fold(key[1]) == "annotations"
        if cursor.seek(_NOT_SPACE) in "[{" and holds_annotations:
            return None
        try:
            while (parsed := cursor.parse()) is None:
                pass
        except Unparsable:
            return self._stray_text()
        value, length = parsed
        cursor.advance(length)
        if fold(key[1]) not in _WRAPPER_FIELDS:
            return Refusal(place, f"the wrapper {unknown_field(key[1], _WRAPPER_FIELDS)}")
        if holds_annotations and value is not None:
            return Refusal(place, f"annotations must be an array, not {describe(value)}.")
        return None

    def _starts_record(self, indent: int, *, in_record: bool) -> bool:
        """An annotation is also known by its first key, even in the middle of a line."""
        cursor = self._cursor
        first = _TELLING_KEY.match(cursor.ahead(_LOOKAHEAD)) or _TELLING_KEY.match(
            cursor.peek(_LOOKAHEAD)
        )
        key = fold(first[1]) if first else ""
        if key in _INNER_FIELDS and key != "metadata":
            return False
        if (first or in_record) and self._begins_line(indent):
            return True
        is_outer = key != "metadata" and (key in _ANNOTATION_FIELDS or key in _WRAPPER_FIELDS)
        return is_outer and not cursor.behind().rstrip().endswith(":")


class LargeJsonFile(JsonFile):
    """A `JsonFile` for a text that is one large annotation. It ends at the first refusal."""

    def __init__(self, file: InputFile, timezone: ZoneInfo | None) -> None:
        super().__init__(file, timezone, _decode_wrapper_field)
        self._cursor.peek(MAX_RECORD_CHARS)
        self._steps = 0

    def _step(self, token: str) -> Entry | Refusal | None:
        self._steps += 1
        return super()._step(token) if self._steps <= _MOST_STEPS else self._stray_text()

    def _record(self) -> Entry | Refusal:
        place, parser = self._place(), PieceParser(self._cursor.peek(MAX_RECORD_CHARS))
        try:
            annotation = parser.annotation(self._timezone)
        except Unparsable as fault:
            return self._broken_record(fault)
        except InvalidAnnotation as error:
            self._skip(in_record=True, by_line=False)
            return Refusal(locate(place, self._count + 1), str(error))
        self._cursor.advance(parser.position)
        self._count += 1
        place = locate(place, self._count, annotation.documentId)
        return Entry(annotation, place, size=parser.position)

    def _skip(self, *, in_record: bool, by_line: bool) -> str:
        while rest := self._cursor.peek(PIECE_SIZE):
            self._cursor.advance(len(rest))
        self._open.clear()
        return ""


def _decode_wrapper_field(text: str) -> tuple[object, int]:
    if len(text) > _LONGEST_WRAPPER_FIELD:
        raise Unparsable("is too long", "")
    return _decode(text)


def _decode_record(text: str) -> tuple[object, int]:
    """A long object is only checked for its syntax, and is returned as its text."""
    if len(text) > _LONGEST_PARSED_WHOLE:
        outline, length = _skim(text)
        if length > _LONGEST_PARSED_WHOLE:
            return text[:length] if text.startswith("{") else outline, length
    return _decode(text)


def _document_id(members: Members) -> str:
    for key, value in members:
        if fold(key) == "documentid" and isinstance(value, str | int):
            return str(value)
    return ""
