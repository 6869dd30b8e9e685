"""Running a network on the training device."""

import contextlib
from collections.abc import Iterator, Sequence
from numbers import Integral
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map

from shrinkship.compression.errors import first_line
from shrinkship.compression.graph.network import Network, as_tuple
from shrinkship_bridge.errors import InputError, refuse_secrets

CHUNK_ELEMENTS = 2**17  # of input at a time: small enough that a CPU's activations stay in its cache


def pick_device(name: str | torch.device) -> torch.device:
    refuse_secrets(device=name)
    try:
        torch.zeros(1, device=name)
    except (RuntimeError, AssertionError) as error:
        raise InputError(f"cannot train on {name!r}: {first_line(error)}") from error
    return torch.device(name)


def half_precision(device: torch.device, wanted: bool = True) -> contextlib.AbstractContextManager[Any]:
    """Autocast to bfloat16, if it is `wanted` and the hardware supports it natively."""
    native = (
        torch.cuda.is_bf16_supported(False)
        if device.type == "cuda"
        else device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()
    )
    return torch.autocast(device.type, torch.bfloat16, enabled=wanted and native)


@contextlib.contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seed the CPU's random generator and turn gradients off. The caller's random state is restored afterwards."""
    if not isinstance(seed, Integral) or not -(2**63) <= seed < 2**64:
        raise InputError(f"seed is a whole number that fits in 64 bits, not {seed!r}")
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.default_generator.manual_seed(int(seed))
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

    With `for_distillation`, it gives logits in place of a final softmax and, unless `exact`, may use bfloat16.
    """

    def __init__(
        self, network: Network, device: torch.device, for_distillation: bool = False, exact: bool = False
    ) -> None:
        self.network, self.device, self.for_distillation, self.exact = network, device, for_distillation, exact
        self.tensors = {name: to_device(tensor, device) for name, tensor in network.tensors.items()}

    @torch.no_grad()
    def __call__(self, inputs: Sequence[Tensor]) -> Any:
        rows = max(CHUNK_ELEMENTS * (1 if self.device.type == "cpu" else 32) // max(inputs[0][0].numel(), 1), 4)
        parts = []
        for chunk in zip(*(each.split(rows) for each in inputs), strict=True):
            with half_precision(self.device, self.for_distillation and not self.exact):
                parts.append(self.network(*(to_device(each, self.device) for each in chunk), tensors=self.tensors))
        first, *others = as_tuple(to_float32(tree_map(lambda *pieces: torch.cat(pieces).cpu(), *parts)))
        if self.network.final_softmax and not self.for_distillation:
            first = getattr(first, self.network.final_softmax)(-1)
        return (first, *others) if others else first
