"""Whether the CDN gives out private files, or without one, whether the store's own links would work."""

import logging
from urllib.parse import urljoin, urlsplit

import urllib3

from shrinkship_bridge.protocol.basics import File
from shrinkship_registry.errors import ServerError
from shrinkship_registry.location import Location
from shrinkship_registry.storage.blobs import Blobs

# Asking for a real private file could put it in the CDN's cache.
DECOY = b"Shrinkship keeps this among its private files, to check that no CDN serves them.\n"
WAIT_S = 3


def private_places(location: Location) -> list[str]:
    """The URLs at which a CDN with too wide an origin, or the wrong one, would have the private folder."""
    if not location.files_url:
        return []
    parts = f"{urlsplit(location.blobs).path if location.blobs else 'blobs'}/private".strip("/").split("/")
    tails = ["/".join(parts[start:]) + "/" for start in range(len(parts))]
    paths = ["", "../private/", *tails, *(f"/{tail}" for tail in tails)]
    return list(dict.fromkeys(urljoin(location.files_url, path) for path in paths))


def check_cdn(location: Location, private: Blobs) -> None:
    """A CDN or a store that is away gets only a warning: neither is a reason to keep a replica from starting."""
    if not (places := private_places(location)):
        private.check_presigning()
        return
    decoy = File.of_bytes(DECOY)
    try:
        if not private.has(decoy):
            private.put_bytes(DECOY)
        with urllib3.PoolManager(retries=False, timeout=WAIT_S) as http:
            exposed = next((each for each in places if _serves_decoy(http, each + decoy.sha256)), None)
    except (OSError, urllib3.exceptions.HTTPError) as error:
        logging.getLogger(__name__).warning(
            "cannot check that %s serves no private file: %s", location.files_url, error
        )
        return
    if exposed:
        raise ServerError(
            f"anyone can read teachers and other private files at {exposed}: "
            "give the CDN only the public/ folder, and purge its cache"
        )


def _serves_decoy(http: urllib3.PoolManager, url: str) -> bool:
    with http.request("GET", url, preload_content=False) as response:
        return response.read(len(DECOY) + 1) == DECOY  # some sites answer 200 to any path
