"""The commands that read field figures."""

from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import click

from shrinkship.cli.options import json_option, with_client
from shrinkship.cli.output import show, table

if TYPE_CHECKING:
    from shrinkship.client import Client

Decorator = Callable[[Any], Any]

_SHARES = {"over_budget", "stepped_down", "share", "failed", "rate", "saved", "matched"}
_IN_NOTES = {"simulated", "withheld", "cannot_compare"}
_FILTERS: list[Decorator] = [
    click.option("--tier", help="Only this tier."),
    click.option("--variant", help="Only this variant."),
    click.option("--chip", help="Only this chip."),
    click.option("--since", metavar="YYYY-MM-DD", help="The first day, in UTC."),
    click.option("--until", metavar="YYYY-MM-DD", help="The last day."),
    click.option("--days", type=int, help="Without --since: this many days, up to --until or yesterday."),
]
_RELEASE = (click.option("--release", type=int, help="Only this release."),)
_NO_FIGURES = (
    "No figures. A day shows once it has ended (UTC), and groups of under 20 reports are withheld.\n"
    "`shrinkship filters {model}` lists the tiers, variants, releases, chips and days that have some."
)


def _view_command(
    name: str,
    summary: str,
    by: Sequence[str],
    *,
    dimensions: str = "tier, variant, release, chip and day",
    own_options: Sequence[Decorator] = _RELEASE,
) -> click.Command:
    def run(client: "Client", model: str, by: Sequence[str], as_json: bool, as_csv: bool, **where: Any) -> None:
        from shrinkship_registry.display.spreadsheet import to_csv

        if as_json and as_csv:
            raise click.UsageError("give --json or --csv, not both")
        columns, rows = client.view(name, model, by, **where)
        records = [dict(zip(columns, row, strict=True)) for row in rows]
        if as_csv:
            click.echo(to_csv(columns, rows).encode(), nl=False)
        elif as_json or not rows:
            show(records, as_json, _NO_FIGURES.format(model=model))
        else:
            readable = [_readable(record) for record in records]
            click.echo(table(list(readable[0]), (list(each.values()) for each in readable)))
            for note in _notes(records):
                click.echo(note, err=True)

    options = [
        click.argument("model"),
        *own_options,
        click.option(
            "--by",
            multiple=True,
            default=by,
            show_default=bool(by),
            help=f"Split the rows by any of {dimensions}, with commas between.",
        ),
        *_FILTERS,
        click.option("--csv", "as_csv", is_flag=True, help="Print CSV, for spreadsheets."),
        json_option,
    ]
    command = with_client(run)
    for option in reversed(options):
        command = option(command)
    return click.command(name, help=summary)(command)


def _notes(records: Sequence[dict[str, Any]]) -> Iterator[str]:
    from shrinkship_registry.admin.analytics import SAVING, WEIGHING, WITHHOLDING

    if any(column.endswith("p50_ms") for column in records[0]):
        yield WEIGHING
    if "saved" in records[0]:
        yield SAVING
    for reason in {record.get("cannot_compare") for record in records} - {None}:
        yield f"Cannot compare: {reason}."
    if any(record["simulated"] for record in records):
        yield "Some of these figures are simulated."
    if any(record["withheld"] for record in records):
        yield f"Some reports of these days are withheld, so the figures may be incomplete. {WITHHOLDING}"


def _readable(record: dict[str, Any]) -> dict[str, str]:
    """A row for people, with each interval beside its figure."""
    cells = {}
    for name, value in record.items():
        stem = name.removesuffix("_ms")
        if name in _IN_NOTES or stem.endswith(("_low", "_high")):
            continue
        text = _figure(name, value)
        ends = [f"{stem}_{end}{name.removeprefix(stem)}" for end in ("low", "high")]
        if ends[0] in record:
            text += f" ({_figure(name, record[ends[0]])} to {_figure(name, record[ends[1]])})"
        cells[name.replace("_", " ")] = text
    if record.get("cannot_compare"):
        cells |= {"change": "cannot compare", "p50 ratio": "-", "p95 ratio": "-"}
    return cells


def _figure(name: str, value: object) -> str:
    if isinstance(value, float):
        return f"{value:.1%}" if name in _SHARES else f"{value:.0f}" if value >= 99.95 else f"{value:#.3g}"
    return "?" if value is None else str(value)


@click.command()
@click.argument("model")
@json_option
@with_client
def filters(client: "Client", model: str, as_json: bool) -> None:
    """List the tiers, variants, releases, chips and days that have figures, and the days with withheld reports."""
    found = client.filter_values(model)
    rows = ((name, ", ".join(map(str, getattr(found, name))) or None) for name in found.__struct_fields__)
    show(found, as_json, table(("filter", "values"), rows))


COMMANDS = [
    _view_command("latency", "Show p50, p95 and p99 in the field, with 95% intervals.", ["tier", "variant"]),
    _view_command("histogram", "Show the distribution of latency in the field.", []),
    _view_command("adoption", "Show each release's share of the usage reports.", ["day"]),
    _view_command("trials", "Show trials on devices, by verdict.", ["release", "variant"]),
    _view_command("outcomes", "Show how often each outcome that the app records was true.", ["release"]),
    _view_command("savings", "Show the bytes that devices fetched, against full downloads.", ["release"]),
    _view_command("lab", "Show each variant's latency on the publisher's machine against the field.", ["tier"]),
    _view_command(
        "compare",
        "Compare two releases' latency on the same mix of tiers and chips.",
        [],
        dimensions="tier, variant and chip",
        own_options=(click.argument("base", type=int), click.argument("candidate", type=int)),
    ),
    filters,
]
