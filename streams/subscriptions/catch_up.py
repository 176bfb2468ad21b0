"""Keeps a subscription's position, finds what its queue has lost, and fills that gap.

The writers' heads in the change log say which numbers exist, and the position says which are done.
A number that is not done is lost if the queue has delivered a later one or is empty, and no other
process holds it. A wrong guess only sends a duplicate. A number becomes done in three ways alone:
its message was acknowledged, it is of no interest, or the complete log does not show it.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable, Iterable, Sequence
from contextlib import aclosing, suppress
from typing import NamedTuple, Protocol

from annostream.streams.amqp.inspector import QueueInspector
from annostream.streams.errors import AnnostreamError, Misconfigured, MissingOnBroker, Unavailable
from annostream.streams.model.changes import Head, Stamp
from annostream.streams.settings.schema import TableSettings
from annostream.streams.stores import tables
from annostream.streams.stores.change_log import LATE_MS, OVERLAP_MS, ChangeLog
from annostream.streams.stores.protocol import Store
from annostream.streams.subscriptions.gaps import GapReader, Interest, Missed
from annostream.streams.subscriptions.members import Members
from annostream.streams.subscriptions.position import Pending, Position, Progress
from annostream.streams.subscriptions.records import Activity, Records, merged
from annostream.streams.support.concurrency import gather_or_cancel
from annostream.streams.telemetry.logs import log

_LAST_SAVE_SECONDS = 5
# A released writer's messages that come this close to an overflow were probably dropped too.
_UNSTAMPED_SECONDS = 60
_LONGEST_RETRY_SECONDS = 300


class Timing(NamedTuple):
    """How long a subscription waits, in seconds."""

    look: float = 1
    """Between two looks at the queue, the log and the saved position."""
    grace: float = 2.5
    """For a number that seems lost, since it may be on its way or in another process's hands."""
    lease: float = 5
    """Until a process that has stopped saving counts as dead."""


class Source(NamedTuple):
    """Where a subscription's messages come from."""

    name: str
    """Of its queue, and so of the subscription."""
    overflow: str
    """The queue that keeps the last message that it dropped."""
    inspector: QueueInspector
    """For this subscription alone."""
    store: Store
    names: TableSettings


class Taker(Protocol):
    """The side of a subscription that hands out messages."""

    @property
    def is_open(self) -> bool:
        """Whether the subscriber takes messages now."""

    @property
    def holds_since(self) -> int | None:
        """The earliest time in the stamps that it may have from the queue, unacknowledged."""

    async def offer(self, missed: Sequence[Missed]) -> None:
        """Hand these out. Raises `Interrupted` if the subscriber has returned what it held."""

    async def until_offers_settled(self) -> bool:
        """Whether all that was offered since the last call has been finished or refused."""


class Interrupted(Exception):
    """The subscriber stopped taking messages while a gap was being filled."""


