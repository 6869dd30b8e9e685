import csv
import io
import json
import subprocess
import sys
from contextlib import closing

import numpy as np
import pytest
import urllib3
from click.testing import CliRunner

from shrinkship.cli import main
from shrinkship_bridge.errors import InputError
from shrinkship_registry.admin.analytics import VIEWS
from shrinkship_registry.errors import NotFoundError
from shrinkship_registry.registry import Registry
from tests.families import make_family
from tests.field import add_trials, add_usage, cell, timings


@pytest.fixture(scope="module", autouse=True)
def _filled(server, tmp_path_factory):
    rng, registry = np.random.default_rng(0), Registry.open(server.location)
    for release, ms in ((1, 10), (2, 15)):
        server.publish("field", make_family(tmp_path_factory.mktemp("family"), release))
        for days_ago in (1, 2):
            for chip, devices in (("7e10", 30), ("sm8550", 200)):
                where = cell(model="field", release=release, days_ago=days_ago, chip=chip)
                add_usage(registry, timings(rng, devices, ms), where, outcomes={"accepted": 3})
                add_trials(registry, 20, where)
    registry.close()


@pytest.fixture
def run(server):
    runner = CliRunner(env={"SHRINKSHIP_URL": server.url, "SHRINKSHIP_TOKEN": server.token})
    return lambda line: runner.invoke(main, line, catch_exceptions=False)


def test_a_frames_own_values_filter_the_next_one(server):
    every = server.client.latency("field", by=["chip", "day", "release"])
    assert every.chip.tolist() == ["7e10"] * 4 + ["sm8550"] * 4
    assert every.p99_high_ms.dtype == float
    first = every.iloc[0]
    one = server.client.latency("field", by=[], chip=first.chip, release=first.release, until=first.day)
    assert (one.reports.tolist(), one.p50_ms[0]) == ([30], first.p50_ms)


def test_each_view_is_a_frame_with_its_columns_even_when_empty(server):
    client = server.client
    for name in VIEWS.keys() - {"compare", "savings"}:
        full, empty = (getattr(client, name)("field", tier=tier) for tier in ("entry", "absent"))
        assert (full.empty, empty.empty, list(full)) == (False, True, list(empty))
    lab = client.lab("field", release=1).iloc[0]
    assert (lab.lab_p50_ms, lab.p50_ratio) == pytest.approx((0.08, 125), rel=0.05)
    assert client.compare("field", 1, 2).change.tolist() == ["slower"]


def test_a_tier_or_variant_is_found_in_any_letter_case(server):
    exact = server.client.latency("field", tier="entry", variant="small")
    assert not exact.empty
    assert server.client.latency("field", tier="Entry", variant="SMALL").equals(exact)


def test_bad_questions_are_named(server):
    for filters, message in (
        ({"since": "yesterday"}, "since"),
        ({"since": "2026-02-01", "until": "2026-01-01"}, "is after"),
        ({"tear": "entry"}, "tear"),
        ({"days": 0}, "days"),
    ):
        with pytest.raises(InputError, match=message):
            server.client.latency("field", **filters)
    with pytest.raises(InputError, match="two different releases"):
        server.client.compare("field", 1, 1)
    with pytest.raises(NotFoundError, match="no release 9"):
        server.client.compare("field", 1, 9)


def test_the_server_checks_a_query_itself(server):
    def status(query, token=server.token):
        url = f"{server.url}/v1/admin/models/field/latency?{query}"
        return urllib3.request("GET", url, headers={"Authorization": f"Bearer {token}"}).status

    for query in ("chip=%00", "chip=*total", f"release={2**70}", "days=99999999", "since=0000-01-01", "by=device"):
        assert status(query) == 400
    assert status("by=day&by=day&until=9999-12-31&days=36500") == 200
    assert status("", "wrong") == 401


def test_a_table_shows_intervals_and_says_what_is_weighed(run):
    result = run("latency field --by Release,chip --days 1")
    header, *lines = result.stdout.splitlines()
    assert (header.split()[:3], len(lines)) == (["release", "chip", "reports"], 4)
    assert "to ?)" in lines[0]
    assert "devices equally, not calls" in result.stderr
    assert "slower" in run("compare field 1 2 --by chip").stdout
    assert "No figures" in run("savings field").stdout
    assert "7e10, sm8550" in run("filters field").stdout
    for name in VIEWS.keys() - {"compare", "savings"}:
        assert len(run(f"{name} field").stdout.splitlines()) > 1


def test_a_table_says_what_is_withheld_and_what_cannot_be_compared(server, run, tmp_path):
    with closing(Registry.open(server.location)) as registry:
        for release in (1, 2):
            server.publish("rare", make_family(tmp_path, release))
            for chip in "ab":
                add_usage(registry, 15, cell(model="rare", release=release, chip=chip, days_ago=0))
        add_usage(registry, 1, cell(model="rare", tier="flagship", days_ago=0))
    server.close_day()
    result = run("compare rare 1 2")
    assert "cannot compare" in result.stdout
    assert "only rare chips" in result.stderr
    assert "are withheld" in result.stderr
    assert "withheld" not in run("latency field").stderr
    assert server.client.adoption("rare").withheld.all()


def test_csv_and_json_hold_the_same_figures(run):
    rows = list(csv.DictReader(io.StringIO(run("latency field --by chip --csv").stdout)))
    records = json.loads(run("latency field --by chip --json").stdout)
    assert [row["chip"] for row in rows] == ["'7e10", "sm8550"]
    assert [float(row["p95_ms"]) for row in rows] == [each["p95_ms"] for each in records]
    assert run("latency field --csv --json").exit_code == 2


def test_the_commands_import_nothing_heavy(server):
    code = (
        "import sys; from shrinkship.cli import main; main(sys.argv[1:], standalone_mode=False);"
        "assert not {'pandas', 'numpy', 'sqlalchemy'} & sys.modules.keys()"
    )
    command = [sys.executable, "-c", code, "latency", "field", "--csv", "--url", server.url, f"--token={server.token}"]
    assert subprocess.run(command, capture_output=True, check=True).stdout.startswith(b"tier,variant,reports")
