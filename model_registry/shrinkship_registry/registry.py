"""A registry's storage. The modules beside this one are functions over it."""

import secrets
from dataclasses import dataclass
from pathlib import Path

from sqlalchemy import Engine, select

from shrinkship_registry import tables
from shrinkship_registry.blobs import Blobs
from shrinkship_registry.database import connect, insert_missing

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
    patch_releases: int

    @classmethod
    def open(cls, home: str | Path, patch_releases: int = PATCH_RELEASES) -> "Registry":
        """The registry in the folder `home`, which is made if need be. Several processes may have it open."""
        home = Path(home).resolve()
        home.mkdir(parents=True, exist_ok=True)
        database = connect(home / "registry.db")
        with database.begin() as connection:
            insert_missing(connection, tables.settings, [{"name": "app_key", "value": secrets.token_hex(12)}])
            app_key = connection.execute(select(tables.settings.c.value).filter_by(name="app_key")).scalar_one()
        return cls(database, Blobs(home / "blobs/public"), Blobs(home / "blobs/private"), app_key, patch_releases)

    def close(self) -> None:
        self.database.dispose()
