"""A message's parameters: its kind of event and its region tags. No tag makes a writer drop it."""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum
from functools import cached_property

from annostream.streams.errors import BadInput

REGION_ID = "region.id"
REGION_PATH = "region.path"
ID_TYPE = "id.type"
REPLAY = "replay"
SYNC = "sync"
RETRACTION = "annostream.retraction"
LOCAL_RETRACTION = "annostream.retraction.local"
CORRECTS = "annostream.corrects"
TARGET_CORRECTS = "annostream.target.corrects"
SCHEDULED = "annostream.scheduled"
UNKNOWN_ORIGIN = "unknown"

# Both are repeated for each annotation: when it is parked, and in the document index.
MAX_ENVELOPE_CHARACTERS = 16 * 1024
MAX_ID_TYPE_CHARACTERS = 256


class EventKind(Enum):
    """What a message asks of a region. Each way in which the kinds differ is a property here."""

    ANNOTATION = "annotation"
    REPLAY = "replay"
    """Restores an old annotation exactly."""
    SYNC = "sync"
    """A replay that fills a peer, and that the peer passes on. An older writer sees a replay."""
    RETRACTION = "retraction"
    """The message holds tombstones, and no annotation."""

    @cached_property
    def keeps_ids(self) -> bool:
        """Its hashes and ids are stored as they came, and only blank ones are computed."""
        return self in (EventKind.REPLAY, EventKind.SYNC)

    @cached_property
    def is_journalled(self) -> bool:
        """Once stored, it goes to the journal and to peers."""
        return self is not EventKind.REPLAY

    @cached_property
    def is_read_back(self) -> bool:
        """It may have been stored and then deleted, and a delete marker would hide the write."""
        return self in (EventKind.REPLAY, EventKind.SYNC)

    @cached_property
    def is_cached_early(self) -> bool:
        """Cache nodes may show it before it is stored. Replays would evict what readers want."""
        return self not in (EventKind.REPLAY, EventKind.SYNC)


@dataclass(frozen=True)
class Envelope:
    """All that a message says besides its annotations. Equal envelopes are packed together."""

    sender: str
    parameters: tuple[tuple[str, str], ...]

    @classmethod
    def of(cls, sender: str, parameters: Mapping[str, str]) -> "Envelope":
        return cls(sender, tuple(sorted(parameters.items())))

    @cached_property
    def _by_name(self) -> dict[str, str]:
        return dict(self.parameters)

    @cached_property
    def origin(self) -> str:
        """The region where the message began. Empty if it is untagged."""
        return self._by_name.get(REGION_ID, "").strip()

    @cached_property
    def path(self) -> tuple[str, ...]:
        """The regions that have stored it, in order."""
        names = (name.strip() for name in self._by_name.get(REGION_PATH, "").split(","))
        return tuple(filter(None, names))

    @cached_property
    def id_type(self) -> str:
        return self._by_name.get(ID_TYPE, "").strip()

    @cached_property
    def is_local_retraction(self) -> bool:
        """Its tombstones are not for peers or subscribers."""
        return LOCAL_RETRACTION in self._by_name

    @cached_property
    def kind(self) -> EventKind:
        if RETRACTION in self._by_name:
            return EventKind.RETRACTION
        if not self._is_set(REPLAY):
            return EventKind.ANNOTATION
        return EventKind.SYNC if self._is_set(SYNC) else EventKind.REPLAY

    @cached_property
    def corrects(self) -> int:
        """How many retracted versions of each of its annotations were sent ahead of the message."""
        return self._count(CORRECTS)

    @cached_property
    def target_corrects(self) -> int:
        """The same, for the annotation that each of its annotations updates."""
        return self._count(TARGET_CORRECTS)

    def _count(self, name: str) -> int:
        text = self._by_name.get(name, "")
        return int(text) if text.isascii() and text.isdigit() and len(text) < 10 else 0

    @cached_property
    def is_scheduled(self) -> bool:
        """It comes from a scheduled `sync`, which sends again whatever is not stored."""
        return self.kind is EventKind.SYNC and self._is_set(SCHEDULED)

    def without(self, name: str) -> "Envelope":
        return Envelope(self.sender, tuple(pair for pair in self.parameters if pair[0] != name))

    def _is_set(self, name: str) -> bool:
        return self._by_name.get(name, "").strip().lower() == "true"

    def check_size(self) -> None:
        size = len(self.sender) + sum(len(name) + len(value) for name, value in self.parameters)
        if size > MAX_ENVELOPE_CHARACTERS:
            raise BadInput(
                f"The message's source and parameters hold {size:,} characters; "
                f"the limit is {MAX_ENVELOPE_CHARACTERS:,}."
            )
        if len(self.id_type) > MAX_ID_TYPE_CHARACTERS:
            raise BadInput(f"{ID_TYPE} is longer than {MAX_ID_TYPE_CHARACTERS} characters.")

    def with_parameters(self, changes: Mapping[str, str]) -> "Envelope":
        return Envelope.of(self.sender, {**self._by_name, **changes})

    def arrived_in(self, region: str, *, federated: bool) -> "Envelope":
        """An untagged message is local, unless the broker's federation brought it.

        Only the queue that a message came from makes it a retraction, so that tag is dropped.
        """
        if RETRACTION in self._by_name or self.is_local_retraction:
            untagged = self.without(RETRACTION).without(LOCAL_RETRACTION)
            return untagged.arrived_in(region, federated=federated)
        if self.origin:
            return self
        return self.with_parameters({REGION_ID: UNKNOWN_ORIGIN if federated else region})

    def stored_in(self, region: str) -> "Envelope":
        """What a link said of corrections, or of its schedule, held for its own hop alone."""
        onward = self.without(CORRECTS).without(TARGET_CORRECTS).without(SCHEDULED)
        return onward.with_parameters({REGION_PATH: ",".join((*self.path, region))})
