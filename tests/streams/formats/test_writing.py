import errno
import io
import os
import sys
from datetime import UTC, datetime

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from google.protobuf.json_format import Parse
from hypothesis import given, settings
from hypothesis import strategies as st

from annostream.streams.errors import Misconfigured
from annostream.streams.formats import parquet
from annostream.streams.formats.writing import open_output, printed
from annostream.streams.proto.annotation_pb2 import Annotation
from tests.support.annotations import annotation, annotations, read

NAMES = ["a.jsonl", "a.jsonl.gz", "a.pb", "a.pb.gz", "a.parquet"]
THREE = [annotation(n) for n in (1, 2, 3)]


def export(path, items):
    with open_output(path) as output:
        for item in items:
            output.write(item)
    return path


@settings(max_examples=25)
@given(st.lists(annotations, min_size=1, max_size=2))
def test_an_export_reads_back_equal_in_every_format(tmp_path_factory, originals):
    for name in NAMES:
        assert read(export(tmp_path_factory.getbasetemp() / name, originals)) == (originals, [])


def test_standard_output_gets_a_line_of_protobuf_json_each(capsysbinary):
    export(None, THREE)
    lines = capsysbinary.readouterr().out.splitlines()
    assert [Parse(line, Annotation()) for line in lines] == THREE


class Narrow(io.BytesIO):
    """Like stdout under PYTHONUNBUFFERED, it takes a part of what it is given, until it is full."""

    room = 10**6

    def write(self, data):
        if self.tell() >= self.room:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return super().write(data[:100])


def test_standard_output_loses_nothing_by_short_writes_and_says_when_it_is_full(monkeypatch):
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(narrow := Narrow()))
    with open_output(None) as output:
        output.write(THREE[0])
        output.write_lines(b"".join(printed([each.SerializeToString() for each in THREE[1:]])))
    assert [Parse(line, Annotation()) for line in narrow.getvalue().splitlines()] == THREE

    narrow.room = narrow.tell() + 100
    with pytest.raises(Misconfigured, match="Cannot write stdout: No space left"):
        export(None, THREE[:1])


@pytest.mark.parametrize("name", NAMES)
def test_a_file_appears_only_when_it_is_complete(tmp_path, name):
    with open_output(tmp_path / name) as output:
        output.write(THREE[0])
        assert not (tmp_path / name).exists()
    assert list(tmp_path.iterdir()) == [tmp_path / name]


@pytest.mark.parametrize("name", NAMES)
def test_an_interrupted_export_leaves_the_old_file_and_nothing_else(tmp_path, name):
    def interrupted():
        yield annotation(9)
        raise KeyboardInterrupt

    path = export(tmp_path / name, THREE)
    with pytest.raises(KeyboardInterrupt):
        export(path, interrupted())
    assert read(path) == (THREE, [])
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize("name", NAMES)
def test_a_full_disk_is_explained_and_leaves_no_file(tmp_path, monkeypatch, name):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(Misconfigured, match="No space left"):
        export(tmp_path / name, THREE)
    assert not list(tmp_path.iterdir())


def test_replacing_a_file_keeps_its_permissions_and_the_links_to_it(tmp_path):
    target, link = tmp_path / "private.jsonl", tmp_path / "link.jsonl"
    target.touch(0o600)
    link.symlink_to(target)
    export(link, THREE)
    assert read(target) == (THREE, [])
    assert target.stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize(
    "name",
    ["a.csv", "a.VTT", "a.srt.gz", "a.7z", "a.jsonl.zst", "a.parquet.gz", "a.pb.tmp", "absent/a"],
)
def test_a_name_that_cannot_be_honoured_is_refused(tmp_path, name):
    with pytest.raises(Misconfigured, match="Cannot write"):
        export(tmp_path / name, THREE)
    assert not list(tmp_path.iterdir())


def test_parquet_has_columns_to_query_and_a_version(tmp_path):
    table = pq.read_table(export(tmp_path / "a.parquet", THREE))
    (row,) = [r for r in table.to_pylist() if (r["annotation"], r["value"]) == (2, "bank")]
    assert table.schema.metadata[b"annostream.format"] == b"1"
    assert (row["documentId"], row["model"], row["visibility"]) == ("doc-2", "small", "PUBLIC")
    assert row["created_date"] == datetime(2025, 10, 1, 9, 30, tzinfo=UTC)
    assert row["score"] == 0.75


def test_parquet_that_is_newer_or_not_ours_is_refused(tmp_path):
    path = export(tmp_path / "a.parquet", THREE)
    pq.write_table(pq.read_table(path).replace_schema_metadata({"annostream.format": "2"}), path)
    assert 'format version "2"' in read(path)[1][0]
    pq.write_table(pa.table({"shard": ["s"]}), path)
    assert "no binary column protobuf" in read(path)[1][0]


def test_a_damaged_row_group_costs_only_its_rows(tmp_path, monkeypatch):
    monkeypatch.setattr(parquet, "ROW_GROUP_ROWS", 2)
    path = export(tmp_path / "a.parquet", THREE)
    group = pq.read_metadata(path).row_group(1)
    data = bytearray(path.read_bytes())
    exact = group.column(group.num_columns - 1)
    data[exact.data_page_offset + exact.total_compressed_size - 5] ^= 0xFF
    found, (refusal,) = read(path, data)
    assert found == [THREE[0], THREE[2]]
    assert refusal.startswith("a.parquet: rows 3 to 4 are damaged")


@pytest.mark.parametrize("name", ["a", "a.gz", ".a", "a.2026-03-01", "a.JSON", "a.jsonl.1.tmp"])
def test_a_name_that_promises_no_other_format_gets_json_lines(tmp_path, name):
    assert read(export(tmp_path / name, THREE)) == (THREE, [])


def test_where_files_need_a_name_an_export_deletes_what_a_killed_one_left(tmp_path, monkeypatch):
    monkeypatch.delattr(os, "O_TMPFILE", raising=False)
    path, left = tmp_path / "[a].pb", tmp_path / ".[a].pb.0123abcd.partial"
    left.touch()
    with open_output(path):
        [running] = tmp_path.iterdir()
        assert (running != left, running.stat().st_mode & 0o077) == (True, 0)
        export(path, THREE)
        assert running.exists()
    assert list(tmp_path.iterdir()) == [path]


def test_protobuf_is_written_with_sorted_maps_so_that_equal_exports_are_equal_files(tmp_path):
    mapped = Annotation(metadata=dict.fromkeys("qwertyuiopasdfghjklzxcvbnm", "v"))
    path = export(tmp_path / "all.pb", [mapped, Annotation()])
    data = mapped.SerializeToString(deterministic=True)
    assert path.read_bytes() == bytes([len(data), 1]) + data + b"\0"
