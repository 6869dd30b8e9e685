"""Every table. A change here needs a migration in `migrations/versions/`."""

from datetime import UTC, datetime

from sqlalchemy import (
    BigInteger,
    Boolean,
    Column,
    Date,
    DateTime,
    Dialect,
    ForeignKey,
    Index,
    Integer,
    LargeBinary,
    MetaData,
    String,
    Table,
    Text,
    TypeDecorator,
    text,
)


class Moment(TypeDecorator[datetime]):
    """A time in UTC. SQLite keeps no zone, and PostgreSQL answers in the connection's."""

    impl = DateTime(timezone=True)
    cache_ok = True

    def process_result_value(self, value: datetime | None, dialect: Dialect) -> datetime | None:
        return value and (value.astimezone(UTC) if value.tzinfo else value.replace(tzinfo=UTC))


metadata = MetaData()

settings = Table(
    "settings",
    metadata,
    Column("name", String(64), primary_key=True),
    Column("value", Text, nullable=False),
)

teachers = Table(
    "teachers",
    metadata,
    Column("sha256", String(64), primary_key=True),
    Column("record", Text, nullable=False),
)

# `parent` is no foreign key: the family that this one updates may never have been published here.
families = Table(
    "families",
    metadata,
    Column("sha256", String(64), primary_key=True),
    Column("teacher", String(64), ForeignKey("teachers.sha256", name="families_teacher")),
    Column("parent", String(64)),
    Column("record", Text, nullable=False),
)

releases = Table(
    "releases",
    metadata,
    Column("model", String(64), primary_key=True),
    Column("number", Integer, primary_key=True, autoincrement=False),
    Column("family", String(64), ForeignKey("families.sha256", name="releases_family"), nullable=False),
    Column("contract", String(64), nullable=False),
    Column("min_release", Integer, nullable=False),
    Column("manifest", String(64), nullable=False),
    Column("manifest_size", BigInteger, nullable=False),
    Column("bundled", Boolean, nullable=False),
    Column("created", Moment, nullable=False),
)

patches = Table(
    "patches",
    metadata,
    Column("model", String(64), primary_key=True),
    Column("target", String(64), primary_key=True),
    Column("base", String(64), primary_key=True),
    Column("format", Integer, primary_key=True, autoincrement=False),
    Column("target_size", BigInteger, nullable=False),
    Column("sha256", String(64), nullable=False),
    Column("size", BigInteger, nullable=False),
)

# All the tiers of a contract share a row, so that one compare-and-swap changes any number of them.
rollouts = Table(
    "rollouts",
    metadata,
    Column("model", String(64), primary_key=True),
    Column("contract", String(64), primary_key=True),
    Column("revision", Integer, nullable=False),
    Column("state", Text, nullable=False),
)

_LIVE = text("revoked IS NULL")
tokens = Table(
    "tokens",
    metadata,
    Column("sha256", String(64), primary_key=True),
    Column("name", String(64), nullable=False),
    Column("role", String(16), nullable=False),
    Column("created", Moment, nullable=False),
    Column("revoked", Moment),
    Index("tokens_by_name", "name", unique=True, sqlite_where=_LIVE, postgresql_where=_LIVE),
)

logins = Table(
    "logins",
    metadata,
    Column("sha256", String(64), primary_key=True),
    Column("token", String(64), ForeignKey("tokens.sha256", name="logins_token"), nullable=False),
    Column("expires", Moment, nullable=False),
)

audit = Table(
    "audit",
    metadata,
    Column("id", Integer, primary_key=True),
    Column("at", Moment, nullable=False),
    Column("actor", String(64), nullable=False),
    Column("action", String(32), nullable=False),
    Column("model", String(64)),
    Column("detail", Text, nullable=False),
    Column("reason", Text, nullable=False),
    Index("audit_by_model", "model", "id"),
)

# What the guard has seen of each release in each tier, with no day and no chip.
evidence = Table(
    "evidence",
    metadata,
    Column("model", String(64), primary_key=True),
    Column("release", Integer, primary_key=True, autoincrement=False),
    Column("tier", String(64), primary_key=True),
    Column("measure", String(80), primary_key=True),
    Column("total", BigInteger, nullable=False),
)

# Days that are not closed yet: one row a cell. `totals` is a JSON object of its measures, in the order of their names.
open_sums = Table(
    "open_sums",
    metadata,
    Column("day", Date, primary_key=True),
    Column("model", String(64), primary_key=True),
    Column("kind", String(16), primary_key=True),
    Column("release", Integer, primary_key=True, autoincrement=False),
    Column("variant", String(64), primary_key=True),
    Column("tier", String(64), primary_key=True),
    Column("chip", String(64), primary_key=True),
    Column("totals", LargeBinary, nullable=False),
)

closed_days = Table(
    "closed_days",
    metadata,
    Column("day", Date, primary_key=True),
    Column("model", String(64), primary_key=True),
)

open_chips = Table(
    "open_chips",
    metadata,
    Column("day", Date, primary_key=True),
    Column("model", String(64), primary_key=True),
    Column("chip", String(64), primary_key=True),
)

# The count, verdicts and p95 buckets of trials in each class of device. Only selection reads it.
class_trials = Table(
    "class_trials",
    metadata,
    Column("model", String(64), primary_key=True),
    Column("release", Integer, primary_key=True, autoincrement=False),
    Column("variant", String(64), primary_key=True),
    Column("chip", String(64), primary_key=True),
    Column("speed", Integer, primary_key=True, autoincrement=False),
    Column("measure", String(80), primary_key=True),
    Column("total", BigInteger, nullable=False),
)

# How many transactions have changed a release's `class_trials`, so that a worker reads them again only after one.
class_changes = Table(
    "class_changes",
    metadata,
    Column("model", String(64), primary_key=True),
    Column("release", Integer, primary_key=True, autoincrement=False),
    Column("total", BigInteger, nullable=False),
)

# The cells of closed days. `field/rollups.py` gives the layout, and `field/packed_cells.py` the form of `data`.
sheets = Table(
    "sheets",
    metadata,
    Column("model", String(64), primary_key=True),
    Column("kind", String(16), primary_key=True),
    Column("scope", String(64), primary_key=True),
    Column("span", Integer, primary_key=True, autoincrement=False),
    Column("day", Date, primary_key=True),
    Column("cells", Integer, nullable=False),
    Column("data", LargeBinary, nullable=False),
)
