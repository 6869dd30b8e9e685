"""Operators that a runtime lacks or gets wrong, written with others that it has.

A substitute takes its operator's arguments by their names in the schema, and returns None to leave a call as it is.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.nn import functional as F

from shrinkship.compression.errors import MissingOperatorError
from shrinkship.compression.export.rewrites.sizes import times_fraction

_TO_THE_END = 2**63 - 1
Substitutes = dict[str, Callable[..., Any]]  # by overload, such as "max.dim", or else by kind


def _adaptive_pool(self: Tensor, output_size: Sequence[int], reduce: Callable[..., Tensor]) -> Tensor:
    """One dimension at a time. A window runs from floor(i * size / count) to ceil((i + 1) * size / count)."""
    for dim, count in enumerate(output_size, self.ndim - len(output_size)):
        size = self.shape[dim]
        if count > 1 and isinstance(size, int) and size % count == 0:
            self = reduce(self.unflatten(dim, (count, -1)), dim + 1)
        else:
            ends = [(at * size // count, ((at + 1) * size + count - 1) // count) for at in range(count)]
            windows = [reduce(torch.ops.aten.slice(self, dim, *each), dim, keepdim=True) for each in ends]
            self = torch.cat(windows, dim) if count > 1 else windows[0]
    return self


def _adaptive_max_pool(self: Tensor, output_size: Sequence[int]) -> tuple[Tensor, None]:
    return _adaptive_pool(self, output_size, torch.amax), None


def _adaptive_avg_pool(self: Tensor, output_size: Sequence[int]) -> Tensor | None:
    sizes = zip(self.shape[-len(output_size) :], output_size, strict=True)
    plain = len(output_size) < 3 and all(n == 1 or (isinstance(size, int) and size % n == 0) for size, n in sizes)
    return None if plain else _adaptive_pool(self, output_size, torch.mean)


def _pool3d(pool: Any, self: Tensor, **options: Any) -> Tensor:
    """3-D pooling as two 2-D ones: within each frame, and then across the frames."""
    options["stride"] = options["stride"] or options["kernel_size"]
    sizes = {key: list(each) * (3 // len(each)) for key, each in options.items() if isinstance(each, list)}
    frames = pool(self.flatten(1, 2), **options | {key: each[1:] for key, each in sizes.items()})
    columns = frames.unflatten(1, self.shape[1:3]).flatten(3)
    options |= {key: [each[0], int(key != "padding")] for key, each in sizes.items()}
    if options.get("divisor_override"):
        options["divisor_override"] = 1
    return pool(columns, **options).unflatten(3, frames.shape[2:])  # type: ignore[no-any-return]


def _scan(self: Tensor, dim: int, combine: Callable[[Tensor, Tensor], Tensor], dtype: Any = None) -> Tensor:
    """A cumulative product, maximum or the like, in log2(size) steps (a Hillis-Steele scan)."""
    size = int(self.shape[dim])
    for offset in (2**step for step in range((size - 1).bit_length())):
        later = combine(self.narrow(dim, offset, size - offset), self.narrow(dim, 0, size - offset))
        self = torch.cat([self.narrow(dim, 0, offset), later], dim)
    return self


def _sort(self: Tensor, dim: int = -1, descending: bool = False, stable: bool | None = None) -> Any:
    return None if stable else tuple(self.topk(self.shape[dim], dim, largest=descending))


def _kth(self: Tensor, k: int, dim: int, keepdim: bool) -> tuple[Tensor, ...]:
    last = (each.narrow(dim, k - 1, 1) for each in self.topk(k, dim, largest=False))
    return tuple(each if keepdim else each.squeeze(dim) for each in last)


def _quantile(self: Tensor, q: float, dim: int | None, keepdim: bool, interpolation: str) -> Tensor | None:
    if dim is None or interpolation != "linear":
        return None
    place = q * (int(self.shape[dim]) - 1)
    below, above = (_kth(self, rank + 1, dim, keepdim)[0] for rank in (math.floor(place), math.ceil(place)))
    return below + (above - below) * (place % 1)


def _bilinear(input1: Tensor, input2: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    mixed = (input1 @ weight.transpose(0, 1).flatten(1)).unflatten(-1, (len(weight), -1))
    result: Tensor = (mixed * input2.unsqueeze(-2)).sum(-1)
    return result if bias is None else result + bias


def _embedding_bag(weight: Tensor, indices: Tensor, offsets: Tensor, mode: int, **options: Any) -> Any:
    """An embedding lookup and a reduction. It assumes bags of equal length, as the rows of one input tensor are."""
    if options["include_last_offset"]:
        return None
    bags, weights = indices.reshape(offsets.shape[0], -1), options["per_sample_weights"]
    padding = -1 if options.get("padding_idx") is None else options["padding_idx"]
    rows, kept = F.embedding(bags, weight), (bags != padding)[..., None].to(weight.dtype)
    count = kept.sum(1)
    if mode == 2:
        return (rows + (kept - 1) * torch.finfo(weight.dtype).max / 2).amax(1) * count.clamp(max=1), None, None, None
    total = (rows * (kept if weights is None else kept * weights.reshape(kept.shape))).sum(1)
    return total / count.clamp(min=1) if mode == 1 else total, None, None, None


def _distances(x1: Tensor, x2: Tensor, p: float, compute_mode: int | None) -> Tensor:
    return torch.linalg.vector_norm(x1.unsqueeze(-2) - x2.unsqueeze(-3), p, -1)  # type: ignore[no-any-return]


def _attention(query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor | None, **options: Any) -> Tensor:
    """Attention on 4-D tensors, which ONNX needs. The result is copied, or ExecuTorch gets its strides wrong."""
    if options.pop("enable_gqa"):
        key, value = (each.repeat_interleave(query.shape[-3] // each.shape[-3], -3) for each in (key, value))
    batch, parts = query.shape[:-2], [query, key, value, attn_mask]
    if len(batch) != 2:
        parts = [e if e is None else e.expand(*batch, -1, -1).reshape(-1, 1, *e.shape[-2:]) for e in parts]
    result = torch.ops.aten.scaled_dot_product_attention(*parts, **options).clone(memory_format=torch.contiguous_format)
    return result if len(batch) == 2 else result.reshape(*batch, *result.shape[-2:])  # type: ignore[no-any-return]


def _slice(self: Tensor, dim: int, start: Any, end: Any, step: int) -> Tensor | None:
    """A slice by a dynamic size that covers the whole dimension when traced, as an `index_select`.

    `mask[:n, :n]` is contiguous only if `n` is the whole width, so the exporter would specialize `n` to that.
    """
    size, ends = self.shape[dim], (0 if start is None else start, self.shape[dim] if end is None else end)
    if not isinstance(size, int) or not any(isinstance(each, torch.SymInt) for each in ends):
        return None
    start, end = (each + size if statically_known_true(each < 0) else each for each in ends)
    if all(statically_known_true(each == 1) for each in (start + 1, *self.shape[:dim])):
        return None  # contiguous at every size
    # Models are traced at their greatest sizes. Comparing a size's hint, unlike the size, adds no guard.
    traced = [each.node.hint if isinstance(each, torch.SymInt) else each for each in (start, end)]
    if traced[0] != 0 or traced[1] not in (size, _TO_THE_END):
        return None
    return self.index_select(dim, torch.arange(start, size if isinstance(end, int) else end, step))


def _with_epsilon(operator: Any, self: Any, other: Any, alpha: float = 1) -> Tensor | None:
    """Add or subtract a scalar as a one-element vector, since the ONNX optimizer drops a scalar of 1e-8 or less."""
    if isinstance(other, Tensor) and isinstance(self, Tensor) and 0 in (other.ndim, self.ndim):
        if other.ndim != self.ndim and other.dtype == self.dtype and self.is_floating_point():
            return operator(*(each if each.ndim else each[None] for each in (self, other)), alpha=alpha)  # type: ignore[no-any-return]
    elif isinstance(other, float) and 0 < abs(other) <= 1e-8 and self.ndim and self.is_floating_point():
        return operator(self, torch.tensor([other], dtype=self.dtype), alpha=alpha)  # type: ignore[no-any-return]
    return None


def _missing(name: str, /, **_: Any) -> None:
    raise MissingOperatorError(name)


# ExecuTorch has no matrix factorisation, and its exporter fails on their error checks without naming the operator.
_FACTORISATIONS = ("inverse", "cholesky", *(f"linalg_{name}" for name in ("inv", "solve", "cholesky", "lu_factor")))
_BOTH: Substitutes = {
    **{f"adaptive_max_pool{rank}d": _adaptive_max_pool for rank in (1, 2, 3)},
    **{f"adaptive_avg_pool{rank}d": _adaptive_avg_pool for rank in (1, 2, 3)},
    "cumprod": functools.partial(_scan, combine=torch.mul),
    "logcumsumexp": functools.partial(_scan, combine=torch.logaddexp),
    "cummax": lambda self, dim: (_scan(self, dim, torch.maximum), None),
    "cummin": lambda self, dim: (_scan(self, dim, torch.minimum), None),
    "kthvalue": _kth,
    "median.dim": lambda self, dim, keepdim: _kth(self, (self.shape[dim] + 1) // 2, dim, keepdim),
    "quantile.scalar": _quantile,
    "bilinear": _bilinear,
    "embedding_bag": _embedding_bag,
    "scaled_dot_product_attention": _attention,
    "rrelu": lambda self, lower, upper, **_: F.leaky_relu(self, (lower + upper) / 2),
    "fmax": lambda self, other: torch.where(other.isnan() | (self > other), self, other),
    "fmin": lambda self, other: torch.where(other.isnan() | (self < other), self, other),
    "hypot": lambda self, other: (self * self + other * other).sqrt(),
    "erfc": lambda self: 1 - self.erf(),
    "exp2": lambda self: (self * math.log(2)).exp(),
}
FOR_EXECUTORCH: Substitutes = _BOTH | {
    "max_pool3d": functools.partial(_pool3d, torch.ops.aten.max_pool2d),
    "avg_pool3d": functools.partial(_pool3d, torch.ops.aten.avg_pool2d),
    **{name: functools.partial(_missing, name) for name in _FACTORISATIONS},
    "slice": _slice,
    "sort": _sort,
    "argsort": lambda **args: (_sort(**args) or [None, None])[1],
}
FOR_ONNX: Substitutes = _BOTH | {
    "add": functools.partial(_with_epsilon, torch.add),
    "sub": functools.partial(_with_epsilon, torch.sub),
    "cdist": _distances,
    "python.mul": times_fraction,
}
