"""The metadata that has a meaning: an annotation's analytic, its page in a crawl, and its target.

An update is an annotation whose metadata `updates` names an earlier one on the same document.
`latest` depends only on which annotations there are, so regions that have the same ones agree.
"""

import re
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple
from uuid import UUID

from annostream.streams.errors import BadInput
from annostream.streams.model.validation import UPDATES
from annostream.streams.proto.annotation_pb2 import Annotation
from annostream.streams.support.text import quote

RUN = "run"
"""Names the run of a model that made an annotation. `publish --run` sets it."""
ANALYTIC = "analytic"
"""Metadata that keeps the same spans, found with other settings, from being a conflict."""
FORMER_ANALYTIC = "analytic_given"
"""What a sender had put under `analytic`, if that had to make way."""
PART = "analytic_part"
"""Numbers the parts of an annotation that was split, from the second on."""
REVISION = "revision"
"""Makes an update the settlement of a conflict. It is the digest of the version that was parked."""
REVISION_OF = "revision_of"
"""In a settlement, the digest of the version that was stored. Earlier releases left it out."""
DERIVED_FROM = "derivedFrom"
"""Names the annotations from which this one was computed."""
LINKS = (UPDATES, DERIVED_FROM, REVISION)
"""The metadata that ties an annotation to another."""
WARC_RECORD_ID = "warc_record_id"
URL = "url"
CAPTURE_TIME = "capture_time"

RecordId = str | bytes | UUID

_UUID_BYTES = 16
_UUID = re.compile(r"[0-9a-f]{32}|[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}")
_URI = re.compile(r"[A-Za-z][A-Za-z0-9+.-]*:[^\s<>]+")
_URN = "urn:uuid:"
DIGEST = re.compile(r"[0-9a-f]{32}")
_SHORT_HASH = re.compile(r"[0-9A-F]{8}")

_Key = tuple[str, ...]
"""A document's address, and an id on it."""


def record_id_bytes(given: RecordId) -> bytes | None:
    """The big-endian UUID of 16 bytes, 32 or 36 characters, or `<urn:uuid:...>`; otherwise None."""
    if isinstance(given, UUID):
        return given.bytes
    if isinstance(given, bytes) and len(given) == _UUID_BYTES:
        return given
    digits = _bare(given).lower().removeprefix(_URN)
    return bytes.fromhex(digits.replace("-", "")) if _UUID.fullmatch(digits) else None


def record_id(given: RecordId) -> str:
    """The one spelling that is stored: `<urn:uuid:...>` in lower case, or `<any other URI>`."""
    if (raw := record_id_bytes(given)) is not None:
        return f"<{_URN}{UUID(bytes=raw)}>"
    text = _bare(given)
    if not _URI.fullmatch(text):
        raise BadInput(
            f"{quote(text)} is not a WARC record id. Give a UUID as 16 bytes, 32 or 36 "
            "characters or <urn:uuid:...>, or another URI."
        )
    return f"<{text}>"


def provenance(given: RecordId, url: str | None, capture_time: str | None) -> dict[str, str]:
    """An annotation's metadata for a page. For WET text, the id is that of WARC-Refers-To."""
    entries = {WARC_RECORD_ID: record_id(given), URL: url, CAPTURE_TIME: capture_time}
    return {key: value for key, value in entries.items() if value}


def _bare(given: RecordId) -> str:
    text = given.decode(errors="replace") if isinstance(given, bytes) else str(given)
    return text.strip().removeprefix("<").removesuffix(">")


def latest(annotations: Sequence[Annotation]) -> list[Annotation]:
    """Without those that another of them updates, outranks, or repeats under an id of its own.

    A settlement stands in for the annotation that it settles, so a correction of either
    supersedes both.

    Pass only what the reader may see: an update that is hidden must not show by hiding its target.
    """
    updates = [a for a in annotations if target_of(a) not in ("", a.annotationId)]
    by_id = {_key(a): a for a in annotations} if updates else {}
    settled = _settled([a for a in updates if _is_settlement(a, by_id)])
    corrections = [a for a in updates if _key(a) not in settled]
    targets = (_on_document(a, target_of(a)) for a in corrections)
    corrected = {settled[key][0] if key in settled else key for key in targets}
    if parts := _superseded_parts(corrections, by_id):
        corrected.update(_key(a) for a in annotations if PART in a.metadata and _is_among(a, parts))
    best: dict[_Key, _Rank] = {}
    for original, rank in settled.values():
        best[original] = min(rank, best.get(original, rank))
    hidden = {*corrected, *best}
    hidden.update(
        key for key, (first, rank) in settled.items() if first in corrected or rank != best[first]
    )
    shown = [annotation for annotation in annotations if _key(annotation) not in hidden]
    repeated = _repeated(annotations, updates)
    return [own for own in shown if own not in repeated.get(_key(own), ())] if repeated else shown


def target_of(annotation: Annotation) -> str:
    """The id that it updates, or an empty text."""
    return annotation.metadata.get(UPDATES, "").strip()


def source_of(annotation: Annotation) -> str:
    return annotation.analyticSourceHash or annotation.source.analyticSourceHash


