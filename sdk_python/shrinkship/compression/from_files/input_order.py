"""Which of the data's inputs goes to which of an imported file's."""

from collections.abc import Sequence

from shrinkship_bridge.errors import InputError

Order = tuple[str, ...]


def bind(keywords: Sequence[str], names: Sequence[str]) -> Order | None:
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


def shared_order(fixed: Sequence[Order | None], free: Sequence[Order | None], given: Order, shipped: Order) -> Order:
    """The one order in which all the files will take their inputs. It is that `given` in the data if nothing says.

    Each file's own order is None if it has no names. Those of `fixed` files cannot be changed, and those of `free` ones
    can. `shipped` is the order that installed apps use.
    """
    named = [order for order in (*fixed, *free) if order]
    if not named:
        return given
    if any(fixed):
        return named[0]
    if fixed:  # a file with no names is taken to have the data's order
        return tuple(key for key in given if key in named[0])
    return shipped if set(shipped) == set(named[0]) else named[0]
