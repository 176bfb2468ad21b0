"""The form of a request for receipts, and of the writer's reply.

A message asks with a header, whose text the reply repeats, and with RabbitMQ's direct reply-to.
That needs no queue and no permission to read, and reaches only the channel that published. A writer
that does not know the header ignores it, so a missing reply says nothing about the outcome.
"""

from collections.abc import Sequence
from enum import StrEnum
from typing import Literal, NamedTuple

import msgspec

from annostream.streams.amqp.delivery import Delivery
from annostream.streams.amqp.publisher import DIRECT_REPLY_TO, Outgoing

RECEIPT_HEADER = "annostream-receipt-1"
_ASKS = RECEIPT_HEADER.encode()
_LONGEST_TOKEN = 100


class FinalFate(StrEnum):
    """What became of a published annotation."""

    STORED = "stored"
    """Now or earlier. A receipt does not say which."""
    PARKED = "parked"
    RETRACTED = "retracted"
    UNKNOWN = "unknown"
    """No receipt came in time. It may have any of the other fates, now or later."""


class Verdict(NamedTuple):
    """The fate of an annotation, or of one of the parts into which the writer split it."""

    fate: FinalFate
    annotation_id: str = ""
    """Empty if the writer refused it before it had one."""
    reason: str = ""
    detail: str = ""


Answer = tuple[int | None, list[Verdict]]
"""A position in the message, or None for all of them, and what became of the annotation there."""


class Reply(msgspec.Struct):
    """Answers about one message. A reply that is too large for the broker comes as several."""

    version: Literal[1]
    token: str
    answers: list[Answer]


class Request(NamedTuple):
    """Where the receipts of a delivery go."""

    address: str
    token: str


def request_of(delivery: Delivery) -> Request | None:
    """None for what federation brought, since its publisher asked another region."""
    if delivery.header.find(_ASKS) < 0 or delivery.federated:
        return None
    address, token = delivery.reply_to or "", delivery.text_header(RECEIPT_HEADER) or ""
    # Any other address would have the writer publish to a queue of the sender's choice.
    is_sound = address.startswith(f"{DIRECT_REPLY_TO}.") and len(token) <= _LONGEST_TOKEN
    return Request(address, token) if is_sound else None


def reply_message(request: Request, answers: Sequence[Answer]) -> Outgoing:
    body = msgspec.json.encode(Reply(1, request.token, list(answers)))
    return Outgoing("", request.address, body, mandatory=False)


def read_reply(body: bytes) -> Reply | None:
    """None unless it is of this version."""
    try:
        return msgspec.json.decode(body, type=Reply)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        return None
