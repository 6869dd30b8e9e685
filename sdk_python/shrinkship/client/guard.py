"""Reading the rollout guard's status."""

from shrinkship.client.base import ClientBase, model_path
from shrinkship_registry.admin.guard import TierGuard


class GuardCalls(ClientBase):
    """The methods of `Client` for the guard, which stops a candidate that does worse than the stable release."""

    def guard(self, model: str) -> list[TierGuard]:
        """The guard's status in each tier, with the counts of trials behind it. This needs the operator role.

        Args:
            model: The model's name.

        Returns:
            An entry for each tier of each contract that is rolled out. Its `status` is "idle", "waiting", "clear",
            "worse", "paused" or "withdrawn", and its `summary` says why in a sentence.
        """
        return self._server.call("GET", f"{model_path(model)}/guard", list[TierGuard])
