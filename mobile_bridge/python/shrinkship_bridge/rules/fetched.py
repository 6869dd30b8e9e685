"""`fetched.json`: the bytes that were downloaded, and that no set has been charged with yet. No I/O."""

from msgspec import Struct

from shrinkship_bridge.protocol.basics import FORMAT, Count


class Fetched(Struct, frozen=True):
    """`whole` counts the files that arrived in full, and `cut` the rest."""

    whole: Count = 0
    cut: Count = 0
    format: int = FORMAT

    def after(self, received: int, completed: int) -> "Fetched":
        """`completed` is the size of the file that the `received` bytes ended, if they did."""
        return Fetched(self.whole + completed, max(self.cut + received - completed, 0))

    @property
    def reported(self) -> int:
        """Where a download broke off is a device's own, so `cut` is rounded up to a power of two."""
        return self.whole + (self.cut and 1 << (self.cut - 1).bit_length())
