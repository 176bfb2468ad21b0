"""Stores the copies of dependents whose parents were reclassified.

`replacements` finds which are due. Their originals are erased later, once the copies are announced.
"""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace

from annostream.streams.codec.decoder import Arrival
from annostream.streams.codec.messages import joined
from annostream.streams.errors import InvalidAnnotation
from annostream.streams.model.copies import copies_of, replacement_by
from annostream.streams.model.envelope import ID_TYPE, Envelope
from annostream.streams.model.events import mark_of
from annostream.streams.model.identity import Identity
from annostream.streams.model.tombstones import Retraction, TombstoneEvent
from annostream.streams.settings.schema import TableSettings
from annostream.streams.stores.replacements import Due, Replacements, still_retracted
from annostream.streams.stores.writer import Outcome

Keys = frozenset[tuple[Identity, bytes]]
Settle = Callable[[list[Arrival], list[TombstoneEvent], Keys], Awaitable[Outcome]]


class Copier:
    """Makes the copies, and has `settle` store them as it does any arrival or tombstone."""

    def __init__(
        self, replacements: Replacements, names: TableSettings, local: Envelope, settle: Settle
    ) -> None:
        self._replacements = replacements
        self._family = names.source_family.encode()
        self._local = local
        self._settle = settle

    async def copy(
        self,
        events: Sequence[TombstoneEvent],
        auths: frozenset[str],
        outcome: Outcome,
        copying: Keys,
    ) -> set[tuple[Identity, bytes]]:
        """Returns the ones that it copied. It adds to `outcome`."""
        causes = {
            event.tombstone.key: event for event in events if event.tombstone.key not in copying
        }
        left = await self._replacements.due((e.tombstone for e in causes.values()), auths)
        copied = set()
        # Two that differed only in visibility and content would have one identity.
        for apart in (False, True):
            if not left:
                break
            made = [(due, self._copies(due, causes[due.tombstone.key], apart)) for due in left]
            live = [a for due, own in made if due.tombstone.generation % 2 == 0 for a in own]
            await self._replacements.index(
                [a for due, own in made if due.tombstone.generation % 2 for a in own], auths
            )
            kept = [
                TombstoneEvent(still_retracted(due.tombstone, a.record.annotation), a.envelope)
                for due, own in made
                for a in (own if due.tombstone.generation % 2 else ())
            ]
            step = await self._settle(live, kept, copying | {due.tombstone.key for due in left})
            failed = {id(refusal.body) for refusal in step.refusals}
            # One that cannot be copied stays as it is, out of sight and with its content.
            ours = {id(arrival.body) for arrival in live}
            step.refusals = [refusal for refusal in step.refusals if id(refusal.body) not in ours]
            outcome.extend(step)
            left = []
            for due, own in made:
                if not own or step.unapplied or any(id(a.body) in failed for a in own):
                    left.append(due)
                    continue
                copied.add(due.tombstone.key)
                erasure = due.tombstone.replaced_by(replacement_by([own[0].record]))
                erasure = replace(erasure, retraction=Retraction(due.retraction))
                cause = causes[due.tombstone.key]
                outcome.superseded.append(cause._replace(tombstone=erasure))
        return copied

    def _copies(self, due: Due, cause: TombstoneEvent, apart: bool) -> list[Arrival]:
        """None if they would be invalid. They begin here, since no peer may have made them."""
        try:
            records = copies_of(
                due.annotation, due.parents, due.retraction, apart=apart, source_family=self._family
            )
        except InvalidAnnotation:
            return []
        # One that came late is not in the document index.
        id_types = [own or cause.envelope.id_type for own in due.id_types]
        envelopes = [self._local.with_parameters({ID_TYPE: t} if t else {}) for t in id_types]
        return [
            Arrival(own, sent, mark_of(own, sent), joined(sent, [own]), 0, has_own_id=True)
            for sent in envelopes
            for own in records
        ]
