"""A real server on loopback, with a client, a signing key and a device.json.

Starting takes a few seconds, so a file's tests share the `server` fixture, and each uses a model name of its own.
"""

from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from urllib.parse import urljoin

import msgspec
import urllib3

from shrinkship import keys
from shrinkship.client import Client
from shrinkship_bridge.protocol.offer import Offer
from shrinkship_bridge.protocol.profile import Profile, Runtime
from shrinkship_registry.field.sums import close_simulated_day
from shrinkship_registry.location import Location
from shrinkship_registry.registry import Registry, open_blobs
from shrinkship_registry.storage.blobs import FolderBlobs
from shrinkship_server.processes.admin_token import admin_token
from shrinkship_server.processes.child import running
from tests.families import CONTRACT, LAB_SPEED

BACKENDS = []  # PostgreSQL and S3, under `pytest --backend=production`


@cache
def location_of(home):
    """Where the tests keep the registry of this home."""
    return Location(home, *(each.fresh() for each in BACKENDS))


def stored(blobs, file):
    with blobs.open(file.sha256) as stream:
        return stream.read()


def spoil(blobs, sha256, data):
    """Overwrite a stored file behind the registry's back, or with None delete it."""
    if isinstance(blobs, FolderBlobs):
        blobs.path(sha256).unlink() if data is None else blobs.path(sha256).write_bytes(data)
    elif data is None:
        blobs.client.delete_object(Bucket=blobs.bucket, Key=blobs.prefix + sha256)
    else:
        blobs.client.put_object(Bucket=blobs.bucket, Key=blobs.prefix + sha256, Body=data)


def phone(**changes):
    runtimes = (Runtime("onnxruntime", "1.32"),)
    usual = Profile(chip="sm8550", ram_mb=4096, os="android-14", abi="arm64-v8a", runtimes=runtimes, speed=LAB_SPEED)
    return msgspec.structs.replace(usual, **changes)


@dataclass
class Server:
    url: str
    home: Path
    token: str
    client: Client
    signing_key: Path
    location: Location

    def publish(self, model, family, **options):
        return self.client.publish(model, family, signing_key=self.signing_key, quiet=True, **options)

    def ship(self, model, family, **options):
        """Publish, and roll out to every device."""
        release = self.publish(model, family, **options)
        self.client.rollout(model, release)
        return release

    def device_json(self, path, *models):
        path.write_bytes(msgspec.json.encode(self.client.device_config(models, trusted_keys=self.signing_key)))
        return path

    def offer_url(self, model, profile=None, contract=CONTRACT):
        return f"{self.url}/v1/offers/{model}/{contract.hash}/{(profile or phone()).to_segment()}"

    def offer(self, model, profile=None, contract=CONTRACT):
        return msgspec.json.decode(urllib3.request("GET", self.offer_url(model, profile, contract)).data, type=Offer)

    def fetch(self, sha256, **headers):
        url = urljoin(self.offer_url("any"), self.offer("any").files + sha256)
        return urllib3.request("GET", url, headers={name.replace("_", "-"): value for name, value in headers.items()})

    @property
    def public(self):
        return open_blobs(self.location)[0]

    @property
    def private(self):
        return open_blobs(self.location)[1]

    def close_day(self):
        registry = Registry.open(self.location)
        close_simulated_day(registry)
        registry.close()


@contextmanager
def serving(folder, port=0, embedded=False):
    """The home is `folder / "home"`. Serving the same folder again finds the same releases, token and key.

    `embedded` is for tests that look into the home: they get SQLite and a folder, whatever the backend.
    """
    home, key = folder / "home", folder / "signing.pem"
    if not key.exists():
        keys.make_key(key)
    location, token = Location(home) if embedded else location_of(home), admin_token(home)
    with running(location, port) as url:
        yield Server(url, home, token, Client(url, token), key, location)
