"""Who did what, and why."""

from datetime import UTC, datetime

from sqlalchemy import Connection, insert, select

from shrinkship_bridge.redaction import redacted
from shrinkship_registry.admin.access import AuditEntry, AuditQuery
from shrinkship_registry.registry import Registry
from shrinkship_registry.storage import tables

GUARD, SERVER = "guard", "server"  # the actors that hold no token
PUBLISH, SIGN_AGAIN, MARK_BUNDLED = RELEASE_ACTIONS = "publish", "sign again", "mark bundled"


def record(connection: Connection, actor: str, action: str, model: str | None, detail: str, reason: str = "") -> None:
    """Call this in the transaction that makes the change, so that neither exists without the other."""
    entry = {"actor": actor, "action": action, "model": model, "detail": detail, "reason": redacted(reason)}
    connection.execute(insert(tables.audit).values(at=datetime.now(UTC), **entry))


def read_audit(registry: Registry, query: AuditQuery) -> list[AuditEntry]:
    table = tables.audit
    wanted = {name: value for name, value in {"model": query.model, "actor": query.actor}.items() if value}
    newest = select(table).filter_by(**wanted).order_by(table.c.id.desc()).limit(query.limit)
    with registry.database.connect() as connection:
        rows = connection.execute(newest.where(table.c.id < query.before) if query.before else newest)
        return [AuditEntry(**row) for row in rows.mappings()]
