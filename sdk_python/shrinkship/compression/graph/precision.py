"""How a network's numbers are stored in its file."""

from typing import Literal

from msgspec import Struct

Precision = Literal["int8", "dynamic", "int4", "fp16", "fp32"]


class Quantization(Struct, frozen=True):
    """The precision of a network's file, and the parts of it that stay float.

    Attributes:
        precision: int8 has calibrated activation ranges; dynamic and int4 compute them at each call.
        wide: The names of the weights whose layers stay float.
        layers_only: Whether the operators between layers stay float too.
    """

    precision: Precision = "fp32"
    wide: frozenset[str] = frozenset()
    layers_only: bool = False

    @property
    def integer(self) -> bool:
        return self.precision not in ("fp16", "fp32")

    def __str__(self) -> str:
        name = {"int8": "static int8", "dynamic": "dynamic int8", "int4": "4-bit weights"}.get(
            self.precision, self.precision
        )
        between = ", float between layers" if self.layers_only else ""
        return name + between + (f", {len(self.wide)} sensitive layer(s) in float" if self.wide else "")
