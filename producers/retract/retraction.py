"""`retract`: publishes a tombstone for each annotation that matches."""

from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from dataclasses import dataclass, replace

from annostream.producers.retract import reach
from annostream.producers.retract.job import Attempt, Job, is_by_log, is_undated, matches
from annostream.producers.retract.parked import erase_parked
from annostream.producers.retract.sender import Effect, not_stored, open_tombstone_sender
from annostream.streams.model.filter import Filter, tests_of
from annostream.streams.model.tombstones import Retraction, Tombstone
from annostream.streams.support.concurrency import groups

KEPT_AT_ONCE = 200
"""Content has no bound but an annotation's, so little of it is read at once."""


@dataclass(frozen=True)
class RetractSummary:
    """What `retract` found, and how far that has taken effect in this region."""

    matched: int
    """Without the updates and derived annotations that go with them."""
    retraction: str | None
    """The id to give to `restore`. None in a dry run, or if nothing matched."""
    pending: int
    """Published, but not yet applied by a writer."""
    peers_left_out: tuple[str, ...]
    """Peers that are not cleared for some of the tombstones, or cannot take any."""
    parked: int = 0
    """Annotations that an erasure took out of this region's parked messages."""


async def retract(
    job: Job, where: Filter, reason: str, *, erase: bool, resume: bool
) -> RetractSummary:
    attempt = Attempt(job, where, reason, ("retract", erase), resume=resume)
    async with open_tombstone_sender(job) as sender:
        backlog = (await sender.inspector.depth()).messages
        searches_parked = erase and not is_by_log(where)
        # First, since the writers read that queue too once they have the tombstones.
        parked = await erase_parked(job, where) if searches_parked else 0
        async with aclosing(_tombstones(job, where, attempt.retraction, erase)) as batches:
            async for tombstones in batches:
                job.show(tombstones)
                if not job.dry_run:
                    attempt.begin()
                await sender.send(tombstones)
        await sender.flush()
        if not job.dry_run:
            attempt.end()
        await reach.tell_unsearched(job, where, sender.inspector, backlog)
        if not searches_parked:
            await reach.tell_of_parked(job)
        left_out = await reach.tell_of_peers(job, sender)
        sender.report_pending()
    matched = sender.visibilities.total()
    if erase and (matched or parked or attempt.is_resumed):
        reach.tell_of_remains(job)
    return RetractSummary(matched, attempt.id, sender.effects[Effect.PENDING], left_out, parked)


async def _tombstones(
    job: Job, where: Filter, retraction: Retraction, erase: bool
) -> AsyncGenerator[list[Tombstone], None]:
    """First for what is only kept, so that this run's own work is not found a second time."""
    if not is_by_log(where):
        async with aclosing(kept_matches(job, where, erase)) as batches:
            async for kept in batches:
                yield [own.retracted(retraction, erase=erase) for own in kept]
    elif erase:
        job.notify(
            "Not searched: the content that earlier retractions keep for `restore`. "
            "To erase that too, choose without --stored-since and --origin."
        )
    async with aclosing(matches(job, where)) as found:
        async for annotations in found:
            fresh = await job.tombstones.retracting(annotations, retraction, job.auths, erase=erase)
            yield list({own.key: own for own in fresh}.values())


async def kept_matches(
    job: Job, where: Filter, erase: bool
) -> AsyncGenerator[list[Tombstone], None]:
    """The matches that cannot be read now, but that a restore or a redrive could bring back.

    An erasure takes them all. A plain retraction takes those that only a parent keeps away.
    """
    whole_days = any("_" not in shard for shard in where.shards)
    scan = job.tombstones.scan(job.auths, () if whole_days else where.shards)
    async with aclosing(scan) as batches:
        async for listed in batches:
            near = [own for own in listed if not own.erased and where.may_pass(own.identity)]
            if erase:
                restored = [own for own in near if not own.is_retracted]
                near = [own for own in near if own.is_retracted] + await not_stored(job, restored)
            else:
                near = [own for own in near if own.inherited and own.generation % 2 == 0]
            for some in groups(near, lambda _: 1, KEPT_AT_ONCE):
                if passing := await _passing(job, where, some):
                    yield passing


async def _passing(job: Job, where: Filter, listed: Sequence[Tombstone]) -> list[Tombstone]:
    kept = await job.tombstones.with_content(listed, job.auths)
    if where.models:
        kept = await job.tombstones.with_sources(kept, job.auths)
    tests = tests_of(where)
    return [
        replace(own, inherited="")
        for own in kept
        if (annotation := own.annotation)
        and not is_undated(annotation, where)
        and all(test(annotation) for test in tests)
    ]
