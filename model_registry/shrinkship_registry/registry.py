"""A registry's storage. The rest of this package is functions over it."""

import secrets
from dataclasses import dataclass
from pathlib import Path

from sqlalchemy import Connection, Engine, select

from shrinkship_registry.extras import needs_extra
from shrinkship_registry.location import Location
from shrinkship_registry.storage import tables
from shrinkship_registry.storage.blobs import Blobs, FolderBlobs
from shrinkship_registry.storage.database import connect, insert_missing

PATCH_RELEASES = 3


@dataclass(frozen=True)
class Registry:
    """Every upload is `private`. Only what the registry writes for devices, manifests and patches, is `public`.

    `patch_releases` is how many of a model's latest releases a new one gets patches from.
    """

    database: Engine
    public: Blobs
    private: Blobs
    app_key: str
    cookie_key: str
    patch_releases: int
    location: Location

    @classmethod
    def open(cls, location: Location | str | Path, patch_releases: int = PATCH_RELEASES) -> "Registry":
        """The registry at a location or in a home folder, made if need be. Several processes may have it open."""
        if not isinstance(location, Location):
            location = Location(Path(location))
        public, private = open_blobs(location)
        database = connect(location)
        with database.begin() as connection:
            app_key, cookie_key = (
                _random_setting(connection, "app_key", 12),
                _random_setting(connection, "cookie_key", 32),
            )
        return cls(database, public, private, app_key, cookie_key, patch_releases, location)

    @property
    def files_url(self) -> str | None:
        """The CDN's base URL, ending in a slash."""
        return self.location.files_url

    def close(self) -> None:
        self.database.dispose()


def open_blobs(location: Location) -> tuple[Blobs, Blobs]:
    """The public files and the private ones."""
    if location.blobs:
        with needs_extra("s3"):
            from shrinkship_registry.storage.bucket import open_bucket
        return open_bucket(location.blobs)
    return FolderBlobs(location.home / "blobs/public", True), FolderBlobs(location.home / "blobs/private", False)


def _random_setting(connection: Connection, name: str, size: int) -> str:
    insert_missing(connection, tables.settings, [{"name": name, "value": secrets.token_hex(size)}])
    return str(connection.execute(select(tables.settings.c.value).filter_by(name=name)).scalar_one())
