"""Tokens and the audit log, on the wire."""

import re
from datetime import datetime
from typing import Annotated, Literal

from msgspec import Meta, Struct

from shrinkship_bridge.errors import InputError
from shrinkship_bridge.protocol.basics import FORMAT, Name
from shrinkship_bridge.redaction import TOKEN, secret_in
from shrinkship_registry.admin.common import Number, Reason
from shrinkship_registry.errors import RoleError

Role = Literal["analyst", "publisher", "operator", "admin"]


class TokenRequest(Struct, frozen=True, forbid_unknown_fields=True):
    """`name` is what the audit log calls whoever holds the token."""

    name: Name
    role: Role
    reason: Reason = ""
    format: int = FORMAT


class RevokeRequest(Struct, frozen=True, forbid_unknown_fields=True):
    name: Name
    reason: Reason = ""
    format: int = FORMAT


class ConfirmRequest(Struct, frozen=True, forbid_unknown_fields=True):
    name: Name
    reason: Reason = ""
    format: int = FORMAT


class TokenInfo(Struct, frozen=True):
    """A `suspended` token was `revoked` by a restore, and works again if an admin confirms it."""

    name: Name
    role: Role
    created: datetime
    revoked: datetime | None = None
    suspended: bool = False

    def may(self, role: Role) -> bool:
        """Every token may read what an analyst reads, and an admin may do everything."""
        return role == "analyst" or self.role in (role, "admin")

    def require(self, role: Role) -> None:
        if not self.may(role):
            raise RoleError(f"this needs the role {role}, and the token {self.name!r} has the role {self.role}")


class NewToken(Struct, frozen=True):
    """The server keeps only the hash of `token`, so this is the one time that it is shown."""

    name: Name
    role: Role
    token: str

    def __repr__(self) -> str:
        return f"NewToken(name={self.name!r}, role={self.role!r})"


class AuditQuery(Struct, frozen=True, forbid_unknown_fields=True):
    """The newest `limit` entries with an id under `before`."""

    model: Name | None = None
    actor: Name | None = None
    before: Number | None = None
    limit: Annotated[int, Meta(ge=1, le=1000)] = 100


class AuditEntry(Struct, frozen=True):
    """`actor` is a token's name, "guard" or "server". `detail` says what changed, and `reason` why."""

    id: Number
    at: datetime
    actor: str
    action: str
    model: str | None
    detail: str
    reason: str


def clean_token(text: str, where: str) -> str:
    """A token without what editors and shells put around it. `where` names it in errors."""
    token = text.removeprefix("\ufeff").strip() if isinstance(text, str) else ""
    if (kind := secret_in(text)) not in (None, TOKEN):  # it would be sent to the server
        raise InputError(f"{where} holds {kind}, and not a token")
    if not re.fullmatch("[!-~]+", token):
        raise InputError(f"{where} is empty, or has spaces or characters outside ASCII")
    return token
