"""The depths of the writers' queue and the parked queue, as Prometheus metrics.

Every worker exports both, so they are known for as long as any worker runs, even if no writer does.
A depth that the broker has not just given is left out, since an old one could silence an alert.
"""

import asyncio
from collections.abc import Iterator

from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from annostream.streams.amqp.inspector import QueueInspector
from annostream.streams.errors import Misconfigured, Unavailable
from annostream.streams.settings.schema import BrokerSettings
from annostream.streams.support.concurrency import gather_or_cancel
from annostream.streams.telemetry.logs import log

_POLL_SECONDS = 5
# Each refusal is an error in the broker's log.
_POLLS_AFTER_REFUSAL = 12
_MEANINGS = {
    "annostream_writer_queue_messages": (
        "Messages that wait in the writers' queue, without those that a writer has fetched."
    ),
    "annostream_parked_queue_messages": (
        "Messages in the parked queue, without those that a command or writer is reading."
    ),
}


class QueueMetrics(Collector):
    """Polls the broker with passive declares, which take no message. A scrape never waits."""

    def __init__(self) -> None:
        self._depths: dict[str, int] = {}

    def collect(self) -> Iterator[GaugeMetricFamily]:
        for name, meaning in _MEANINGS.items():
            yield GaugeMetricFamily(name, meaning, self._depths.get(name))

    async def poll(self, settings: BrokerSettings) -> None:
        """Until cancelled."""
        inspector, turn = QueueInspector(settings), asyncio.Lock()

        async def follow(name: str, queue: str) -> None:
            polls, was_refused = 1, False
            while True:
                await asyncio.sleep(polls * _POLL_SECONDS)
                try:
                    async with turn:
                        self._depths[name] = (await inspector.depth(queue)).messages
                    polls, was_refused = 1, False
                except Unavailable:
                    self._depths.pop(name, None)
                except Misconfigured as error:
                    self._depths.pop(name, None)
                    if not was_refused:
                        log.warning("worker.depth_unknown", queue=queue, cause=str(error))
                    polls, was_refused = _POLLS_AFTER_REFUSAL, True

        try:
            await gather_or_cancel(*map(follow, _MEANINGS, (settings.queue, settings.parked)))
        finally:
            await inspector.close()
