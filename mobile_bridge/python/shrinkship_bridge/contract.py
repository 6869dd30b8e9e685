"""What an app's code relies on, and the check that keeps other input away from native code."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal

import numpy as np
from msgspec import Meta, Struct
from numpy.typing import NDArray

from shrinkship_bridge.errors import InputError
from shrinkship_bridge.wire import Name, content_hash

Array = NDArray[Any]
DType = Literal["float32", "float16", "int64", "int32", "int16", "int8", "uint8", "bool"]
Shape = Annotated[tuple[Annotated[int, Meta(ge=0, le=2**31 - 1)], ...], Meta(max_length=8)]


class TensorSpec(Struct, frozen=True, omit_defaults=True):
    """One input or output. With `min_shape`, each dimension runs from there up to `shape`."""

    name: str
    dtype: DType
    shape: Shape
    min_shape: Shape | None = None
    low: float | None = None
    high: float | None = None

    def check(self, value: object) -> Array:
        """`value` as a contiguous array that the runtime can safely take."""
        try:
            array = np.asarray(value)
        except (ValueError, TypeError) as error:
            raise InputError(f"input {self.name!r} is no array ({error}); the model takes {self}") from error
        if array.shape != self.shape and not self._allows(array.shape):
            raise InputError(f"input {self.name!r} has shape {array.shape}; the model takes {self}")
        # Casting within a kind only: pixels given as uint8 to a float model were most likely never scaled.
        if array.dtype != self.dtype and not self._takes(array):
            raise InputError(f"input {self.name!r} is {array.dtype}; the model takes {self}")
        # Written so that NaN fails too. On a small array, argmin takes a fifth of the time of min.
        if array.size and (
            (self.low is not None and not array.item(array.argmin()) >= self.low)
            or (self.high is not None and not array.item(array.argmax()) <= self.high)
        ):
            raise InputError(f"input {self.name!r} runs from {array.min()} to {array.max()}; the model takes {self}")
        return np.asarray(array, dtype=self.dtype, order="C")

    def _allows(self, shape: tuple[int, ...]) -> bool:
        return (
            self.min_shape is not None
            and len(shape) == len(self.shape)
            and all(low <= size <= high for low, size, high in zip(self.min_shape, shape, self.shape, strict=True))
        )

    def _takes(self, array: Array) -> bool:
        kind = np.dtype(self.dtype).kind
        if kind in "iu":
            return array.dtype.kind in "iu" and bool((array.astype(self.dtype) == array).all())
        return array.dtype.kind == kind

    def __str__(self) -> str:
        sizes = zip(self.min_shape or self.shape, self.shape, strict=True)
        text = f"{self.dtype}[{', '.join(str(high) if low == high else f'{low}..{high}' for low, high in sizes)}]"
        if self.low is None and self.high is None:
            return text
        low, high = (-np.inf if self.low is None else self.low), (np.inf if self.high is None else self.high)
        return f"{text} with values from {low:.10g} to {high:.10g}"


class Contract(Struct, frozen=True, omit_defaults=True):
    """`meaning` names what shapes cannot, such as a tokenizer. `outcomes` are those the app may record."""

    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    meaning: str = ""
    outcomes: Annotated[tuple[Name, ...], Meta(max_length=8)] = ()

    @property
    def hash(self) -> str:
        """What an app pins. Devices read it from the signed manifest, and never compute it."""
        return content_hash(self)

    def check(self, values: Sequence[object]) -> list[Array]:
        if len(values) != len(self.inputs):
            names = ", ".join(spec.name for spec in self.inputs)
            raise InputError(f"the model takes {len(self.inputs)} input(s) ({names}), and got {len(values)}")
        return list(map(TensorSpec.check, self.inputs, values))
