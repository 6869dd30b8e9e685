"""The first admin token, from the environment or from a server's home folder."""

import os
from contextlib import suppress
from pathlib import Path

from shrinkship_bridge.redaction import MIN_TOKEN
from shrinkship_registry.admin.access import clean_token
from shrinkship_registry.errors import ServerError
from shrinkship_registry.files import save_secret
from shrinkship_registry.registry import Registry
from shrinkship_registry.tokens import adopt_admin_token, has_admin, new_secret

TOKEN_FILE = "admin.token"
TOKEN_VARIABLE = "SHRINKSHIP_ADMIN_TOKEN"


def adopt_token(registry: Registry) -> str:
    """Make sure that the registry has an admin token, and say where a person finds it."""
    if given := os.environ.get(TOKEN_VARIABLE):
        token = clean_token(given, TOKEN_VARIABLE)
        if len(token) < MIN_TOKEN:
            raise ServerError(f"{TOKEN_VARIABLE} holds under {MIN_TOKEN} characters; try `openssl rand -hex 24`")
        adopt_admin_token(registry, token)
        if not has_admin(registry):
            return f"no admin can log in: a restore revoked the token in {TOKEN_VARIABLE}, so give it a new value"
        return f"the admin token is in {TOKEN_VARIABLE}"
    path = registry.location.home / TOKEN_FILE
    # A new replica that made a token of its own would revoke the one in use.
    if registry.location.database and not path.exists() and has_admin(registry):
        return "the admin token is unchanged"
    adopt_admin_token(registry, admin_token(path.parent))
    if not has_admin(registry):  # only a restore revokes the last one
        path.unlink(missing_ok=True)
        adopt_admin_token(registry, admin_token(path.parent))
    return f"the admin token is in {path}"


def admin_token(home: str | Path) -> str:
    """The home's token, which is made at the first call."""
    path = Path(home, TOKEN_FILE)
    with suppress(FileExistsError):
        if not path.exists():
            save_secret(f"{new_secret()}\n".encode(), path)
    token = clean_token(path.read_text("utf-8", "replace"), f"the token in {path}")
    if len(token) < MIN_TOKEN:
        raise ServerError(f"{path} holds under {MIN_TOKEN} characters; delete it, and the server makes a new token")
    return token
