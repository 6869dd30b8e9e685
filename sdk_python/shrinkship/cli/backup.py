"""`shrinkship backup`, `restore` and `verify`."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import click

from shrinkship.cli.options import FOLDER, json_option, location_options
from shrinkship.cli.output import show, table
from shrinkship_registry.extras import needs_extra
from shrinkship_registry.location import Location

if TYPE_CHECKING:
    from shrinkship_registry.backup import Outcome
    from shrinkship_registry.backup.verify import Verdict

DAMAGE_EXIT = 8
_snapshot_option = click.option(
    "--snapshot", type=click.IntRange(1), help="The snapshot's number.  [default: the newest]"
)


@click.command(context_settings={"show_default": True})
@click.argument("folder", type=FOLDER)
@location_options
@click.option("--keep", type=click.IntRange(1), default=7, help="Snapshots to keep in the folder.")
@click.option("--open-day", is_flag=True, help="Include today's sums, which can reveal single devices' reports.")
@json_option
def backup(folder: Path, location: Location, keep: int, open_day: bool, as_json: bool) -> None:
    """Add a snapshot of a registry to FOLDER. The registry may be serving."""
    with needs_extra("server"):
        from shrinkship_registry.backup import back_up

    outcome = back_up(location, folder, keep=keep, open_day=open_day)
    _report(outcome, as_json, f"Wrote snapshot {outcome.snapshot} to {folder}. {_copied(outcome)}")


@click.command()
@click.argument("folder", type=FOLDER)
@location_options
@_snapshot_option
@click.option(
    "--skip-releases",
    type=click.IntRange(0),
    help="Release numbers to leave out, as devices may hold releases that the backup does not. "
    "0 if nothing was published since.  [default: 100, and one for each minute of the snapshot's age]",
)
@click.option("--partial", is_flag=True, help="Go on even if the backup has lost files.")
@click.option(
    "--move", is_flag=True, help="The server was stopped before the snapshot, so keep its rollouts and tokens in force."
)
@click.option("--files-only", is_flag=True, help="Only put back the files that a registry in use has lost.")
@json_option
def restore(
    folder: Path,
    location: Location,
    snapshot: int | None,
    skip_releases: int | None,
    partial: bool,
    move: bool,
    files_only: bool,
    as_json: bool,
) -> None:
    """Make a new registry from the backup in FOLDER."""
    with needs_extra("server"):
        from shrinkship_registry import backup

    if files_only:
        if snapshot or partial or move or skip_releases is not None:
            raise click.UsageError("--files-only goes with none of --snapshot, --skip-releases, --partial and --move")
        outcome = backup.restore_files(folder, location)
        _report(outcome, as_json, _copied(outcome))
        return
    outcome = backup.restore(folder, location, number=snapshot, skip=skip_releases, partial=partial, move=move)
    lines = [
        f"Restored snapshot {outcome.snapshot} of {outcome.created:%Y-%m-%d %H:%M} UTC to {location}.",
        _copied(outcome),
    ]
    if outcome.next_release:
        lines.append(f"Each model's next release is {outcome.next_release}, past any that devices may hold.")
    if not move:
        lines += _next_steps(outcome)
    _report(outcome, as_json, "\n".join(lines))


@click.command()
@click.argument("folder", type=FOLDER, required=False)
@location_options
@_snapshot_option
@json_option
def verify(folder: Path | None, location: Location, snapshot: int | None, as_json: bool) -> None:
    """Check every file of the backup in FOLDER, or with no FOLDER of a registry."""
    with needs_extra("server"):
        from shrinkship_registry.backup.layout import Backup
        from shrinkship_registry.backup.verify import verify_backup, verify_registry

    if folder:
        chosen = Backup(folder).snapshot(snapshot)
        verdict = verify_backup(Backup(folder), chosen)
        what = f"snapshot {chosen.number} of {chosen.created:%Y-%m-%d %H:%M} UTC"
    elif snapshot:
        raise click.UsageError("--snapshot needs the backup's folder")
    else:
        verdict, what = verify_registry(location), str(location)
    summary = f"Checked {verdict.files} files ({verdict.bytes:,} bytes) of {what}."
    _report(verdict, as_json, summary if verdict.damage else f"{summary} All are whole.")


def _next_steps(outcome: Outcome) -> Iterator[str]:
    yield "\nThe snapshot cannot know what was withdrawn, denied, paused or revoked after it."
    yield "\nThe old admin token is revoked. A server writes a new admin.token, or needs a new SHRINKSHIP_ADMIN_TOKEN."
    if outcome.suspended:
        yield f"\nThese tokens are suspended: {', '.join(outcome.suspended)}."
        yield "Confirm each one that was not revoked since: shrinkship tokens confirm NAME"
    if outcome.reviews:
        yield "\nNo release is on offer: devices keep what they run, and new ones get nothing from the server."
        yield "Start the server, and repeat every later withdrawal and denial. Then roll out what is still good:"
    for review in outcome.reviews:
        yield f"\n  # {review.model}, contract {review.contract[:12]}, was {review.was}"
        yield from (f"  {command}" for command in review.commands)


def _copied(outcome: Outcome) -> str:
    return f"Copied {outcome.copied} of {outcome.files} files ({outcome.copied_bytes:,} bytes)."


def _report(result: Outcome | Verdict, as_json: bool, text: str) -> None:
    rows = [
        (each.fault, each.kind, each.path, ", ".join(f"{model} {number}" for model, number in each.releases) or "all")
        for each in result.damage
    ]
    show(result, as_json, f"{text}\n\n{table(('FAULT', 'KIND', 'FILE', 'RELEASES'), rows)}" if rows else text)
    if rows:
        raise click.exceptions.Exit(DAMAGE_EXIT)


COMMANDS = (backup, restore, verify)
