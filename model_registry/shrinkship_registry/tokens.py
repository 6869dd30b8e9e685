"""Tokens, and the dashboard logins made with them. Both are long and random, so a plain SHA-256 stores them safely."""

import hashlib
import secrets
from collections.abc import Collection, Iterable, Mapping
from datetime import UTC, datetime, timedelta
from typing import Any

from sqlalchemy import Connection, Select, delete, insert, select, update
from sqlalchemy.exc import IntegrityError

from shrinkship_bridge.errors import InputError, refuse_secrets
from shrinkship_registry import audit
from shrinkship_registry.admin.access import ConfirmRequest, NewToken, RevokeRequest, Role, TokenInfo, TokenRequest
from shrinkship_registry.errors import AccessError, ConflictError, NotFoundError
from shrinkship_registry.registry import Registry
from shrinkship_registry.storage import tables
from shrinkship_registry.storage.database import lock_rows

FIRST_ADMIN = "admin"
LOGIN_TIME = timedelta(hours=12)

_table = tables.tokens
_INFO = select(_table.c.name, _table.c.role, _table.c.created, _table.c.revoked)
_LIVE = _table.c.revoked.is_(None)
# The hashes of the tokens that a restore suspended. Their rows are revoked, so no check of a token needs this list.
_SUSPENDED = "suspended_tokens"


def new_secret() -> str:
    return f"shrinkship_{secrets.token_hex(24)}"  # the prefix lets a scanner find one that has leaked


def create_token(registry: Registry, request: TokenRequest, actor: str) -> NewToken:
    refuse_secrets(name=request.name)
    if request.name.lower() in (audit.GUARD, audit.SERVER, FIRST_ADMIN):
        raise InputError(f"the name {request.name!r} is the server's own; choose another")
    token = new_secret()
    try:
        with registry.database.begin() as connection:
            _end_suspension(connection, request.name)
            _insert(connection, token, request.name, request.role, actor, request.reason)
    except IntegrityError as error:
        raise ConflictError(f"there is already a token {request.name!r}; revoke it, or choose another name") from error
    return NewToken(request.name, request.role, token)


def adopt_admin_token(registry: Registry, token: str) -> None:
    """Make the token that a server was started with the one named "admin". One that was revoked stays so."""
    try:
        with registry.database.begin() as connection:
            if not connection.scalar(select(_table.c.name).filter_by(sha256=_hash(token))):
                _revoke(connection, FIRST_ADMIN, audit.SERVER, "the server started with a new admin token")
                _insert(connection, token, FIRST_ADMIN, "admin", audit.SERVER, "")
    except IntegrityError:  # a server that started at the same moment has done it
        return


def has_admin(registry: Registry) -> bool:
    return _holder(registry, _INFO.filter_by(role="admin")) is not None


def revoke_token(registry: Registry, request: RevokeRequest, actor: str) -> TokenInfo:
    with registry.database.begin() as connection:
        # Locked, or two admins who revoke each other at once would each see the other still there.
        connection.execute(select(_table.c.name).where(_LIVE).order_by(_table.c.name).with_for_update())
        if ended := _end_suspension(connection, request.name):
            audit.record(connection, actor, "revoke token", None, request.name, request.reason)
            return TokenInfo(*connection.execute(_INFO.filter_by(sha256=ended)).one())
        if not (revoked := _revoke(connection, request.name, actor, request.reason)):
            raise NotFoundError(f"there is no token {request.name!r} that is not revoked")
        if not connection.scalar(select(_table.c.name).where(_LIVE).filter_by(role="admin")):
            raise InputError(f"{request.name!r} is the last admin token; create another one first")
    return revoked


def suspend_tokens(connection: Connection, revoked_since: Collection[str]) -> tuple[str, ...]:
    """For a restore, as any token may have been revoked after the snapshot. Returns the names of those suspended.

    Those in `revoked_since` are revoked for good. So is the server's own, whose new value lets the first admin in.
    """
    unrevoked = _LIVE | _table.c.sha256.in_(_suspended(connection))
    names = dict(connection.execute(select(_table.c.sha256, _table.c.name).where(unrevoked).order_by("name")).all())
    suspended = {sha256: name for sha256, name in names.items() if sha256 not in revoked_since and name != FIRST_ADMIN}
    connection.execute(update(_table).where(_LIVE).values(revoked=datetime.now(UTC)))
    _save_suspended(connection, suspended)
    for sha256, name in names.items():
        action = "suspend token" if sha256 in suspended else "revoke token"
        audit.record(connection, audit.SERVER, action, None, name, "the registry was restored from a backup")
    return tuple(suspended.values())


