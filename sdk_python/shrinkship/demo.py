"""The whole path in one go, on scikit-learn's digits: teacher, family, release, fleet, update and field latency."""

from collections.abc import Sequence
from contextlib import closing
from datetime import timedelta
from pathlib import Path
from tempfile import TemporaryDirectory

import msgspec
import numpy as np
from rich import box
from rich.console import Console
from rich.table import Table

from shrinkship.client import Client
from shrinkship.compression.demo_models import Digits
from shrinkship.family import Family
from shrinkship.fleet import Fleet, Phone
from shrinkship.keys import make_key
from shrinkship_bridge import UpdateResult
from shrinkship_bridge.errors import InputError, ShrinkshipError
from shrinkship_registry.display.figures import percent, size
from shrinkship_registry.field.sums import close_simulated_day, today
from shrinkship_registry.registry import Registry
from shrinkship_registry.tiers import Tier
from shrinkship_server.processes.admin_token import admin_token

MODEL = "digits"
TIERS = (
    Tier("entry", max_drop=0.1),
    Tier("mid", min_ram_mb=3000, max_drop=0.03),
    Tier("flagship", min_ram_mb=6000, max_drop=0.01),
)
# For each tier: a made-up chip, its RAM, and how many times slower than this machine it pretends to be.
CHIPS = {"entry": ("simulated-a", 2048, 8), "mid": ("simulated-b", 4096, 4), "flagship": ("simulated-c", 8192, 1.5)}
PHONES_PER_TIER = 24  # a little over the 20 reports under which a figure is withheld
DAYS_PER_RELEASE = 2


def run_demo(home: Path, url: str, console: Console) -> None:
    """Run the demo's six steps against the server at `url`, which serves the registry in `home`."""
    steps = iter(range(1, 7))

    def step(text: str) -> None:
        console.print(f"\n[bold]{next(steps)}/6 {text}", highlight=False)

    client, key = Client(url, admin_token(home)), home / "signing.pem"
    if others := set(client.models()) - {MODEL}:
        raise InputError(f"{home} serves {min(others)!r}, whose figures the demo would spoil; give it another --home")
    digits = Digits()
    if not key.exists():
        make_key(key)

    def ship(family: Family) -> int:
        console.print(family.summary(), markup=False, highlight=False, soft_wrap=True)
        release = client.publish(MODEL, family, signing_key=key, quiet=True)
        client.rollout(MODEL, release, percent=100, reason="The demo ships each release to every device")
        console.print(f"Signed, published and rolled out release {int(release)}.", highlight=False)
        return release

    step("Train a teacher on handwritten digits, and compress it for three tiers")
    first = digits.family(TIERS, previous=None)
    step("Publish it")
    ship(first)
    config = client.device_config([MODEL], trusted_keys=key)
    (home / "device.json").write_bytes(msgspec.json.format(msgspec.json.encode(config)))

    step(f"Update {len(TIERS) * PHONES_PER_TIER} simulated phones, each a real bridge, and let them use it")
    days = (today() - timedelta(ago) for ago in range(2 * DAYS_PER_RELEASE, 0, -1))
    with (
        TemporaryDirectory(prefix="shrinkship-fleet-") as caches,
        Fleet(config, MODEL, caches, _phones()) as fleet,
        closing(Registry.open(home)) as registry,
    ):

        def use() -> None:
            for _ in range(DAYS_PER_RELEASE):
                fleet.use(digits.calls(30))
                fleet.next_day()
                close_simulated_day(registry, next(days))

        installs = fleet.update()
        _print_updates(installs, console)
        use()
        step("Retrain the teacher to read faded scans too, and update the shipped students from it")
        second = digits.family(TIERS, previous=first)
        step("Publish that, and update the phones again")
        release = ship(second)
        updates = fleet.update()
        _print_updates(updates, console)
        step(f"Use the model for {DAYS_PER_RELEASE} more simulated days, and read the phones' reports")
        use()
    console.print(_results_table(client, release, second, installs, updates))


def _phones() -> list[Phone]:
    spread = np.random.default_rng(0).lognormal(0, 0.2, PHONES_PER_TIER).tolist()
    return [
        Phone({"chip": chip, "ram_mb": ram}, slowdown * each)
        for chip, ram, slowdown in CHIPS.values()
        for each in spread
    ]


def _print_updates(results: Sequence[UpdateResult], console: Console) -> None:
    if failed := [result for result in results if result.status != "activated"]:
        raise ShrinkshipError(f"{len(failed)} phones did not update: {failed[0]}")
    total, patched = sum(result.downloaded_bytes for result in results), sum(result.patched for result in results)
    console.print(
        f"All {len(results)} updated, {patched} of them by patch, with {size(total)} in all.", highlight=False
    )


def _results_table(
    client: Client, release: int, family: Family, installs: Sequence[UpdateResult], updates: Sequence[UpdateResult]
) -> Table:
    rows = client.latency(MODEL, by=["release", "tier"]).to_dict("records")
    field = {row["tier"]: row for row in rows if row["release"] == release}
    savings = client.savings(MODEL, by=["release", "tier"]).to_dict("records")
    saved = {row["tier"]: row["saved"] for row in savings if row["release"] == release}
    metrics = {variant.name: variant.metric for variant in family.variants}
    columns = ("tier", "variant", "accuracy", "install", "update", "saved", "p50 ms*", "p95 ms*")
    caption = "Install and update are all that a phone fetched for a release: the check-in that offered it, the "
    caption += "manifest and the files, without HTTP headers. Saved is against the same update without patches.\n"
    caption += "* From the phones' reports. Device speeds are simulated: real timings on this machine, times "
    caption += ", ".join(f"{slowdown:g} for {tier}" for tier, (_, _, slowdown) in CHIPS.items()) + "."
    table = Table(
        *columns,
        title=f"{MODEL}, release {int(release)}",
        caption=caption,
        box=box.SIMPLE_HEAD,
        padding=(0, 1, 0, 0),
        show_edge=False,
    )
    for tier, install, update in zip(CHIPS, installs[::PHONES_PER_TIER], updates[::PHONES_PER_TIER], strict=True):
        variant, first, later = str(update.variant), install.downloaded_bytes, update.downloaded_bytes
        times = (f"{field[tier][column]:.3f}" for column in ("p50_ms", "p95_ms"))
        table.add_row(tier, variant, f"{metrics[variant]:.1%}", size(first), size(later), percent(saved[tier]), *times)
    return table
