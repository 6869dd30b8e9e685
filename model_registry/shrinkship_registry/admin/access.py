"""Requests and answers about tokens and the audit log."""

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
    """A request for a new token.

    Attributes:
        name: What the audit log calls whoever holds the token.
        role: What the token may do.
        reason: Why, for the audit log.
        format: The version of the request's format.
    """

    name: Name
    role: Role
    reason: Reason = ""
    format: int = FORMAT


class RevokeRequest(Struct, frozen=True, forbid_unknown_fields=True):
    """A request to revoke the token called `name` for good. `reason` goes in the audit log."""

    name: Name
    reason: Reason = ""
    format: int = FORMAT


class ConfirmRequest(Struct, frozen=True, forbid_unknown_fields=True):
    """A request to end the suspension of the token called `name`. `reason` goes in the audit log."""

    name: Name
    reason: Reason = ""
    format: int = FORMAT


class TokenInfo(Struct, frozen=True):
    """A token, without its secret.

    Attributes:
        name: What the audit log calls its holder.
        role: What it may do.
        created: When it was made, in UTC.
        revoked: When it stopped working, or None if it works.
        suspended: Whether a restore revoked it, in which case it works again once an admin confirms it.
    """

    name: Name
    role: Role
    created: datetime
    revoked: datetime | None = None
    suspended: bool = False

    def may(self, role: Role) -> bool:
        """Whether the token may do what needs `role`. Every token may act as an analyst, and an admin's as any role."""
        return role == "analyst" or self.role in (role, "admin")

    def require(self, role: Role) -> None:
        """Check that the token may do what needs `role`.

        Raises:
            RoleError: If it may not.
        """
        if not self.may(role):
            raise RoleError(f"this needs the role {role}, and the token {self.name!r} has the role {self.role}")


class NewToken(Struct, frozen=True):
    """A token that has just been made.

    Attributes:
        name: What the audit log calls its holder.
        role: What it may do.
        token: The secret. The server keeps only its hash, so it is never shown again. `repr` leaves it out.
    """

    name: Name
    role: Role
    token: str

    def __repr__(self) -> str:
        return f"NewToken(name={self.name!r}, role={self.role!r})"


class AuditQuery(Struct, frozen=True, forbid_unknown_fields=True):
    """Which entries of the audit log to read, newest first.

    Attributes:
        model: Only those about this model.
        actor: Only those of this token's name, "guard" or "server".
        before: Only those with a lower id, for paging.
        limit: The most entries to return.
    """

    model: Name | None = None
    actor: Name | None = None
    before: Number | None = None
    limit: Annotated[int, Meta(ge=1, le=1000)] = 100


class AuditEntry(Struct, frozen=True):
    """One change in the audit log.

    Attributes:
        id: The entry's number. Later entries have higher ones.
        at: When the change was made, in UTC.
        actor: Who made it: a token's name, "guard" or "server".
        action: The kind of change, such as "publish" or "rollback".
        model: The model that it was about, if any.
        detail: What changed, in words.
        reason: Why, as the actor gave it. It may be empty.
    """

    id: Number
    at: datetime
    actor: str
    action: str
    model: str | None
    detail: str
    reason: str


def clean_token(text: str, where: str) -> str:
    """A token without the white space and byte order mark that editors and shells put around it.

    Args:
        text: What was typed or read.
        where: What to call its source in an error.

    Raises:
        InputError: If the text cannot be a token, or is another kind of secret.
    """
    token = text.removeprefix("\ufeff").strip() if isinstance(text, str) else ""
    if (kind := secret_in(text)) not in (None, TOKEN):  # it would be sent to the server
        raise InputError(f"{where} holds {kind}, and not a token")
    if not re.fullmatch("[!-~]+", token):
        raise InputError(f"{where} is empty, or has spaces or characters outside ASCII")
    return token
