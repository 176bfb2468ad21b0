"""`python -m bench [SCENARIO...]`."""

import os
import platform
import shutil
import sys
from dataclasses import asdict
from typing import Any

import click

from annostream.streams.errors import AnnostreamError
from annostream.streams.telemetry.logs import log_to_stderr
from bench.harness import Options, harness
from bench.report import print_json, print_table
from bench.scenarios import SCENARIOS, run_scenario


def _say(message: str) -> None:
    click.echo(message, err=True)


@click.command(context_settings={"show_default": True})
@click.argument("scenarios", nargs=-1, type=click.Choice(SCENARIOS))
@click.option(
    "--annotations",
    type=click.IntRange(min=3000),
    default=40_000,
    help="Annotations timed in a run.",
)
@click.option(
    "--warmup", type=click.IntRange(min=0), default=20_000, help="Annotations before the timing."
)
@click.option(
    "--loaded",
    type=click.IntRange(min=1),
    default=90_000,
    help="Annotations in the tables' files before a run.",
)
@click.option(
    "--per-message",
    type=click.IntRange(1, 1000),
    multiple=True,
    default=(1, 100),
    help="Annotations a message. May be repeated.",
)
@click.option(
    "--repeats", type=click.IntRange(min=1), default=3, help="Runs to take the median of."
)
@click.option(
    "--baseline",
    type=click.Path(exists=True, dir_okay=False, executable=True, resolve_path=True),
    help="The `annostream` command of another install, for the scenarios that compare with one.",
)
@click.option(
    "--native-maps/--java-maps",
    default=shutil.which("g++") is not None,
    help="Where Accumulo keeps unflushed cells. Its own default, native maps, needs g++.",
)
@click.option("--json", "as_json", is_flag=True, help="Print a line of JSON for each scenario.")
def main(scenarios: tuple[str, ...], as_json: bool, **sizes: Any) -> None:
    """Measure on real local servers. Runs every scenario unless some are named.

    The servers share the machine with what is measured, so trust only ratios within a run.
    """
    options = Options(**sizes)
    machine = {"system": platform.system(), "cores": os.cpu_count()}
    possible = [name for name in SCENARIOS if options.baseline or not name.endswith("baseline")]
    log_to_stderr()
    try:
        with harness(options, _say) as bench:
            for name in scenarios or possible:
                report = run_scenario(name, bench)
                if as_json:
                    print_json(name, report, {"options": asdict(options), "machine": machine})
                else:
                    print_table(report)
    except AnnostreamError as error:
        _say(str(error))
        sys.exit(2)


if __name__ == "__main__":
    main(prog_name="python -m bench")
