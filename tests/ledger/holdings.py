"""What a region was found to hold in the end: its tables, announcements and parked messages."""

import math
from collections import defaultdict
from contextlib import aclosing
from typing import NamedTuple

import aio_pika
from google.protobuf.message import DecodeError

from annostream.streams.amqp.journal import Journal
from annostream.streams.amqp.parked_queue import between_passes
from annostream.streams.cells import Range
from annostream.streams.errors import InvalidAnnotation
from annostream.streams.model import tombstone_layout
from annostream.streams.model.envelope import Envelope
from annostream.streams.model.events import Invalidation
from annostream.streams.model.layout import TOMBSTONE_FAMILIES, annotation_key
from annostream.streams.model.record import prepare_parts
from annostream.streams.model.visibility import satisfies
from annostream.streams.proto.annotation_pb2 import AnnotationMessage
from annostream.streams.stores.opening import open_store
from annostream.streams.stores.tombstones import heads_in, tombstones_in
from tests.ledger.book import Source, content_of, hashed, untimed
from tests.ledger.log import LogBook, key_of, tombstones_of
from tests.support.waiting import TIMEOUT_SECONDS

REASON = "annostream-reason"


class Answer(NamedTuple):
    auths: frozenset[str]
    document_id: str
    contents: list[bytes]
    applied: dict | None
    """`Holdings.invalidated` as far as the nodes had applied it; None once all had settled."""


class Holdings:
    """A `moment` orders writes and announcements, for whoever could watch them happen."""

    def __init__(self, authorizations):
        self.authorizations = frozenset(authorizations)
        """Those of the writer's account."""
        self.stored = defaultdict(int)
        """The fingerprint of the cells of each annotation id, in the writer's table."""
        self.stored_at = {}
        self.loaded = defaultdict(int)
        """The same in the bulk table."""
        self.loaded_at = {}
        self.erased = set()
        """The ids that a restore took away, whether or not they were stored again."""
        self.tombstones = {}
        """By the key of the annotation's id, and then by its digest."""
        self.kept = set()
        """The keys of the cells beside tombstones."""
        self.rewritten = []
        """Cells that were seen to replace another value."""
        self.sources = {}
        self.loaded_sources = {}
        self.indexed = set()
        self.log = LogBook()
        self.announced = {}
        """The first moment for each content."""
        self.announced_before_restore = set()
        """And not since."""
        self.inline_sources = set()
        self.paths = set()
        self.invalidated = {}
        """The last moment for each document."""
        self.parked = defaultdict(set)
        """The reasons for each content, or for each body that is no message."""
        self.cached = []
        """Answers of cache nodes that had to be fresh."""
        self.traffic = 0
        """Messages that moved or waited after all should have settled."""

    def note_annotation_cells(self, cells, *, bulk=False):
        stored = self.loaded if bulk else self.stored
        for cell in cells:
            if cell.family.startswith(TOMBSTONE_FAMILIES):
                self._note_tombstones(cell)
            else:
                key = annotation_key(cell)
                stored[key] += hash(untimed(cell) if key in self.tombstones else cell)

    def _note_tombstones(self, cell):
        """They come first in their row."""
        if not (heads := heads_in([cell])):
            self.kept.add(cell[:4])
        for identity in heads:
            own = self.tombstones.setdefault(key_of(identity), {})
            own.update((one.digest, one) for one in tombstones_in(heads, identity))

    def keeps_content(self, tombstone):
        return tombstone_layout.kept_cell(tombstone)[:4] in self.kept

    def note_source_cells(self, cells, *, bulk=False):
        sources = self.loaded_sources if bulk else self.sources
        sources.update((Source(cell.row, cell.visibility), cell.value) for cell in cells)

    def note_restore(self, gone):
        """`gone` has each id, and whether it was in the bulk table."""
        self.announced_before_restore = set(self.announced)
        for key, bulk in gone:
            self.erased.add(key)
            del (self.loaded_at if bulk else self.stored_at)[key]

    def note_index_cells(self, cells):
        for cell in cells:
            document = cell.row.decode(), *cell.qualifier.decode().split("\0")
            self.indexed.add((document, cell.visibility))

    def note_announcement(self, body, moment=math.inf):
        message = AnnotationMessage.FromString(body)
        self.paths.add(Envelope.of(message.source, message.parameters).path)
        restored = filter(None, (own.annotation for own in tombstones_of(body)))
        for annotation in (*message.annotations, *restored):
            self.announced.setdefault(content := content_of(annotation), moment)
            self.announced_before_restore.discard(content)
            self._note_inline_source(annotation)

    def note_invalidation(self, body, moment=math.inf):
        for document_id, _, *address in Invalidation.decode(body).documents:
            self.invalidated[document_id, *address] = moment

    def note_parked(self, body, headers):
        try:
            annotations = AnnotationMessage.FromString(body).annotations
        except DecodeError:
            annotations = []
        # Under an alarm, the broker parks a whole message for what the writer is not cleared for.
        if "x-death" in headers and (barred := list(filter(self._is_barred, annotations))):
            for part in (part for one in barred for part in _parts(one)):
                self.parked.setdefault(content_of(hashed(part)), set())
            return
        for name in [content_of(hashed(one)) for one in annotations] or [body]:
            self.parked[name].add(headers.get(REASON))

    def _is_barred(self, annotation):
        labels = (own.metadata.get("visibility", "") for own in (annotation, annotation.source))
        return not all(
            satisfies(label.encode(), frozenset(self.authorizations)) for label in labels
        )

    def note_answer(self, auths, document_id, annotations, applied=None):
        contents = sorted(map(content_of, annotations))
        self.cached.append(Answer(frozenset(auths), document_id, contents, applied))

    def unequal_sources(self):
        """The hashes for which both tables have copies, and not the same."""
        live, bulk = self.sources, self.loaded_sources
        shared = {source.hash for source in live} & {source.hash for source in bulk}
        return sorted(shared & {source.hash for source, _ in live.items() ^ bulk.items()})

    def circles(self):
        return sorted(path for path in self.paths if len(set(path)) < len(path))

    def _note_inline_source(self, annotation):
        if annotation.HasField("source"):
            source = annotation.source
            label = source.metadata.get("visibility", "")
            self.inline_sources.add(Source(source.analyticSourceHash.encode(), label.encode()))

    async def read_tables(self, store, names):
        for table, note in (
            (names.annotations, self.note_annotation_cells),
            (names.sources, self.note_source_cells),
            (names.documents, self.note_index_cells),
            (names.changes, self.log.note_cells),
        ):
            async with aclosing(store.scan(table, Range(), self.authorizations)) as scan:
                async for cells in scan:
                    note(cells)


