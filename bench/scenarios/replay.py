"""The commands that move or compare a whole region, beside the writer that filled it.

A writer stores annotations that come one a message. Its tables are flushed to files, and then each
command runs alone, in a process of its own, over the same annotations.
"""

import asyncio
import shutil
from collections import defaultdict
from pathlib import Path

import aio_pika

from annostream.dev.environment import LocalRegion
from annostream.streams.formats.writing import open_output
from annostream.streams.proto.annotation_pb2 import AnnotationMessage
from annostream.streams.settings.schema import BrokerSettings
from annostream.streams.stores.tables import own_tables
from bench import checks, workload
from bench.command import execute
from bench.draining import CPU, PEAK, RATE, Figures, drain
from bench.harness import Harness
from bench.report import Column, Report, Row

_WRITER = "writer, one a message"
# A copy of the region's own settings, which the command takes for another region's.
_PEER = "peer.toml"
_INPUTS = ("new.jsonl", "new.pb")
# Each with the key of its summary that counts the annotations.
_COMMANDS = {
    "replay journal": "published",
    "verify journal": "checked",
    "verify store": "checked",
    f"verify store:{_PEER}": "checked",
    "export store -o all.jsonl": "annotations",
    "export store -o all.pb": "annotations",
    **{f"publish {name}": "published" for name in _INPUTS},
}
_CPU = Column("cpu_us_per_annotation", "CPU µs\neach")
_, _ACCUMULO, _ = CPU
_RATIO = Column("times_writer", "Times\nwriter", ".2f")
_COLUMNS = (Column("command", "Command", "s"), Column("annotations", "Annotations"), RATE, _RATIO)
_NOTES = (
    "A command's time is its whole run, less that of `annostream --version`.",
    "What is published waits in the queue: no writer runs beside a command.",
)


def run(harness: Harness) -> Report:
    sent = harness.fresh(harness.options.warmup + harness.options.annotations)
    folder = harness.stack.directory / "replay"
    folder.mkdir()
    with open_output(folder / _INPUTS[0]) as first, open_output(folder / _INPUTS[1]) as second:
        for annotation in workload.annotations(sent):
            first.write(annotation)
            second.write(annotation)
    results: dict[str, list[Figures]] = defaultdict(list)
    for repeat in range(harness.options.repeats):
        with harness.region(loaded=False) as region:
            writer = _store(harness, region, sent)
            shutil.copy(region.config, folder / _PEER)
            results[_WRITER].append(writer)
            for command in _COMMANDS:
                figures = _measure(harness, command, region, folder, len(sent))
                figures[_RATIO.key] = figures[RATE.key] / writer[RATE.key]
                results[command].append(figures)
                harness.say(f"Repeat {repeat + 1}, {command}: {figures[RATE.key]:,.0f} a second")
    rows = [Row({"command": name, "annotations": len(sent)}, own) for name, own in results.items()]
    columns = (*_COLUMNS, PEAK, _CPU, _ACCUMULO)
    return Report("A whole region, moved or compared", columns, rows, _NOTES)


def _store(harness: Harness, region: LocalRegion, sent: range) -> Figures:
    harness.fill_idle(region, sent, per_message=1)
    figures, summary = drain(harness, region, len(sent), harness.options.warmup)
    checks.expect("Stored", summary["stored"], len(sent))
    harness.say(f"The {_WRITER}: {figures[RATE.key]:,.0f} a second")
    harness.tables("flush", *own_tables(region.settings.tables))
    return {key: figures[key] for key in (RATE.key, PEAK.key, _ACCUMULO.key)} | {
        _CPU.key: figures["cpu_us_writer"]
    }


def _measure(
    harness: Harness, command: str, region: LocalRegion, folder: Path, count: int
) -> Figures:
    start, clock = execute(["--version"], folder), harness.server_clocks["accumulo"]
    before = clock()
    whole = execute(["--config", str(region.config), "--json", *command.split()], folder)
    key, in_accumulo = _COMMANDS[command], clock() - before
    checks.expect(f"By the summary of {command}", whole.summary[key], count)
    if key == "published":
        checks.expect("Queued", asyncio.run(_take_documents(region.settings.broker)), count)
    return {
        RATE.key: count / (whole.seconds - start.seconds),
        PEAK.key: whole.peak_bytes / 1e6,
        _CPU.key: 1e6 * (whole.cpu_seconds - start.cpu_seconds) / count,
        _ACCUMULO.key: 1e6 * in_accumulo / count,
    }


async def _take_documents(broker: BrokerSettings) -> int:
    documents: set[str] = set()
    async with await aio_pika.connect(broker.url.get_secret_value()) as connection:
        queue = await (await connection.channel()).get_queue(broker.queue)
        while message := await queue.get(no_ack=True, fail=False, timeout=60):
            annotations = AnnotationMessage.FromString(message.body).annotations
            documents.update(annotation.documentId for annotation in annotations)
    return len(documents)
