"""What an app's code relies on."""

import math
from typing import Annotated, Literal

from msgspec import Meta, Struct

from shrinkship_bridge.protocol.basics import Name, content_hash

DType = Literal["float32", "float16", "int64", "int32", "int16", "int8", "uint8", "bool"]
Shape = Annotated[tuple[Annotated[int, Meta(ge=0, le=2**31 - 1)], ...], Meta(max_length=8)]


class TensorSpec(Struct, frozen=True, omit_defaults=True):
    """One input or output of a model.

    Attributes:
        name: Its name.
        dtype: Its NumPy type.
        shape: Its shape or, with `min_shape`, the greatest size of each dimension.
        min_shape: The least size of each dimension, if any may vary.
        low: The least value that an input may hold, if there is a limit.
        high: The greatest.
    """

    name: str
    dtype: DType
    shape: Shape
    min_shape: Shape | None = None
    low: float | None = None
    high: float | None = None

    def __str__(self) -> str:
        sizes = zip(self.min_shape or self.shape, self.shape, strict=True)
        text = f"{self.dtype}[{', '.join(str(high) if low == high else f'{low}..{high}' for low, high in sizes)}]"
        if self.low is None and self.high is None:
            return text
        low, high = (-math.inf if self.low is None else self.low), (math.inf if self.high is None else self.high)
        return f"{text} with values from {low:.10g} to {high:.10g}"


class Contract(Struct, frozen=True, omit_defaults=True):
    """What an app's code relies on. A device takes only releases with the contract that its app pins.

    Attributes:
        inputs: In the order that `run` takes them.
        outputs: In the order that `run` gives them.
        meaning: What shapes cannot say, such as the tokenizer.
        outcomes: The names that the app may give to `record_outcome`.
    """

    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    meaning: str = ""
    outcomes: Annotated[tuple[Name, ...], Meta(max_length=8)] = ()

    @property
    def hash(self) -> str:
        """What an app pins. Devices read it from the signed manifest, and never compute it."""
        return content_hash(self)