async def holdings_of(settings, tap):
    """From real servers. `tap` is a queue that has had every invalidation event.

    Empties the tap and the parked queue. Sees only what the writer's account may see.
    """
    store = open_store(settings.store)
    try:
        holdings = Holdings(await store.authorizations())
        await holdings.read_tables(store, settings.tables)
    finally:
        await store.close()
    journal = Journal(settings.broker)
    async with aclosing(journal.read(0, await journal.end())) as messages:
        async for message in messages:
            if message.body:
                holdings.note_announcement(message.body)
    async with await aio_pika.connect(settings.broker.url.get_secret_value()) as connection:
        channel = await connection.channel()
        async for message in _emptied(channel, tap):
            holdings.note_invalidation(message.body)
        # Writers sweep that queue, also a minute after their last work.
        async with between_passes(settings.broker, TIMEOUT_SECONDS):
            async for message in _emptied(channel, settings.broker.parked):
                holdings.note_parked(message.body, message.headers)
    return holdings


async def _emptied(channel, name):
    queue = await channel.declare_queue(name, passive=True)
    if left := queue.declaration_result.message_count:
        async with queue.iterator(no_ack=True) as messages:
            for _ in range(left):
                yield await anext(messages)


def _parts(annotation):
    try:
        records = prepare_parts(annotation)
    except InvalidAnnotation:
        return [annotation]
    return [record.annotation for record in records] if records[1:] else [annotation]
