"""Replicas that can be killed, and devices that keep count of what they were told."""

import itertools
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace

import msgspec
import psutil
import psycopg
import urllib3
from sqlalchemy import select

from shrinkship import Client, keys
from shrinkship_bridge import Bridge
from shrinkship_bridge.protocol.offer import Offer
from shrinkship_bridge.protocol.report import BUCKETS, SAMPLES, Reports, UsageReport
from shrinkship_registry.backup.verify import verify_registry
from shrinkship_registry.field.cells import BUCKET
from shrinkship_registry.registry import Registry
from shrinkship_registry.storage import tables
from shrinkship_registry.tokens import new_secret
from shrinkship_server.processes.admin_token import TOKEN_FILE
from shrinkship_server.processes.child import running
from tests.backends import free_ports
from tests.families import CONTRACT, make_family
from tests.servers import location_of, phone

PATIENCE_S = 90
GOOD = {"check-in": 200, "report": 204}


def wait_for(condition, what):
    deadline = time.monotonic() + PATIENCE_S
    while not condition():
        assert time.monotonic() < deadline, f"waited in vain for {what}"
        time.sleep(0.05)


class Replica:
    def __init__(self, location, port, token, signing_key):
        self.location, self.port, self.token, self.signing_key = location, port, token, signing_key
        self.url, self._running = f"http://127.0.0.1:{port}", None
        self.client = Client(self.url, token)
        location.home.mkdir()
        (location.home / TOKEN_FILE).write_text(token)

    def start(self):
        if not self._running:
            stack = ExitStack()
            stack.enter_context(running(self.location, self.port))
            self._running = stack

    def stop(self):
        if self._running:
            self._running.close()
            self._running = None

    def kill(self):
        alive = [each for each in psutil.Process().children() if each.status() != psutil.STATUS_ZOMBIE]
        [server] = [each for each in alive if f"--home={self.location.home}" in each.cmdline()]
        server.kill()
        self.stop()

    def registry(self):
        return closing(Registry.open(self.location))


@contextmanager
def replicas(folder, count):
    """They share a database and a bucket, and start at the same moment."""
    shared, token, key = location_of(folder / "shared"), new_secret(), folder / "signing.pem"
    keys.make_key(key)
    with psycopg.connect(shared.database) as connection:  # tests hold locks, for longer on a busy machine
        connection.execute(f"ALTER DATABASE {connection.info.dbname} SET lock_timeout = '{PATIENCE_S}s'")
    made = [Replica(replace(shared, home=folder / str(port)), port, token, key) for port in free_ports(count)]
    with ExitStack() as stack:
        for replica in made:
            stack.callback(replica.stop)
        with ThreadPoolExecutor() as pool:
            list(pool.map(Replica.start, made))
        yield made


