"""States of a running server that no call of the client brings about."""

from collections import Counter
from contextlib import closing, contextmanager

from sqlalchemy import delete, insert

from shrinkship_registry.backup import review
from shrinkship_registry.field import sums
from shrinkship_registry.field.cells import Cell, Tally
from shrinkship_registry.registry import Registry
from shrinkship_registry.releases.numbering import SPENT_SETTING
from shrinkship_registry.storage import tables


def crash_trials(server, model, release, tier):
    """Add enough crashed trials for the guard to call the release worse."""
    cell = Cell(sums.today(), model, "trial", release, "small", tier, "sm8550")
    with closing(Registry.open(server.location)) as registry:
        sums.add_tallies(registry, [Tally(cell, Counter({"reports": 1, "verdict:crashed": 1}), speed=10)] * 30)


@contextmanager
def skip_release_numbers(server, up_to):
    """Skip release numbers as a restore does. That affects every model, so it is undone for the other tests."""
    with closing(Registry.open(server.location)) as registry:
        with registry.database.begin() as connection:
            connection.execute(insert(tables.settings).values(name=SPENT_SETTING, value=str(up_to)))
        try:
            yield
        finally:
            with registry.database.begin() as connection:
                connection.execute(delete(tables.settings).filter_by(name=SPENT_SETTING))


def take_off_offer(server, model):
    """Take every release off offer as a restore does, but for one model only, since tests share the server."""
    with closing(Registry.open(server.location)) as registry, registry.database.begin() as connection:
        others = connection.execute(
            delete(tables.rollouts).where(tables.rollouts.c.model != model).returning(tables.rollouts)
        )
        kept = [dict(row) for row in others.mappings()]
        review.take_off_offer(connection, [])
        for row in kept:
            connection.execute(insert(tables.rollouts).values(row))
