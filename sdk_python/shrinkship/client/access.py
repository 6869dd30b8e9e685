"""Tokens and the audit log."""

from shrinkship.client.base import ClientBase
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


class AccessCalls(ClientBase):
    """The methods of `Client` for tokens and the audit log."""

    def whoami(self) -> TokenInfo:
        """The name and role of this client's token."""
        return self._server.call("GET", "me", TokenInfo)

    def create_token(self, name: str, role: Role, *, reason: str = "") -> str:
        """Create a token. This needs the admin role.

        Args:
            name: What the audit log will call the token's holder.
            role: "analyst", "publisher", "operator" or "admin".
            reason: Why, for the audit log.

        Returns:
            The token. The server keeps only its hash, so it cannot be shown again.
        """
        return self._server.call("POST", "tokens", NewToken, TokenRequest(name, role, reason)).token

    def tokens(self) -> list[TokenInfo]:
        """Every token's name, role and times, revoked ones included. This needs the admin role."""
        return self._server.call("GET", "tokens", list[TokenInfo])

    def revoke_token(self, name: str, *, reason: str = "") -> TokenInfo:
        """Revoke a token for good, and end its dashboard logins. This needs the admin role.

        The last admin token cannot be revoked.

        Args:
            name: The token's name.
            reason: Why, for the audit log.

        Returns:
            The token's record, with the time of the revocation.
        """
        return self._server.call("POST", "revocations", TokenInfo, RevokeRequest(name, reason))

    def confirm_token(self, name: str, *, reason: str = "") -> TokenInfo:
        """Let a token work again after a restore from a backup suspended it. This needs the admin role.

        Args:
            name: The token's name.
            reason: Why, for the audit log.

        Returns:
            The token's record.
        """
        return self._server.call("POST", "confirmations", TokenInfo, ConfirmRequest(name, reason))

    def audit(self, model: str | None = None, *, actor: str | None = None, limit: int = 100) -> list[AuditEntry]:
        """The audit log: who did what and why, newest first.

        Args:
            model: Keep only the entries about this model.
            actor: Keep only those of this token's name, or of "guard" or "server".
            limit: The most entries to return.
        """
        entries: list[AuditEntry] = []
        while wanted := min(limit - len(entries), _PAGE):
            query = AuditQuery(model, actor, entries[-1].id if entries else None, wanted)
            page = self._server.call("GET", "audit", list[AuditEntry], query=query)
            entries += page
            if len(page) < wanted:
                break
        return entries
