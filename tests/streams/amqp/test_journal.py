"""Reading the journal of a real broker."""

import gc
from contextlib import aclosing

from aiormq.abc import DeliveredMessage

from annostream.streams.amqp.journal import Journal
from annostream.streams.amqp.publisher import Outgoing, Publisher

BODY = b"journalled"


async def test_what_a_reader_was_sent_ahead_is_freed_without_the_garbage_collector(make_region):
    broker = (await make_region()).settings.broker
    journal, publisher = Journal(broker), Publisher(broker)
    await publisher.publish([Outgoing("", broker.journal, BODY)] * 100)
    await publisher.close()
    gc.disable()
    try:
        for offset in range(3):
            assert (await journal.at(offset)).body == BODY
            async with aclosing(journal.read(offset, 100)) as messages:
                for _ in range(10):
                    await anext(messages)
        held = [own for own in gc.get_objects() if type(own) is DeliveredMessage]
    finally:
        gc.enable()
    assert sum(own.body == BODY for own in held) <= 6
