"""Conditional writes where they are at their worst: hot rows, full documents, bulk tables."""

import asyncio
from collections.abc import Callable, Iterator
from typing import NamedTuple

from annostream.streams.proto.annotation_pb2 import Annotation
from annostream.streams.stores.tables import own_tables
from bench import checks, filling, workload
from bench.draining import CPU, RATE, RATIO, Figures, beside_the_first, drain
from bench.harness import Harness
from bench.report import Column, Report, Row

_PER_MESSAGE = 100
_HOT_ROWS = 2
_CROWDED_DOCUMENTS = 200


def _as_usual(annotation: Annotation, number: int) -> None:
    """Each on a document of its own, over ten rows."""


def _in_hot_rows(annotation: Annotation, number: int) -> None:
    annotation.shard = workload.SHARDS[number % _HOT_ROWS]


def _in_crowded_documents(annotation: Annotation, number: int) -> None:
    document = number % _CROWDED_DOCUMENTS
    # Neighbouring documents have different shapes, so they are spread over the rows by fours.
    annotation.shard = workload.SHARDS[document // 4 % len(workload.SHARDS)]
    annotation.uid = annotation.documentId = f"crowded.{document}"
    annotation.metadata["run"] = f"run-{number}"


class Workload(NamedTuple):
    place: Callable[[Annotation, int], None]
    writers: int


_USUAL = "1 writer, 10 rows"
_CROWDED = f"1 writer, {_CROWDED_DOCUMENTS} crowded documents"
_WITH_BULK = "1 writer, with bulk tables"
_WORKLOADS = {
    _USUAL: Workload(_as_usual, 1),
    "3 writers, 10 rows": Workload(_as_usual, 3),
    f"3 writers, {_HOT_ROWS} hot rows": Workload(_in_hot_rows, 3),
    _CROWDED: Workload(_in_crowded_documents, 1),
    _WITH_BULK: Workload(_as_usual, 1),
}
_COLUMNS = (
    Column("workload", "Workload", "s"),
    RATE,
    RATIO,
    *CPU,
)
_NOTES = (
    "A crowded document's earlier annotations are in files, where its key passes the filter.",
)


def run(harness: Harness) -> Report:
    results = beside_the_first(harness, list(_WORKLOADS), lambda name: _drain(harness, name))
    rows = [Row({"workload": name}, runs) for name, runs in results.items()]
    return Report(f"Contention, {_PER_MESSAGE} annotations a message", _COLUMNS, rows, _NOTES)


def _drain(harness: Harness, name: str) -> Figures:
    place, writers = _WORKLOADS[name]
    options = harness.options

    def messages(numbers: range) -> Iterator[bytes]:
        def placed(number: int) -> Annotation:
            place(annotation := workload.annotation(number), number)
            return annotation

        return filling.bodies(map(placed, numbers), _PER_MESSAGE)

    # The writers start one by one, and the first ones are at work meanwhile.
    sent = harness.fresh(options.warmup + writers * options.annotations)
    sections = harness.bulk_tables() if name == _WITH_BULK else {}
    # A small prefetch, or the writer that starts first would take most of the queue.
    with harness.region(loaded=True, writer={"prefetch": 60}, **sections) as region:
        broker = region.settings.broker
        if name == _CROWDED:
            earlier = range(sent.stop, sent.stop + options.annotations)
            asyncio.run(filling.fill(broker, messages(earlier)))
            drain(harness, region, len(earlier), warmup=1)
            harness.tables("flush", *own_tables(region.settings.tables))
        asyncio.run(filling.fill(broker, messages(sent)))
        figures, summary = drain(harness, region, len(sent), options.warmup, writers)
        checks.expect("Stored", summary["stored"], len(sent))
    return figures
