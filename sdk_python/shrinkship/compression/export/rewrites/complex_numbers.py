"""Complex arithmetic and Fourier transforms on pairs of real tensors. Neither runtime has much for complex ones.

Each transform is written in terms of `rfft`, for which both have a kernel.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.utils._pytree import tree_leaves, tree_map

from shrinkship.compression.errors import MissingOperatorError
from shrinkship.compression.graph.node import Node, apply

_MAKE_COMPLEX = ("stft", "view_as_complex", "polar", "complex")
_PARTWISE = (  # these apply to the real and the imaginary part separately
    *("reshape", "permute", "transpose", "mT", "slice", "select", "squeeze", "unsqueeze", "expand", "flip", "roll"),
    *("cat", "stack", "index", "index_select", "gather", "pad", "slice_scatter", "select_scatter", "copy"),
    *(
        "sum",
        "mean",
        "neg",
        "add",
        "sub",
        "zeros_like",
        "new_zeros",
        "zeros",
        "_to_copy",
        "fft_fftshift",
        "fft_ifftshift",
    ),
)


@dataclass(frozen=True)
class Pair:
    real: Tensor
    imag: Tensor

    def map(self, function: Callable[[Tensor], Tensor]) -> "Pair":
        return Pair(function(self.real), function(self.imag))

    def conj(self) -> "Pair":
        return Pair(self.real, -self.imag)


def is_complex(node: Node, args: dict[str, Any]) -> bool:
    makes = node.kind in _MAKE_COMPLEX or (node.kind.startswith("fft_") and not node.kind.endswith(("freq", "shift")))
    return makes or any(isinstance(each, Pair | complex) or each is torch.complex64 for each in tree_leaves(args))


def call_complex(node: Node, args: dict[str, Any]) -> Any:
    kind, x = node.kind, args.get("self")
    if kind in _PARTWISE:
        return Pair(*(apply(node.op, _part(node, args, name)) for name in ("real", "imag")))
    if kind.startswith("fft_") and "hfft" not in kind:
        return _transform(kind.removeprefix("fft_"), args)
    match kind:
        case "stft":
            result = apply(node.op, args | {"return_complex": True})
            pairs = torch.view_as_real(result)
            return _split(pairs) if args["return_complex"] else pairs
        case "istft":
            return _istft(args)
        case "view_as_complex":
            return _split(args["self"])
        case "complex":
            return Pair(args["real"], args["imag"])
        case "polar":
            return Pair(args["abs"] * args["angle"].cos(), args["abs"] * args["angle"].sin())
        case "mul" | "matmul":
            return _product(x, args["other"], getattr(torch, kind))
        case "div":
            other = _pair(args["other"])
            return _product(x, other.conj(), torch.mul).map(lambda part: part / _abs_squared(other))
    z = _pair(x)
    match kind:
        case "sym_size":
            return z.real.shape[args["dim"]]
        case "view_as_real":
            return torch.stack([z.real, z.imag], -1)
        case "abs":
            return _abs_squared(z).sqrt()
        case "angle":
            return torch.atan2(z.imag, z.real)
        case "_conj" | "conj_physical" | "_conj_physical":
            return z.conj()
        case "exp":
            return Pair(z.real.exp() * z.imag.cos(), z.real.exp() * z.imag.sin())
    raise MissingOperatorError(f"{kind} on complex numbers")


def _split(pairs: Tensor) -> Pair:
    return Pair(pairs[..., 0], pairs[..., 1])


def _pair(value: Any) -> Pair:
    if isinstance(value, Pair):
        return value
    if isinstance(value, Tensor):
        return Pair(value, torch.zeros_like(value))
    return Pair(torch.tensor(complex(value).real), torch.tensor(complex(value).imag))


def _part(node: Node, args: dict[str, Any], name: str) -> dict[str, Any]:
    def part(value: Any) -> Any:
        if isinstance(value, Pair | complex) or (isinstance(value, Tensor) and value.is_floating_point()):
            return getattr(_pair(value), name)
        return torch.float32 if value is torch.complex64 else value

    offset = {"other": _pair(args["other"])} if node.kind in ("add", "sub") else {}
    parts: dict[str, Any] = tree_map(part, args | offset)
    return parts


def _abs_squared(z: Pair) -> Tensor:
    return z.real * z.real + z.imag * z.imag


def _product(first: Any, second: Any, times: Callable[[Any, Any], Tensor]) -> Pair:
    if not isinstance(second, Pair | complex):
        return _pair(first).map(lambda part: times(part, second))
    a, b = _pair(first), _pair(second)
    return Pair(times(a.real, b.real) - times(a.imag, b.imag), times(a.real, b.imag) + times(a.imag, b.real))


def _transform(kind: str, args: dict[str, Any]) -> Any:
    """Any `torch.fft` transform, such as "rfft", "ifft2" or "irfftn", one dimension at a time."""
    value, inverse, real = args["self"], kind.startswith("i"), "r" in kind
    shape = (value.real if isinstance(value, Pair) else value).shape
    if kind.endswith("fft"):
        dims, sizes = [args["dim"]], [args["n"]]
    else:
        dims = args["dim"] or list(range(-len(args["s"] or shape), 0))
        sizes = args["s"] or [None] * len(dims)
    steps = list(enumerate(zip(dims, sizes, strict=True), 1))
    for place, (dim, size) in steps if inverse else reversed(steps):
        onesided = real and place == len(steps)
        length = size if size and size > 0 else 2 * (shape[dim] - 1) if onesided and inverse else shape[dim]
        value = _transform_dim(value, dim, length, inverse, onesided, args["norm"] or "backward")
    return value


def _transform_dim(value: Any, dim: int, length: int, inverse: bool, onesided: bool, norm: str) -> Any:
    scale = length**-0.5 if norm == "ortho" else 1 / length if (norm == "backward") == inverse else 1

    def to_last_dim(part: Tensor) -> Tensor:
        size = length // 2 + 1 if onesided and inverse else length
        part = part.transpose(dim, -1)[..., :size]
        return part if part.shape[-1] == size else F.pad(part, [0, size - part.shape[-1]])

    def from_last_dim(part: Tensor) -> Tensor:
        return (part if scale == 1 else part * scale).transpose(dim, -1)

    if isinstance(value, Tensor):
        result = _rfft(to_last_dim(value))
        result = result if onesided else _mirrored(result, length)
    else:
        z = _mirrored(value.map(to_last_dim), length) if onesided else value.map(to_last_dim)
        a, b = (_mirrored(_rfft(part), length) for part in (z.real, -z.imag if inverse else z.imag))
        result = Pair(a.real - b.imag, a.imag + b.real)
    if inverse and onesided:
        return from_last_dim(result.real)
    return (result.conj() if inverse else result).map(from_last_dim)


def _rfft(signal: Tensor) -> Pair:
    return _split(torch.view_as_real(torch.fft.rfft(signal.contiguous())))


def _mirrored(half: Pair, length: int) -> Pair:
    """The full spectrum of a real signal, from its one-sided half."""
    rest = half.map(lambda part: part[..., 1 : (length + 1) // 2].flip(-1)).conj()
    return Pair(torch.cat([half.real, rest.real], -1), torch.cat([half.imag, rest.imag], -1))


def _istft(args: dict[str, Any]) -> Tensor:
    size = args["n_fft"]
    hop, window = args["hop_length"] or size // 4, args["window"]
    window = torch.ones(args["win_length"] or size) if window is None else window
    window = F.pad(window, [(size - len(window)) // 2, math.ceil((size - len(window)) / 2)])
    onesided = args["self"].real.shape[-2] != size
    frames = _transform_dim(args["self"], -2, size, True, onesided, "ortho" if args["normalized"] else "backward")
    frames = (frames if onesided else frames.real).mT * window
    start, total = size // 2 * args["center"], size + hop * (frames.shape[-2] - 1)
    end = min(start + args["length"], total) if args["length"] else total - start
    signal, envelope = (
        _overlap_add(each, hop)[..., start:end] for each in (frames, window.square().expand(frames.shape[-2:]))
    )
    result = signal / envelope
    return F.pad(result, [0, args["length"] - (end - start)]) if (args["length"] or 0) > end - start else result


def _overlap_add(frames: Tensor, hop: int) -> Tensor:
    pieces: Sequence[Tensor] = frames.split(hop, -1)
    shifted = [F.pad(each, [0, hop - each.shape[-1], at, len(pieces) - 1 - at]) for at, each in enumerate(pieces)]
    return sum(shifted[1:], shifted[0]).flatten(-2)
