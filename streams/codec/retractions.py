"""Tombstones as bytes: in a message, and in the store (`proto/tombstone.proto`).

To DataWave and to earlier releases, such a message is an AnnotationMessage without annotations.
"""

from collections.abc import Iterable, Iterator, Sequence

from google.protobuf.message import DecodeError

from annostream.streams.codec.messages import MAX_PACKED_BYTES
from annostream.streams.codec.wire import decode_annotation
from annostream.streams.errors import BadInput
from annostream.streams.model import visibility
from annostream.streams.model.envelope import LOCAL_RETRACTION, RETRACTION, Envelope
from annostream.streams.model.identity import Identity
from annostream.streams.model.limits import MAX_KEY_BYTES, MAX_MESSAGE_BYTES
from annostream.streams.model.tombstones import (
    MAX_NOTE_CHARACTERS,
    Parent,
    Replacement,
    Retraction,
    Tombstone,
    address_of,
)
from annostream.streams.model.validation import check_key_parts
from annostream.streams.proto import tombstone_pb2 as wire
from annostream.streams.support.concurrency import groups
from annostream.streams.support.text import quote

FORMAT_VERSION = 1
PER_MESSAGE = 1000
_DIGEST_BYTES = 16
_MAX_GENERATION = 1 << 62
_KEY_FIELDS = ("shard", "dataType", "uid", "annotationType", "annotationId")
_FIXED_BYTES = 200


def retraction_envelope(envelope: Envelope) -> Envelope:
    return envelope.with_parameters({RETRACTION: str(FORMAT_VERSION)})


def local_envelope(envelope: Envelope) -> Envelope:
    """For this region's writers and journal. To links and subscribers the message holds nothing."""
    return envelope.without(RETRACTION).with_parameters({LOCAL_RETRACTION: str(FORMAT_VERSION)})


def encode_tombstones(envelope: Envelope, tombstones: Iterable[Tombstone]) -> bytes:
    tagged = envelope if envelope.is_local_retraction else retraction_envelope(envelope)
    parameters = dict(tagged.parameters)
    message = wire.RetractionMessage(source=envelope.sender, parameters=parameters)
    for tombstone in tombstones:
        own = message.tombstones.add(**_fields(tombstone))
        own.content = b"" if tombstone.erased else tombstone.content
        if tombstone.replacement:
            own.replacement.MergeFromString(replacement_value(tombstone.replacement))
    return message.SerializeToString()


def tombstone_groups(tombstones: Iterable[Tombstone]) -> Iterator[list[Tombstone]]:
    """The tombstones of each message."""
    return groups(tombstones, _rough_size, MAX_PACKED_BYTES, PER_MESSAGE)


def decode_tombstones(body: bytes, *, local: bool = False) -> tuple[Envelope, list[Tombstone]]:
    """Raises BadInput unless every tombstone is sound. A local message needs `local`."""
    if len(body) > MAX_MESSAGE_BYTES:
        raise BadInput(f"The message is larger than {MAX_MESSAGE_BYTES >> 20} MiB.")
    try:
        message = wire.RetractionMessage.FromString(body)
    except DecodeError:
        raise BadInput("The body is not a protobuf RetractionMessage.") from None
    name = LOCAL_RETRACTION if local and RETRACTION not in message.parameters else RETRACTION
    if not message.tombstones or name not in message.parameters:
        raise BadInput("The body holds no tombstone. Annotations have an exchange of their own.")
    if (version := message.parameters[name]) != str(FORMAT_VERSION):
        raise BadInput(
            f"The tombstones have format {quote(version)}, and this annostream reads format "
            f"{FORMAT_VERSION}. Upgrade annostream."
        )
    envelope = Envelope.of(message.source, message.parameters)
    envelope.check_size()
    tombstones = []
    for number, own in enumerate(message.tombstones, 1):
        own.ClearField("marker")
        try:
            tombstones.append(_checked(_tombstone(own)))
        except BadInput as error:
            raise BadInput(f"Tombstone {number}: {error}") from None
    return envelope, tombstones


def stored_value(tombstones: Iterable[Tombstone], timestamp: int) -> bytes:
    """Without their content, which has cells of its own."""
    listed = wire.TombstoneList(timestamp=timestamp)
    for tombstone in tombstones:
        listed.tombstones.add(**_fields(tombstone), marker=tombstone.marker)
    return listed.SerializeToString()


