"""A registry with something in every table, made without a server, and ways to compare two."""

import json
import signal
import subprocess
import sys
from collections import Counter
from contextlib import closing
from io import BytesIO

from click.testing import CliRunner
from cryptography.hazmat.primitives.asymmetric import ec
from sqlalchemy import select

from shrinkship.cli import main
from shrinkship_bridge.protocol import signatures
from shrinkship_registry import publishing, rollouts, tokens
from shrinkship_registry.admin.access import TokenRequest
from shrinkship_registry.admin.releases import Draft, Publication
from shrinkship_registry.admin.rollouts import ChangeRequest, RollOut
from shrinkship_registry.field import sums
from shrinkship_registry.registry import Registry
from shrinkship_registry.storage import tables
from tests.families import make_family
from tests.field import add_trials, add_usage, cell

KEY = ec.generate_private_key(ec.SECP256R1())
REASON = 'naïve 理由 😀\n"quoted"\r\\'

# Runs the command line, and dies without warning at the n-th time that it opens or renames a path with some text in it.
_DOOMED = """
import os, signal, sys
from shrinkship.cli import main
wanted, text, left = sys.argv[1], sys.argv[2], [int(sys.argv[3])]
def watch(event, arguments):
    if event == wanted and text in str(arguments[0]):
        left[0] -= 1
        if not left[0]:
            os.kill(os.getpid(), signal.SIGKILL)
sys.addaudithook(watch)
main(sys.argv[4:])
"""


def opened(location):
    return closing(Registry.open(location))


def publish(registry, family, model="m"):
    plan = publishing.plan(registry, model, Draft(family.record))
    for file in plan.missing:
        registry.private.put(BytesIO(family.paths[file.sha256].read_bytes()), file.sha256)
    signed = signatures.sign(family.record.manifest(model, plan.release, 0), [KEY])
    return publishing.publish(registry, model, Publication(Draft(family.record), signed), "pipeline")


def fill(location, folder, **family):
    """Two releases, a rollout, a closed day, and an open one in which the chip "lonely" has one device."""
    with opened(location) as registry:
        for version in (1, 2):
            publish(registry, make_family(folder, version, **family))
        rollouts.apply(registry, "m", ChangeRequest(RollOut(1), reason=REASON), "ops")
        tokens.log_in(registry, tokens.create_token(registry, TokenRequest("reader", "analyst"), "admin").token)
        add_usage(registry, 25)
        add_trials(registry, 25, cell())
        sums.close_days(registry, sums.today())
        add_usage(registry, 1, cell(days_ago=0, chip="lonely"))
        add_trials(registry, 1, cell(days_ago=0, chip="lonely"))
    return location


def rows_of(location):
    with opened(location) as registry, registry.database.connect() as connection:
        every = tables.metadata.tables.items()
        return {name: Counter(map(tuple, connection.execute(select(table)))) for name, table in every}


def assert_copied(source, target):
    """What a backup with the open day must carry over, which is all but the means to log in."""
    old, new = rows_of(source), rows_of(target)
    assert all(old.values()), "`fill` must put a row in every table"
    assert not new.pop("logins")
    assert [row[3] for row in new["audit"] - old["audit"]] == ["restore"]
    assert not old["audit"] - new.pop("audit")
    assert [name for name, _ in old["settings"] - new.pop("settings")] == ["cookie_key"]
    assert new == {name: old[name] for name in new}
    with opened(source) as before, opened(target) as after:
        for was, now in ((before.public, after.public), (before.private, after.private)):
            assert list(now.files()) == list(was.files())
            assert all(map(now.intact, was.files()))


def options(location):
    return [f"--home={location.home}", f"--database={location.database or ''}", f"--blobs={location.blobs or ''}"]


def run(location, *arguments, code=0):
    result = CliRunner().invoke(main, [*map(str, arguments), *options(location)], catch_exceptions=False)
    assert result.exit_code == code, result.output
    return json.loads(result.stdout) if "--json" in arguments else result.output


def run_until_killed(location, moment, *arguments):
    command = [sys.executable, "-c", _DOOMED, *map(str, (*moment, *arguments)), *options(location)]
    assert subprocess.run(command).returncode == -signal.SIGKILL
