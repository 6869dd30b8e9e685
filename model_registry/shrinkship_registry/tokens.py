"""Tokens, and the dashboard logins made with them. Both are long and random, so a plain SHA-256 stores them safely."""

import hashlib
import secrets
from datetime import UTC, datetime, timedelta

from sqlalchemy import Connection, Select, delete, insert, select, update
from sqlalchemy.exc import IntegrityError

from shrinkship_bridge.errors import InputError, refuse_secrets
from shrinkship_registry import audit
from shrinkship_registry.admin.access import NewToken, RevokeRequest, Role, TokenInfo, TokenRequest
from shrinkship_registry.errors import AccessError, ConflictError, NotFoundError
from shrinkship_registry.registry import Registry
from shrinkship_registry.storage import tables

FIRST_ADMIN = "admin"
LOGIN_TIME = timedelta(hours=12)

_table = tables.tokens
_INFO = select(_table.c.name, _table.c.role, _table.c.created, _table.c.revoked)
_LIVE = _table.c.revoked.is_(None)


def new_secret() -> str:
    return f"shrinkship_{secrets.token_hex(24)}"  # the prefix lets a scanner find one that has leaked


def create_token(registry: Registry, request: TokenRequest, actor: str) -> NewToken:
    refuse_secrets(name=request.name)
    if request.name.lower() in (audit.GUARD, audit.SERVER, FIRST_ADMIN):
        raise InputError(f"the name {request.name!r} is the server's own; choose another")
    token = new_secret()
    try:
        with registry.database.begin() as connection:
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
        if not (revoked := _revoke(connection, request.name, actor, request.reason)):
            raise NotFoundError(f"there is no token {request.name!r} that is not revoked")
        if not connection.scalar(select(_table.c.name).where(_LIVE).filter_by(role="admin")):
            raise InputError(f"{request.name!r} is the last admin token; create another one first")
    return revoked


def read_tokens(registry: Registry) -> list[TokenInfo]:
    with registry.database.connect() as connection:
        return [TokenInfo(*row) for row in connection.execute(_INFO.order_by(_table.c.created))]


def holder_of(registry: Registry, token: str) -> TokenInfo:
    if holder := _holder(registry, _INFO.filter_by(sha256=_hash(token))):
        return holder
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


def _hash(secret: str) -> str:
    return hashlib.sha256(secret.encode()).hexdigest()
