"""What the format readers tell the encoder."""

from typing import NamedTuple


class Tensor(NamedTuple):
    """A range of a file that holds numbers."""

    offset: int
    size: int
    width: int = 1
    """The bytes in one number; 1 for packed int4 too."""
    floating: bool = False
    rows: int = 1
    """The first dimension."""

    @property
    def end(self) -> int:
        return self.offset + self.size


class UnreadableError(Exception):
    """The file is not in the reader's format, or is damaged. The encoder then treats it as plain bytes."""
