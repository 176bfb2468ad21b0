"""Orders a batch so that what updates an annotation, or was derived from it, comes after it."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from graphlib import CycleError, TopologicalSorter
from typing import TypeVar

from annostream.streams.model.record import Record
from annostream.streams.model.tombstones import Parent, as_target, parents_of

T = TypeVar("T")


def parent_ids(record: Record) -> set[Parent]:
    """Without their digests."""
    return {Parent(*parent[:2]) for parent in parents_of(record.annotation)}


def in_layers(items: Sequence[T], record_of: Callable[[T], Record]) -> list[list[T]]:
    """Each is in a later layer than its parents. Those on or behind a cycle share the last."""
    ids = [as_target(record_of(item).identity) for item in items]
    graph: dict[Parent, set[Parent]] = {own: set() for own in ids}
    for own, item in zip(ids, items, strict=True):
        graph[own].update(filter(graph.__contains__, parent_ids(record_of(item))))
    sorter, depths, depth = TopologicalSorter(graph), dict[Parent, int](), 0
    with suppress(CycleError):
        sorter.prepare()
    while ready := sorter.get_ready():
        depths.update(dict.fromkeys(ready, depth))
        sorter.done(*ready)
        depth += 1
    layers = defaultdict(list)
    for own, item in zip(ids, items, strict=True):
        layers[depths.get(own, depth)].append(item)
    return [layers[at] for at in sorted(layers)]
