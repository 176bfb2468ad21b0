"""From sorted items to runs of cells. Equal keys are settled as live ingest and the writer do."""

from collections.abc import Callable, Iterable, Iterator
from itertools import chain, groupby, repeat
from operator import itemgetter

from producers.bulk.items import ANNOTATION_HEAD, END_OF_KEY, EPOCH, RANK, TIMESTAMP, parts_of
from streams.accumulo.rfile_cells import Run, encode_cells, run_of_cells, run_of_strips
from streams.cells import Cell
from streams.formats.entries import Refusal
from streams.grouping import groups
from streams.model.shard_layout import MAX_LISTED_UIDS, combined, overflowed_list

Batches = Iterable[list[bytes]]

_INDEX_CELLS_IN_A_RUN = 200
_INDEX_BYTES_IN_A_RUN = 32 * 1024


class Annotations:
    """Of one identity the first stays. Equal cells are a duplicate, and others a conflict."""

    def __init__(self, on_conflict: Callable[[Refusal], None]) -> None:
        self.kept = self.duplicates = 0
        self._on_conflict = on_conflict

    def runs(self, batches: Batches) -> Iterator[Run]:
        identity = first = first_place = last_qualifier = b""
        for batch in batches:
            kept, cells = [], 0
            for key, rest in _split(batch):
                _, count, place_size, qualifier_size = ANNOTATION_HEAD.unpack_from(rest)
                place_end = ANNOTATION_HEAD.size + place_size
                start = place_end + qualifier_size
                place, data = rest[ANNOTATION_HEAD.size : place_end], rest[start:]
                if key != identity:
                    identity, first, first_place = key, data, place
                    last_qualifier = rest[place_end:start]
                    kept.append(data)
                    cells += count
                elif data == first:
                    self.duplicates += 1
                else:
                    self._on_conflict(_conflict(identity, place, first_place))
            if kept:
                self.kept += len(kept)
                yield run_of_strips(kept, cells, last_qualifier)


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


def _conflict(identity: bytes, place: bytes, first_place: bytes) -> Refusal:
    where, first = (each.decode(errors="surrogatepass") for each in (place, first_place))
    return Refusal(
        where,
        f"annotation {parts_of(identity)[-1].decode()} is on this document already, with other "
        f"content, from {first}. To keep both, give this one other metadata, such as a run.",
    )
