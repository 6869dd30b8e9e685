"""The admin API from Python."""

from shrinkship.client.access import AccessCalls
from shrinkship.client.analytics import AnalyticsCalls
from shrinkship.client.guard import GuardCalls
from shrinkship.client.releases import ReleaseCalls
from shrinkship.client.rollouts import RolloutCalls
from shrinkship.client.selection import SelectionCalls


class Client(ReleaseCalls, RolloutCalls, GuardCalls, SelectionCalls, AnalyticsCalls, AccessCalls):
    """A server, as the holder of one token sees it."""
