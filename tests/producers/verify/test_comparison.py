"""The fast path of `verify` agrees with `prepare`."""

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from annostream.producers.verify.comparison import outline
from annostream.streams.formats.entries import Entry
from annostream.streams.model.layout import annotation_key
from annostream.streams.model.record import prepare
from tests.support.annotations import annotations, sample

AUTHS = frozenset({"PUBLIC", "A", "C", "caf\u00e9"})


@pytest.mark.usefixtures("compiled")
@settings(max_examples=30)
@given(annotations, st.booleans())
def test_an_outline_is_in_its_own_cells_and_in_no_others(annotation, is_from_a_store):
    record = prepare(annotation)
    cells = sorted(record.cells)
    entry = Entry(record.annotation, "", cells if is_from_a_store else ())
    made = outline(entry, AUTHS)
    assume(made)

    assert made.identity == record.identity
    assert made.key == annotation_key(record.condition_cell)
    assert made.source == (record.source_cell.row, record.source_cell.visibility)
    assert made.is_in(cells)
    for index, cell in enumerate(cells):
        before, after = cells[:index], cells[index + 1 :]
        assert not made.is_in(before + after)
        assert not made.is_in([*before, cell, cell, *after])
        for part in ("qualifier", "visibility", "value"):
            changed = cell._replace(**{part: getattr(cell, part) + b"x"})
            assert not made.is_in([*before, changed, *after])


def test_what_repeats_a_segment_is_left_to_the_plain_way():
    repeating = prepare(sample()).annotation
    repeating.segments.append(repeating.segments[0])
    assert outline(Entry(repeating, ""), AUTHS) is None


@pytest.mark.usefixtures("compiled")
@pytest.mark.parametrize("is_from_a_store", [False, True])
@pytest.mark.parametrize("owner", ["annotation", "source"])
@pytest.mark.parametrize(("label", "is_seen"), [("PUBLIC", True), ("SECRET", False), ("", False)])
def test_only_what_is_cleared_whole_has_an_outline(is_from_a_store, owner, label, is_seen):
    record = prepare(sample())
    own = record.annotation
    (own if owner == "annotation" else own.source).metadata["visibility"] = label
    entry = Entry(own, "", sorted(record.cells) if is_from_a_store else ())
    assert (outline(entry, AUTHS) is not None) == is_seen
