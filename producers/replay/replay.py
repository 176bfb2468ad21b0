"""Copies an input's annotations unchanged: `replay` to the broker, and `export` to a file."""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import aclosing, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from annostream.producers.inputs.checkpoint import Checkpoint, checkpoint_path
from annostream.producers.inputs.opening import (
    InputRequest,
    foreign_grants,
    grants_of,
    limit_to,
    select,
)
from annostream.producers.inputs.protocol import Tagged, Tags
from annostream.producers.inputs.selection import ClearanceFilter, Selection
from annostream.producers.inputs.store import StoreInput
from annostream.producers.publish.sender import (
    SENDER,
    Addressed,
    RateLimits,
    Sender,
    id_type_tag,
    message_size,
    open_sender,
)
from annostream.producers.replay.sender import Erasures, ReplaySender
from annostream.producers.replay.tombstones import (
    export_tombstones,
    require_backup,
    sending_tombstones,
    tombstone_files,
)
from annostream.streams.amqp.publisher import peer_broker
from annostream.streams.codec import core
from annostream.streams.errors import AnnostreamError, Misconfigured
from annostream.streams.formats.entries import Entry
from annostream.streams.formats.tombstone_file import writing_tombstones
from annostream.streams.formats.writing import open_output, printed
from annostream.streams.model.clearance import crossing
from annostream.streams.model.envelope import REGION_ID, REPLAY, Envelope
from annostream.streams.settings.schema import Settings
from annostream.streams.stores.protocol import Store
from annostream.streams.stores.tables import own_tables
from annostream.streams.support.offload import map_batches

_TABLE_ID_SECONDS = 5


@dataclass(frozen=True)
class ReplaySummary:
    """What a replay sent and what it held back."""

    published: int
    """Or, in a dry run, that would be. Without those of the run that this one resumed."""
    invalid: int
    withheld: int
    """The region that they were for is not cleared for them."""
    resumed_after: int
    tombstones: int = 0
    """Those of the source that the store lacked. They were sent first."""


def default_tags(settings: Settings, id_type: str | None) -> Tags:
    return {REGION_ID: settings.region, **id_type_tag(id_type)}


def as_replay(tagged: Iterable[Tagged], defaults: Tags) -> Addressed:
    """`defaults` are the tags of what has none in its input."""
    return [
        (Envelope.of(SENDER, {**defaults, **tags, REPLAY: "true"}), records)
        for tags, records in tagged
    ]


async def replay(
    settings: Settings,
    store: Store,
    request: InputRequest,
    *,
    to: str | None,
    limits: RateLimits,
    per_message: int | None,
    id_type: str | None,
    dry_run: bool,
    resume: bool,
    tombstones: Path | None = None,
) -> ReplaySummary:
    """Publish the input again, to be restored exactly by this region or by the peer `to`."""
    tags, broker, notify = default_tags(settings, id_type), settings.broker, request.notify
    per_message = message_size(per_message, limits)
    request, files = tombstone_files(request, tombstones)
    if to is not None:
        if files:
            raise Misconfigured(
                f"Tombstones are replayed only in their own region. Use `annostream sync {to} "
                "--all` to send them to the peer."
            )
        broker = peer_broker(settings, to)
        per_message = min(per_message, settings.peers[to].per_message)
    async with (
        select(settings, store, request) as selection,
        sending_tombstones(settings, store, request.auths, dry_run=dry_run) as carrier,
    ):
        limit = crossing(
            here=settings.region,
            to=to,
            ours=grants_of(settings),
            theirs=foreign_grants(request, selection.input),
            blind_writes=settings.writer.blind_writes,
        )
        auths = limit.granted
        if limit.within_account:
            auths = limit.within(await store.authorizations())
        clearance, checkpoint = limit_to(selection.input, auths), None
        if dry_run:
            limits = RateLimits()
            await selection.input.open(None)
        else:
            destination = to or await _table_ids(settings, store)
            run = ("replay", selection.name, tags, auths and sorted(auths), destination)
            checkpoint = Checkpoint(checkpoint_path(broker, run), notify)
            await checkpoint.open(selection, resume=resume)
        if to is None:
            await carrier.send_files(files)
            await carrier.send_journal(selection.input)
            await carrier.until_applied(notify)
        make = partial(ReplaySender, Erasures(store, settings, to) if to else carrier.erasures)
        sending = open_sender(broker, per_message, limits, notify, request.on_refusal, make)
        async with sending as sender:
            summary = await _send_all(selection, clearance, tags, sender, checkpoint)
    for notice in clearance.notices("Withheld", to or settings.region):
        notify(notice)
    return replace(summary, tombstones=carrier.lacking)


