"""Loads the optional compiled core (`rust/`), and says whether it is in use.

Each of its functions gives exactly what the Python code gives, or else None. The caller then does
the work in Python, which alone decides what is invalid and words every error.
"""

from collections.abc import Sequence
from importlib import import_module
from typing import Any, Protocol

from annostream.streams.cells import Cell, CellGroup
from annostream.streams.codec.fingerprint import source_digest, wish

_BUILD = (
    "With Rust 1.85 or later, run `ANNOSTREAM_CORE=required pip install .` in annostream's source, "
    "which says why if it fails."
)


class Core(Protocol):
    """The compiled module."""

    Preparer: Any
    """See `records.py`."""
    Json: Any
    """See `formats/compiled_json.py`."""

    def deliveries(
        self, data: bytes, start: int, most_frame_bytes: int
    ) -> tuple[list[tuple[int, bool, bytes, bytes]], int]:
        """The whole AMQP deliveries that follow one another from `start` on, and where they end."""

    def envelope_of(self, body: bytes, most_annotations: int) -> bytes | None:
        """A message without its id and its annotations."""

    def assemble(self, cells: Sequence[Cell], visibility_key: str) -> bytes | None:
        """The serialized annotation that the sorted cells of one id hold."""

    def digest(self, cells: Sequence[Cell]) -> bytes | None:
        """See `model/identity.py`."""

    def are_packed(self, cells: Sequence[Cell], visibility: bytes, packed: bytes) -> bool:
        """Whether the sorted cells of one id have this visibility, and just these values."""

    def unpack(self, packed: bytes) -> dict[bytes, bytes]:
        """What a `PackedValues` holds."""

    def repeated(self, field: int, rows: Sequence[tuple[str, ...]]) -> bytes | None:
        """A repeated protobuf field, of messages whose fields from 1 on are a row's texts."""

    def mutation(
        self, row: bytes, cells: Sequence[Cell], deleted: bool, large_value: int
    ) -> bytes | None:
        """A TMutation, unless a value has `large_value` bytes or more."""

    def conditional_mutation(
        self,
        row: bytes,
        changes: tuple[Sequence[CellGroup], Sequence[Cell], Sequence[Cell]],
        absent: Sequence[Cell],
        present: Sequence[Cell],
        number: int,
        large_value: int,
    ) -> bytes | None:
        """A TConditionalMutation, likewise. `changes` are groups, cells and deleted cells."""

    def read_block(self, data: bytes, cell: type[Cell]) -> list[Cell] | None:
        """The cells of an RFile's block, once that is inflated."""

    def read_cells(
        self, data: bytes, start: int, cell: type[Cell]
    ) -> tuple[list[Cell], int] | None:
        """A Thrift list of TKeyValue, and where it ends."""


def _load() -> tuple[Core | None, str]:
    if wish() == "off":
        return None, "ANNOSTREAM_CORE switches the compiled core off."
    try:
        module: Any = import_module("annostream.streams.codec._core")
        if source_digest() == module.SOURCE_DIGEST:
            return module, ""
    except ModuleNotFoundError:
        return None, f"The compiled core was not built. {_BUILD}"
    except (ImportError, OSError) as error:
        return None, f"The compiled core cannot be loaded: {error}. {_BUILD}"
    return None, f"The compiled core was built from other source than this. {_BUILD}"


compiled, why_absent = _load()
