"""The admin token in a server's home folder."""

from contextlib import suppress
from pathlib import Path

from shrinkship_registry.admin.access import clean_token
from shrinkship_registry.errors import ServerError
from shrinkship_registry.files import save_secret
from shrinkship_registry.tokens import new_secret

TOKEN_FILE = "admin.token"
MIN_TOKEN = 20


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
