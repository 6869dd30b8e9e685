"""The admin API from Python."""

from shrinkship.client.access import AccessCalls
from shrinkship.client.analytics import AnalyticsCalls
from shrinkship.client.guard import GuardCalls
from shrinkship.client.releases import ReleaseCalls
from shrinkship.client.rollouts import RolloutCalls
from shrinkship.client.selection import SelectionCalls


class Client(ReleaseCalls, RolloutCalls, GuardCalls, SelectionCalls, AnalyticsCalls, AccessCalls):
    """A client for one Shrinkship server's admin API, with the rights of one token.

    The workflow of a release:

    1. `publish` signs a `Family` on this machine and uploads it. No device gets it yet.
    2. `device_config` gives the `device.json` that an app is built with.
    3. `rollout` offers the release to a share of the devices. `raise_rollout` and `complete` widen that, and `pause`
    and `rollback` stop it.
    4. `guard`, `trials` and `latency` show how it runs. `explain` and `coverage` say who gets which variant.

    Example:
        client = ss.Client("https://models.example.com", os.environ["SHRINKSHIP_TOKEN"])
        release = client.publish("digits", family, signing_key="signing.pem")
        client.rollout("digits", release, percent=5, reason="canary")
        client.latency("digits", by=["release", "tier"])  # a DataFrame, once a day has ended
        client.complete("digits")

    Any token may read releases, rollouts, field figures and the audit log. A method that needs more names its role:
    publisher, operator or admin. An admin may do everything.

    Every method may raise these, which are all `ShrinkshipError`s. `InputError` is in `shrinkship_bridge`, and the
    others are in `shrinkship_registry.errors`.

    Raises:
        InputError: An argument is not valid, or holds a key or token that does not belong there.
        AccessError: The token is wrong or revoked. Its subclass `RoleError`: the token's role does not allow the call.
        NotFoundError: There is no such model or release.
        ConflictError: The call would undo a change that someone else has made.
        ServerError: The server cannot be reached, or failed.
    """