def before_own_id(annotation: Annotation) -> dict[str, str] | None:
    """The metadata that it had if it was given an id of its own. None if it cannot have been."""
    analytic = annotation.metadata.get(ANALYTIC, "")
    known = (source_of(annotation), annotation.source.analyticHash)
    if not analytic or not (analytic in known or _SHORT_HASH.fullmatch(analytic)):
        return None
    former = dict(annotation.metadata)
    del former[ANALYTIC]
    if FORMER_ANALYTIC in former:
        former[ANALYTIC] = former.pop(FORMER_ANALYTIC)
    return former


def shape(annotation: Annotation, metadata: Mapping[str, str]) -> Hashable:
    """All that an identity follows from, were this the annotation's metadata."""
    hashes = frozenset(segment.segmentHash for segment in annotation.segments)
    return _on_document(annotation, annotation.annotationType), frozenset(metadata.items()), hashes


class _Rank(NamedTuple):
    """Of the settlements of one annotation, the least wins."""

    negative_depth: int
    """A settlement that updates another was made in view of it."""
    revision: str
    revision_of: str


def _is_settlement(update: Annotation, by_id: Mapping[_Key, Annotation]) -> bool:
    """A correction of a settlement may have copied its metadata."""
    revision = update.metadata.get(REVISION, "")
    target = by_id.get(_on_document(update, target_of(update)))
    is_copied = target is not None and target.metadata.get(REVISION) == revision
    return bool(DIGEST.fullmatch(revision)) and not is_copied


def _settled(settlements: Sequence[Annotation]) -> dict[_Key, tuple[_Key, _Rank]]:
    """For each, its rank and what it settles: the first of its targets that is no settlement."""
    by_target: dict[_Key, list[Annotation]] = defaultdict(list)
    for settlement in settlements:
        by_target[_on_document(settlement, target_of(settlement))].append(settlement)
    found: dict[_Key, tuple[_Key, _Rank]] = {}
    pending = [(key, key, -1) for key in by_target.keys() - set(map(_key, settlements))]
    while pending:
        target, original, depth = pending.pop()
        for own in by_target.pop(target, ()):
            rank = _Rank(depth, own.metadata[REVISION], own.metadata.get(REVISION_OF, ""))
            found[_key(own)] = original, rank
            pending.append((_key(own), original, depth - 1))
    return found


def _repeated(
    annotations: Sequence[Annotation], updates: Sequence[Annotation]
) -> dict[_Key, list[Annotation]]:
    """Where two sources took one id in two regions, each is stored under an id of its own too.

    Those copies are the same everywhere, so they are shown, and what holds the shared id is not.
    An update of the shared id supersedes the copy from its own source.

    An id is not enough to name them: after a bulk load has raced a writer, two annotations have it.
    """
    analytics: dict[_Key, set[str | None]] = defaultdict(set)
    for a in annotations:
        analytics[_on_document(a, source_of(a))].add(a.metadata.get(ANALYTIC))
    if all(len(own) == 1 for own in analytics.values()):
        return {}
    by_shape = defaultdict(list)
    for a in annotations:
        by_shape[shape(a, a.metadata), source_of(a)].append(a)
    copies = [(a, former) for a in annotations if (former := before_own_id(a)) is not None]
    hidden, shared_ids = defaultdict(list), {}
    for copy, former in copies:
        source = source_of(copy)
        # A region that lacks the source makes its copy with the long hash.
        for metadata in (former, {**copy.metadata, ANALYTIC: source}):
            for other in by_shape.get((shape(copy, metadata), source), ()):
                if other.annotationId != copy.annotationId and _segments(other) == _segments(copy):
                    hidden[_key(other)].append(other)
                    shared_ids[shape(copy, metadata)] = other.annotationId
    updated = {(_on_document(a, target_of(a)), source_of(a)) for a in updates}
    for copy, former in copies if shared_ids else ():
        shared = shared_ids.get(shape(copy, former), "")
        if (_on_document(copy, shared), source_of(copy)) in updated:
            hidden[_key(copy)].append(copy)
    return hidden


def _segments(annotation: Annotation) -> set[bytes]:
    return {segment.SerializeToString(deterministic=True) for segment in annotation.segments}


def _superseded_parts(
    updates: Sequence[Annotation], by_id: Mapping[_Key, Annotation]
) -> dict[Hashable, set[str]]:
    """The parts of a split update all name their target's first part, and each replaces its own.

    Gives the segment hashes that such a part of the target has, by what else it is known by.
    """
    found: dict[Hashable, set[str]] = defaultdict(set)
    for update in updates:
        target = by_id.get(_on_document(update, target_of(update)))
        if target is not None and PART in update.metadata:
            own = {**target.metadata, PART: update.metadata[PART]}
            found[_part_key(target, own)].update(s.segmentHash for s in update.segments)
    return found


def _is_among(part: Annotation, parts: dict[Hashable, set[str]]) -> bool:
    hashes = parts.get(_part_key(part, part.metadata), set())
    return all(segment.segmentHash in hashes for segment in part.segments)


def _part_key(annotation: Annotation, metadata: Mapping[str, str]) -> Hashable:
    place = _on_document(annotation, annotation.annotationType)
    return place, annotation.analyticSourceHash, frozenset(metadata.items())


def _key(annotation: Annotation) -> _Key:
    return _on_document(annotation, annotation.annotationId)


def _on_document(annotation: Annotation, annotation_id: str) -> _Key:
    return annotation.shard, annotation.dataType, annotation.uid, annotation_id
