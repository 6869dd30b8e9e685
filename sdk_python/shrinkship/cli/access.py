"""The commands for tokens and the audit log."""

from typing import TYPE_CHECKING

import click

from shrinkship.cli.options import confirm, json_option, reason_option, with_client, yes_option
from shrinkship.cli.output import show, table

if TYPE_CHECKING:
    from shrinkship.client import Client
    from shrinkship_registry.admin.access import Role, TokenInfo

_TIME = "%Y-%m-%d %H:%M:%S"


@click.group()
def tokens() -> None:
    """Create, list, revoke and confirm tokens."""


@tokens.command()
@click.argument("name")
@click.option(
    "--role",
    type=click.Choice(["analyst", "publisher", "operator", "admin"], case_sensitive=False),
    required=True,
    help="Every role reads. A publisher also publishes, an operator changes rollouts, and an admin does everything.",
)
@reason_option
@json_option
@with_client
def create(client: "Client", name: str, role: "Role", reason: str, as_json: bool) -> None:
    """Print a new token. It cannot be shown again.

    NAME is what the audit log will call its holder.
    """
    token = client.create_token(name, role, reason=reason)
    show({"name": name, "role": role, "token": token}, as_json, token)


@tokens.command("list")
@json_option
@with_client
def list_tokens(client: "Client", as_json: bool) -> None:
    """List every token's name and role."""
    found = client.tokens()
    text = table(
        ("name", "role", "created (UTC)", "revoked"),
        ((each.name, each.role, f"{each.created:{_TIME}}", _revoked(each)) for each in found),
    )
    show(found, as_json, text)


def _revoked(token: "TokenInfo") -> str | None:
    if token.suspended:
        return "suspended by a restore"
    return f"{token.revoked:{_TIME}}" if token.revoked else None


@tokens.command()
@click.argument("name")
@reason_option
@yes_option
@json_option
@with_client
def revoke(client: "Client", name: str, reason: str, yes: bool, as_json: bool) -> None:
    """Revoke a token for good, and end its dashboard logins."""
    confirm(f"Revoke the token {name!r} for good?", yes)
    revoked = client.revoke_token(name, reason=reason)
    show(revoked, as_json, f"Revoked {revoked.name}.")


@tokens.command("confirm")
@click.argument("name")
@reason_option
@json_option
@with_client
def confirm_token(client: "Client", name: str, reason: str, as_json: bool) -> None:
    """Let a token that a restore suspended work again."""
    confirmed = client.confirm_token(name, reason=reason)
    show(confirmed, as_json, f"{confirmed.name} works again, with the role {confirmed.role}.")


@click.command()
@json_option
@with_client
def whoami(client: "Client", as_json: bool) -> None:
    """Show your token's name and role."""
    me = client.whoami()
    show(me, as_json, f"{me.name} ({me.role})")


@click.command()
@click.argument("model", required=False)
@click.option("--actor", help="Only the entries of this token's name, or of guard or server.")
@click.option("--limit", type=click.IntRange(1), default=50, show_default=True, help="The most entries to show.")
@json_option
@with_client
def audit(client: "Client", model: str | None, actor: str | None, limit: int, as_json: bool) -> None:
    """Show who did what and why, newest first."""
    entries = client.audit(model, actor=actor, limit=limit)
    text = table(
        ("time (UTC)", "who", "action", "model", "what", "why"),
        ((f"{each.at:{_TIME}}", each.actor, each.action, each.model, each.detail, each.reason) for each in entries),
    )
    show(entries, as_json, text)


COMMANDS = [tokens, whoami, audit]
