"""The commands that say who gets which variant."""

import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO

import click

from shrinkship.cli.options import FILE, NEW_FILE, json_option, with_client
from shrinkship.cli.output import plain, show, table, writing
from shrinkship.text_files import decode_text
from shrinkship_bridge.errors import InputError
from shrinkship_bridge.protocol.runtimes import ABIS, RUNTIMES

if TYPE_CHECKING:
    from shrinkship.client import Client
    from shrinkship.coverage import Coverage
    from shrinkship_registry.admin.selection import ExplainedRelease, Explanation, Sketch

_BUDGET = click.FloatRange(0, min_open=True)
_ABI = click.Choice(ABIS, case_sensitive=False)
_STATUSES = {
    "served": "Get a variant",
    "partly": "Only some units get one",
    "nothing": "Get nothing",
    "unknown": "The export does not say enough",
}
_SHOWN_GROUPS = 25


def _app_options(command: Callable[..., None]) -> Callable[..., None]:
    for option in (
        click.option("--contract", help="A contract's hash or its start.  [default: the newest live release's]"),
        click.option("--max-p95-ms", type=_BUDGET, help="The app's latency budget.  [default: the tier's]"),
        click.option("--max-memory-mb", type=_BUDGET, help="The app's memory budget.  [default: the tier's]"),
        click.option(
            "--runtime",
            "runtimes",
            multiple=True,
            help=f"A runtime that the app includes ({', '.join(RUNTIMES)}), as NAME or NAME-VERSION-BACKEND, such as "
            "executorch-1.6-xnnpack. Repeat for more.  [default: all that the releases need]",
        ),
    ):
        command = option(command)
    return command


def _megabytes(context: click.Context, parameter: click.Parameter, text: str | None) -> int | None:
    if text is None:
        return None
    found = re.fullmatch(r"(\d{1,7}(?:\.\d+)?)\s*(?:([mg])i?b?)?", text.strip().lower())
    if not found or (not found[2] and float(found[1]) < 128):
        raise click.BadParameter(f"give a size with its unit, such as 6GB or 5632MB, not {text!r}")
    return round(float(found[1]) * (1024 if found[2] == "g" else 1))


def _check_os(context: click.Context, parameter: click.Parameter, text: str | None) -> str | None:
    from shrinkship_registry.systems import reported_os

    try:
        reported_os(text or "")
    except InputError as error:
        raise click.BadParameter(str(error)) from error
    return text


@click.command()
@click.argument("model")
@click.argument("profile", required=False)
@click.option("--file", type=click.File("rb"), help="Read PROFILE from this file; - is standard input.")
@click.option("--chip", help="The chip's model without its maker, such as sm8550.  [default: unknown]")
@click.option("--ram", "ram_mb", callback=_megabytes, metavar="SIZE", help="Such as 6GB or 5632MB.  [default: 4GB]")
@click.option("--os", callback=_check_os, help="The OS and its major version.  [default: android-14]")
@click.option("--abi", type=_ABI, help="The ABI that the app runs as.  [default: arm64-v8a]")
@click.option("--speed", type=int, help="The speed class, 0 to 31.  [default: the publisher's machine's]")
@_app_options
@json_option
@with_client
def explain(
    client: "Client", model: str, profile: str | None, file: BinaryIO | None, as_json: bool, **fields: Any
) -> None:
    """Say which variant a device gets, and why each other one lost.

    PROFILE is JSON, or the last segment of a check-in's URL. Options override it, and can stand without it.
    """
    from shrinkship.client.selection import MAX_PROFILE_JSON, sketch_of

    if file and profile:
        raise click.UsageError("give PROFILE or --file, not both")
    if file:
        profile = decode_text(file.read(8 * MAX_PROFILE_JSON))  # enough to be refused as too long, in any encoding
    contract = fields.pop("contract")
    found = client.explain(model, profile, contract=contract, **_without_unset(fields))
    show(found, as_json, "\n".join(_explanation(found, sketch_of(profile, _without_unset(fields)))))