def revoked_for_good(rows: Iterable[Mapping[str, Any]], settings: Mapping[str, str]) -> set[str]:
    """The hashes of a snapshot's tokens that are revoked, and not only suspended."""
    return {row["sha256"] for row in rows if row["revoked"]} - set(settings.get(_SUSPENDED, "").split())


def confirm_token(registry: Registry, request: ConfirmRequest, actor: str) -> TokenInfo:
    with registry.database.begin() as connection:
        if not (sha256 := _end_suspension(connection, request.name)):
            raise NotFoundError(f"there is no suspended token {request.name!r}")
        audit.record(connection, actor, "confirm token", None, request.name, request.reason)
        confirm = update(_table).filter_by(sha256=sha256).values(revoked=None)
        return TokenInfo(*connection.execute(confirm.returning(*_INFO.selected_columns)).one())


def read_tokens(registry: Registry) -> list[TokenInfo]:
    with registry.database.connect() as connection:
        query = _INFO.add_columns(_table.c.sha256.in_(_suspended(connection))).order_by(_table.c.created)
        return [TokenInfo(*row) for row in connection.execute(query)]


def holder_of(registry: Registry, token: str) -> TokenInfo:
    if holder := _holder(registry, _INFO.filter_by(sha256=_hash(token))):
        return holder
    with registry.database.connect() as connection:
        if _hash(token) in _suspended(connection):
            raise AccessError("a restore suspended this token; an admin can end that with `shrinkship tokens confirm`")
    raise AccessError("the token is wrong, revoked or missing; the first one is admin.token in the server's home")


def log_in(registry: Registry, token: str) -> str:
    """A secret for a browser to keep in the token's place."""
    holder_of(registry, token)
    login, now = new_secret(), datetime.now(UTC)
    with registry.database.begin() as connection:
        connection.execute(delete(tables.logins).where(tables.logins.c.expires < now))
        connection.execute(
            insert(tables.logins).values(sha256=_hash(login), token=_hash(token), expires=now + LOGIN_TIME)
        )
    return login


def logged_in(registry: Registry, login: str) -> TokenInfo | None:
    logins = tables.logins
    current = (logins.c.sha256 == _hash(login)) & (logins.c.expires > datetime.now(UTC))
    return _holder(registry, _INFO.join(logins).where(current))


def log_out(registry: Registry, login: str) -> None:
    with registry.database.begin() as connection:
        connection.execute(delete(tables.logins).filter_by(sha256=_hash(login)))


def _holder(registry: Registry, query: Select[str, Role, datetime, datetime]) -> TokenInfo | None:
    with registry.database.connect() as connection:
        row = connection.execute(query.where(_LIVE)).first()
    return TokenInfo(*row) if row else None


def _insert(connection: Connection, token: str, name: str, role: Role, actor: str, reason: str) -> None:
    connection.execute(insert(_table).values(sha256=_hash(token), name=name, role=role, created=datetime.now(UTC)))
    audit.record(connection, actor, "create token", None, f"{name}, with the role {role}", reason)


def _revoke(connection: Connection, name: str, actor: str, reason: str) -> TokenInfo | None:
    revoke = update(_table).where(_LIVE).filter_by(name=name).values(revoked=datetime.now(UTC))
    if not (row := connection.execute(revoke.returning(*_INFO.selected_columns)).first()):
        return None
    audit.record(connection, actor, "revoke token", None, name, reason)
    return TokenInfo(*row)


def _suspended(connection: Connection) -> list[str]:
    return str(connection.scalar(select(tables.settings.c.value).filter_by(name=_SUSPENDED)) or "").split()


def _save_suspended(connection: Connection, hashes: Iterable[str]) -> None:
    connection.execute(delete(tables.settings).filter_by(name=_SUSPENDED))
    if value := " ".join(hashes):
        connection.execute(insert(tables.settings).values(name=_SUSPENDED, value=value))


def _end_suspension(connection: Connection, name: str) -> str | None:
    """The hash of the suspended token with this name, if there is one. It is left revoked."""
    if not _suspended(connection):
        return None
    [held] = lock_rows(connection, tables.settings, [{"name": _SUSPENDED, "value": ""}])
    hashes = held.value.split()
    namesakes = connection.scalars(select(_table.c.sha256).filter_by(name=name)).all()
    ended = next((str(each) for each in namesakes if each in hashes), None)
    _save_suspended(connection, (each for each in hashes if each != ended))
    return ended


def _hash(secret: str) -> str:
    return hashlib.sha256(secret.encode()).hexdigest()
