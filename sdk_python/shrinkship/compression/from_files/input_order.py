"""Which of the data's inputs goes to which of an imported file's."""

from collections.abc import Sequence

from shrinkship_bridge.errors import InputError

Order = tuple[str, ...]


def bind(keywords: Sequence[str], names: Sequence[str]) -> Order | None:
    """The data's `keywords` in the order of a file's input `names`, without those that the file does not take.

    Returns None if no name matches, so that inputs go by position. Raises InputError if only some match.
    """
    by_case = {key.casefold(): key for key in keywords}
    found = [name if name in keywords else by_case.get(name.casefold()) for name in names]
    if not any(found):
        return None
    if None in found:
        raise InputError(f"it takes the inputs {', '.join(names)}, and val has {', '.join(keywords)}")
    return tuple(filter(None, found))


def shared_order(
    fixed: Sequence[Order | None], reorderable: Sequence[Order | None], given: Order, shipped: Order
) -> Order:
    """The one order in which all the files will take their inputs.

    `fixed` has the input order of each file that cannot be reordered, and `reorderable` those of the others, with None
    for a file without names. `given` is the data's order, which is used if no file has names. `shipped` is the order
    that installed apps use, which is kept if every file can be reordered.
    """
    named = [order for order in (*fixed, *reorderable) if order]
    if not named:
        return given
    if any(fixed):
        return named[0]
    if fixed:  # a file with no names is taken to have the data's order
        return tuple(key for key in given if key in named[0])
    return shipped if set(shipped) == set(named[0]) else named[0]