@click.command()
@click.argument("model")
@click.argument("export", type=FILE)
@click.option("--form-factor", "form_factors", multiple=True, help="Keep only these, such as Phone.  [default: all]")
@click.option("--min-sdk", type=click.IntRange(1), help="The app's minSdk. Older Android versions are left out.")
@click.option("--speed", type=int, help="A speed class, 0 to 31, for every model.  [default: the best case]")
@_app_options
@click.option("--csv", "csv_file", type=NEW_FILE, help="Write a row for each model here; - prints them instead.")
@json_option
@with_client
def coverage(client: "Client", model: str, export: Path, csv_file: Path | None, as_json: bool, **options: Any) -> None:
    """Show which phone models land in which tier, and which get nothing.

    EXPORT is the CSV file of the Google Play Console's device catalogue.
    """
    from shrinkship_registry.display.spreadsheet import to_csv

    piped = csv_file == Path("-")
    if piped and as_json:
        raise click.UsageError("--json and --csv - would both print: keep one")
    if csv_file and not piped and csv_file.exists() and csv_file.samefile(export):
        raise click.UsageError("--csv would overwrite the export: name another file")
    report = client.coverage_report(model, export, **_without_unset(options))
    if csv_file:
        with writing(csv_file), click.open_file(csv_file, "wb") as target:
            target.write(to_csv(*report.rows()).encode("utf-8" if piped else "utf-8-sig"))  # Excel needs the BOM
    if not piped:
        show(report, as_json, "\n".join(_summary(report)))


def _without_unset(options: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value not in (None, ())}


def _explanation(found: "Explanation", given: "Sketch") -> Iterator[str]:
    memory = f"{found.max_memory_mb:g} MB" if found.max_memory_mb else "any memory"
    latency = f"{found.max_p95_ms:g} ms at p95" if found.max_p95_ms else "any latency"
    yield f"Profile:  {found.profile.to_segment()}"
    if found.contract:
        yield f"Contract: {found.contract[:12]}"
    yield f"Tier:     {found.tier or 'none'} ({found.why_tier})"
    if found.tier:
        yield f"Budgets:  {memory}, {latency}"
    if found.withdrawn:
        yield f"Withdrawn releases: {', '.join(map(str, found.withdrawn))}"
    yield from map(plain, given.taken_as(found.profile))
    if found.note:
        yield f"\n{found.who_gets_nothing}: {found.note}."
    for role, release in (("stable", found.stable), ("candidate", found.candidate)):
        if release:
            yield from _release(role, release)


def _release(role: str, release: "ExplainedRelease") -> Iterator[str]:
    from shrinkship_registry.display.figures import size

    share = "paused, kept by devices that have it" if release.paused else f"{release.percent:g}% of the tier"
    yield f"\nRelease {release.release} ({role}, {share}): {release.outcome}"
    yield table(
        ("rank", "variant", "metric", "download", "memory", "expected p95", "why"),
        (
            (
                each.rank,
                each.variant,
                f"{each.metric:.4g}",
                size(each.download_bytes),
                size(each.peak_memory_bytes),
                f"{each.expected_p95_ms:g} ms",
                each.why,
            )
            for each in release.variants
        ),
    )


def _summary(report: "Coverage") -> Iterator[str]:
    total = len(report.models)
    yield f"Models: {total:,}" + (f" ({report.left_out:,} more were filtered out)" if report.left_out else "")
    for status, count in report.statuses.items():
        yield f"{_STATUSES[status]}: {count:,} ({count / total:.1%})"
    yield ""
    yield table(
        ("models", "tier", "release", "variant", "stepped down to", "candidate", "why nothing"),
        (
            [f"{g.models:,}", *(c or None for c in (g.tier, g.release, g.variant, g.stepped_down, g.candidate, g.why))]
            for g in report.groups[:_SHOWN_GROUPS]
        ),
    )
    if rest := report.groups[_SHOWN_GROUPS:]:
        yield f"... and {sum(each.models for each in rest):,} in smaller groups, which --csv and --json list"
    yield ""
    yield from map(plain, report.notes)


COMMANDS = [explain, coverage]
