"""Decides on updates whose target is retracted, and on what depends on those.

Such an update counts as retracted, unless the input also has a missing correction that takes the
target's id. That can be anywhere in the input, so they are kept until its end.
"""

from collections.abc import AsyncIterator, Sequence
from operator import attrgetter
from typing import NamedTuple

from annostream.producers.inputs.protocol import Tags
from annostream.producers.verify.comparison import Presence
from annostream.streams.model.dependencies import in_layers, parent_ids
from annostream.streams.model.record import Record
from annostream.streams.model.tombstones import Parent, as_target, parents_of
from annostream.streams.settings.schema import TableSettings
from annostream.streams.stores.dependents import Dependents
from annostream.streams.stores.protocol import Store
from annostream.streams.stores.tombstones import HeadFinder
from annostream.streams.support.concurrency import groups

_AT_ONCE = 1000
_RECORD = attrgetter("record")


class Compared(NamedTuple):
    tags: Tags
    record: Record
    finding: Presence


class UndecidedUpdates:
    """Takes those out of the findings, and gives them back at the end."""

    def __init__(self, store: Store, names: TableSettings, auths: frozenset[str]) -> None:
        self._heads = HeadFinder(store, names.annotations)
        self._dependents = Dependents(store, names)
        self._auths = auths
        self._kept: list[Compared] = []
        self._kept_ids: set[Parent] = set()
        self._repairable_ids: set[Parent] = set()

    async def take(self, batch: Sequence[Compared]) -> list[Compared]:
        """Returns the rest."""
        lacking = [c for c in batch if c.finding in (Presence.MISSING, Presence.TARGET_RETRACTED)]
        taken = set()
        for layer in in_layers([own for own in lacking if own.record.has_links], _RECORD):
            for own in layer:
                is_below = not self._kept_ids.isdisjoint(parent_ids(own.record))
                if is_below or own.finding is Presence.TARGET_RETRACTED:
                    self._kept.append(own)
                    self._kept_ids.add(as_target(own.record.identity))
                    taken.add(id(own))
        missing = {own.record.identity for own in lacking if id(own) not in taken}
        self._repairable_ids.update(map(as_target, await self._heads.of(missing, self._auths)))
        return [own for own in batch if id(own) not in taken]

    async def decide(self) -> AsyncIterator[list[Compared]]:
        """Each as missing or retracted, and behind its parents."""
        for layer in in_layers(self._kept, _RECORD):
            for some in groups(layer, lambda _: 1, _AT_ONCE):
                parents = {parent for own in some for parent in parents_of(own.record.annotation)}
                gone = set(await self._dependents.retracted(parents, self._auths))
                yield [self._decided(own, gone) for own in some]

    def _decided(self, own: Compared, gone: set[Parent]) -> Compared:
        absent = gone & parents_of(own.record.annotation) | self._kept_ids & parent_ids(own.record)
        if not absent <= self._repairable_ids:
            return own._replace(finding=Presence.RETRACTED)
        self._repairable_ids.add(as_target(own.record.identity))
        return own._replace(finding=Presence.MISSING)
