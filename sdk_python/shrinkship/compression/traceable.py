"""Stand-ins, for the length of a trace, for the parts of PyTorch and `math` that `torch.export` cannot follow."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn
from torch.nn.modules import transformer


@contextlib.contextmanager
def traceable_math() -> Iterator[None]:
    """Functions that would turn a size into a constant keep it symbolic, as `torch.export` arranges for `math.pow`."""

    def log(size: Any, base: float = math.e) -> Any:
        return torch.full((), size, dtype=torch.float32).log() / math.log(base)  # a graph has none for sizes

    def linspace(start: Any, end: Any, steps: Any, **options: Any) -> Any:
        return start + torch.arange(steps, **options) * ((end - start) / torch.sym_max(steps - 1, 1))

    def for_symbols(symbolic: Callable[..., Any], plain: Callable[..., Any], *args: Any, **options: Any) -> Any:
        varies = any(isinstance(each, torch.SymInt | torch.SymFloat) for each in (*args, *options.values()))
        return (symbolic if varies else plain)(*args, **options)

    with contextlib.ExitStack() as stack:
        for owner, name, symbolic in (
            (math, "sqrt", torch.sym_sqrt),
            (math, "log", log),
            (math, "log2", functools.partial(log, base=2)),
            (torch, "linspace", linspace),
        ):
            either = functools.partial(for_symbols, symbolic, getattr(owner, name))
            stack.enter_context(mock.patch.object(owner, name, either))
        yield


@contextlib.contextmanager
def traceable_encoders(model: nn.Module, run: Callable[[], object]) -> Iterator[None]:
    """Takes each `nn.TransformerEncoder` off its fast path, which cannot be traced, and keeps that path's results.

    The fast path gives zeros at padded positions, and the plain path does not. `run` shows which encoders take it.
    """
    encoders = [each for each in model.modules() if isinstance(each, nn.TransformerEncoder)]
    fast: set[nn.Module] = set()

    def note(layer: nn.Module, _: object, result: Tensor) -> None:
        if result.is_nested:
            fast.add(layer)

    def zero_padding(_: nn.Module, __: object, named: dict[str, Any], result: Tensor) -> Tensor:
        if (mask := named.get("src_key_padding_mask")) is None:
            return result
        padded: Tensor = (mask != 0).float()
        # A row that is padded anywhere but at its end takes the plain path.
        gaps: Tensor = (padded[:, :-1] - padded[:, 1:]).relu().sum(1, keepdim=True)
        return result - result * (padded * (gaps == 0))[..., None]

    with contextlib.ExitStack() as stack:
        if encoders:
            with contextlib.ExitStack() as watching:
                for encoder in encoders:
                    watching.enter_context(encoder.layers[-1].register_forward_hook(note))
                run()
        for layer in fast:
            stack.enter_context(layer.register_forward_hook(zero_padding, with_kwargs=True))
        # To find out whether a mask is causal, which is only a hint, PyTorch would branch on the mask's values.
        stack.enter_context(mock.patch.object(transformer, "_detect_is_causal_mask", lambda _, hint, __: bool(hint)))
        stack.callback(torch.backends.mha.set_fastpath_enabled, torch.backends.mha.get_fastpath_enabled())
        torch.backends.mha.set_fastpath_enabled(False)
        yield
