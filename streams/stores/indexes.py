"""The indexes that find documents: by documentId, and by the value of a field.

Our document index has one cell for each entry, under the annotation's visibility and date: the row
is the `documentId`, the family `v1·idType` (the type may be empty), and the qualifier
`shard·dataType·uid`. `v1` is the format's version, and `·` is a NUL byte.

Fields are found in DataWave's own tables. The global index says which shards hold a value, and each
shard's field index says which documents. The global index's lists of uids are not used, because
past 20 uids they hold only a count.
"""

from collections.abc import Collection, Iterable
from contextlib import aclosing, suppress

from annostream.streams.cells import Cell, Key, Range, new_cell
from annostream.streams.documents import normalizers
from annostream.streams.documents.shard_layout import field_index_span, listed_uids
from annostream.streams.errors import BadInput
from annostream.streams.model import metadata
from annostream.streams.model.identity import Address
from annostream.streams.model.record import Record
from annostream.streams.settings.schema import TableSettings
from annostream.streams.stores.protocol import Store
from annostream.streams.support.concurrency import gather_or_cancel, groups
from annostream.streams.support.text import quote

MAX_DOCUMENTS = 10_000
_SCANS_AT_ONCE = 8
_VERSION = b"v1"


def index_cell(record: Record, id_type: str) -> Cell:
    _, _, _, visibility, timestamp, _ = record.condition_cell
    return entry_cell(record.document_id, id_type, record.identity[:3], visibility, timestamp)


def entry_cell(
    document_id: str, id_type: str, address: Iterable[str], visibility: bytes, timestamp: int
) -> Cell:
    family, qualifier = _VERSION + b"\0" + id_type.encode(), "\0".join(address).encode()
    return new_cell((document_id.encode(), family, qualifier, visibility, timestamp, b""))


async def id_types_of(
    store: Store, table: str, entries: Collection[Cell], auths: Collection[str]
) -> dict[Cell, list[str]]:
    """The types of id under which the document index has each entry, or else only the empty one."""
    found: dict[tuple[bytes, bytes, bytes], list[str]] = {}
    if entries and await store.table_id(table) is not None:
        spans = [Range.of_families(row, _VERSION) for row in {entry.row for entry in entries}]
        for cell in await store.lookup(table, spans, auths):
            id_type = cell.family.removeprefix(_VERSION + b"\0").decode(errors="replace")
            found.setdefault((cell.row, cell.qualifier, cell.visibility), []).append(id_type)
    return {own: found.get((own.row, own.qualifier, own.visibility), [""]) for own in entries}


async def find_addresses(
    store: Store, table: str, document_id: str, id_type: str | None, auths: Collection[str]
) -> list[Address]:
    """An untyped entry matches any type, and an untyped question any entry."""
    cells = await store.lookup(
        table, [Range.of_families(document_id.encode(errors="surrogatepass"), _VERSION)], auths
    )
    wanted = {_VERSION + b"\0", _VERSION + b"\0" + (id_type or "").encode(errors="surrogatepass")}
    found = {cell.qualifier for cell in cells if not id_type or cell.family in wanted}
    return [Address(*qualifier.decode().split("\0")) for qualifier in sorted(found)]


async def find_by_field(
    store: Store, names: TableSettings, value: str, field: str | None, auths: Collection[str]
) -> list[Address]:
    """The documents with this value in the field, or in any."""
    family = (field or "").upper().encode(errors="surrogatepass")
    forms = _forms(value, typed=bool(field))
    spans = [
        Range(Key(form, family), Key(form, family + b"\0")) if family else Range.of_row(form)
        for form in forms
    ]
    entries = _closest(await store.lookup(names.shard_index, spans, auths), forms)
    found: set[Address] = set()

    async def collect(shard: bytes, name: bytes, form: bytes, data_type: bytes) -> None:
        prefix = len(form) + len(data_type) + 2
        span = field_index_span(shard, name, form, data_type)
        async with aclosing(store.scan(names.shard, span, auths)) as batches:
            async for cells in batches:
                for cell in cells:
                    parts = shard, data_type, cell.qualifier[prefix:]
                    if b"\0" not in parts[2]:
                        found.add(Address(*(part.decode(errors="replace") for part in parts)))
                if len(found) > MAX_DOCUMENTS:
                    raise BadInput(
                        f"{quote(value)} names over {MAX_DOCUMENTS:,} documents, the limit for "
                        "one lookup. Use `annostream export`, and query the file."
                    )

    for group in groups(entries, len, max_size=1 << 30, max_count=_SCANS_AT_ONCE):
        await gather_or_cancel(*(collect(*entry) for entry in group))
    return sorted(found)


async def find_sole_holders(
    store: Store, names: TableSettings, values: Collection[str], auths: Collection[str]
) -> dict[str, set[Address]]:
    """For many values at once, each document that alone has it in a field, data type and day.

    That is what an id looks like. Such short lists of uids can be trusted.
    """
    forms = {value: _forms(value, typed=False) for value in values}
    spans = [Range.of_row(form) for form in {form for own in forms.values() for form in own}]
    entries: dict[bytes, dict[tuple[bytes, str, str], set[Address | None]]] = {}
    for cell in await store.lookup(names.shard_index, spans, auths):
        shard, _, data_type = cell.qualifier.decode(errors="replace").partition("\0")
        key = cell.family, data_type, shard.partition("_")[0]
        holders = entries.setdefault(cell.row, {}).setdefault(key, set())
        uids = listed_uids(cell.value)
        holders.update([None] if uids is None else (Address(shard, data_type, u) for u in uids))
    return {
        value: {
            address
            for form in own
            for holders in entries.get(form, {}).values()
            for address in holders
            if address and len(holders) == 1
        }
        for value, own in forms.items()
    }


def _forms(value: str, *, typed: bool) -> list[bytes]:
    """What the index may hold, closest first. Only the ingest knew the field's normalizer."""
    forms = [value, value.lower()]
    with suppress(BadInput):
        forms.append(normalizers.text(value))
    if metadata.record_id_bytes(value) is not None:
        forms.append(metadata.record_id(value))
    # Otherwise an unknown documentId such as 0017 would find whatever has a 17 in it.
    for normalizer in (normalizers.number, normalizers.date) if typed else ():
        with suppress(BadInput):
            forms.append(normalizer(value))
    return [form.encode(errors="surrogatepass") for form in dict.fromkeys(forms) if form]


def _closest(cells: list[Cell], forms: list[bytes]) -> list[tuple[bytes, bytes, bytes, bytes]]:
    """Shard, field, form and data type. Of a field's forms, only the closest that is there."""
    chosen: dict[tuple[bytes, bytes], bytes] = {}
    entries = set()
    for cell in sorted(cells, key=lambda cell: forms.index(cell.row)):
        shard, _, data_type = cell.qualifier.partition(b"\0")
        if chosen.setdefault((cell.family, data_type), cell.row) == cell.row:
            entries.add((shard, cell.family, cell.row, data_type))
    return sorted(entries)
