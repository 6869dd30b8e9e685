"""Patches, applied only while tracing, for the parts of PyTorch and `math` that `torch.export` cannot trace."""

import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.nn import functional as F
from torch.nn.modules import transformer

_REDUCTIONS: dict[str, Callable[..., Tensor]] = {"max": torch.amax, "avg": torch.mean}


@contextlib.contextmanager
def traceable_math() -> Iterator[None]:
    """Patch functions that would specialize a symbolic size, as `torch.export` itself does for `math.pow`."""

    def log(size: Any, base: float = math.e) -> Any:
        return torch.full((), size, dtype=torch.float32).log() / math.log(base)  # a symbolic size has no logarithm

    def linspace(start: Any, end: Any, steps: Any, **options: Any) -> Any:
        return start + torch.arange(steps, **options) * ((end - start) / torch.sym_max(steps - 1, 1))

    def dispatch(symbolic: Callable[..., Any], original: Callable[..., Any], *args: Any, **options: Any) -> Any:
        varies = any(isinstance(each, torch.SymInt | torch.SymFloat) for each in (*args, *options.values()))
        return (symbolic if varies else original)(*args, **options)

    with contextlib.ExitStack() as stack:
        for owner, name, symbolic in (
            (math, "sqrt", torch.sym_sqrt),
            (math, "log", log),
            (math, "log2", functools.partial(log, base=2)),
            (torch, "linspace", linspace),
        ):
            patched = functools.partial(dispatch, symbolic, getattr(owner, name))
            stack.enter_context(mock.patch.object(owner, name, patched))
        for (kind, reduce), rank in itertools.product(_REDUCTIONS.items(), (1, 2, 3)):
            name = f"{kind}_pool{rank}d"
            original = getattr(F, name)
            pool = functools.update_wrapper(functools.partial(_pool, original, reduce, rank), original)
            stack.enter_context(mock.patch.object(F, name, pool))
        yield


def _pool(
    original: Callable[..., Any],
    reduce: Callable[..., Tensor],
    rank: int,
    /,
    input: Tensor,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    *more: Any,
    **options: Any,
) -> Any:
    """Pooling over the whole of a dynamic dimension, as in `F.max_pool1d(x, x.size(2))`, written as a reduction.

    A pooling operator's kernel size must be a constant, so tracing it would specialize that dimension.
    """

    def each_dim(value: Any) -> list[Any]:
        return list(value) * (rank // len(value)) if isinstance(value, list | tuple) else [value] * rank

    kernel = each_dim(kernel_size)
    stride = [] if stride is None else stride
    strides = kernel if isinstance(stride, list | tuple) and not stride else each_dim(stride)
    global_dims = [
        dim
        for dim in range(-rank, 0)
        if isinstance(kernel[dim], torch.SymInt) and statically_known_true(kernel[dim] == input.shape[dim])
    ]
    unusual = any(more[2:]) or options.get("return_indices") or options.get("divisor_override")
    if not global_dims or unusual or any(each_dim(padding)):
        return original(input, kernel_size, stride, padding, *more, **options)
    result = reduce(input, global_dims, keepdim=True)
    kernel, strides = (
        [1 if dim in global_dims else each[dim] for dim in range(-rank, 0)] for each in (kernel, strides)
    )
    return result if kernel == strides == [1] * rank else original(result, kernel, strides, padding, *more, **options)


@contextlib.contextmanager
def traceable_encoders(model: nn.Module, run: Callable[[], object]) -> Iterator[None]:
    """Takes each `nn.TransformerEncoder` off its fast path, which cannot be traced, and keeps that path's results.

    The fast path gives zeros at padded positions, and the plain path does not. `run` shows which encoders take it.
    """
    encoders = [each for each in model.modules() if isinstance(each, nn.TransformerEncoder)]
    fast: set[nn.Module] = set()

    def record_fast_path(layer: nn.Module, _: object, result: Tensor) -> None:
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
                    watching.enter_context(encoder.layers[-1].register_forward_hook(record_fast_path))
                run()
        for layer in fast:
            stack.enter_context(layer.register_forward_hook(zero_padding, with_kwargs=True))
        # To find out whether a mask is causal, which is only a hint, PyTorch would branch on the mask's values.
        stack.enter_context(mock.patch.object(transformer, "_detect_is_causal_mask", lambda _, hint, __: bool(hint)))
        stack.callback(torch.backends.mha.set_fastpath_enabled, torch.backends.mha.get_fastpath_enabled())
        torch.backends.mha.set_fastpath_enabled(False)
        yield