class CatchUp:
    """One process's share in keeping a subscription complete."""

    def __init__(
        self,
        source: Source,
        interest: Interest,
        timing: Timing,
        clock: Callable[[], float] = time.time,
    ) -> None:
        self.name = source.name
        self.store = source.store
        self.position = Position()
        self.on_overflow: Callable[[], None] = lambda: None
        self.wait_for_room: Callable[[], Awaitable[None]] = lambda: asyncio.sleep(0)
        """Awaited before each batch of a gap, so that the subscriber can set its pace."""
        self._source = source
        self._timing = timing
        self._clock = clock
        self._log = ChangeLog(source.store, source.names.changes)
        self._gaps = GapReader(source.store, source.names, interest)
        self._records = Records(source.store, source.names.changes, source.name)
        self._members = Members(self._records.member, timing.lease)
        self._errors: dict[str, AnnostreamError] = {}
        self._saved_activity = Activity()
        self._is_level = False
        self._delivered_at = 0
        self._unstamped_at: float | None = None
        self._has_unsaved_overflow = False
        self._suspects: tuple[float, dict[str, int]] | None = None
        self._searched: dict[Pending, float] = {}
        self._due: tuple[int, dict[str, int]] = (0, {})
        """A gap's `gap_found_at`, and how far each writer had numbered soon after it."""
        self._filling: list[Pending] = []
        self._has_work = asyncio.Event()
        self._refused = Position()
        self._has_only_refusals = False
        self._retry_at, self._retry_pause = 0.0, timing.grace

    @property
    def error(self) -> AnnostreamError | None:
        """Why the store cannot be used. The queue is read all the same."""
        return next(iter(self._errors.values()), None)

    @property
    def is_level(self) -> bool:
        """Whether the last look found all that is logged done, and nothing has come since."""
        return self._is_level and not self.position.has_gap

    @property
    def is_idle(self) -> bool:
        """Whether it is level, apart from what the subscriber has refused."""
        return self.is_level or self._has_only_refusals

    def note_refusal(self, stamp: Stamp) -> None:
        """What is refused is offered again, with ever longer pauses."""
        position = self.position
        if not position.has_gap:
            position.open_gap(self._now())
            position.only_refused_at = position.gap_found_at
        position.refused_at = position.gap_found_at
        self._refused.finish(stamp)

    def acknowledge(self, stamp: Stamp | None, *, is_finished: bool = True) -> None:
        """Record a message that has left the queue."""
        self._is_level = self._has_only_refusals = False
        if stamp is None:
            self._unstamped_at = _monotonic()
            if self.position.overflowed_at > self.position.gap_filled_at:
                self._note_unlogged()
            return
        if not stamp.count:
            return
        self._delivered_at = stamp.time
        self.position.pass_by(stamp)
        if is_finished:
            self.position.finish(stamp)

    async def run(self, taker: Taker) -> None:
        await gather_or_cancel(self._keep_looking(taker), self._keep_filling(taker))

    async def close(self) -> None:
        """Save the position a last time. Without that, the next run would repeat a little."""
        if not self.error:
            with suppress(Unavailable, Misconfigured, TimeoutError):
                async with asyncio.timeout(_LAST_SAVE_SECONDS):
                    await self._records.save(self.position, Activity(), self._now())

    async def _keep_looking(self, taker: Taker) -> None:
        while True:
            await self._attempt("look", self._look(taker))
            await asyncio.sleep(self._timing.lease if self.error else self._timing.look)

    async def _keep_filling(self, taker: Taker) -> None:
        while True:
            await self._has_work.wait()
            with suppress(Interrupted):
                await self._attempt("fill", self._fill(taker, self._filling))
            self._has_work.clear()
            self._filling = []

    async def _attempt(self, step: str, work: Awaitable[None]) -> None:
        try:
            await work
        except (Unavailable, Misconfigured) as error:
            if str(error) not in map(str, self._errors.values()):
                log.warning("subscription.store_lost", subscription=self.name, cause=str(error))
            self._errors[step], self._is_level = error, False
        else:
            if self._errors.pop(step, None) and not self._errors:
                log.info("subscription.store_back", subscription=self.name)

    async def _look(self, taker: Taker) -> None:
        position, source = self.position, self._source
        self._has_unsaved_overflow |= bool(await self._depth(source.overflow))
        try:
            await tables.require_log(source.store, source.names)
            records = await self._records.read()
            position.merge(saved := merged(records))
            if saved.inherited_at and not saved.writers:
                self._unstamped_at = _monotonic()
        finally:
            # Also without the store, since then the overflow is all that anyone can know.
            if self._has_unsaved_overflow:
                self._note_overflow()
        self._members.observe(records, self._now(), _monotonic())
        heads = await self._log.heads(position.floor)
        self._judge(taker, heads, await self._depth(source.name))
        for each in (position, saved):
            each.advance(heads, self._now())
        activity = Activity(taker.holds_since, bool(self._filling))
        if position != saved or activity != Activity() or self._saved_activity != Activity():
            await self._records.save(position, activity, self._now(), records)
            self._saved_activity = activity
        if self._has_unsaved_overflow:
            self._has_unsaved_overflow = False
            with suppress(Unavailable, MissingOnBroker):
                await source.inspector.purge(source.overflow)

    async def _depth(self, queue: str) -> int | None:
        """None if the broker cannot say, which the subscription's consumer reports."""
        try:
            return (await self._source.inspector.depth(queue)).messages
        except (Unavailable, Misconfigured):
            return None

    def _judge(self, taker: Taker, heads: list[Head], depth: int | None) -> None:
        """Start to fill what is lost, or close a gap that has been filled."""
        position, now = self.position, _monotonic()
        if self._due[0] != position.gap_found_at:
            self._due = position.gap_found_at, {head.writer: head.end for head in heads}
        every = position.pending(heads)
        self._searched = {own: self._searched[own] for own in every if own in self._searched}
        pending = [own for own in every if own not in self._searched]
        late = [own for own, at in self._searched.items() if now - at > LATE_MS / 1000]
        is_drained = depth == 0 and taker.holds_since is None
        held = (time for time in (taker.holds_since, self._members.holds_since) if time is not None)
        held_since = min(held, default=None)
        lost = [part for own in pending if (part := self._lost_part(own, is_drained, held_since))]
        fresh = [own for own in lost if not self._was_refused(own)]
        if not self._filling and not self._members.is_another_filling:
            if confirmed := self._after_grace(fresh, now) or late or self._retried(lost, now):
                if taker.is_open or not position.has_gap:
                    self._filling = confirmed
                    self._has_work.set()
            else:
                self._errors.pop("fill", None)
        if position.has_gap and not (lost or self._filling or self._has_unsaved_overflow):
            self._close_gap_if_filled(pending, is_drained)
        if position.has_refusals and lost and not (fresh or self._has_unsaved_overflow):
            position.only_refused_at = position.gap_found_at
        self._is_level = is_drained and not pending and not self._filling
        self._has_only_refusals = (
            is_drained and position.has_refusals and bool(lost) and not (fresh or self._filling)
        )

    def _was_refused(self, pending: Pending) -> bool:
        return pending.writer in self._refused.writers and not self._unrefused(pending)

    def _unrefused(self, pending: Pending) -> list[range]:
        """The numbers that are neither done nor refused."""
        refused = self._refused.writers.get(pending.writer) or Progress()
        missing = self.position.of(pending.writer).missing(0, pending.end)
        return [own for some in missing for own in refused.missing(some.start, some.stop)]

    def _owes_refused(self, writer: str) -> bool:
        refused, done = self._refused.writers.get(writer) or Progress(), self.position.of(writer)
        return any(next(done.missing(start, end), None) for start, end, _ in refused.done)

    def _retried(self, lost: list[Pending], now: float) -> list[Pending]:
        """Those that were refused, once it is time to offer them again."""
        refused = [own for own in lost if self._was_refused(own)]
        if not self.position.has_refusals:
            self._refused, self._retry_pause = Position(), self._timing.grace
            self._retry_at = now + self._retry_pause
        if not refused or now < self._retry_at:
            return []
        self._retry_pause = min(2 * self._retry_pause, _LONGEST_RETRY_SECONDS)
        self._retry_at = now + self._retry_pause
        return refused

    def _lost_part(
        self, pending: Pending, is_drained: bool, held_since: int | None
    ) -> Pending | None:
        writer = pending.writer
        if pending.was_passed:
            if held_since is None:
                return pending
            end = min(pending.end, self.position.of(writer).end_before(held_since))
            return pending._replace(end=end) if self._lacks(writer, end) else None
        if is_drained and held_since is None:
            return pending
        # A queue that is never empty would otherwise hide a dead writer's last messages.
        reached = min(self._delivered_at, held_since or self._delivered_at)
        return pending if pending.last_time < reached - OVERLAP_MS else None

    def _after_grace(self, lost: list[Pending], now: float) -> list[Pending]:
        """Those that have seemed lost for long enough, as far as they did then."""
        if self.position.has_gap and self._members.is_alone:
            sure = [own for own in lost if own.end <= self._due[1].get(own.writer, 0)]
            if sure and self.position.overflowed_at > self.position.gap_filled_at:
                return sure
        since, ends = self._suspects or (now, {})
        still = [own._replace(end=min(own.end, ends.get(own.writer, 0))) for own in lost]
        if not (still := [own for own in still if self._lacks(own.writer, own.end)]):
            self._suspects = now, {own.writer: own.end for own in sorted(lost)}
        elif now - since >= self._timing.grace:
            self._suspects = None
            return still
        return []

    def _lacks(self, writer: str, end: int) -> bool:
        return self.position.of(writer).lacks_any_below(end)

    def _close_gap_if_filled(self, pending: Iterable[Pending], is_drained: bool) -> None:
        found_at, ends = self._due
        # Only the messages that were left in the queue show whether unstamped ones were dropped.
        if not is_drained and not self._delivered_at:
            return
        if any(map(self._owes_refused, self._refused.writers)):
            return
        if not any(
            self._lacks(own.writer, min(own.end, ends.get(own.writer, 0)))
            or (own.was_passed and self.position.has_refusals)
            for own in pending
        ):
            self.position.gap_filled_at = found_at
            log.info("subscription.gap_filled", subscription=self.name)

    async def _fill(self, taker: Taker, lost: list[Pending]) -> None:
        position, began = self.position, _monotonic()
        await taker.until_offers_settled()
        async with aclosing(self._gaps.read(lost, position)) as batches:
            async for batch in batches:
                for stamp, body in batch:
                    if body is None:
                        position.finish(stamp)
                if wanted := [missed for missed in batch if missed.body is not None]:
                    self._open_gap()
                    if not all(self._is_refused(stamp) for stamp, _ in wanted):
                        self._note_loss()
                    await self.wait_for_room()
                    if self._members.must_yield:
                        raise Interrupted
                    await taker.offer(wanted)
        if not await taker.until_offers_settled():
            return
        for own in lost:
            if self._unrefused(own):
                is_sure = own.was_passed or position.has_gap
                if is_sure and await self._gaps.may_miss_some(max(own.since, position.created_at)):
                    self._open_gap()
                    self._note_unlogged()
                self._pass_over_the_unseen(own, began)

    def _pass_over_the_unseen(self, own: Pending, searched_at: float) -> None:
        """What is left has entries that the account cannot see, or has none yet."""
        progress = self.position.of(own.writer)
        if not own.was_passed:
            if searched_at - self._searched.setdefault(own, searched_at) <= LATE_MS / 1000:
                return
            if not self._owes_refused(own.writer):
                progress.examined = own.last_time
                return
        for some in self._unrefused(own):
            # The time is that of the start, since a cut range's `last_time` lies beyond its end.
            progress.add(some.start, some.stop, own.since)

    def _note_overflow(self) -> None:
        position = self.position
        if position.overflowed_at <= position.gap_filled_at:
            self.on_overflow()
        self._open_gap()
        position.open_gap(self._now())
        position.overflowed_at = position.gap_found_at
        self._searched.clear()
        if self._unstamped_at and _monotonic() - self._unstamped_at < _UNSTAMPED_SECONDS:
            self._note_unlogged()

    def _open_gap(self) -> None:
        if not self.position.has_gap:
            self.position.open_gap(self._now())
            log.warning("subscription.gap_found", subscription=self.name)

    def _is_refused(self, stamp: Stamp) -> bool:
        return not next(self._refused.of(stamp.writer).missing(stamp.first, stamp.numbers.stop), 0)

    def _note_loss(self) -> None:
        if not self.position.has_losses:
            self.position.open_gap(self._now())

    def _note_unlogged(self) -> None:
        if not self.position.lacks_unlogged:
            log.error("subscription.gap_unlogged", subscription=self.name)
        self.position.unlogged_at = self.position.gap_found_at

    def _now(self) -> int:
        return int(self._clock() * 1000)


def _monotonic() -> float:
    return asyncio.get_running_loop().time()
