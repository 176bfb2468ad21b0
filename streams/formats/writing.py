"""Writing annotation files. A file appears under its name only when it is complete."""

import gzip
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple, ParamSpec, TypeVar

import msgspec

from annostream.streams.errors import Misconfigured
from annostream.streams.formats.compiled_json import line_of
from annostream.streams.formats.delimited import delimited
from annostream.streams.formats.protojson import to_dict
from annostream.streams.proto.annotation_pb2 import Annotation
from annostream.streams.support.files import whole_or_absent

_JSON = ("json", "jsonl", "ndjson")
_ENDING = re.compile(r"\.(7z|[a-z][a-z0-9]*)$")
# They name no format, as in all.2026-03-01 or all.jsonl.tmp.
_NEUTRAL_ENDINGS = re.compile(r"(\.(bak|new|out|part|tmp|txt|[0-9]+))+$")
_STDOUT = "stdout"
_encode = msgspec.json.Encoder().encode

P = ParamSpec("P")
T = TypeVar("T")


class AnnotationWriter(NamedTuple):
    """The functions that write to an open output."""

    write: Callable[[Annotation], object]
    write_lines: Callable[[bytes], object] | None = None
    """If the format is JSON Lines, this takes lines that `printed` gave."""
    write_marked: Callable[[Annotation, bool | None], object] | None = None
    """If the format can say whether an annotation is superseded, this takes that too."""


def printed(serialized: Sequence[bytes]) -> list[bytes]:
    """A line of JSON for each annotation."""
    return [line_of(data) or _line(Annotation.FromString(data)) for data in serialized]


@contextmanager
def open_output(path: Path | None) -> Iterator[AnnotationWriter]:
    """Write to a file in the format that its suffix names, or JSON Lines to stdout.

    If the block raises, a file of that name is left as it was.
    """
    if path is None:
        sys.stdout.flush()
        yield _json_lines(_explaining(_write_stdout, _STDOUT))
        _explaining(sys.stdout.buffer.flush, _STDOUT)()
        return
    if not _can_honour(path.name.lower()):
        raise Misconfigured(
            f"Cannot write {path} in that format. End its name in .jsonl, .pb, either with .gz, "
            "or .parquet."
        )
    with _closed_last(path) as stack:
        write, write_lines, write_marked = _explaining(_open_format, path)(path, stack)
        yield AnnotationWriter(
            _explaining(write, path),
            write_lines and _explaining(write_lines, path),
            write_marked and _explaining(write_marked, path),
        )


@contextmanager
def open_bytes(path: Path | None) -> Iterator[Callable[[bytes], object]]:
    """Like `open_output`, for a caller that has a format of its own."""
    if path is None:
        with open_output(None) as output:
            assert output.write_lines is not None
            yield output.write_lines
        return
    with _closed_last(path) as stack:
        file = _explaining(stack.enter_context, path)(whole_or_absent(path))
        yield _explaining(file.write, path)


@contextmanager
def _closed_last(path: Path) -> Iterator[ExitStack]:
    stack = ExitStack()
    try:
        yield stack
    except BaseException as failure:
        # Closing flushes, which fails again on a full disk and would hide the first error.
        with suppress(OSError):
            stack.__exit__(type(failure), failure, failure.__traceback__)
        raise
    _explaining(stack.close, path)()


def _can_honour(name: str) -> bool:
    """Whether the name ends in a format that we write, or in none. Then it gets JSON Lines."""
    plain = name.removesuffix(".gz")
    if name.endswith(".parquet") or plain.endswith(".pb"):
        return True
    ending = _ENDING.search(_NEUTRAL_ENDINGS.sub("", plain), 1)
    return ending is None or ending[1] in _JSON


def _open_format(path: Path, stack: ExitStack) -> AnnotationWriter:
    name = path.name.lower()
    file = stack.enter_context(whole_or_absent(path))
    if name.endswith(".parquet"):
        from annostream.streams.formats.parquet import ParquetWriter

        write = stack.enter_context(closing(ParquetWriter(file))).write
        return AnnotationWriter(write, write_marked=write)
    if name.endswith(".gz"):
        # No name and no time in the header, so that equal exports are equal files.
        file = stack.enter_context(gzip.GzipFile("", "wb", 6, file, mtime=0))
    if name.removesuffix(".gz").endswith(".pb"):
        return AnnotationWriter(lambda annotation: file.write(delimited(annotation)))
    return _json_lines(file.write)


def _write_stdout(data: bytes) -> None:
    """With PYTHONUNBUFFERED it is a raw file, which may take only a part."""
    left = memoryview(data)
    while left:
        left = left[sys.stdout.buffer.write(left) or 0 :]


def _json_lines(write: Callable[[bytes], object]) -> AnnotationWriter:
    return AnnotationWriter(lambda annotation: write(_line(annotation)), write)


def _line(annotation: Annotation) -> bytes:
    return _encode(to_dict(annotation)) + b"\n"


def _explaining(step: Callable[P, T], path: Path | str) -> Callable[P, T]:
    def explained(*args: P.args, **kwargs: P.kwargs) -> T:
        try:
            return step(*args, **kwargs)
        except OSError as error:
            # Whoever stops reading, as `head` does, needs no explanation.
            if isinstance(error, BrokenPipeError) and path == _STDOUT:
                raise
            raise Misconfigured(
                f"Cannot write {path}: {error.strerror or error}. "
                "Check the folder, its permissions and its free space."
            ) from None

    return explained
