"""What can go wrong in compression."""

from typing import TYPE_CHECKING

from shrinkship_bridge.errors import ShrinkshipError

if TYPE_CHECKING:
    from shrinkship.family import Family


class ExportError(ShrinkshipError):
    """A model could not be captured as a graph, lowered to a file, or run from that file."""


class UnmetTierError(ShrinkshipError):
    """No candidate meets some tier. `family` serves the tiers that were met, if any were."""

    def __init__(self, message: str, family: "Family | None") -> None:
        super().__init__(message)
        self.family = family


def first_line(error: BaseException) -> str:
    """The gist of a library's error, many of which run to pages."""
    while type(error) is Exception and error.__cause__:  # ExecuTorch's passes wrap what went wrong
        error = error.__cause__
    return next((line.strip() for line in str(error).splitlines() if line.strip()), type(error).__name__)[:300]
