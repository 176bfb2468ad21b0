"""What a scenario found, and how it is printed."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import median

from rich import box
from rich.console import Console, JustifyMethod
from rich.table import Table


@dataclass(frozen=True)
class Column:
    key: str
    heading: str
    format: str = ",.0f"


@dataclass(frozen=True)
class Row:
    """What was run, and its figures in each repeat. A ratio is taken within its repeat."""

    labels: Mapping[str, str | int]
    repeats: Sequence[Mapping[str, float]]

    def medians(self) -> dict[str, float]:
        keys = {key: None for run in self.repeats for key in run}
        return {key: median(run[key] for run in self.repeats if key in run) for key in keys}


@dataclass(frozen=True)
class Report:
    title: str
    columns: Sequence[Column]
    rows: Sequence[Row]
    notes: Sequence[str]


def print_table(report: Report) -> None:
    table = Table(title=report.title, box=box.SIMPLE_HEAD, title_justify="left", padding=0)
    for column in report.columns:
        # Only a heading's own line breaks, so that no name or figure is cut short.
        justify: JustifyMethod = "left" if column.format == "s" else "right"
        table.add_column(column.heading, justify=justify, no_wrap=True)
    for row in report.rows:
        known = {**row.labels, **row.medians()}
        table.add_row(
            *(format(known[c.key], c.format) if c.key in known else "" for c in report.columns)
        )
    console = Console(highlight=False, markup=False)
    whole = console.measure(table, options=console.options.update_width(10_000)).maximum
    console.width = max(console.width, whole)
    console.print(table)
    for note in report.notes:
        console.print(note)


def print_json(scenario: str, report: Report, context: Mapping[str, object]) -> None:
    rows = [{**row.labels, **row.medians(), "repeats": row.repeats} for row in report.rows]
    print(json.dumps({"scenario": scenario, **context, "rows": rows, "notes": report.notes}))
