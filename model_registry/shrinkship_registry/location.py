"""Where a registry keeps its rows and its files."""

import re
from dataclasses import dataclass
from pathlib import Path

from shrinkship_bridge.errors import InputError, refuse_secrets

# With a second @, or a / before the first, part of the password would be read as a host, and show up in errors.
_DATABASE = re.compile(r"postgres(?:ql)?://(?:(?P<user>[^\s:@/?]*)(?::[^\s@/]*)?@)?(?P<place>[^\s@?]*)(?:\?[^\s@]*)?")
_BLOBS = re.compile(r"s3://(?P<bucket>[a-z0-9][a-z0-9.-]{1,61}[a-z0-9])(?P<prefix>(?:/[\w-][\w.-]*)*)", re.ASCII)
_FILES_URL = re.compile(r"https?://[\w.:\[\]-]+(?:/[\w~%-][\w.~%-]*)*", re.ASCII)


@dataclass(frozen=True, repr=False)
class Location:
    """`database` is a PostgreSQL URL and `blobs` is s3://bucket/prefix. What is not given is kept in `home`.

    `files_url` is where a CDN or a web server offers the public files.
    """

    home: Path
    database: str | None = None
    blobs: str | None = None
    files_url: str | None = None

    def __post_init__(self) -> None:
        database, blobs, files_url = ((each or "").strip() for each in (self.database, self.blobs, self.files_url))
        blobs, files_url = blobs.rstrip("/"), files_url.rstrip("/")
        # A value that is refused may hold a secret, so no message repeats it.
        if database and not _DATABASE.fullmatch(database):
            raise InputError(
                "the database must be postgresql://user:password@host:port/name; "
                "in a password, write @ as %40, / as %2F, % as %25 and a space as %20"
            )
        if blobs and not _BLOBS.fullmatch(blobs):
            raise InputError("the blobs must be at s3://bucket/prefix, with only letters, digits and ._-/ in a prefix")
        if files_url and not _FILES_URL.fullmatch(files_url):
            raise InputError("the files' URL must be https://host/path, with no password or query")
        # Messages and the log name all of these.
        refuse_secrets(home=self.home, blobs=blobs, files_url=files_url)
        object.__setattr__(self, "home", Path(self.home).resolve())
        object.__setattr__(self, "database", database or None)
        object.__setattr__(self, "blobs", blobs or None)
        object.__setattr__(self, "files_url", f"{files_url}/" if files_url else None)

    @property
    def sqlite_file(self) -> Path:
        return self.home / "registry.db"

    @property
    def database_name(self) -> str:
        """The database, fit for a message: with no password, and no query, which may hold one."""
        parts = _DATABASE.fullmatch(self.database or "")
        if not parts:
            return str(self.sqlite_file)
        return f"postgresql://{parts['user']}@{parts['place']}" if parts["user"] else f"postgresql://{parts['place']}"

    def __repr__(self) -> str:
        if not self.database and not self.blobs:
            return str(self.home)
        return f"{self.database_name} and {self.blobs or self.home / 'blobs'}"
