"""On damaged input too, the compiled core gives exactly what the Python code gives."""

import json

import pytest

from annostream.streams.accumulo import encoding, rfile, thrift
from annostream.streams.amqp.delivery_parser import HEARTBEAT, DeliveryParser
from annostream.streams.cells import Cell
from annostream.streams.codec.records import PackedValues
from annostream.streams.formats.compiled_json import annotation_in, line_of
from annostream.streams.formats.protojson import Members, Numeral, from_dict, to_dict
from annostream.streams.formats.writing import printed
from annostream.streams.model import layout
from annostream.streams.model.record import prepare
from annostream.streams.proto.annotation_pb2 import Annotation, AnnotationMessage, Segment
from tests.fuzz.support import damaged, damaged_protobuf, damaged_text, only
from tests.fuzz.test_wire import POINTS, thrift_reply
from tests.streams.amqp.test_delivery_parser import frames_of
from tests.support.annotations import METADATA, annotation, body, referring, span
from tests.support.paths import decoded, on_both_paths

pytestmark = pytest.mark.usefixtures("compiled")
ENTRIES = {"a": "1", "ab": "2", "\ue000": "3", "\U00010000": "4"}
VALUES = [{"value": "é", "score": float("nan"), "extension": ENTRIES}, {"value": "b"}]
SEGMENTS = [
    span(),
    span(boundary=POINTS, values=VALUES),
    span(boundary={"boundaryType": "ALL"}, metadata={"k": ""}),
]
RICH = prepare(annotation(segments=SEGMENTS, metadata=METADATA | ENTRIES))
BODIES = [
    body(own, parameters=parameters)
    for own in (RICH.annotation, annotation(), referring(annotation()))
    for parameters in (None, {"replay": "true", "id.type": "UUID"})
]


@pytest.mark.parametrize(
    "bodies",
    [
        lambda: damaged(BODIES, 1500),
        lambda: damaged_protobuf(BODIES, AnnotationMessage.DESCRIPTOR, 3000),
    ],
    ids=["bytes", "fields"],
)
def test_any_message_gives_the_same_arrivals_and_refusals(bodies):
    by_the_core = 0
    for data in bodies():
        with only(data):
            _, _, taken, _ = on_both_paths(decoded, data)
            arrivals = decoded(data)[0]
            by_the_core += any(type(a.record.cell_group.values) is PackedValues for a in arrivals)
            assert taken
    assert by_the_core > 30


def read_back(cells):
    return [
        item if isinstance(item, layout.Damaged) else item.SerializeToString(deterministic=True)
        for item in layout.read_annotations(cells)
    ]


def test_any_keys_read_as_the_same_annotations():
    between = b"\xfe\xfe"
    sample = between.join(part for cell in RICH.cells for part in (*cell[:4], cell.value))
    for data in damaged([sample], 1000, [b"\0seg\0", b"\0md\0", b"\0doc\0", b"visibility\0"]):
        parts = zip(*[iter(data.split(between))] * 5, strict=False)
        cells = sorted(Cell(*key, 0, value) for *key, value in parts)
        with only(cells):
            assert isinstance(on_both_paths(read_back, cells), list)


def test_any_segment_reads_as_the_same_annotation():
    *others, last = sorted(RICH.cells, key=lambda cell: bool(cell.value))
    samples = [cell.value for cell in RICH.cells if cell.value]
    for data in damaged_protobuf(samples, Segment.DESCRIPTOR, 1000):
        with only(data):
            assert len(on_both_paths(read_back, sorted([*others, last._replace(value=data)]))) == 1


def test_any_scan_result_gives_the_same_cells():
    for data in damaged([thrift_reply()], 2000, [bytes([n]) for n in range(0x11, 0x5D)]):
        with only(data):
            on_both_paths(thrift.read_message, data, {1: encoding.read_cells})


def test_any_block_of_a_file_gives_the_same_cells(compiled):
    stamps = (-(2**63), -113, -112, 127, 128, 2**63 - 1)
    others = [Cell(b"r" * 200, b"", b"q", b"A&B", stamp, b"value") for stamp in stamps]
    sample = b"".join([rfile.encode_cell_group(RICH.cell_group), *rfile.encode_cells(others)])
    assert compiled.read_block(sample, Cell) == [*sorted(RICH.cells), *others]
    for data in damaged([sample], 2000, [bytes([n]) for n in (*range(33), *range(0x80, 0x91))]):
        with only(data):
            if (cells := compiled.read_block(data, Cell)) is not None:
                assert on_both_paths(rfile.decode_block, data) == cells


def test_any_amqp_gives_the_same_deliveries(compiled):
    whole = b"".join([*frames_of(1, b"body"), *frames_of(2**40, b"other")])
    assert [own[3] for own in compiled.deliveries(whole, 0, 100)[0]] == [b"body", b"other"]
    sample = whole + HEARTBEAT + b"".join([*frames_of(3, b""), *frames_of(4, b"in two frames")])
    for data in damaged([sample + whole], 2000):
        with only(data):
            on_both_paths(lambda chunk: DeliveryParser().feed(chunk), data)


PRINTABLE = annotation(
    segments=[span(-7, 10, '"\\/\x01\n\U00010000', metadata=ENTRIES), span(boundary=POINTS)]
)


def test_any_annotation_is_printed_alike():
    by_the_core = 0
    samples = [RICH.data, PRINTABLE.SerializeToString()]
    for data in damaged_protobuf(samples, Annotation.DESCRIPTOR, 2000):
        with only(data):
            if line := line_of(data):
                by_the_core += 1
                assert on_both_paths(printed, [data]) == [line]
    assert by_the_core > 100


def test_any_json_that_the_core_reads_is_read_alike():
    by_the_core = 0
    samples = [json.dumps(to_dict(PRINTABLE)), printed([PRINTABLE.SerializeToString()])[0].strip()]
    words = [
        *'{}[],:."eE+-',
        "null",
        "{}",
        "[]",
        "-0",
        "1e-60",
        "1E5",
        "\\ud800",
        "\\udc00",
        "\\u+041",
    ]
    words += ['"score":1,', '"end":0,', '"boundary":{},', '"a":"1",', '"platform":"",', '"uid":"",']
    for line in damaged_text(samples, 10_000, words, errors="surrogateescape"):
        with only(line):
            if own := annotation_in(line)[0]:
                by_the_core += 1
                plain = from_dict(json.loads(line, object_pairs_hook=Members, parse_float=Numeral))
                assert serialized(own) == serialized(plain)
    assert by_the_core > 200


def serialized(own):
    return own.SerializeToString(deterministic=True)
