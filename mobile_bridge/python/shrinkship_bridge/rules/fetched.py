"""`fetched.json`: the downloaded bytes that no trial report has counted yet. No I/O."""

from msgspec import Struct

from shrinkship_bridge.protocol.basics import FORMAT, Count


class Fetched(Struct, frozen=True):
    """Bytes of the files that arrived `whole`, and of downloads that were `cut` short."""

    whole: Count = 0
    cut: Count = 0
    format: int = FORMAT

    def after(self, received: int, completed: int) -> "Fetched":
        """`completed` is the size of the file that the `received` bytes ended, if they did."""
        return Fetched(self.whole + completed, max(self.cut + received - completed, 0))

    @property
    def reported(self) -> int:
        """The total to report. `cut` is rounded up to a power of two, as its exact value could identify a device."""
        return self.whole + (self.cut and 1 << (self.cut - 1).bit_length())
