"""Running a network on the training device."""

import contextlib
import math
from collections.abc import Iterator, Sequence
from numbers import Integral
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map

from shrinkship.compression.errors import first_line
from shrinkship.compression.graph.network import Network, as_tuple
from shrinkship.compression.graph.random_state import forked_random, seed_all
from shrinkship_bridge.errors import InputError, refuse_secrets

CHUNK_ELEMENTS = 2**22  # in the largest activation
LEAST_ROWS_AT_ONCE = 8


def pick_device(name: str | torch.device) -> torch.device:
    refuse_secrets(device=name)
    try:
        torch.zeros(1, device=name)
    except (RuntimeError, AssertionError) as error:
        raise InputError(f"cannot train on {name!r}: {first_line(error)}") from error
    return torch.device(name)


def has_bfloat16(device: torch.device) -> bool:
    """Whether the hardware supports it natively."""
    if device.type == "cuda":
        return bool(torch.cuda.is_bf16_supported(False))
    return device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()


def half_precision(device: torch.device, wanted: bool = True) -> contextlib.AbstractContextManager[Any]:
    """Autocast to bfloat16, if it is `wanted` and the hardware supports it natively."""
    return torch.autocast(device.type, torch.bfloat16, enabled=wanted and has_bfloat16(device))


def rows_at_once(network: Network, inputs: Sequence[Tensor], device: torch.device) -> int:
    """How many rows to run together: few enough that a CPU's activations stay in its cache."""
    if len(inputs[0]) <= LEAST_ROWS_AT_ONCE:
        return LEAST_ROWS_AT_ONCE
    shapes = network.shapes([each[:2] for each in inputs])
    widest = max(math.prod(shape) for name, shape in shapes.items() if name not in network.tensors) // 2
    return max(CHUNK_ELEMENTS * (1 if device.type == "cpu" else 32) // max(widest, 1), LEAST_ROWS_AT_ONCE)


@contextlib.contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seed the CPU's random generators and turn gradients off. The caller's random state is restored afterwards."""
    if not isinstance(seed, Integral) or not -(2**63) <= seed < 2**64:
        raise InputError(f"seed is a whole number that fits in 64 bits, not {seed!r}")
    with forked_random(), torch.no_grad():
        seed_all(int(seed))
        yield


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """Move a tensor to the device. Images become channels-last, the layout in which convolutions are fastest."""
    if tensor.ndim == 4 and tensor.shape[3] > 4:
        return tensor.to(device, memory_format=torch.channels_last)
    return tensor.to(device)


def to_float32(outputs: Any) -> Any:
    return tree_map(lambda each: each.float() if each.is_floating_point() else each, outputs)


class Forward:
    """Runs a network for inference on `device`, in chunks. It takes any number of rows, and returns CPU tensors.

    With `logits`, it leaves out a final softmax. Unless `exact`, it may use bfloat16.
    """

    def __init__(self, network: Network, device: torch.device, logits: bool = False, exact: bool = True) -> None:
        self.network, self.device, self.logits, self.exact = network, device, logits, exact
        self.tensors = {name: to_device(tensor, device) for name, tensor in network.tensors.items()}
        self._rows = 0  # at once, when that is known

    @torch.no_grad()
    def __call__(self, inputs: Sequence[Tensor]) -> Any:
        if not self._rows and len(inputs[0]) > LEAST_ROWS_AT_ONCE:
            self._rows = rows_at_once(self.network, inputs, self.device)
        parts = []
        for chunk in zip(*(each.split(self._rows or LEAST_ROWS_AT_ONCE) for each in inputs), strict=True):
            with half_precision(self.device, not self.exact):
                parts.append(self.network(*(to_device(each, self.device) for each in chunk), tensors=self.tensors))
        first, *others = as_tuple(to_float32(tree_map(lambda *pieces: torch.cat(pieces).cpu(), *parts)))
        if self.network.final_softmax and not self.logits:
            first = getattr(first, self.network.final_softmax)(-1)
        return (first, *others) if others else first
