"""A simulated fleet: phones check in, download what they lack and report, while an operator rolls a release out.

    locust -f benchmarks/locustfile.py --headless --users 40 --run-time 5m --device-config device.json

Each user makes one phone's visit a second. With `--candidate N` and SHRINKSHIP_TOKEN, release N goes to 5%, 25%, 50%
and 100% during the run. The reports are made up and they count, so never aim this at a server that real phones use.
"""

import base64
import functools
import hashlib
import json
import os
import random
import ssl
from collections import Counter
from pathlib import Path
from urllib.parse import urljoin

import gevent
import msgspec
from gevent.pool import Group
from locust import FastHttpUser, constant_throughput, events, task

from shrinkship.client import Client
from shrinkship_bridge.protocol.config import DeviceConfig
from shrinkship_bridge.protocol.manifest import Manifest
from shrinkship_bridge.protocol.offer import Offer
from shrinkship_bridge.protocol.profile import Profile, Runtime
from shrinkship_bridge.protocol.report import SAMPLES, Reports, TrialReport, UsageReport, bucket_of
from shrinkship_bridge.rules.patch_chain import cheapest_chain
from shrinkship_bridge.rules.releases import cohort

CHIPS, HANDSETS, STEPS = 300, 3000, (5, 25, 50, 100)
NEW_INSTALLS, VISITS_A_DAY = 0.05, 4

holdings = {}  # a phone's release and variant
manifests = {}
counts = Counter()
posts = Group()  # these outlive a user that Locust kills at the end, so that every report's answer is counted


@events.init_command_line_parser.add_listener
def add_options(parser):
    parser.add_argument("--device-config", default="device.json", help="The app's device.json. Its first model is used")
    parser.add_argument("--phones", type=int, default=50_000, help="The size of the fleet")
    parser.add_argument("--candidate", type=int, default=0, help="A published release to roll out during the run")
    parser.add_argument("--counts", default="", help="A file for the totals, as JSON")


@events.init.add_listener
def read_config(environment, **_):
    config = msgspec.json.decode(Path(environment.parsed_options.device_config).read_bytes(), type=DeviceConfig)
    Phones.host, Phones.app_key = config.server, config.app_key
    Phones.model, Phones.contract = next(iter(config.contracts.items()))


@events.test_start.add_listener
def start_rollout(environment, **_):
    options = environment.parsed_options
    for step, percent in enumerate(STEPS if options.candidate else (), 1):
        gevent.spawn_later(step * (options.run_time or 600) / (len(STEPS) + 1), roll_out, options.candidate, percent)


def roll_out(release, percent):
    with events.request.measure("POST", "rollout"):
        Client(Phones.host, os.environ["SHRINKSHIP_TOKEN"]).rollout(Phones.model, release, percent=percent)


@events.quitting.add_listener
def write_counts(environment, **_):
    posts.join()
    counts["requests"], counts["errors"] = environment.stats.total.num_requests, environment.stats.total.num_failures
    counts["profiles"] = len({profile_of(phone) for phone in holdings})
    if path := environment.parsed_options.counts:
        Path(path).write_text(json.dumps(counts))


@functools.cache
def profile_of(phone):
    """A few chips are common and most are rare. The chip sets the speed, and roughly the RAM."""
    rng = random.Random(phone % HANDSETS)
    chip = int(CHIPS ** rng.random())
    grade = random.Random(f"chip {chip}").randrange(5)
    return Profile(
        chip=f"chip{chip}",
        ram_mb=(2048, 3072, 4096, 6144, 8192, 12288)[grade + rng.randrange(2)],
        os=f"android-{rng.randint(10, 16)}",
        abi="arm64-v8a",
        runtimes=(Runtime("executorch", "1.6", ("xnnpack",)), Runtime("onnxruntime", rng.choice(["1.32", "1.33"]))),
        speed=6 + 2 * grade + rng.randrange(2),
    )


class Phones(FastHttpUser):
    """Connections are kept open, as a CDN's are, so TLS handshakes are not part of the load."""

    wait_time = constant_throughput(1)
    insecure = False

    @staticmethod
    def ssl_context_factory(**_):
        return ssl.create_default_context()  # which reads SSL_CERT_FILE

    def on_start(self):
        gevent.sleep(random.random())  # or all users would visit at the same moment of each second

    @task
    def visit(self):
        phone = random.randrange(self.environment.parsed_options.phones)
        profile = profile_of(phone)
        url = f"{self.host}/v1/offers/{self.model}/{self.contract}/{profile.to_segment()}"
        answer = self.client.get(url, name="check-in", headers={"Accept-Encoding": "gzip"})
        if answer.status_code != 200:
            return
        offer = msgspec.json.decode(answer.content, type=Offer)
        wanted = offer.stable
        if offer.candidate and cohort(str(phone), self.model, offer.candidate.release) < offer.cohorts:
            wanted = offer.candidate
        if not wanted or not wanted.choices:
            counts["empty offers"] += 1
            return

        def fetch(file, name):
            return self.download(urljoin(url, offer.urls.get(file.sha256, offer.files + file.sha256)), file, name)

        if phone not in holdings and random.random() > NEW_INSTALLS and manifests:
            first = min(manifests)  # most phones had the app before the run began
            holdings[phone] = first, variant_of(first, wanted.choices[0].variant)
        release, variant = holdings.get(phone, (0, None))
        if release < wanted.release:
            self.update(phone, wanted, variant, fetch)
        elif random.random() < 1 / VISITS_A_DAY:
            samples = tuple(sorted(bucket_of(timing_ms(variant, profile)) for _ in range(SAMPLES)))
            self.report(phone, UsageReport, samples=samples)

    def update(self, phone, wanted, held, fetch):
        if not (envelope := fetch(wanted.manifest, "manifest")):
            return
        if wanted.release not in manifests:
            payload = base64.b64decode(json.loads(envelope)["payload"])
            manifests[wanted.release] = msgspec.json.decode(payload, type=Manifest)
        variant = variant_of(wanted.release, wanted.choices[0].variant)
        chain = cheapest_chain(wanted.patches, [held.file.sha256] if held else [], variant.file)
        if all(fetch(patch.file, "patch" if held else "full download") for patch in chain):
            holdings[phone] = wanted.release, variant
            p95, cost = bucket_of(timing_ms(variant, profile_of(phone))), sum(patch.file.size for patch in chain)
            self.report(phone, TrialReport, verdict="passed", p95=p95, downloaded_bytes=cost)

    def download(self, url, file, name):
        with self.client.get(url, name=name, catch_response=True) as answer:
            if answer.status_code != 200:
                return None
            if hashlib.sha256(answer.content).hexdigest() != file.sha256:
                return answer.failure("the file does not match its hash")
            return answer.content

    def report(self, phone, kind, **fields):
        release, variant = holdings[phone]
        about = {"model": self.model, "contract": self.contract, "release": release, "variant": variant.name}
        body = Reports(self.app_key, (kind(profile=profile_of(phone).to_segment(), **about, **fields),))
        posts.spawn(self.post, msgspec.json.encode(body)).get()

    def post(self, body):
        counts["sent reports"] += 1
        answer = self.client.post("/v1/reports", data=body, name="report")
        counts["acknowledged reports"] += answer.status_code == 204


def variant_of(release, name):
    variants = manifests[release].variants
    return next((each for each in variants if each.name == name), variants[0])


def timing_ms(variant, profile):
    return variant.p50_ms * 2 ** ((variant.lab_speed - profile.speed) / 2) * random.lognormvariate(0, 0.15)
