"""Taking records a batch at a time changes nothing but the speed."""

import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from annostream import Misconfigured, Refusal
from producers.ingest import pipeline as pipelines
from tests.support.ingest import pipeline, write


def log_of(numbers, text=""):
    return "".join(f"2025-10-01 09:30:00 INFO {number} {text}\n" for number in numbers)


def picky(record):
    text = record["content"]["text"]
    if "7" in text:
        raise ValueError("a seven")
    if "8" not in text:
        record["annotations"]["level"] = text[-4:]
    return record


def test_a_record_that_fails_keeps_its_place_and_costs_no_other(tmp_path, monkeypatch):
    log = write(tmp_path / "a.log", log_of(range(150)))
    batched = list(pipeline(annotators=["log", picky]).read([log]))
    assert [item.where for item in batched] == [f"{log}:{line}" for line in range(1, 151)]
    assert [isinstance(item, Refusal) for item in batched] == ["7" in str(n) for n in range(150)]

    monkeypatch.setattr(pipelines, "BATCH_RECORDS", 1)
    singly = list(pipeline(annotators=["log", picky]).read([log]))
    assert list(map(content, batched)) == list(map(content, singly))


def content(item):
    return item if isinstance(item, Refusal) else (item.document, item.cells, item.annotations)


def test_records_before_an_error_are_not_lost(tmp_path):
    first, second = (write(tmp_path / name, log_of(range(3))) for name in ("a.log", "b.log"))
    items, found = pipeline().read([first, second]), []
    second.unlink()
    with pytest.raises(Misconfigured, match=r"b\.log"):
        found.extend(items)
    assert len(found) == 3


def test_large_records_go_alone(tmp_path):
    log = write(tmp_path / "a.log", log_of(range(3), "x" * 40_000) + log_of(range(3)))
    assert list(map(len, pipeline().batches([log]))) == [1, 1, 1, 3]


def test_a_record_from_a_pipe_waits_for_no_batch(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    with ThreadPoolExecutor() as threads:
        first = threads.submit(next, pipeline().read([pipe]))
        with pipe.open("w") as open_end:
            print(log_of(range(2)), end="", file=open_end, flush=True)
            assert first.result(timeout=60).where == f"{pipe}:1"
