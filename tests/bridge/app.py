"""An app with a model of its own on the test server, and a clock that a test can move."""

import mmap
import subprocess
import sys
import time

import msgspec
import numpy as np
from msgspec.structs import replace

from shrinkship.family import Family
from shrinkship.keys import public_pem
from shrinkship_bridge import Bridge, runtimes
from shrinkship_bridge.local.device import Clock
from shrinkship_bridge.protocol.basics import DAY_S, File
from shrinkship_bridge.protocol.config import DeviceConfig
from tests.families import CONTRACT, LAB_SPEED, SPECS, make_family

X = np.linspace(0, 1, 64, dtype=np.float32).reshape(1, 64)
PROFILE = {"ram_mb": 4096, "speed": LAB_SPEED, "runtimes": [{"name": "onnxruntime", "version": "1.32"}]}


def resident(size):
    """Memory that is new to the process. An array might reuse pages that the allocator already holds."""
    pages = np.frombuffer(mmap.mmap(-1, size), "u1")
    pages[:] = 1
    return pages


class App:
    def __init__(self, server, url, name, folder):
        self.server, self.url, self.name, self.folder = server, url, name, folder
        self.cache = folder / "cache" / name
        self.families = {}
        self.keys = [server.signing_key]
        self.contract = CONTRACT
        self.now = time.time()

    def publish(self, percent=100, min_release=0, **family):
        version = len(self.families) + 1
        self.families[version] = make_family(self.folder / f"v{version}", version, **family)
        return self.release(self.families[version], percent, min_release)

    def publish_altered(self, specs=SPECS, percent=100, min_release=0, **changes):
        """Publish a release whose first variant is signed with other facts."""
        version = len(self.families) + 1
        family = make_family(self.folder / f"v{version}", version, specs)
        first, *others = family.record.variants
        first = replace(first, signed=replace(first.signed, **changes))
        self.families[version] = Family(replace(family.record, variants=(first, *others)), family.paths)
        self.release(self.families[version], percent, min_release)

    def release(self, family, percent, min_release):
        release = self.server.publish(self.name, family, min_release=min_release, new_contract=True)
        if percent:
            self.server.client.rollout(self.name, release, percent=percent)
        return release

    def config(self):
        app_key = self.server.client.app_key()
        config = DeviceConfig(self.url, app_key, tuple(map(public_pem, self.keys)), {self.name: self.contract.hash})
        (self.folder / "device.json").write_bytes(msgspec.json.encode(config))
        return self.folder / "device.json"

    def open(self, profile=None, slowdown=1, bridge=None, **options):
        clock = Clock(lambda: self.now, slowdown)
        profile = PROFILE | (profile or {})
        made = Bridge.from_config(self.config(), self.cache.parent, profile=profile, clock=clock, **(bridge or {}))
        return made.model(self.name, **options)

    def installed(self, **options):
        model = self.open(**options)
        result = model.update()
        assert model.reload(), result
        return model

    def in_new_process(self, before="", after=""):
        """Open the model in a process of its own, between two pieces of code."""
        opening = (
            "from shrinkship_bridge import Bridge\n"
            f"model = Bridge.from_config('device.json', cache_dir='cache', profile={PROFILE}).model({self.name!r})"
        )
        command = [sys.executable, "-c", f"{before}\n{opening}\n{after}"]
        return subprocess.run(command, cwd=self.folder, capture_output=True, text=True, check=False)

    def next_day(self, days=1):
        self.now += days * DAY_S

    def variant(self, release, name="small"):
        return next(each.signed for each in self.families[release].record.variants if each.signed.name == name)

    def cached(self, release, name="small"):
        return self.cache / "files" / self.variant(release, name).file.sha256

    def gives_output_of(self, model, release, name="small"):
        path = self.families[release].paths[self.variant(release, name).file.sha256]
        return np.array_equal(model.run(X)[0], runtimes.load("onnxruntime", path)([X])[0])

    def bundle(self, release, **options):
        folder = self.folder / f"bundle-{release}"
        self.server.client.bundle(self.name, release, folder, trusted_keys=self.keys, **options)
        return folder

    def cache_is_whole(self):
        named_by_content = all(File.of(path).sha256 == path.name for path in self.cache.glob("files/*"))
        return named_by_content and not list(self.cache.glob("partial/*")) and not list(self.cache.glob("*.tmp"))
