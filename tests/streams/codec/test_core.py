"""The compiled core gives what the Python code gives, and takes what is usual."""

import json
import math
from random import Random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from annostream.producers.publish.checking import Stamp, check, entry_of
from annostream.streams.accumulo import encoding
from annostream.streams.cells import Cell, CellGroups, ConditionalMutation
from annostream.streams.codec.messages import put_together
from annostream.streams.codec.records import PackedValues, preparer
from annostream.streams.formats.compiled_json import annotation_in, line_of
from annostream.streams.formats.protojson import from_dict, to_dict
from annostream.streams.formats.writing import printed
from annostream.streams.model import layout, limits
from annostream.streams.model.events import Document, Invalidation
from annostream.streams.model.identity import digest
from annostream.streams.model.metadata import LINKS
from annostream.streams.model.record import LONGEST_UNCHECKED, prepare
from annostream.streams.proto.annotation_pb2 import Annotation
from bench import workload
from tests.streams.codec.test_fast_paths import CHANGES, changed
from tests.support.annotations import METADATA, annotation, annotations, body, referring, span
from tests.support.paths import decoded, on_both_paths

pytestmark = pytest.mark.usefixtures("compiled")
KINDS = [None, {"replay": "true", "id.type": "UUID", "region.id": "é"}]
# Java puts U+10000 before U+E000, and protobuf's maps have an order of their own for prefixes.
KEYS = ["", "a", "ab", "abc", "b", "é", "\ue000", "\U00010000", "k" * 200]
ENTRIES = dict.fromkeys(KEYS, "v" * 127)
USUAL = [
    *workload.annotations(range(4)),
    referring(annotation()),
    annotation(metadata=METADATA | ENTRIES),
    annotation(segments=[span(metadata=ENTRIES, values=[{"value": "a", "extension": ENTRIES}])]),
    annotation(segments=[span(-(2**31), 2**31 - 1, "\0\U00010000" * 5000)]),
    annotation(segments=[span(values=[{"value": "a", "score": s} for s in (math.nan, -0.0, 0)])]),
]


def as_sent(given):
    return given.SerializeToString()


@pytest.mark.parametrize("parameters", KINDS)
@pytest.mark.parametrize("usual", USUAL, ids=range(len(USUAL)))
def test_usual_annotations_stay_in_the_core_from_message_to_mutation_and_back(
    compiled, usual, parameters
):
    hashed = prepare(Annotation.FromString(as_sent(usual)))
    sent = body(usual, hashed.annotation, parameters=parameters)
    on_both_paths(decoded, sent)
    groups = [arrival.record.cell_group for arrival in decoded(sent)[0]]
    assert [type(group.values) for group in groups] == [PackedValues] * 2
    mutation = ConditionalMutation(b"row", CellGroups(groups), hashed.cells, hashed.cells[-2:])
    plainly = on_both_paths(encoding.conditional_mutation, mutation, 7)
    changes = groups, (), ()
    assert compiled.conditional_mutation(b"row", changes, *mutation[2:4], 7, 32768) == plainly
    cells = sorted(hashed.cells)
    assert compiled.digest(hashed.cells) == on_both_paths(digest, hashed.cells)
    assert compiled.assemble(cells, "visibility")
    on_both_paths(read_back, cells)


def read_back(cells):
    return [item.SerializeToString(deterministic=True) for item in layout.read_one_id(cells)]


@settings(max_examples=100)
@given(
    st.lists(st.tuples(annotations, st.sampled_from([None, *CHANGES])), min_size=1, max_size=2),
    st.sampled_from(KINDS),
)
def test_both_paths_agree_on_any_messages_in_any_order(originals, parameters):
    some = [changed(own, change) if change else own for own, change in originals]
    bodies = [body(own, parameters=parameters) for own in some]
    arrivals, *_ = on_both_paths(decoded, *bodies, body(*some), *bodies)
    for arrival in arrivals:
        on_both_paths(read_back, sorted(arrival.record.cells))
    on_both_paths(printed, list(map(as_sent, some)))
    for own in some:
        for ascii_only in (False, True):
            line = json.dumps(to_dict(own), ensure_ascii=ascii_only)
            assert annotation_in(line)[0] in (None, from_dict(to_dict(own)))


@pytest.mark.parametrize("parameters", KINDS)
def test_no_change_to_a_hashed_annotation_gets_past_the_core(parameters):
    for change in CHANGES:
        on_both_paths(decoded, body(changed(annotation(), change), parameters=parameters))


