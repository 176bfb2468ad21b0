"""The interface between a queue and the worker that drains it."""

from collections.abc import Mapping
from struct import error as StructError
from typing import Any, NamedTuple, Protocol

from pamqp.commands import Basic
from pamqp.header import ContentHeader

FEDERATION_HEADER = "x-received-from"
RETURNS_HEADER = "x-delivery-count"
_FEDERATION = FEDERATION_HEADER.encode()


def times_returned(headers: Mapping[str, Any]) -> int:
    """How often a message was read and put back. Only a quorum queue counts."""
    returns = headers.get(RETURNS_HEADER)
    return returns if isinstance(returns, int) else 0


class Delivery(NamedTuple):
    """A message as a consumer received it."""

    body: bytes
    session: int
    """Which connection it came on. Tags start again on each."""
    tag: int
    header: bytes = b""
    """AMQP's content header. Decoding one costs more than all the rest, so it waits for a need."""
    redelivered: bool = False
    """A consumer has held it before, and did not acknowledge it."""

    @property
    def federated(self) -> bool:
        """The broker's federation plugin brought it."""
        # Not `in`, which first tries to take the bytes for a number, and raises and drops an error.
        if self.header.find(_FEDERATION) < 0:
            return False
        properties = self._properties()
        return properties is None or FEDERATION_HEADER in (properties.headers or ())

    @property
    def sent_at(self) -> int | None:
        """Seconds since the epoch by the sender's clock, if it said."""
        properties = self._properties()
        if properties is None or properties.timestamp is None:
            return None
        return int(properties.timestamp.timestamp())

    @property
    def headers(self) -> Mapping[str, Any]:
        properties = self._properties()
        return {} if properties is None else properties.headers or {}

    @property
    def reply_to(self) -> str | None:
        properties = self._properties()
        return None if properties is None else properties.reply_to

    def text_header(self, name: str) -> str | None:
        value = self.headers.get(name) if name.encode() in self.header else None
        return value if isinstance(value, str) else None

    def _properties(self) -> Basic.Properties | None:
        """None if the library cannot read them, as when a name is not UTF-8."""
        decoded = ContentHeader()
        try:
            decoded.unmarshal(self.header)
        except (ValueError, ArithmeticError, OSError, RecursionError, StructError):
            return None
        return decoded.properties


class ConsumerState(NamedTuple):
    """How far a consumer has come on one connection, in delivery tags."""

    session: int
    received: int
    acknowledged: int
    has_room: bool
    """It is subscribed and below its limits, so the broker can deliver more."""


class QueueConsumer(Protocol):
    """Holds a bounded number of messages and bytes, and resubscribes by itself."""

    @property
    def problem(self) -> str | None:
        """Why nothing can arrive now; None while subscribed."""

    @property
    def state(self) -> ConsumerState: ...

    async def depth(self) -> int:
        """How many messages wait in the queue for a consumer."""

    async def run(self) -> None:
        """Stay subscribed until cancelled. Raises `Misconfigured` if that needs an operator."""

    async def wait(self) -> None:
        """Return when `poll` may have a delivery."""

    def poll(self) -> Delivery | None: ...

    async def acknowledge(self, last: Delivery) -> None:
        """Settle this delivery and all before it. Those of a lost connection will come again."""

    async def dead_letter(self, delivery: Delivery) -> None:
        """Have the broker move this one delivery to the dead-letter exchange, whatever its size.

        Raises `Unavailable`, and keeps it, unless the queue is seen to have such an exchange.
        """
