"""Writes sources, and other cells that need no condition. Every write is safe to repeat.

DataWave's reader throws if both pairs of tables have a source and their copies differ in any way.
So a source that is in both tables is kept cell for cell the same in both. Every writer reads the
tables again afterwards, so if two write at once, the later one finds and repairs any difference.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from annostream.streams.cells import Cell, Mutation, Range
from annostream.streams.errors import ConstraintViolation, Unavailable
from annostream.streams.model import layout
from annostream.streams.stores.protocol import Store
from annostream.streams.support.concurrency import gather_or_cancel

CellKey = tuple[bytes, bytes, bytes, bytes]
"""Row, family, qualifier and visibility."""
OnChange = Callable[[set[CellKey]], None]
"""Is told which sources are about to be written."""
_Row = dict[CellKey, Cell]

# One round writes, and the next finds nothing to do, unless another writer came between.
_MAX_ROUNDS = 16


class Unwritten(NamedTuple):
    """The keys of the cells that a write did not store."""

    refused: set[CellKey]
    """By a constraint of the table."""
    hidden: set[CellKey]
    """Written, and not shown when they were read back."""


async def write_mutations(store: Store, table: str, mutations: Sequence[Mutation]) -> set[Cell]:
    """Returns the cells of the mutations that break a constraint. The others are written."""
    try:
        if mutations:
            await store.write(table, mutations)
    except ConstraintViolation:
        if len(mutations) == 1:
            return set(mutations[0].cells)
        middle = len(mutations) // 2
        refused = await write_mutations(store, table, mutations[:middle])
        return refused | await write_mutations(store, table, mutations[middle:])
    return set()


async def write_cells(store: Store, table: str, cells: Iterable[Cell]) -> Unwritten:
    """Write each cell as a mutation of its own, without reading it back."""
    mutations = [tuple.__new__(Mutation, (cell.row, [cell])) for cell in cells]
    refused = await write_mutations(store, table, mutations)
    return Unwritten({cell[:4] for cell in refused}, set())


def newest(cells: Iterable[Cell]) -> dict[CellKey, Cell]:
    """Of equally new cells with one key, the first."""
    found: dict[CellKey, Cell] = {}
    for cell in cells:
        if found.setdefault(cell[:4], cell).timestamp < cell.timestamp:
            found[cell[:4]] = cell
    return found


async def write_sources(
    store: Store,
    table: str,
    twin: str,
    cells: Iterable[Cell],
    auths: Collection[str],
    on_change: OnChange | None = None,
) -> Unwritten:
    """Put sources in `table`, unless a newer copy is stored. `twin` is the other pair's table."""
    if not (offered := newest(cells)):
        return Unwritten(set(), set())
    rows, spans = _by_row(offered.values()), [Range.of_row(r) for r in {k[0] for k in offered}]
    tried: set[tuple[str, Cell]] = set()
    refused: set[CellKey] = set()
    for _ in range(_MAX_ROUNDS):
        tables = [table, twin] if twin != table and await store.has_table(twin) else [table]
        found = await gather_or_cancel(*(store.lookup(name, spans, auths) for name in tables))
        held = dict(zip(tables, map(_by_row, found), strict=True))
        due: dict[str, list[Cell]] = defaultdict(list)
        for row, own in rows.items():
            homes = {name: held[name][row] for name in tables if name == table or held[name][row]}
            for name, cell in _lacking(own, homes):
                if (name, cell) not in tried:
                    tried.add((name, cell))
                    due[name].append(cell)
        if not due:
            shown = {cell[:4] for own_cells in found for cell in own_cells}
            return Unwritten(refused, offered.keys() - shown - refused)
        if on_change:
            on_change({cell[:4] for own_cells in due.values() for cell in own_cells})
        for failed in await gather_or_cancel(*(write_cells(store, *each) for each in due.items())):
            refused |= failed.refused
    raise Unavailable(f"Tables {table} and {twin} keep changing under a write of sources.")


def _by_row(cells: Iterable[Cell]) -> dict[bytes, _Row]:
    rows: dict[bytes, _Row] = defaultdict(dict)
    for key, cell in newest(cells).items():
        if cell.family in layout.SOURCE_FAMILIES:
            rows[cell.row][key] = cell
    return rows


def _lacking(offered: _Row, homes: Mapping[str, _Row]) -> Iterator[tuple[str, Cell]]:
    """What each table needs, so that all have the newest copy under every visibility."""
    for key in sorted({key for row in (offered, *homes.values()) for key in row}):
        stored = [row[key] for row in homes.values() if key in row]
        # Between equally new copies, a stored one wins, and always the same of those.
        candidates = sorted((cell for cell in stored if layout.read_source(cell)), reverse=True)
        if (best := newest([*candidates, *filter(None, [offered.get(key)])]).get(key)) is None:
            continue
        # Of two cells with one key and timestamp, Accumulo may show either.
        rivals = [cell.timestamp + 1 for cell in stored if cell.value != best.value]
        best = best._replace(timestamp=max([best.timestamp, *rivals]))
        for name, row in homes.items():
            if key not in row or row[key].value != best.value:
                yield name, best
