"""Staging and withdrawing releases."""

from shrinkship.client.calls import Calls, model_path, release_number
from shrinkship_registry.admin.rollouts import RollbackRequest, Rollout, RolloutRequest


class RolloutCalls(Calls):
    def rollout(
        self, model: str, release: int, *, tier: str | None = None, percent: float = 100, revision: int | None = None
    ) -> Rollout:
        """Offer a release to a share of one tier, or of every tier. At 100 percent it becomes the stable release.

        With the `revision` of a `Rollout`, this fails if the tier has changed since.
        """
        body = RolloutRequest(release_number(release), tier, float(percent), revision)
        return self._server.call("POST", f"{model_path(model)}/rollouts", Rollout, body)

    def rollback(
        self, model: str, release: int | None = None, *, tier: str | None = None, revision: int | None = None
    ) -> Rollout:
        """Withdraw a release: by default the newest candidate, or else the newest stable release."""
        body = RollbackRequest(None if release is None else release_number(release), tier, revision)
        return self._server.call("POST", f"{model_path(model)}/rollbacks", Rollout, body)

    def rollouts(self, model: str) -> list[Rollout]:
        """One for each contract that has been rolled out."""
        return self._server.call("GET", f"{model_path(model)}/rollouts", list[Rollout])
