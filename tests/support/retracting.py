"""Retractions as a command would publish them, and a writer of tables with no broker around it."""

import time

from annostream.streams.amqp.retractions import publish_tombstones
from annostream.streams.codec.decoder import Decoder
from annostream.streams.codec.messages import encode
from annostream.streams.codec.retractions import encode_tombstones, retraction_envelope
from annostream.streams.model.envelope import Envelope
from annostream.streams.model.record import prepare
from annostream.streams.model.tombstones import Retraction, Tombstone, TombstoneEvent, derived_from
from annostream.streams.proto.annotation_pb2 import Annotation
from annostream.streams.stores.retracting_writer import RetractingWriter
from annostream.streams.stores.tombstones import Tombstones
from tests.support.annotations import METADATA, annotation, span
from tests.support.region import AUTHS

WHY = Retraction("r1", "operator", 1_760_000_000_000, "a bad run")
SENT = Envelope.of("test", {})


def hashed(own):
    return Annotation.FromString(prepare(own).data)


def made(number=1, text="river", metadata=(), **fields):
    """With its id. Another `text` gives other content under the same identity."""
    labels = METADATA | dict(metadata)
    return hashed(annotation(number, segments=[span(text=text)], metadata=labels, **fields))


def update_of(target, number=1, **metadata):
    return made(number, "amended", {"updates": target.annotationId, **metadata})


def update_before(target):
    """One that a store lists before its target."""
    updates = (update_of(target, int(target.documentId[4:]), note=str(n)) for n in range(1000))
    return next(own for own in updates if own.annotationId < target.annotationId)


def output_of(parent, number, **metadata):
    return made(number, "output", {"derivedFrom": derived_from(parent), **metadata})


def retraction_of(own, *, erase=False):
    return Tombstone.of(own).retracted(WHY, erase=erase)


def restore_of(own):
    return retraction_of(own).restored("operator", own)


def keys(annotations):
    return sorted((a.uid, a.annotationId, a.segments[0].values[0].value) for a in annotations)


async def listed(site, auths=AUTHS, **options):
    scan = Tombstones(site.store, site.settings.tables).scan(auths, **options)
    return [own async for some in scan for own in some]


async def publish(site, *tombstones):
    await publish_tombstones(site._publisher, site.settings.broker, SENT, tombstones)


def body_of(*tombstones):
    return encode_tombstones(SENT, tombstones)


class Tables:
    """What a writer does to the store."""

    def __init__(self, store, settings, clock=time.time):
        self._region = settings.region
        self._writer = RetractingWriter(store, settings, clock)

    async def add(self, *annotations, **parameters):
        decoder = Decoder(self._region, "d")
        decoder.take(encode(Envelope.of("test", parameters), annotations), False, False)
        list(decoder.prepare_pending())
        assert not decoder.refusals
        return await self._finished(await self._writer.add(decoder.arrivals))

    async def apply(self, *tombstones):
        envelope = retraction_envelope(SENT.arrived_in(self._region, federated=False))
        events = [TombstoneEvent(own, envelope) for own in tombstones]
        return await self._finished(await self._writer.apply(events))

    async def _finished(self, outcome):
        while due := outcome.superseded:
            outcome.superseded = []
            outcome.extend(await self._writer.apply(due))
        return outcome

    async def take(self, item):
        return await (self.apply(item) if isinstance(item, Tombstone) else self.add(item))