@pytest.mark.parametrize("parameters", KINDS)
@pytest.mark.parametrize("text", [" ", "\x1c", "\x85", "\xa0", "\u2003", "\u200b", "\0", "a\0"])
def test_both_paths_agree_on_what_is_blank(text, parameters):
    named = [field.name for field in Annotation.DESCRIPTOR.fields if field.number < 8]
    for own in [
        *(annotation(**{name: text}) for name in named),
        annotation(segments=[span(text=text)]),
        annotation(segments=[span(segmentHash=text)]),
        annotation(segments=[span(values=[{"value": "a", "valueHash": text}])]),
        annotation(metadata=METADATA | {text: "a"}),
        annotation(metadata=METADATA | {"a": text}),
    ]:
        on_both_paths(decoded, body(own, parameters=parameters))


@pytest.mark.parametrize(
    "beyond",
    [
        {"annotationId": "a" * (limits.MAX_ID_CHARACTERS + 1)},
        {"metadata": METADATA | {str(n): "v" for n in range(limits.MAX_HASHED_ENTRIES - 1)}},
        {"uid": "u" * 100_000, "segments": [span(n, n) for n in range(700)]},
        {"documentId": "d" * LONGEST_UNCHECKED},
    ],
    ids=["id", "entries", "repeated keys", "size"],
)
def test_what_is_past_a_limit_is_left_to_python(beyond):
    assert preparer(True, b"d").record(as_sent(annotation(**beyond))) is None


parts = st.sampled_from([b"", b"\0", b"a", b"ab", b"\xff" * 200])
any_cells = st.lists(st.builds(Cell, parts, parts, parts, parts, st.integers(-2, 2), parts))


@given(any_cells, any_cells)
def test_both_paths_agree_on_digests_and_on_mutations_that_delete(cells, deleted):
    on_both_paths(digest, cells + deleted)
    mutation = ConditionalMutation(b"row", cells, deleted[:1], cells[:1], deleted)
    on_both_paths(encoding.conditional_mutation, mutation, 1)


@given(st.lists(st.builds(Document, *[st.text(max_size=200)] * 5), max_size=4), st.booleans())
def test_both_paths_agree_on_invalidations(documents, erases):
    event = Invalidation(tuple(documents), region="é", announced_at=1)
    assert Invalidation.decode(on_both_paths(lambda: event.encode(erases=erases))) == event


@pytest.mark.parametrize("key", [*LINKS, "updated"])
def test_both_paths_notice_the_metadata_that_links_annotations(key):
    [arrival], *_ = on_both_paths(decoded, body(annotation(metadata=METADATA | {key: "a"})))
    assert arrival.record.has_links == (key in LINKS)


def test_a_message_whose_fields_are_out_of_order_keeps_its_envelope():
    sent = put_together(body(parameters=KINDS[1]), [as_sent(annotation(annotationId="kept"))])
    [arrival], *_ = on_both_paths(decoded, sent)
    assert arrival.record.annotation_id == "kept"


@pytest.mark.parametrize("usual", USUAL[:-1], ids=range(len(USUAL) - 1))
def test_usual_annotations_are_printed_and_read_by_the_core(usual):
    [line] = on_both_paths(printed, [as_sent(usual)])
    assert line_of(as_sent(usual)) == line
    assert annotation_in(line.decode().rstrip())[0] == usual
    assert annotation_in(json.dumps(to_dict(usual)))[0] == usual


def test_scores_of_every_size_are_printed_with_the_same_digits():
    dice = Random(1)
    scores = [10.0**power * factor for power in range(-46, 39) for factor in (1, 0.9999999, -1.5)]
    scores += [dice.random() * 10 ** dice.randint(-7, 9) for _ in range(3000)]
    for score in [*scores, 0, -0.0, 16777216, math.inf, math.nan]:
        own = Annotation(segments=[{"values": [{"score": score}]}])
        [line] = on_both_paths(printed, [as_sent(own)])
        assert line_of(as_sent(own)) == (
            line if abs(own.segments[0].values[0].score) < 1e15 else None
        )


@pytest.mark.parametrize("reference", ["", "stale", "another"])
def test_publish_checks_alike_whatever_the_source_is_said_to_be(reference):
    own = annotation(analyticSourceHash=reference)
    own.source.analyticSourceHash = "stale"
    [record] = on_both_paths(lambda: check(entry_of(own, 1), Stamp("run")))
    assert record.annotation.analyticSourceHash != "stale"


@pytest.mark.parametrize(
    "point", [b"\x08\0\x10\2\x1a\1a", b"\x08\1\x10\0\x1a\1a", b"\x08\1\x10\x82\1\x1a\0"]
)
def test_a_default_that_the_sender_spelled_out_is_not_stored(point):
    boundary = {"boundaryType": "POINTS", "points": [{"x": 1, "y": 2, "label": "a"}]}
    usual = body(annotation(segments=[span(boundary=boundary)]))
    [arrival], *_ = on_both_paths(decoded, sent := usual.replace(b"\x08\1\x10\2\x1a\1a", point))
    assert point in sent
    assert point not in arrival.record.data
