"""Tokens and the audit log."""

from shrinkship.client.base import Calls
from shrinkship_registry.admin.access import (
    AuditEntry,
    AuditQuery,
    ConfirmRequest,
    NewToken,
    RevokeRequest,
    Role,
    TokenInfo,
    TokenRequest,
)

_PAGE = 1000


class AccessCalls(Calls):
    def whoami(self) -> TokenInfo:
        return self._server.call("GET", "me", TokenInfo)

    def create_token(self, name: str, role: Role, *, reason: str = "") -> str:
        """A new token. The server keeps only its hash, so it cannot be shown again."""
        return self._server.call("POST", "tokens", NewToken, TokenRequest(name, role, reason)).token

    def tokens(self) -> list[TokenInfo]:
        return self._server.call("GET", "tokens", list[TokenInfo])

    def revoke_token(self, name: str, *, reason: str = "") -> TokenInfo:
        return self._server.call("POST", "revocations", TokenInfo, RevokeRequest(name, reason))

    def confirm_token(self, name: str, *, reason: str = "") -> TokenInfo:
        """Let a token that a restore suspended work again."""
        return self._server.call("POST", "confirmations", TokenInfo, ConfirmRequest(name, reason))

    def audit(self, model: str | None = None, *, actor: str | None = None, limit: int = 100) -> list[AuditEntry]:
        """Who did what and why, newest first."""
        entries: list[AuditEntry] = []
        while wanted := min(limit - len(entries), _PAGE):
            query = AuditQuery(model, actor, entries[-1].id if entries else None, wanted)
            page = self._server.call("GET", "audit", list[AuditEntry], query=query)
            entries += page
            if len(page) < wanted:
                break
        return entries
