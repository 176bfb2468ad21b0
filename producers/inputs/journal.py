"""The journal as an input, up to where it ended when it was opened."""

from collections.abc import AsyncGenerator, Awaitable, Callable, Sequence
from contextlib import aclosing
from hashlib import blake2b
from itertools import compress

from annostream.producers.inputs.protocol import Gap, InputBatch, Position, Tagged, Tags
from annostream.producers.inputs.retracted import JournalTombstones
from annostream.producers.reporting import Notify
from annostream.streams.amqp.journal import Journal, JournalMessage
from annostream.streams.codec.messages import MAX_PACKED_BYTES, decode_message, taken_apart
from annostream.streams.errors import BadInput
from annostream.streams.formats.entries import Entry, Refusal, locate
from annostream.streams.model.envelope import ID_TYPE, REGION_ID
from annostream.streams.model.filter import Filter, printed
from annostream.streams.proto.annotation_pb2 import Annotation
from annostream.streams.settings.schema import Settings
from annostream.streams.stores.protocol import Store

_OTHER_INPUTS = "Take what is older from an export, or from a peer's store."
_WINDOW = "To ask only for what it still holds, pass a later time as --stored-since."
_Parts = list[tuple[Tags, list[Entry | Refusal]]]


class JournalInput:
    """Reads the journal by offset, and reports as a `Gap` what retention has dropped.

    It leaves out what is retracted, and gives that to `on_retracted`.
    """

    name = "journal"

    def __init__(self, store: Store, settings: Settings, where: Filter, notify: Notify) -> None:
        self._journal = Journal(settings.broker)
        self.tombstones = JournalTombstones(self._journal, store, settings)
        self.on_retracted: Callable[[Sequence[Annotation]], Awaitable[None]] | None = None
        self._where = where
        self._notify = notify
        self._start = self._end = 0
        self._gaps: list[Gap] = []

    async def open(self, position: Position | None) -> bool:
        self._end = await self._journal.end()
        is_resumed = await self._find_start(position)
        await self.tombstones.collect(self._start, self._end)
        return is_resumed

    async def _find_start(self, position: Position | None) -> bool:
        match position:
            case {"offset": int(offset)} if 0 <= offset < self._end:
                # A journal that was made again has other messages at the same offsets.
                if _position(await self._journal.at(offset)) == position:
                    self._start = offset + 1
                    await self._check_reach(resumed=True)
                    return True
        await self._check_reach(resumed=False)
        return False

    async def batches(self, count: int) -> AsyncGenerator[InputBatch, None]:
        parts: _Parts = [({}, [*self._gaps])]
        held, size, expected, last = 0, 0, self._start, None
        async with aclosing(self._journal.read(self._start, self._end)) as messages:
            async for message in messages:
                if message.offset > expected:
                    parts.append(({}, await self._lost_from(expected)))
                expected = message.offset + 1
                if message.offset >= self._end or not message.body:
                    continue
                tags, items = self._unpack(message)
                if parts and parts[-1][0] == tags:
                    parts[-1][1].extend(items)
                else:
                    parts.append((tags, items))
                held, size, last = held + len(items), size + len(message.body), message
                if held >= count or size >= MAX_PACKED_BYTES:
                    share = (expected - self._start) / (self._end - self._start)
                    yield InputBatch(await self._standing(parts), _position(last), share)
                    parts, held, size = [], 0, 0
        yield InputBatch(await self._standing(parts), _position(last) if last else None, 1)

    async def add_tags(self, tagged: Sequence[Tagged]) -> Sequence[Tagged]:
        return tagged

    async def _standing(self, parts: _Parts) -> _Parts:
        entries = [item for _, items in parts for item in items if isinstance(item, Entry)]
        found = await self.tombstones.retracted([entry.annotation for entry in entries])
        if not (gone := {id(entry): entry.annotation for entry in compress(entries, found)}):
            return parts
        if self.on_retracted:
            await self.on_retracted(list(gone.values()))
        return [(tags, [item for item in items if id(item) not in gone]) for tags, items in parts]

    async def _check_reach(self, *, resumed: bool) -> None:
        oldest, since = await self._journal.at(0), self._where.stored_since
        if not resumed:
            self._start = await self._journal.offset_at(since) if since else oldest.offset
        begins = oldest.stored_at
        when = f"at {printed(begins)}" if begins else f"at offset {oldest.offset}"
        if since is None:
            if oldest.offset and not resumed:
                cause = f"it has dropped its oldest, and begins {when}. {_OTHER_INPUTS}"
                self._gaps.append(Gap("journal", f"{cause} {_WINDOW}"))
        # What was stored in the oldest message's own second may be gone too.
        elif not resumed and self._start <= oldest.offset:
            if oldest.offset:
                cause = f"it no longer reaches back to {printed(since)}, but begins {when}."
                self._gaps.append(Gap("journal", f"{cause} {_OTHER_INPUTS}"))
            elif begins and begins > since:
                self._notify(f"The journal begins {when}, and has dropped nothing.")

    async def _lost_from(self, offset: int) -> list[Entry | Refusal]:
        # The broker also spends offsets on records of its own.
        if (await self._journal.at(0)).offset <= offset:
            return []
        cause = f"it dropped messages before they could be read. {_OTHER_INPUTS}"
        return [Gap(f"journal: offset {offset}", cause)]

    def _unpack(self, message: JournalMessage) -> tuple[Tags, list[Entry | Refusal]]:
        place = f"journal: offset {message.offset}"
        try:
            decoded = decode_message(message.body)
        except BadInput as error:
            return {}, [Refusal(place, str(error))]
        given = decoded.parameters
        tags = {name: given[name].strip() for name in (REGION_ID, ID_TYPE) if name in given}
        if self._where.origins and tags.get(REGION_ID) not in self._where.origins:
            return {}, []
        each = zip(decoded.annotations[:], taken_apart(message.body)[1], strict=True)
        return tags, [
            Entry(annotation, locate(place, number, annotation.documentId), data=data)
            for number, (annotation, data) in enumerate(each, 1)
        ]


def _position(message: JournalMessage) -> Position:
    content = f"{message.message_id} {message.stored_at} ".encode() + message.body
    return {"offset": message.offset, "message": blake2b(content, digest_size=16).hexdigest()}
