"""Reads what is stored beside a conflict, and decides whether it is settled, moved or parked.

Only a conflict costs these reads. The rules are in `model/conflicts.py`.
"""

from collections import defaultdict
from collections.abc import AsyncIterator, Collection, Iterable, Sequence
from dataclasses import dataclass, field
from itertools import starmap

from msgspec.structs import replace

from annostream.streams.cells import Cell
from annostream.streams.codec.decoder import Arrival, Rejected
from annostream.streams.errors import InvalidAnnotation
from annostream.streams.model import layout
from annostream.streams.model.arrivals import Held, Reason, conflict_of
from annostream.streams.model.conflicts import Versions
from annostream.streams.model.envelope import (
    ID_TYPE,
    REGION_ID,
    REPLAY,
    UNKNOWN_ORIGIN,
    Envelope,
)
from annostream.streams.model.events import mark_of
from annostream.streams.model.identity import Identity
from annostream.streams.model.metadata import ANALYTIC, source_of, target_of
from annostream.streams.model.record import Record, prepare
from annostream.streams.proto.annotation_pb2 import Annotation
from annostream.streams.settings.schema import TableSettings
from annostream.streams.stores.protocol import Store
from annostream.streams.stores.reader import Reader

_DOCUMENTS_AT_ONCE = 100
_SETTLE = "To make this one the latest, run `annostream parked redrive --as-update`."
_BEGAN_HERE = f"{_SETTLE} To keep both, give this one other metadata, such as a run."
_FROM_PEER = f"{_SETTLE} To keep the stored one, run that in the region where this one began."


async def settled(
    store: Store,
    names: TableSettings,
    versions: Collection[tuple[Identity, bytes]],
    auths: Collection[str],
) -> set[tuple[Identity, bytes]]:
    """Those that are no difference, though their identity holds other content than their digest.

    A settlement names them, or they are stored under an id of their own.
    """
    found = set()
    asked = list(versions)
    async for at, stored in _beside(store, names, [identity for identity, _ in asked], auths):
        digest = asked[at][1]
        if stored.is_settled(digest) or stored.has_moved(digest):
            found.add(asked[at])
    return found


@dataclass
class Resolution:
    """What becomes of the arrivals whose identities hold other content."""

    settled: list[Arrival] = field(default_factory=list)
    moved: list[Arrival] = field(default_factory=list)
    """They need ids of their own. Some were made here, from what is stored."""
    parked: list[tuple[Arrival, Rejected]] = field(default_factory=list)


async def resolve(
    store: Store,
    names: TableSettings,
    conflicts: Sequence[tuple[Arrival, Held]],
    auths: Collection[str],
    region: str,
) -> Resolution:
    """If two sources took one id in two regions, neither region can give it up.

    So each region that meets both stores both under ids of their own, which follow from their
    content and are therefore the same everywhere.
    """
    result, identities = Resolution(), [arrival.record.identity for arrival, _ in conflicts]
    holders: list[tuple[Annotation, Arrival]] = []
    async for at, stored in _beside(store, names, identities, auths):
        arrival, held = conflicts[at]
        record, is_local = arrival.record, arrival.envelope.origin == region
        if stored.is_settled(record.digest):
            arrival.settled_as = stored.settlement_of(record)
            result.settled.append(arrival)
        elif not is_local and (others := _other_sources(arrival, stored)):
            result.moved.append(arrival)
            holders += ((other.annotation, arrival) for other in others)
        else:
            detail = conflict_of(record.cells, held, advice=_advice(record, is_local))
            terms = stored.terms(record)
            refusal = arrival.refuse(Reason.CONFLICT, detail)
            result.parked.append((arrival, refusal._replace(terms=terms.encode() if terms else "")))
    if holders:
        # A peer that gets the copy may never have had the holder, and so needs its source.
        await Reader(store, names).inline_sources([holder for holder, _ in holders], auths)
        result.moved += filter(None, starmap(_as_arrival, holders))
    return result


def _advice(record: Record, is_local: bool) -> str:
    if not is_local:
        return _FROM_PEER
    # A second correction has advice of its own.
    return "" if target_of(record.annotation) else _BEGAN_HERE


def _other_sources(arrival: Arrival, stored: Versions) -> list[Record]:
    own = source_of(arrival.record.annotation)
    holders = [] if arrival.has_own_id else stored.holders(arrival.record.annotation_id)
    return [holder for holder in holders if source_of(holder.annotation) != own]


def _as_arrival(stored: Annotation, rival: Arrival) -> Arrival | None:
    """Where the holder began is not stored, so only links that relay may pass its copy on."""
    if stored.metadata.get(ANALYTIC) in (source_of(stored), stored.source.analyticHash):
        # It would keep its id, and be announced for nothing.
        return None
    try:
        holder = prepare(stored, keep_ids=True)
    except InvalidAnnotation:
        return None
    tags = {REGION_ID: UNKNOWN_ORIGIN}
    if rival.envelope.id_type and holder.document_id == rival.record.document_id:
        tags[ID_TYPE] = rival.envelope.id_type
    if not rival.envelope.kind.is_journalled:
        tags[REPLAY] = "true"
    envelope = Envelope.of(rival.envelope.sender, tags)
    return replace(
        rival, record=holder, envelope=envelope, mark=mark_of(holder, envelope), is_changed=True
    )


async def _beside(
    store: Store, names: TableSettings, identities: Sequence[Identity], auths: Collection[str]
) -> AsyncIterator[tuple[int, Versions]]:
    """The position of each identity, with what both tables hold of its type on its document."""
    if not identities:
        return
    both = dict.fromkeys((names.annotations, names.bulk_annotations))
    tables = [name for name in both if name == names.annotations or await store.has_table(name)]
    positions = defaultdict(list)
    for at, identity in enumerate(identities):
        positions[identity[:-1]].append(at)
    places = list(positions)
    for start in range(0, len(places), _DOCUMENTS_AT_ONCE):
        some = places[start : start + _DOCUMENTS_AT_ONCE]
        spans = [layout.type_span(identities[positions[place][0]]) for place in some]
        found = defaultdict(list)
        for table in tables:
            for one in _sound(await store.lookup(table, spans, auths)):
                found[one.shard, one.dataType, one.uid, one.annotationType].append(one)
        for place in some:
            versions = Versions(found[place])
            for at in positions[place]:
                yield at, versions


def _sound(cells: list[Cell]) -> Iterable[Annotation]:
    return (item for item in layout.read_annotations(cells) if isinstance(item, Annotation))
