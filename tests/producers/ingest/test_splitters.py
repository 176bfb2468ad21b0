"""Logs are cut into the same records however they arrive."""

import gzip
import re
from datetime import date
from itertools import pairwise
from zoneinfo import ZoneInfo

import pytest
from hypothesis import given
from hypothesis import strategies as st

from annostream import Misconfigured, Refusal
from annostream.producers.ingest.text import patterns
from annostream.producers.ingest.text.plugins import load_splitter
from annostream.producers.ingest.text.records import MAX_RECORD_BYTES, Rejoiner
from annostream.streams.documents.normalizers import instant
from tests.producers.ingest.support import LOG, clean, ingested, write


def split(splitter, *pieces):
    rejoiner = Rejoiner(splitter if callable(splitter) else load_splitter(splitter), "a.log", {})
    return [record for piece in pieces for record in rejoiner.feed(piece)] + rejoiner.close()


def until_semicolon(batch):
    """A user's splitter, which knows a record by its end."""
    *whole, rest = batch["content"]["text"].split(";\n")
    for text, kind in [*((text + ";", "A") for text in whole), (rest, "B")]:
        yield {"content": {"text": text}, "metadata": {"type": kind}, "annotations": {}}


def underlined(batch):
    """One that knows a record's start only from the line after it."""
    *whole, rest = re.split(r"(?m)^(?=.*\S.*\n\tat)", batch["content"]["text"])
    for text, kind in [*((text, "A") for text in whole), (rest, "B")]:
        yield {"content": {"text": text}, "metadata": {"type": kind}, "annotations": {}}


def by_the_interface(batch):
    return load_splitter("regex=^2025")(batch)


_LINES = st.sampled_from(
    ["2025-10-01 09:30:00 é;", "2025-10-01 09:30:01 b", "\tat x", "Caused by: €;", "", " ", "2025"]
)


@pytest.mark.parametrize(
    "splitter",
    ["timestamp", "regex=^2025", "lines", "none", until_semicolon, underlined, by_the_interface],
)
@given(
    lines=st.lists(st.tuples(_LINES, st.sampled_from(["\n", "\r\n", "\r"])), max_size=12),
    start=st.sampled_from(["", "\ufeff"]),
    last=_LINES,
    cuts=st.lists(st.integers(0, 200), max_size=8),
)
def test_records_never_depend_on_where_batches_were_cut(splitter, lines, start, last, cuts):
    text = "".join(line + end for line, end in lines) + last
    data = (start + text).encode()
    pieces = [data[a:b] for a, b in pairwise([0, *sorted(cuts), len(data) + 200])]
    records = split(splitter, *pieces)
    assert [r[:4] for r in records] == [r[:4] for r in split(splitter, data)]
    assert " ".join(record.text for record in records).split() == text.split()


def test_a_splitter_types_a_batch_as_log_analysis_does():
    text = "\tat x\n" + LOG
    batch = {"content": {"text": text}, "metadata": {"host": "a"}, "annotations": {}}
    records = load_splitter()(batch)
    assert [r["metadata"] for r in records] == [{"host": "a", "type": kind} for kind in "CAAB"]
    assert records[2]["content"]["text"] == "\n".join(LOG.splitlines()[1:5])
    assert records[2]["annotations"] == {"timestamp": "2025-10-01 09:30:05,200"}


def test_records_know_their_line_and_byte():
    data = LOG.replace("\n", "\r\n").encode()
    places = [(record.line, record.offset) for record in split("timestamp", data)]
    assert places == [(1, 0), (2, data.index(b"\n") + 1), (6, data.index(b"2025-10-02"))]


