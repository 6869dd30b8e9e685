"""Manifests, packed against the one that a device holds.

They are made on request, and not stored. An offer that listed them would cost more over a month's check-ins than they
save, since a hash does not compress.
"""

import functools
from contextlib import suppress

from flask import Blueprint, Response

from shrinkship_bridge.errors import FormatError
from shrinkship_bridge.protocol.basics import MB, File, Sha256
from shrinkship_bridge.protocol.packed import pack
from shrinkship_registry.errors import NotFoundError
from shrinkship_registry.storage.blobs import FOR_EVER, Blobs
from shrinkship_server.openapi import Route

MAX_BYTES = MB  # anyone may name any file, and have it read

PACKED_ROUTE = Route(
    "GET",
    "/v1/files/<sha256>/packed/<held>",
    None,
    "packed_manifest",
    "A manifest, compressed against the one that the device holds.",
    {"sha256": Sha256, "held": Sha256, "return": Response},
)


def manifests_api(public: Blobs) -> Blueprint:
    api = Blueprint("manifests", __name__)

    def read(sha256: str) -> bytes:
        size = public.size(sha256) or 0
        return (size and size <= MAX_BYTES and public.read(File(sha256, size))) or b""

    @functools.lru_cache(256)
    def packed(sha256: str, held: str) -> bytes:
        signed = read(sha256)
        for base in (read(held), b""):
            with suppress(FormatError):
                return pack(signed, base)
        raise NotFoundError(f"there is no manifest {sha256}")

    @api.get(PACKED_ROUTE.path)
    def packed_manifest(sha256: str, held: str) -> Response:
        return Response(packed(sha256, held), headers={"Cache-Control": FOR_EVER}, mimetype="application/octet-stream")

    return api
