"""The fast path of `verify` agrees with `prepare`."""

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from annostream.producers.verify.comparison import outline
from annostream.streams.model.record import prepare
from tests.support.annotations import annotations, sample


@pytest.mark.usefixtures("compiled")
@settings(max_examples=30)
@given(annotations, st.booleans())
def test_an_outline_is_in_its_own_cells_and_in_no_others(annotation, is_from_a_store):
    record = prepare(annotation)
    cells = sorted(record.cells)
    made = outline(record.annotation, cells if is_from_a_store else ())
    assume(made)

    assert made.identity == record.identity
    assert made.source == (record.source_cell.row, record.source_cell.visibility)
    assert made.is_in(cells)
    for index, cell in enumerate(cells):
        before, after = cells[:index], cells[index + 1 :]
        assert not made.is_in(before + after)
        assert not made.is_in([*before, cell, cell, *after])
        for part in ("qualifier", "visibility", "value"):
            changed = cell._replace(**{part: getattr(cell, part) + b"x"})
            assert not made.is_in([*before, changed, *after])


def test_what_lacks_a_hash_or_repeats_one_is_left_to_the_plain_way():
    repeating = prepare(sample()).annotation
    repeating.segments.append(repeating.segments[0])
    assert [outline(sample()), outline(repeating)] == [None, None]