@pytest.mark.parametrize(
    ("line", "meant"),
    [
        ("[2025-10-01 09:30:00,250] INFO x", "07:30:00.250"),
        ("2025-10-01T09:30:00.250+0100: 3.1: [GC", "08:30:00.250"),
        ("2025/10/01 09:30:00 [error] 7#7: x", "07:30:00.000"),
        ("Oct  1 09:30:00 host sshd[7]: x", "07:30:00.000"),
        ("<34>1 2025-10-01T09:30:00Z host x", "09:30:00.000"),
        ('192.0.2.1 - - [01/Oct/2025:09:30:00 +0000] "GET /"', "09:30:00.000"),
        ("[Wed Oct 01 09:30:00.250 2025] [core:error] x", "07:30:00.250"),
        ("01-Oct-2025 09:30:00.250 SEVERE x", "07:30:00.250"),
        ("Oct 01, 2025 9:30:00 AM shop.Main run", "07:30:00.000"),
        ("I1001 09:30:00.250000 7 main.go:1] x", "07:30:00.250"),
        ("7:M 01 Oct 2025 09:30:00.250 * x", "07:30:00.250"),
        ('time="2025-10-01T09:30:00Z" level=info', "09:30:00.000"),
        ('{"level":"info","ts":1759311000.25}', "09:30:00.250"),
        ("INFO  [main] 2025-10-01 09:30:00,250 x", "07:30:00.250"),
        ("\x1b[2m2025-10-01T09:30:00Z\x1b[0m x", "09:30:00.000"),
        ("09:30:00.250 [main] INFO x", "07:30:00.250"),
    ],
)
def test_the_usual_timestamps_start_records_and_date_them(tmp_path, line, meant):
    path = write(tmp_path / "a.log", f"{line}\nCaused by: 17\n{line}\n")
    taken = clean(path, day=date(2025, 10, 1), timezone=ZoneInfo("Europe/Berlin"))
    assert [instant(item.cells.millis) for item in taken] == [f"2025-10-01T{meant}Z"] * 2


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("01/02/2025 09:30:00 x", "the day or the month could come first"),
        ("Oct  1 09:30:00 x", "has no year. Pass the day of the first record as --day"),
        ("plain words", "no timestamp"),
    ],
)
def test_a_record_whose_day_is_unclear_is_refused(tmp_path, line, cause):
    taken, (refusal,) = ingested(write(tmp_path / "a.log", line))
    assert (taken, refusal[:9], cause in refusal) == ([], "a.log:1: ", True)


def test_a_banner_has_the_time_of_the_first_record_after_it(tmp_path):
    taken = clean(write(tmp_path / "a.log", "Shop 1.0\nMemory: 4k\n" + LOG))
    assert [item.cells.millis for item in taken[:2]] == [taken[2].cells.millis] * 2


@pytest.mark.parametrize(
    "content",
    [
        "\ufeff" + LOG.replace("\n", "\r\n"),
        "\n\n" + LOG + "\n\n",
        gzip.compress(LOG[:-1].encode()),
        LOG.replace("\n", "\r"),
    ],
    ids=["windows", "blank lines", "gzip", "mac"],
)
def test_a_log_as_people_save_it_gives_the_same_documents(tmp_path, content):
    expected = [item.document for item in clean(write(tmp_path / "a.log", LOG))]
    assert [item.document for item in clean(write(tmp_path / "b.log", content))] == expected
    assert len(expected) == 3


def test_equal_records_stay_apart(tmp_path):
    uids = [item.document.uid for item in clean(write(tmp_path / "a.log", LOG * 3))]
    assert len(set(uids)) == 9


def test_a_record_over_the_limit_costs_only_itself():
    huge = b"2025-10-01 09:30:00 " + b"x" * 3 * MAX_RECORD_BYTES + b"\n"
    refusal, *records = split("timestamp", huge + LOG.encode())
    assert isinstance(refusal, Refusal)
    assert (refusal.where, len(records), records[0].offset) == ("a.log:1", 3, len(huge))


@pytest.mark.parametrize(
    ("splitter", "cause"),
    [
        (lambda batch: 1 / 0, "raised ZeroDivisionError"),
        (lambda batch: [], "left out"),
        (lambda batch: ["text"], "must return records"),
        ("regex=(", "not a regular expression"),
        ("regex=(a{999}){999}", "multiply to over"),
        ("timestamps", "Use lines, none, regex, timestamp, or module:name"),
    ],
)
def test_a_splitter_that_cannot_be_trusted_stops_the_run(splitter, cause):
    with pytest.raises(Misconfigured, match=cause):
        split(splitter, LOG.encode())


@pytest.mark.parametrize(
    "pattern",
    [
        "^(a|aa)+$",
        "^(?:a|aa){1,99}$",
        "^(a|aa){45}$",
        "^" + "(a|aa)" * 45 + "$",
        "(.*)" * 9 + r"\d",
    ],
    ids=["repeat", "range", "count", "choices", "stars"],
)
def test_a_pattern_that_runs_away_is_stopped(monkeypatch, pattern):
    monkeypatch.setattr(patterns, "MAX_SECONDS", 0.001)
    with pytest.raises(Misconfigured, match="took over"):
        split(f"regex={pattern}", b"a" * 80 + b"b\n")
