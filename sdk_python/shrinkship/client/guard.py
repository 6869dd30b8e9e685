"""What the guard sees."""

from shrinkship.client.base import Calls, model_path
from shrinkship_registry.admin.guard import TierGuard


class GuardCalls(Calls):
    def guard(self, model: str) -> list[TierGuard]:
        """What the guard makes of each tier, and the counts of trials behind it. This needs the operator role."""
        return self._server.call("GET", f"{model_path(model)}/guard", list[TierGuard])
