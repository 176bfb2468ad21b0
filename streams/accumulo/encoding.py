"""Encodes mutations, conditions and ranges, and decodes scan results.

The encoders work on the bytes of Thrift's compact protocol directly, because the general codec in
`thrift` is too slow for every cell. A field's header byte holds the step from the previous field's
id and then the field's type, so 0x18 means "the next field, binary". In scan results, a part that
a key leaves out repeats that of the previous key.
"""

from collections.abc import Callable, Sequence

from annostream.streams.accumulo import thrift
from annostream.streams.accumulo.tablets import NEWEST, KeySpan, Position
from annostream.streams.cells import Cell, CellGroups, ConditionalMutation
from annostream.streams.codec import core

# From this size on, a value travels beside the mutation's data, not in it.
_LARGE_VALUE = 32768
# Timestamp 0, "any timestamp", no value (which means "absent"), no iterators.
_CONDITION_END = b"\x16\x00\x12\x28\x01\x00\x00"
# The same up to the value, and after it.
_BEFORE_VALUE, _AFTER_VALUE = b"\x16\x00\x12", b"\x18\x01\x00\x00"
_NEWEST = thrift.i64(NEWEST).data


def vlong(number: int) -> bytes:
    """Hadoop's variable-length integer."""
    if -112 <= number <= 127:
        return number.to_bytes(signed=True)
    marker, magnitude = (-112, number) if number > 0 else (-120, ~number)
    size = (magnitude.bit_length() + 7) // 8
    return (marker - size).to_bytes(signed=True) + magnitude.to_bytes(size)


class Lengths(dict[int, bytes]):
    """Encoded lengths. Looking one up costs a fraction of a call."""

    def __init__(self, encode: Callable[[int], bytes]) -> None:
        self._encode = encode

    def __missing__(self, length: int) -> bytes:
        encoded = self._encode(length)
        if length < _LARGE_VALUE:
            self[length] = encoded
        return encoded


_VLONG = Lengths(vlong)
_NEXT_BINARY = Lengths(lambda length: b"\x18" + thrift.varint(length))


def mutation(row: bytes, cells: Sequence[Cell], deleted: bool = False) -> bytes:
    """A TMutation, of the cells or of a delete marker for each."""
    if core.compiled and (data := core.compiled.mutation(row, cells, deleted, _LARGE_VALUE)):
        return data
    large: list[bytes] = []
    return _wrapped(row, _columns(cells, deleted, large), len(cells), large)


def _columns(cells: Sequence[Cell], deleted: bool, large: list[bytes]) -> bytes:
    lengths = _VLONG
    parts: list[bytes] = []
    # Neighbours mostly share all that comes before and after the qualifier.
    run_family = run_visibility = run_timestamp = None
    head = tail = valueless = b""
    for _, family, qualifier, visibility, timestamp, value in cells:
        if family != run_family:
            run_family = family
            head = lengths[len(family)] + family
        if timestamp != run_timestamp or visibility != run_visibility:
            run_timestamp, run_visibility = timestamp, visibility
            tail = _tail(visibility, timestamp, deleted)
            valueless = tail + b"\0"
        if deleted or not value:
            parts += (head, lengths[len(qualifier)], qualifier, valueless)
        elif len(value) < _LARGE_VALUE:
            parts += (head, lengths[len(qualifier)], qualifier, tail, lengths[len(value)], value)
        else:
            large.append(value)
            parts += (head, lengths[len(qualifier)], qualifier, tail, vlong(-len(large)))
    return b"".join(parts)


def _tail(visibility: bytes, timestamp: int, deleted: bool) -> bytes:
    """What stands between a qualifier and its value."""
    return b"%b%b\1%b%c" % (_VLONG[len(visibility)], visibility, vlong(timestamp), deleted)


def _wrapped(row: bytes, data: bytes, count: int, large: list[bytes]) -> bytes:
    values = b"\x19%b\x15" % thrift.binaries(large).data if large else b"\x25"
    entries = thrift.varint(count << 1)
    return b"".join(
        (_NEXT_BINARY[len(row)], row, _NEXT_BINARY[len(data)], data, values, entries, b"\0")
    )


def conditional_mutation(conditional: ConditionalMutation, number: int) -> bytes:
    """A TConditionalMutation. Its verdict comes back under `number`."""
    field = _NEXT_BINARY
    row, cells, absent, present, deleted = conditional
    if core.compiled:
        groups, plain = (cells.groups, ()) if isinstance(cells, CellGroups) else ((), cells)
        changes = (groups, plain, deleted)
        encode = core.compiled.conditional_mutation
        if whole := encode(row, changes, absent, present, number, _LARGE_VALUE):
            return whole
    parts = [b"\x19", thrift.list_header(thrift.STRUCT, len(absent) + len(present))]
    for _, family, qualifier, visibility, _, _ in absent:
        parts += (field[len(family)], family, field[len(qualifier)], qualifier)
        parts += (field[len(visibility)], visibility, _CONDITION_END)
    for _, family, qualifier, visibility, _, value in present:
        parts += (field[len(family)], family, field[len(qualifier)], qualifier)
        parts += (field[len(visibility)], visibility, _BEFORE_VALUE)
        parts += (field[len(value)], value, _AFTER_VALUE)
    large: list[bytes] = []
    written = list(cells)
    columns = _columns(written, False, large) + _columns(deleted, True, large)
    data = _wrapped(row, columns, len(written) + len(deleted), large)
    parts += (b"\x1c", data, b"\x16", thrift.varint(number << 1), b"\0")
    return b"".join(parts)


def key_range(span: KeySpan) -> bytes:
    """A TRange that holds its start and not its stop."""
    if span.stop is None:
        return b"\x1c%b\x21\x12\x12\x11\0" % _key(span.start)
    return b"\x1c%b\x1c%b\x11\x12\x12\x12\0" % (_key(span.start), _key(span.stop))


def _key(position: Position) -> bytes:
    field = _NEXT_BINARY
    row, family, qualifier, visibility, age = position
    parts = [field[len(row)], row, field[len(family)], family, field[len(qualifier)], qualifier]
    timestamp = thrift.i64(NEWEST - age).data if age else _NEWEST
    parts += (field[len(visibility)], visibility, b"\x16", timestamp, b"\0")
    return b"".join(parts)


def read_cells(data: bytes, start: int) -> tuple[list[Cell], int]:
    """A list of TKeyValue, and where it ends."""
    if core.compiled and (found := core.compiled.read_cells(data, start, Cell)):
        return found
    entries, at = thrift.read_value(thrift.LIST, data, start)
    key: thrift.Struct = {1: b"", 2: b"", 3: b"", 4: b""}
    cells = []
    for entry in entries:
        if not isinstance(entry, dict) or not isinstance(entry.get(1), dict):
            raise thrift.Malformed("a cell has no key")
        key |= entry[1]
        parts = (key[1], key[2], key[3], key[4], key.get(5), entry.get(2, b""))
        if [*map(type, parts)] != [bytes, bytes, bytes, bytes, int, bytes]:
            raise thrift.Malformed("a cell has a part of the wrong type")
        cells.append(Cell._make(parts))
    return cells, at
