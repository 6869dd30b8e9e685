"""A model in the middle of a rollout, and the requests that a simulated fleet makes for it."""

import random
from pathlib import Path

import msgspec
from msgspec.structs import replace

from shrinkship_bridge.protocol.profile import Profile
from shrinkship_bridge.protocol.report import SAMPLES, Report, Reports, TrialReport, UsageReport, bucket_of
from shrinkship_registry.tiers import Tier, tier_of
from tests.families import CONTRACT, Spec, make_family
from tests.servers import Server, phone

MODEL = "digits"
PROFILES, CHIPS, REPORTS = 5000, 400, 20_000
RELEASES = 4
TIERS = (
    Tier("entry", min_metric=0.90),
    Tier("mid", min_ram_mb=4000, min_metric=0.93),
    Tier("flagship", min_ram_mb=8000, min_metric=0.95),
)
SPECS = (Spec("tiny", 16, 0.91), Spec("small", 32, 0.92), Spec("medium", 64, 0.94), Spec("large", 128, 0.96))
_PICKS = {"entry": "tiny", "mid": "medium", "flagship": "large"}


def publish(server: Server, folder: Path) -> None:
    """The last release is the candidate, and each has patches from those before."""
    for version in range(1, RELEASES + 1):
        release = server.publish(MODEL, make_family(folder / f"v{version}", version, SPECS, TIERS))
        server.client.rollout(MODEL, release, percent=100 if version < RELEASES else 20)


def write_requests(server: Server, folder: Path) -> list[Path]:
    """Files for requests.lua: check-ins, usage reports and trial reports, with one report to a request."""
    rng = random.Random(0)
    by_chip = _profiles(rng)
    app_key = server.client.device_config(MODEL, trusted_keys=server.signing_key).app_key
    # The n-th most common chip has 1/n of the devices of the first.
    senders = [rng.choice(each) for each in rng.choices(by_chip, [1 / n for n in range(1, CHIPS + 1)], k=REPORTS)]
    offers = [server.offer_url(MODEL, each).removeprefix(server.url) for profiles in by_chip for each in profiles]
    files = {"offers": rng.sample(offers, len(offers))}
    for kind in ("usage", "trial"):
        bodies = (Reports(app_key, (_report(rng, kind, each),)) for each in senders)
        files[kind] = [f"/v1/reports\t{msgspec.json.encode(body).decode()}" for body in bodies]
    for name, lines in files.items():
        (folder / name).write_text("\n".join(lines))
    return [folder / name for name in files]


def _profiles(rng: random.Random) -> list[list[Profile]]:
    chips = [(phone(chip=f"chip{n}"), rng.randint(5, 15)) for n in range(CHIPS)]
    found: list[dict[Profile, None]] = [{} for _ in chips]
    for n in range(PROFILES):
        (usual, speed), known = chips[n % CHIPS], found[n % CHIPS]
        while len(known) <= n // CHIPS:
            ram_mb, android = rng.choice((2048, 3072, 4096, 6144, 8192, 12288)), rng.randint(10, 16)
            known[replace(usual, ram_mb=ram_mb, os=f"android-{android}", speed=speed + rng.randint(-1, 1))] = None
    return [list(each) for each in found]


def _report(rng: random.Random, kind: str, profile: Profile) -> Report:
    tier = tier_of(profile, TIERS)
    assert tier
    about = {
        "model": MODEL,
        "contract": CONTRACT.hash,
        "release": RELEASES if rng.random() < 0.2 else RELEASES - 1,
        "variant": _PICKS[tier.name],
        "profile": profile.to_segment(),
    }
    usual_ms = 10 * 2 ** ((10 - profile.speed) / 2) * rng.lognormvariate(0, 0.2)
    if kind == "trial":
        return TrialReport(**about, verdict="passed", p95=bucket_of(usual_ms), downloaded_bytes=500)
    samples = tuple(sorted(bucket_of(usual_ms * rng.lognormvariate(0, 0.25)) for _ in range(SAMPLES)))
    return UsageReport(**about, samples=samples, outcomes={"accepted": rng.randint(0, 4)})
