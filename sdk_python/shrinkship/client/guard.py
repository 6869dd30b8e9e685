"""What the guard sees."""

from shrinkship.client.calls import Calls


class GuardCalls(Calls):
    pass
