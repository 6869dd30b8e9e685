"""Which of the data's inputs goes to which of an imported file's."""

from collections.abc import Sequence

from shrinkship_bridge.errors import InputError


def bind(keywords: Sequence[str], names: Sequence[str]) -> tuple[str, ...] | None:
    """The data's `keywords` in the order of a file's input `names`, without those that the file does not take.

    None if the names say nothing, which leaves only their position. Raises InputError if they fit in part.
    """
    by_case = {key.casefold(): key for key in keywords}
    found = [name if name in keywords else by_case.get(name.casefold()) for name in names]
    if not any(found):
        return None
    if None in found:
        raise InputError(f"it takes the inputs {', '.join(names)}, and val has {', '.join(keywords)}")
    return tuple(filter(None, found))
