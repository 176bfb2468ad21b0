"""Reduces sorted items to runs of cells, treating equal keys as live ingest and the writer do."""

from collections.abc import Callable, Iterable, Iterator
from itertools import chain, groupby, repeat
from operator import itemgetter

from annostream.producers.bulk.write.sort import (
    ANNOTATION_HEAD,
    END_OF_KEY,
    EPOCH,
    RANK,
    TIMESTAMP,
    parts_of,
)
from annostream.streams.accumulo.rfile import (
    Run,
    decode_block,
    encode_cells,
    run_of_cell_groups,
    run_of_cells,
)
from annostream.streams.cells import Cell
from annostream.streams.documents.shard_layout import MAX_LISTED_UIDS, combined, overflowed_list
from annostream.streams.formats.entries import Refusal
from annostream.streams.model.arrivals import Fate, conflict_of, judge
from annostream.streams.model.metadata import DERIVED_FROM
from annostream.streams.support.concurrency import groups

Batches = Iterable[list[bytes]]
# Its place in the input, and its cells.
_Version = tuple[bytes, bytes]

_MOST_VERSIONS = 8
_DERIVED = f"\0md\0{DERIVED_FROM}\0".encode()
_INDEX_CELLS_IN_A_RUN = 200
_INDEX_BYTES_IN_A_RUN = 32 * 1024


class AnnotationReducer:
    """Keeps the first annotation of each identity, and counts duplicates.

    One with the same identity from another source goes to `on_other_source`, since only the writer
    can give it an id of its own. So does a derived one, which the writer ties to its inputs.
    """

    def __init__(
        self, on_conflict: Callable[[Refusal], None], on_other_source: Callable[[bytes], None]
    ) -> None:
        self.kept = self.duplicates = 0
        self._on_conflict = on_conflict
        self._on_other_source = on_other_source

    def runs(self, batches: Batches) -> Iterator[Run]:
        identity = last_qualifier = b""
        versions: list[_Version] = []
        for batch in batches:
            kept, cells = [], 0
            for key, rest in _split(batch):
                _, count, place_size, qualifier_size = ANNOTATION_HEAD.unpack_from(rest)
                place_end = ANNOTATION_HEAD.size + place_size
                start = place_end + qualifier_size
                place, data = rest[ANNOTATION_HEAD.size : place_end], rest[start:]
                if key == identity:
                    self._judge_repeat(place, data, versions)
                    continue
                identity, versions = key, [(place, data)]
                if _DERIVED in data:
                    self.kept += 1
                    self._on_other_source(data)
                    continue
                last_qualifier = rest[place_end:start]
                kept.append(data)
                cells += count
            if kept:
                self.kept += len(kept)
                yield run_of_cell_groups(kept, cells, last_qualifier)

    def _judge_repeat(self, place: bytes, data: bytes, versions: list[_Version]) -> None:
        """`versions` are those that the identity has had, each of another source."""
        if any(data == other for _, other in versions):
            self.duplicates += 1
            return
        cells = decode_block(data)
        for first_place, other in versions:
            held = [decode_block(other)]
            if judge(cells, held, began_here=True) is not Fate.OTHER_SOURCE:
                where, first = (p.decode(errors="surrogatepass") for p in (place, first_place))
                self._on_conflict(Refusal(where, conflict_of(cells, held, f", from {first}")))
                return
        # The writer judges the rest. Comparing each with very many would cost their square.
        if len(versions) < _MOST_VERSIONS:
            versions.append((place, data))
        self.kept += 1
        self._on_other_source(data)


def best(batches: Batches) -> Iterator[dict[bytes, bytes]]:
    """By key, the rest of the item that ranks highest. No key is in two of the dicts."""
    undecided: list[bytes] = []
    for batch in batches:
        found = dict(_split(undecided + batch))
        # The next batch may have a better one.
        found.popitem()
        undecided = batch[-1:]
        if found:
            yield found
    if undecided:
        yield dict(_split(undecided))


def run_of(found: dict[bytes, bytes]) -> Run:
    """The cells in one of `best`'s dicts."""
    return run_of_cells([rest[RANK.size :] for rest in found.values()])


def index_runs(batches: Batches) -> Iterator[Run]:
    """For each key, one cell that lists its uids or, if they are too many, counts them."""
    by_key = groupby(chain.from_iterable(map(_split, batches)), itemgetter(0))
    cells = (_index_cell(parts_of(key), entries) for key, entries in by_key)
    for group in groups(cells, _size, _INDEX_BYTES_IN_A_RUN, _INDEX_CELLS_IN_A_RUN):
        yield run_of_cells(encode_cells(group))


def _index_cell(key: list[bytes], entries: Iterable[list[bytes]]) -> Cell:
    listed: list[bytes] = []
    count, last, newest = 0, b"", b""
    for _, rest in entries:
        value, stamp = rest[: -TIMESTAMP.size], rest[-TIMESTAMP.size :]
        if stamp > newest:
            newest = stamp
        if value != last:
            count, last = count + 1, value
            if count <= MAX_LISTED_UIDS:
                listed.append(value)
    day = TIMESTAMP.unpack(newest)[0] - EPOCH
    if count > MAX_LISTED_UIDS:
        return Cell._make((*key, day, overflowed_list(count)))
    cells = [Cell._make((*key, day, value)) for value in listed]
    return cells[0] if count == 1 else combined(cells)[0]


def _size(cell: Cell) -> int:
    return sum(map(len, cell[:4])) + len(cell.value)


def _split(batch: list[bytes]) -> Iterator[list[bytes]]:
    return map(bytes.split, batch, repeat(END_OF_KEY), repeat(1))
