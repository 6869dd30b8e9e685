"""No two views, and no one view at two times, subtract to a small cell.

Each simulated report adds one to a bucket of its own. A histogram then shows exactly which reports a row holds, and so
does the difference of two rows.
"""

import itertools
from collections import Counter
from datetime import timedelta

import numpy as np
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st
from sqlalchemy import delete

from shrinkship_bridge.protocol.report import BUCKETS, bucket_of
from shrinkship_registry.admin.analytics import DIMENSIONS, VIEWS, FieldQuery
from shrinkship_registry.field import analytics, sums
from shrinkship_registry.field.cells import MIN_REPORTS, Tally, bucket_measure
from shrinkship_registry.storage import tables
from tests.families import make_family
from tests.field import add_trials, add_usage, cell

ARRIVAL = st.tuples(
    st.sampled_from([1, 2, 9, 11, 19, 20, 21]),
    st.builds(
        cell,
        days_ago=st.sampled_from([1, 1, 2, 0]),
        release=st.sampled_from([1, 1, 1, 2]),
        tier=st.sampled_from(["entry", "entry", "entry", "flagship"]),
        chip=st.sampled_from(["a", "b", "c", "other"]),
    ),
)
SPLITS = [(), *((name,) for name in DIMENSIONS), ("chip", "day"), DIMENSIONS]
FILTERS = [{"chip": "a"}, {"chip": "other"}, {"tier": "entry"}, {"release": 1}, {"days": 1}]
QUERIES = [FieldQuery(by=by) for by in SPLITS] + [FieldQuery(by=by, **f) for by in ((), ("chip",)) for f in FILTERS]


def rows_now(registry):
    for query in QUERIES:
        rows = {}
        for bar in analytics.histogram(registry, "m", query):
            key = tuple(getattr(bar, name) for name in DIMENSIONS)
            rows.setdefault(key, set()).add(bucket_of(np.sqrt(bar.from_ms * bar.to_ms)))
        yield from map(frozenset, rows.values())


def forget_reports(registry):
    with registry.database.begin() as connection:
        for table in (tables.open_sums, tables.open_chips, tables.closed_days, tables.sheets):
            connection.execute(delete(table))


def test_no_difference_of_views_holds_under_twenty_reports(registry, publish, tmp_path):
    publish(make_family(tmp_path))
    seen = []

    @settings(max_examples=25, suppress_health_check=list(HealthCheck))
    @given(st.lists(st.tuples(st.lists(ARRIVAL, min_size=1, max_size=3), st.booleans()), min_size=2, max_size=3))
    @example([([(20, cell()), (1, cell(chip="rare"))], False), ([(1, cell())], False), ([(1, cell())], True)])
    @example([([(20, cell()), (20, cell(chip="a"))], False), ([(21, cell(days_ago=0, release=2))], True)])
    def check(steps):
        forget_reports(registry)
        buckets, rows = iter(range(BUCKETS - 200, BUCKETS)), {frozenset()}
        for arrivals, midnight in steps:
            for count, where in arrivals:
                marks = itertools.islice(buckets, count)
                sums.add_tallies(registry, [Tally(where, Counter(["reports", bucket_measure(n)])) for n in marks])
            if midnight:
                sums.close_days(registry, sums.today() + timedelta(1))
            rows.update(rows_now(registry))
        # Reports that are in exactly the same rows cannot be parted by adding and subtracting any number of them.
        together = Counter(frozenset(row for row in rows if report in row) for report in frozenset().union(*rows))
        assert all(size >= MIN_REPORTS for size in together.values())
        seen.append(len(together))

    check()
    assert max(seen) >= 3


def test_nothing_that_is_read_or_kept_depends_on_which_reports_were_withheld(registry, publish, tmp_path):
    publish(make_family(tmp_path))

    def with_withheld(count, where, verdict, outcomes):
        forget_reports(registry)
        add_usage(registry, 20, outcomes={"accepted": 3})
        add_trials(registry, 20, cell())
        add_usage(registry, count, where, outcomes=outcomes)
        add_trials(registry, count, where, verdict)
        names = sorted(VIEWS.keys() - {"compare"})
        rows = [row for name in names for query in QUERIES for row in getattr(analytics, name)(registry, "m", query)]
        assert all(row.withheld for row in rows)
        with registry.database.connect() as connection:
            return rows, analytics.filter_values(registry, "m"), sorted(connection.execute(tables.sheets.select()))

    one = with_withheld(1, cell(chip="a"), "passed", {})
    assert one == with_withheld(19, cell(release=2, variant="large", tier="flagship"), "crashed", {"accepted": 1})
