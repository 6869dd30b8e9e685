"""Who gets which variant."""

from shrinkship.client.calls import Calls


class SelectionCalls(Calls):
    pass
