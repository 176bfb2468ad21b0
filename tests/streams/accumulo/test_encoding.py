"""The plain codec against known bytes, and the fast paths against the plain codec."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from annostream.streams.accumulo import encoding, thrift
from annostream.streams.accumulo.tablets import NEWEST, KeySpan
from annostream.streams.accumulo.thrift import binary, boolean, i32, i64, struct
from annostream.streams.cells import Cell, CellGroup, CellGroups, ConditionalMutation
from annostream.streams.codec import core

pytestmark = pytest.mark.usefixtures("either_path")

longs = st.integers(-(2**63), 2**63 - 1)
# Few enough to make runs, and long enough to cross each change of a length's size.
parts = st.sampled_from([b"", b"a", b"\0\x18", b"x" * 127, b"y" * 128, b"z" * 300])
values = parts | st.binary(max_size=5) | st.sampled_from([32767, 32768, 70000]).map(bytes)
stamps = st.sampled_from([0, 1_700_000_000_000]) | longs
cell_lists = st.lists(st.builds(Cell, parts, parts, parts, parts, stamps, values), max_size=20)
positions = st.tuples(parts, parts, parts, parts, st.integers(0, 2**64 - 1))


def structs(items):
    return thrift.list_of(thrift.STRUCT, [item.data for item in items])


def plain_mutation(row, cells):
    data, large = b"", []
    for cell in cells:
        for part in cell[1:4]:
            data += encoding.vlong(len(part)) + part
        data += b"\1" + encoding.vlong(cell.timestamp) + b"\0"
        if len(cell.value) >= 32768:
            large.append(cell.value)
            data += encoding.vlong(-len(large))
        else:
            data += encoding.vlong(len(cell.value)) + cell.value
    beside = thrift.binaries(large) if large else None
    return struct({1: binary(row), 2: binary(data), 3: beside, 4: i32(len(cells))})


def plain_key(position):
    fields = {n: binary(part) for n, part in enumerate(position[:4], start=1)}
    return struct({**fields, 5: i64(NEWEST - position[4])})


def scan_result(cells, *, shorten, extra_in_key=None, extra_in_entry=None):
    entries, last = [], None
    for cell in cells:
        key = {n + 1: binary(cell[n]) for n in range(4) if not (last and last[n] == cell[n])}
        key = struct({**key, 5: i64(cell.timestamp), **(extra_in_key or {})})
        entries.append(struct({1: key, 2: binary(cell.value), **(extra_in_entry or {})}))
        last = cell if shorten else None
    return structs(entries).data


@pytest.mark.parametrize(
    ("number", "encoded"),
    [
        (0, "00"),
        (127, "7f"),
        (128, "8f80"),
        (256, "8e0100"),
        (-112, "90"),
        (-113, "8770"),
        (-257, "860100"),
        (2**63 - 1, "887fffffffffffffff"),
        (-(2**63), "807fffffffffffffff"),
    ],
)
def test_vlongs_are_hadoops(number, encoded):
    assert encoding.vlong(number).hex() == encoded


def test_a_message_is_in_thrifts_compact_form():
    body = struct({1: i32(-2), 2: boolean(True), 20: thrift.binaries(["a"]), 21: None})
    assert thrift.message(thrift.CALL, 300, "m", body).hex(" ") == (
        "82 21 ac 02 01 6d 15 03 11 09 28 18 01 61 00"
    )


@given(longs, st.lists(st.binary(max_size=200), max_size=20), st.booleans(), st.integers(-128, 127))
def test_what_is_written_reads_back(number, strings, flag, small):
    pairs = [(struct({2: binary(string)}), i64(number)) for string in strings]
    fields = {0: i64(number), 1: thrift.binaries(strings), 3: boolean(flag)}
    fields |= {40: thrift.map_of(pairs), 41: thrift.byte(small)}
    message = thrift.read_message(thrift.message(thrift.REPLY, 7, "m", struct(fields)))
    read_pairs = [({2: string}, number) for string in strings]
    assert message == (thrift.REPLY, 7, {0: number, 1: strings, 3: flag, 40: read_pairs, 41: small})


def test_a_message_that_is_cut_short_or_padded_is_malformed():
    cells = scan_result([Cell(b"row", b"f", b"q", b"", 300, b"value")] * 2, shorten=True)
    data = thrift.message(thrift.REPLY, 1, "m", struct({1: thrift.Value(thrift.LIST, cells)}))
    for damaged in [data[:size] for size in range(len(data))] + [data + b"\0"]:
        for shortcuts in (None, {1: encoding.read_cells}):
            with pytest.raises(thrift.Malformed):
                thrift.read_message(damaged, shortcuts)


@given(parts, cell_lists, cell_lists, st.integers(0, 2**40))
def test_the_fast_encoder_writes_the_plain_codecs_mutations(row, cells, absent, number):
    plain = plain_mutation(row, cells)
    assert encoding.mutation(row, cells) == plain.data
    rest = {4: i64(0), 5: boolean(False), 7: binary(b"\0")}
    conditions = [struct({n: binary(cell[n]) for n in (1, 2, 3)} | rest) for cell in absent]
    assert encoding.conditional_mutation(ConditionalMutation(row, cells, absent), number) == (
        struct({1: structs(conditions), 2: plain, 3: i64(number)}).data
    )


@given(st.lists(st.builds(CellGroup, parts, parts, parts, stamps, st.dictionaries(parts, values))))
def test_groups_are_encoded_as_their_cells_are(groups):
    cells = [
        Cell(row, family, qualifier, visibility, timestamp, value)
        for row, family, visibility, timestamp, own in groups
        for qualifier, value in own.items()
    ]
    assert list(CellGroups(groups)) == cells
    fast, plain = (ConditionalMutation(b"r", each, []) for each in (CellGroups(groups), cells))
    assert encoding.conditional_mutation(fast, 0) == encoding.conditional_mutation(plain, 0)


@given(positions, st.none() | positions)
def test_the_fast_encoder_writes_the_plain_codecs_ranges(start, stop):
    flags = {3: boolean(True), 4: boolean(False), 5: boolean(False), 6: boolean(stop is None)}
    plain = struct({1: plain_key(start), 2: stop and plain_key(stop), **flags})
    assert encoding.key_range(KeySpan(start, stop)) == plain.data


@st.composite
def similar_cells(draw):
    """Each differs from the last in its qualifier and its value, and in one more part at most."""
    cells = [Cell(b"r", b"f", b"q", b"v", 1, b"")]
    for other in draw(cell_lists):
        names = ("qualifier", "value", draw(st.sampled_from(Cell._fields)))
        cells.append(cells[-1]._replace(**{name: getattr(other, name) for name in names}))
    return cells


@given(cell_lists | similar_cells(), st.booleans())
def test_scan_results_read_back(cells, shorten):
    data = b"before" + scan_result(cells, shorten=shorten)
    assert encoding.read_cells(data, 6) == (cells, len(data))
    if core.compiled:
        assert core.compiled.read_cells(data, 6, Cell) == (cells, len(data))


@given(cell_lists, st.sampled_from(["extra_in_key", "extra_in_entry"]), st.sampled_from([6, 30]))
def test_fields_of_a_later_version_are_skipped(cells, where, field):
    data = scan_result(cells, shorten=True, **{where: {field: binary("new")}})
    assert encoding.read_cells(data, 0) == (cells, len(data))
