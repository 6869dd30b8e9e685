"""Saying which extra to install, when one is missing."""

from collections.abc import Iterator
from contextlib import contextmanager

from shrinkship_bridge.errors import ShrinkshipError


@contextmanager
def needs_extra(extra: str) -> Iterator[None]:
    """Wrap the imports that only work with `shrinkship[extra]` installed."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise ShrinkshipError(f"{error.name} is not installed; run: pip install 'shrinkship[{extra}]'") from error
