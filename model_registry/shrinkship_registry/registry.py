"""A registry's storage. The modules beside this one are functions over it."""

import secrets
from dataclasses import dataclass
from pathlib import Path

from sqlalchemy import Connection, Engine, select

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
    cookie_key: str
    patch_releases: int

    @classmethod
    def open(cls, home: str | Path, patch_releases: int = PATCH_RELEASES) -> "Registry":
        """The registry in the folder `home`, which is made if need be. Several processes may have it open."""
        home = Path(home).resolve()
        home.mkdir(parents=True, exist_ok=True)
        database = connect(home / "registry.db")
        with database.begin() as connection:
            app_key, cookie_key = (
                _random_setting(connection, "app_key", 12),
                _random_setting(connection, "cookie_key", 32),
            )
        return cls(
            database, Blobs(home / "blobs/public"), Blobs(home / "blobs/private"), app_key, cookie_key, patch_releases
        )

    def close(self) -> None:
        self.database.dispose()


def _random_setting(connection: Connection, name: str, size: int) -> str:
    insert_missing(connection, tables.settings, [{"name": name, "value": secrets.token_hex(size)}])
    return str(connection.execute(select(tables.settings.c.value).filter_by(name=name)).scalar_one())