def stored_tombstones(value: bytes) -> Sequence[Tombstone]:
    """None, if the value is damaged."""
    try:
        return [_tombstone(own) for own in wire.TombstoneList.FromString(value).tombstones]
    except DecodeError:
        return []


def replacement_value(copy: Replacement) -> bytes:
    own = wire.Replacement(
        annotation_id=copy.annotation_id, digest=copy.digest, visibility=copy.visibility.decode()
    )
    return own.SerializeToString()


def stored_replacement(value: bytes) -> Replacement | None:
    """None, if the value is damaged."""
    try:
        return _replacement(wire.Replacement.FromString(value))
    except DecodeError:
        return None


def _replacement(own: wire.Replacement) -> Replacement:
    return Replacement(own.annotation_id, own.digest, own.visibility.encode())


def _fields(own: Tombstone) -> dict[str, object]:
    shard, data_type, uid, annotation_type, annotation_id = own.identity
    return {
        "shard": shard,
        "data_type": data_type,
        "uid": uid,
        "annotation_type": annotation_type,
        "annotation_id": annotation_id,
        "digest": own.digest,
        "visibility": own.visibility,
        "document_id": own.document_id,
        "source_hash": own.source_hash,
        "generation": own.generation,
        "erased": own.erased,
        "retraction_id": own.retraction.id,
        "who": own.retraction.who,
        "when": own.retraction.when,
        "why": own.retraction.why,
        "restored_by": own.restored_by,
        "restored_at": own.restored_at,
        "parents": sorted(map(str, own.parents)),
        "inherited": own.inherited,
        "replaced": own.replaced,
    }


def _tombstone(own: wire.Tombstone) -> Tombstone:
    identity = Identity(own.shard, own.data_type, own.uid, own.annotation_type, own.annotation_id)
    return Tombstone(
        identity,
        own.digest,
        own.visibility.encode(),
        own.document_id,
        own.source_hash,
        own.generation,
        own.erased,
        Retraction(own.retraction_id, own.who, own.when, own.why),
        own.restored_by,
        own.restored_at,
        frozenset(Parent.parse(text, address_of(identity)) for text in own.parents),
        own.inherited,
        own.marker if own.HasField("marker") else None,
        own.content,
        own.replaced,
        _replacement(own.replacement) if own.HasField("replacement") else None,
    )


def _checked(own: Tombstone) -> Tombstone:
    check_key_parts(_KEY_FIELDS, own.identity)
    visibility.check(own.visibility)
    own.retraction.checked()
    names = ("".join(own.identity), own.document_id, own.source_hash, *map(str, own.parents))
    if max(len(name.encode()) for name in names) + len(own.visibility) > MAX_KEY_BYTES:
        raise BadInput("its identity, or another of its names, is too long for a key.")
    if len(own.digest) != _DIGEST_BYTES:
        raise BadInput(f"its digest does not have {_DIGEST_BYTES} bytes.")
    if own.generation > _MAX_GENERATION or len(own.restored_by) > MAX_NOTE_CHARACTERS:
        raise BadInput("its generation, or the name of who restored it, is too large.")
    if (own.generation or own.erased) and not own.retraction.id:
        raise BadInput("it names no retraction.")
    if (own.replaced and not own.erased) or (own.replacement and not own.replaced):
        raise BadInput("it names a replacement, which only an erasure can have.")
    if copy := own.replacement:
        check_key_parts(["replacement"], [copy.annotation_id])
        visibility.check(copy.visibility)
        size = len(("".join(own.identity) + copy.annotation_id).encode())
        size += len(own.visibility + copy.visibility)
        if not copy.visibility or len(copy.digest) != _DIGEST_BYTES or size > MAX_KEY_BYTES:
            raise BadInput("its replacement has no visibility or digest, or is too long for a key.")
    if own.content:
        try:
            actual = Tombstone.of(decode_annotation(own.content))
        except DecodeError:
            raise BadInput("its content is not a protobuf Annotation.") from None
        if (actual.key, actual.visibility) != (own.key, own.visibility):
            raise BadInput("its content is not the annotation that it names.")
    return own


def _rough_size(own: Tombstone) -> int:
    texts = len(own.retraction.why) + len(own.document_id) + sum(map(len, own.identity))
    return len(own.content) + texts + _FIXED_BYTES * (1 + len(own.parents))
