"""What the guard has seen of each release in each tier."""

from collections.abc import Sequence

from sqlalchemy import Connection

from shrinkship_registry.cells import Tally


def add_evidence(connection: Connection, tallies: Sequence[Tally]) -> None:
    """Called in the transaction that adds the reports."""


def forget_evidence(connection: Connection, model: str, release: int, tier: str) -> None:
    """Called when someone overrules the guard, so that it judges the release on new outcomes."""
