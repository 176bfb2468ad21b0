"""A link that fills a gap from the store, beside the writer that stored those annotations.

The outbox is too small for any message, so it drops all that the writer announces. A link then
reads it all from the change log and the store, and sends it to the peer.
"""

from collections import defaultdict

from bench import checks
from bench.draining import PEAK, RATE, Figures, drain
from bench.harness import Harness
from bench.report import Column, Report, Row
from bench.scenarios.link import CPU, RATIO, measure_link, peer_section

_COLUMNS = (
    Column("worker", "Worker", "s"),
    Column("per_message", "Arrived a\nmessage"),
    RATE,
    RATIO,
    PEAK,
    CPU,
)
_NOTES = (
    "The peer is a virtual host of the same broker and has no writer, so nothing paces the link.",
    "The writer starts on empty tables, where it is fastest.",
)


def run(harness: Harness) -> Report:
    results: dict[tuple[str, int], list[Figures]] = defaultdict(list)
    for repeat in range(harness.options.repeats):
        for per_message in harness.options.per_message:
            for name, figures in _in_turn(harness, per_message).items():
                results[name, per_message].append(figures)
                harness.say(f"Repeat {repeat + 1}, {name}: {figures[RATE.key]:,.0f} a second")
    rows = [Row({"worker": name, "per_message": n}, runs) for (name, n), runs in results.items()]
    return Report("Annotations sent from the store after an overflow", _COLUMNS, rows, _NOTES)


def _in_turn(harness: Harness, per_message: int) -> dict[str, Figures]:
    warmup = harness.options.warmup
    sent = harness.fresh(warmup + harness.options.annotations)
    with harness.region(loaded=False) as far:
        peers = {far.settings.region: peer_section(far.settings)}
        with harness.region(loaded=False, peers=peers, link={"outbox_max_bytes": 1}) as region:
            harness.fill_idle(region, sent, per_message)
            writer, summary = drain(harness, region, len(sent), warmup)
            checks.expect("Stored", summary["stored"], len(sent))
            counter = "annostream_link_caught_up_total"
            link = measure_link(harness, region.config, far.settings, len(sent), warmup, counter)
    own = {key: writer[key] for key in (RATE.key, PEAK.key)} | {CPU.key: writer["cpu_us_writer"]}
    return {"writer": own, "link, catching up": link | {RATIO.key: link[RATE.key] / own[RATE.key]}}
