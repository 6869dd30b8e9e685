"""Tokens and the audit log."""

from shrinkship_registry import audit, tokens
from shrinkship_registry.admin.access import (
    AuditEntry,
    AuditQuery,
    ConfirmRequest,
    NewToken,
    RevokeRequest,
    TokenInfo,
    TokenRequest,
)
from shrinkship_server.api.routing import Api


def add_routes(api: Api) -> None:
    registry = api.registry

    @api.route("GET", "/me", "analyst")
    def whoami(actor: TokenInfo) -> TokenInfo:
        """The caller's own name and role."""
        return actor

    @api.route("GET", "/tokens", "admin")
    def list_tokens() -> list[TokenInfo]:
        """Every token's name and role, with the revoked ones."""
        return tokens.read_tokens(registry)

    @api.route("POST", "/tokens", "admin", status=201)
    def create_token(body: TokenRequest, actor: TokenInfo) -> NewToken:
        """Make a token. It is not shown again."""
        return tokens.create_token(registry, body, actor.name)

    @api.route("POST", "/revocations", "admin")
    def revoke_token(body: RevokeRequest, actor: TokenInfo) -> TokenInfo:
        """Revoke a token for good."""
        return tokens.revoke_token(registry, body, actor.name)

    @api.route("POST", "/confirmations", "admin")
    def confirm_token(body: ConfirmRequest, actor: TokenInfo) -> TokenInfo:
        """Let a token that a restore suspended work again."""
        return tokens.confirm_token(registry, body, actor.name)

    @api.route("GET", "/audit", "analyst")
    def read_audit(query: AuditQuery) -> list[AuditEntry]:
        """Who did what and why, newest first."""
        return audit.read_audit(registry, query)
