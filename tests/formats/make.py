"""Write this version's fixtures: `python -m tests.formats.make`, from the repository's root.

Run it for a release that changes a stored format. A released version's folder is never rewritten or removed: it stands
for the files that users hold. The signing key is thrown away.
"""

import json
import shutil
import sqlite3
import sys
from contextlib import closing
from datetime import UTC, date, datetime, time
from importlib.metadata import version
from pathlib import Path
from tempfile import TemporaryDirectory

import msgspec
import torch
from msgspec.structs import replace

import shrinkship as ss
from shrinkship_bridge import Bridge
from shrinkship_bridge.local.device import Clock
from shrinkship_registry.delta import make_patch
from shrinkship_registry.field import sums
from shrinkship_registry.registry import Registry
from tests.bridge.app import PROFILE, X
from tests.families import Spec, make_family
from tests.field import add_trials, add_usage, cell
from tests.formats.released import ADMIN_TOKEN
from tests.formats.training import RECIPE, rows_of, untrained_teacher
from tests.servers import serving

SPECS = (Spec("small", 4, 0.91, threshold=0.5, space="first"), Spec("large", 8, 0.96, threshold=0.6, space="first"))
CLOSED_DAY, OPEN_DAY = date(2024, 1, 1), date(2024, 1, 2)  # before any clock that will run the tests


def release_history(out, work):
    """Release 1 is bundled, 2 is stable, 3 fails its trial and is withdrawn, and 4 is a paused candidate."""
    families = {number: make_family(work / f"v{number}", number, SPECS) for number in (1, 2, 3, 4)}
    families[3].record = replace(families[3].record, variants=tuple(map(spoiled, families[3].record.variants)))
    (work / "home").mkdir()
    (work / "home/admin.token").write_text(ADMIN_TOKEN)
    with serving(work, embedded=True) as server:
        client = server.client
        server.ship("digits", families[1])
        client.bundle("digits", 1, out / "bundle", trusted_keys=server.signing_key)
        config = client.device_config("digits", trusted_keys=server.signing_key)
        clock = Clock(datetime.combine(OPEN_DAY, time(12), UTC).timestamp)
        with Bridge(config, out / "cache", profile=PROFILE, clock=clock).model("digits") as model:
            model.update()
            outputs = {1: model.run(X)[0].ravel().tolist()}
            for number in (2, 3):
                server.ship("digits", families[number], min_release=1)
                model.update()
                model.reload()
            outputs[2] = model.run(X)[0].ravel().tolist()
            model.record_outcome("accepted")
        client.rollback("digits", reason="wrong output")
        client.rollout("digits", server.publish("digits", families[4], min_release=1), tier="entry", percent=10)
        client.pause("digits")
        client.deny("digits", "large", chip="mt6765")
        client.create_token("reader", role="analyst")
        client.create_token("former", role="analyst")
        client.revoke_token("former")
        (out / "manifest.json").write_bytes(server.fetch(client.release("digits", 2).manifest.sha256).data)
    (out / "device.json").write_bytes(msgspec.json.encode(replace(config, server="https://models.example.com")))
    for lock in out.glob("cache/*/*.lock"):
        lock.unlink()
    old, new = (families[number].variants[0].path for number in (1, 2))
    make_patch(old, new, out / "1-to-2.patch")
    return {"contract": config.contracts["digits"], "family_2": families[2].record.hash, "outputs": outputs}


def spoiled(variant):
    sample = replace(variant.signed.sample, outputs=((1e6,) * 10,))
    return replace(variant, signed=replace(variant.signed, sample=sample))


def home_with_reports(out, home):
    with closing(Registry.open(home)) as registry:
        today = cell(model="digits", days_ago=0, release=2)
        add_usage(registry, 25, today, outcomes={"accepted": 3})
        add_trials(registry, 30, today)
        sums.close_simulated_day(registry, CLOSED_DAY)
        add_usage(registry, 21, today._replace(day=OPEN_DAY))
    shutil.copytree(home / "blobs", out / "blobs")
    with closing(sqlite3.connect(home / "registry.db")) as database:
        database.execute("VACUUM")
    shutil.copy(home / "registry.db", out)


def saved_family(out):
    torch.manual_seed(0)
    teacher = untrained_teacher()
    rows = rows_of(teacher)
    family = ss.compress(teacher, train=rows, val=rows, **RECIPE)
    family.save(out)
    return {"family": family.record.hash}


def main():
    final = Path(__file__).parent / version("shrinkship")
    if final.exists():
        sys.exit(f"{final} exists, and a version's fixtures are never rewritten")
    with TemporaryDirectory() as scratch:
        work, out = Path(scratch), Path(scratch, "out")
        expected = release_history(out, work) | saved_family(out / "family")
        home_with_reports(out / "home", work / "home")
        (out / "expected.json").write_text(json.dumps(expected, indent=2) + "\n")
        shutil.copytree(out, final)


if __name__ == "__main__":
    main()