class Traffic:
    """Each report has a chip and a bucket that no other has, so the sums show how often each one was counted."""

    def __init__(self, replicas, model, folder):
        self.replicas, self.model, self.folder = replicas, model, folder
        self.published, self.acknowledged, self.refused, self.sent = {}, set(), set(), set()
        self._answers, self._offered, self._newest, self._live = [], {}, {}, None
        self._numbers, self._stop, self._devices = itertools.count(), threading.Event(), []

    def publish(self, replica, family):
        number = int(replica.client.publish(self.model, family, signing_key=replica.signing_key, quiet=True))
        assert self.published.setdefault(number, family.record.hash) == family.record.hash
        return number

    def roll_out(self, replica, number):
        replica.client.rollout(self.model, number)
        self._live = number
        return number

    def ship(self, replica, version):
        return self.roll_out(replica, self.publish(replica, make_family(self.folder / "families", version)))

    def count(self, replica, kind, status):
        """The status None is a request that got no answer."""
        return self._answers.count((replica, kind, status))

    def statuses(self, replica):
        return {(kind, status) for each, kind, status in self._answers if each is replica}

    def carry_on(self, *replicas, kinds=tuple(GOOD)):
        """Wait until each of these replicas has served ten more of each kind."""
        before = {(each, kind, GOOD[kind]): self.count(each, kind, GOOD[kind]) for each in replicas for kind in kinds}
        self._wait(lambda: all(self.count(*key) >= count + 10 for key, count in before.items()), f"more of {kinds}")

    @contextmanager
    def flowing(self):
        first = self.replicas[0]
        self._config = first.client.device_config(self.model, trusted_keys=first.signing_key)
        for replica in self.replicas:
            wait_for(lambda each=replica: self._offer(urllib3.request("GET", self._url(each, 0))).stable, "an offer")
        jobs = [self._check_in, self._report, self._report]
        with ThreadPoolExecutor(len(jobs) * len(self.replicas)) as pool:
            self._devices = [pool.submit(self._repeat, job, each) for each in self.replicas for job in jobs]
            try:
                self.carry_on(*self.replicas)
                yield
            finally:
                self._stop.set()

    def check_recovery(self):
        """Check all that must hold after any fault, once the replicas are back."""
        self.carry_on(*self.replicas)
        self._wait(lambda: {self._newest[each] for each in self.replicas} == {self._live}, "the last rollout")
        self._stop.set()
        for device in self._devices:
            device.result()

        counted = self.counted(self.replicas[0].location)
        assert self.acknowledged <= counted.keys() <= self.sent - self.refused
        assert set(counted.values()) == {SAMPLES}
        for replica in self.replicas:
            assert {each.number: each.family.hash for each in replica.client.releases(self.model)} == self.published
            assert "Traceback" not in (replica.location.home / "server.log").read_text()
        first = self.replicas[0]
        assert Counter(each.action for each in first.client.audit(self.model))["publish"] == len(self.published)
        assert self._offered.keys() <= self.published.keys()
        with first.registry() as registry:
            assert all(registry.public.intact(file) for files in self._offered.values() for file in files)
        assert verify_registry(first.location).damage == ()

        (self.folder / "device.json").write_bytes(msgspec.json.encode(self._config))
        model = Bridge.from_config(self.folder / "device.json", cache_dir=self.folder / "device").model(self.model)
        assert (model.update().status, model.release) == ("activated", self._live)

    def _wait(self, condition, what):
        wait_for(lambda: [each.result() for each in self._devices if each.done()] or condition(), what)

    def _repeat(self, job, replica):
        with urllib3.PoolManager(retries=False, timeout=PATIENCE_S) as http:
            while not self._stop.wait(0.05):
                kind = "check-in" if job == self._check_in else "report"
                try:
                    status = job(http, replica, next(self._numbers))
                except urllib3.exceptions.HTTPError:
                    status = None
                self._answers.append((replica, kind, status))

    def _check_in(self, http, replica, number):
        response = http.request("GET", self._url(replica, number))
        assert response.status == 200, response.data
        stable = self._offer(response).stable
        assert stable.choices
        assert stable.patches
        self._offered.setdefault(stable.release, set()).update([stable.manifest], (p.file for p in stable.patches))
        self._newest[replica] = stable.release
        return response.status

    def _report(self, http, replica, number):
        chip, bucket = mark = (f"chip{number // BUCKETS}", number % BUCKETS)
        about = {"model": self.model, "contract": CONTRACT.hash, "release": 1, "variant": "small"}
        report = UsageReport(profile=phone(chip=chip).to_segment(), samples=(bucket,) * SAMPLES, **about)
        self.sent.add(mark)
        body = msgspec.json.encode(Reports(self._config.app_key, (report,)))
        response = http.request("POST", f"{replica.url}/v1/reports", body=body)
        if response.status == 204:
            self.acknowledged.add(mark)
        elif response.status != 500:
            assert (response.status, "Retry-After" in response.headers) == (503, True), response.data
            self.refused.add(mark)
        return response.status

    def _url(self, replica, number):
        """Each profile is new, so its offer cannot have been made before."""
        return f"{replica.url}/v1/offers/{self.model}/{CONTRACT.hash}/{phone(chip=f'new{number}').to_segment()}"

    def _offer(self, response):
        return msgspec.json.decode(response.data, type=Offer)

    def counted(self, location):
        counted = Counter()
        with closing(Registry.open(location)) as registry, registry.database.connect() as connection:
            for row in connection.execute(select(tables.open_sums).filter_by(model=self.model, kind="usage")):
                for measure, total in msgspec.json.decode(row.totals).items():
                    if measure.startswith(BUCKET):
                        counted[row.chip, int(measure.removeprefix(BUCKET))] += total
        return counted