async def _table_ids(settings: Settings, store: Store) -> list[str | None]:
    """What was confirmed for tables that have since been dropped must be sent again."""
    # A replay needs only the broker, so it goes on without an answer.
    with suppress(AnnostreamError, TimeoutError):
        async with asyncio.timeout(_TABLE_ID_SECONDS):
            return [await store.table_id(table) for table in own_tables(settings.tables)]
    return []


async def _send_all(
    selection: Selection,
    clearance: ClearanceFilter,
    defaults: Tags,
    sender: Sender,
    checkpoint: Checkpoint | None,
) -> ReplaySummary:
    """Without a checkpoint it is a dry run, and nothing is sent."""
    published = 0
    async with sender, aclosing(selection.batches(sender.step)) as batches:
        async for parts, position, _ in batches:
            tagged = [(tags, await selection.restorable(own, clearance)) for tags, own in parts]
            published += sum(len(records) for _, records in tagged)
            if checkpoint:
                addressed = as_replay(await selection.input.add_tags(tagged), defaults)
                save = partial(sender.save, checkpoint, position, selection.refusals)
                await sender.send(addressed, save)
    if checkpoint:
        checkpoint.remove()
    withheld = sum(clearance.withheld.values())
    earlier = checkpoint.earlier if checkpoint else 0
    return ReplaySummary(
        published - sender.refused, selection.invalid + sender.refused, withheld, earlier
    )


async def export(
    settings: Settings,
    store: Store,
    request: InputRequest,
    output: Path | None,
    tombstones: Path | None = None,
) -> int:
    """Write the input to a file, or without one to stdout. Returns a count of annotations."""
    if tombstones is None:
        return await _export(settings, store, request, output)
    require_backup(request)
    if output and output.resolve() == tombstones.resolve():
        raise Misconfigured("Annotations and tombstones need a file each. Give two names.")
    with writing_tombstones(tombstones) as write:
        count = await _export(settings, store, request, output)
        # Afterwards, so that what is retracted during the export has its tombstone.
        written = await export_tombstones(settings, store, request.auths, write)
    request.notify(f"Tombstones written to {tombstones}: {written:,}.")
    return count


async def _export(
    settings: Settings, store: Store, request: InputRequest, output: Path | None
) -> int:
    count = 0
    async with select(settings, store, request) as selection:
        await selection.input.open(None)
        with open_output(output) as file:
            if file.write_marked and isinstance(selection.input, StoreInput):
                selection.input.marks_superseded = True
            async with aclosing(selection.entries()) as batches:
                if file.write_lines:
                    return await _print(batches, file.write_lines)
                async for batch in batches:
                    count += len(batch)
                    for entry in batch:
                        if file.write_marked:
                            file.write_marked(entry.annotation, entry.superseded)
                        else:
                            file.write(entry.annotation)
    return count


async def _print(batches: AsyncIterator[list[Entry]], write: Callable[[bytes], object]) -> int:
    count = 0
    serialized = ((None, [e.annotation.SerializeToString() for e in own]) async for own in batches)
    # The core prints a line in less time than another process would take to send it back.
    here = ((None, printed(own)) async for _, own in serialized)
    async with aclosing(
        here if core.compiled else map_batches(printed, serialized)
    ) as printed_batches:
        async for _, lines in printed_batches:
            count += len(lines)
            write(b"".join(lines))
    return count
