"""What a backup's newer snapshots know that the one being restored does not."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from shrinkship_bridge.errors import FormatError
from shrinkship_registry.backup.layout import Backup, Snapshot, read_lines
from shrinkship_registry.backup.verify import fault_of
from shrinkship_registry.releases.numbering import SPENT_SETTING
from shrinkship_registry.tokens import revoked_for_good

Row = dict[str, Any]


class NewerState(NamedTuple):
    """`rollouts` are rows of that table, `revoked` the hashes of tokens, and `spent` the highest release number."""

    rollouts: list[Row]
    revoked: set[str]
    spent: int


def read_newer_state(backup: Backup, restored: Snapshot) -> NewerState:
    """Read the snapshots after `restored`. They may be damaged, so each table that is still whole is used."""
    rollouts, revoked, spent = list[Row](), set[str](), [0]
    for number in backup.numbers():
        if number > restored.number:
            with suppress(FormatError, FileNotFoundError):
                snapshot = backup.snapshot(number)
                settings = {row["name"]: row["value"] for row in _rows(backup, snapshot, "settings")}
                rollouts += _rows(backup, snapshot, "rollouts")
                revoked |= revoked_for_good(_rows(backup, snapshot, "tokens"), settings)
                spent += [row["number"] for row in _rows(backup, snapshot, "releases")]
                spent.append(int(settings.get(SPENT_SETTING, 0)))
    return NewerState(rollouts, revoked, max(spent))


def _rows(backup: Backup, snapshot: Snapshot, name: str) -> Iterator[Row]:
    for table in snapshot.tables:
        path = backup.place(snapshot.number) / table.file_name
        if table.name == name and not fault_of(path, table.file):
            for batch in read_lines(path, list[Any]):
                yield from (dict(zip(table.columns, values, strict=True)) for values in batch)
