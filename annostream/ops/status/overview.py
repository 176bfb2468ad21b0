"""A region at one moment: the workers' reports and the broker's depths, put together. No I/O."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from enum import StrEnum

from annostream.ops.status.gaps import Gap, Gaps
from annostream.ops.status.heartbeats import Rates, WorkerReport
from annostream.ops.status.markup import humanize_duration
from annostream.ops.status.owed import problems_of_owed
from annostream.ops.status.queues import Depths
from annostream.ops.subscriptions import SubscriptionState
from annostream.streams.settings.schema import Settings
from annostream.streams.stores.sync_times import SyncTimes

_LATE_SECONDS = 60
_NOUNS = {"writer": "writer", "link": "link", "cache": "cache node", "processor": "processor"}
_ALARM = (
    "RabbitMQ has a memory or disk alarm, so nothing can be published. Writers go on draining "
    "their queue. If the alarm stays, `rabbitmq-diagnostics alarms` says what is short."
)


class LinkState(StrEnum):
    """Whether a link is sending to a peer."""

    UP = "up"
    DOWN = "down"
    STOPPED = "stopped"
    """No link runs."""
    UNKNOWN = "unknown"


@dataclass(frozen=True)
class Peer:
    """How the sending to one peer is going, over all links."""

    name: str
    state: LinkState
    relay: bool
    waiting: int | None
    sent: float | None
    """A second."""
    lag: float | None
    gap: Gap
    can_catch_up: bool
    synced: SyncTimes | None = None
    """None if the store was not read."""


@dataclass(frozen=True)
class Overview:
    """A region at one moment. A figure is None if it is not known."""

    region: str
    at: float
    waiting: int | None
    writers: int | None
    """The readers of the queue, as the broker counts them."""
    lag: float | None
    rates: Rates
    parked: int | None
    reasons: dict[str, int]
    owed: dict[str, int] | None
    peers: list[Peer]
    workers: Sequence[WorkerReport]
    problems: list[str]
    notes: list[str]
    """What could not be seen."""
    subscriptions: Sequence[SubscriptionState] = ()

    def has(self, job: str) -> bool:
        return any(worker.job == job for worker in self.workers)


def overview(
    settings: Settings,
    at: float,
    workers: Sequence[WorkerReport],
    shared: bool,
    depths: Depths | str,
    gaps: Gaps | None = None,
) -> Overview:
    """`shared`: the reports are those of all workers. `depths` may be why there are none.

    Without `gaps`, only those that running links report are shown.
    """
    known = None if isinstance(depths, str) else depths
    peers = [_peer(settings, name, workers, shared, known, gaps) for name in settings.peers]
    lag = max((worker.lag for worker in workers if worker.job == "writer"), default=None)
    # Causes come before their effects, so that the first line is the one to act on.
    problems = [depths] if isinstance(depths, str) else [_ALARM] * depths.alarm
    for worker in workers:
        problems += problems_of_worker(worker)
    if known and not known.writers.readers:
        problems.append(_no_reader(workers, shared))
    if known:
        problems += _problems_of_queues(known)
    if lag and lag >= _LATE_SECONDS:
        problems.append(f"The writers are {humanize_duration(lag)} behind.")
    for peer in peers:
        problems += _problems_of_peer(peer)
    notes = []
    if known and known.owed is None:
        notes.append(
            "The store cannot be read, so subscriptions and owed messages are not shown. "
            "`annostream doctor` says why."
        )
    if gaps and gaps.unseen:
        notes.append(f"An outbox may have a gap that is not shown. {gaps.unseen}")
    if not shared and settings.redis.url:
        problems.append("Redis cannot be used, so the workers cannot report through it.")
    elif not shared:
        notes.append("There is no Redis, so only a worker's own page has its rates and lag.")
    return Overview(
        region=settings.region,
        at=at,
        waiting=known.writers.messages if known else None,
        writers=known.writers.readers if known else None,
        lag=lag,
        rates=total(workers),
        parked=known.parked.messages if known and known.parked else None,
        reasons=_reasons(known) if known else {},
        owed={k.value: n for k, n in known.owed.items()} if known and known.owed else None,
        peers=peers,
        workers=workers,
        problems=list(dict.fromkeys(problems)),
        notes=notes,
    )


def with_subscriptions(view: Overview, states: Sequence[SubscriptionState]) -> Overview:
    problems = [problem for state in states for problem in _problems_of_subscription(state)]
    return replace(view, subscriptions=states, problems=[*view.problems, *problems])


def total(workers: Sequence[WorkerReport]) -> Rates:
    names = Rates.model_fields
    return Rates.model_construct(
        None, **{name: sum(getattr(worker.rates, name) for worker in workers) for name in names}
    )


def problems_of_worker(worker: WorkerReport) -> list[str]:
    behind = [] if worker.in_step else ["It applies no invalidations, so reads go to the store."]
    return [f"A {_NOUNS.get(worker.job, 'worker')}: {cause}" for cause in worker.problems or behind]


def _reasons(depths: Depths) -> dict[str, int]:
    if depths.parked is None or depths.reasons is None:
        return {}
    rest = depths.parked.messages - sum(depths.reasons.values())
    # With fewer than were counted, there is no telling which have gone.
    if rest < 0:
        return {"not counted": depths.parked.messages}
    return {**depths.reasons, **({"not counted": rest} if rest else {})}


def _peer(
    settings: Settings,
    name: str,
    workers: Sequence[WorkerReport],
    shared: bool,
    depths: Depths | None,
    gaps: Gaps | None,
) -> Peer:
    reports = [worker.peers[name] for worker in workers if name in worker.peers]
    outbox = depths.outboxes.get(name) if depths else None
    if reports:
        state = LinkState.UP if any(report.up for report in reports) else LinkState.DOWN
    elif shared and not (outbox and outbox.readers):
        state = LinkState.STOPPED
    else:
        state = LinkState.UNKNOWN
    backlogs = [int(report.backlog) for report in reports] + ([outbox.messages] if outbox else [])
    reported = Gap(
        any(own.has_gap for own in reports),
        any(own.needs_sync for own in reports),
        any(own.refuses_tombstones for own in reports),
    )
    saved = gaps.by_peer[name] if gaps else reported
    # A report is up to a few seconds old, so it counts only if the store cannot be asked.
    gap = Gap(*map(max, saved, reported)) if gaps and gaps.unseen else saved
    return Peer(
        name,
        state,
        settings.peers[name].relay,
        waiting=max(backlogs, default=None),
        sent=sum(report.sent for report in reports) if reports else None,
        lag=max((report.lag for report in reports), default=None),
        gap=gap,
        can_catch_up=all(report.has_store for report in reports),
        synced=gaps.synced.get(name, SyncTimes()) if gaps and not gaps.unseen else None,
    )


def _no_reader(workers: Sequence[WorkerReport], shared: bool) -> str:
    """A writer that waits for a server may have no subscription, and another would wait too."""
    if any(worker.job == "writer" for worker in workers):
        return "A writer is running, but is not reading the queue just now."
    if not shared:
        return (
            "No writer is reading the queue. If one is running, its log says why. "
            "Otherwise start one with `annostream run writer`."
        )
    return "No writer is reading the queue. Start one with `annostream run writer`."


def _problems_of_queues(depths: Depths) -> Iterator[str]:
    if depths.parked is None:
        yield "Something is reading the parked queue, so its messages cannot be counted just now."
    elif parked := depths.parked.messages:
        are = "message is" if parked == 1 else "messages are"
        yield f"{parked:,} {are} parked. `annostream parked list` says why."
    yield from problems_of_owed(depths.owed or {}, depths.alarm)
    yield from depths.faults


def _problems_of_peer(peer: Peer) -> Iterator[str]:
    if peer.state is LinkState.STOPPED:
        yield f"No link is sending to {peer.name}. Start one with `annostream run link`."
    elif peer.lag and peer.lag >= _LATE_SECONDS:
        yield f"The link to {peer.name} is {humanize_duration(peer.lag)} behind."
    yield from map(" ".join, peer.gap.problems(peer.name))
    if not peer.can_catch_up:
        yield "A link cannot use the store, so it cannot catch up. Its log says why."


def _problems_of_subscription(state: SubscriptionState) -> Iterator[str]:
    name, drop = state.name, f"`annostream subscriptions drop {state.name}`"
    if state.lag >= _LATE_SECONDS:
        unread = "" if state.readers else f" Nothing reads it. Start its processor, or run {drop}."
        yield f"The subscription {name} is {humanize_duration(state.lag)} behind.{unread}"
    if state.has_gap:
        yield f"The queue of {name} has lost messages. Its readers get them from the store."
    if state.is_incomplete:
        yield (
            f"The subscription {name} may have lost more than the change log can give. "
            f"Run {drop}, and then start it with --from start."
        )
