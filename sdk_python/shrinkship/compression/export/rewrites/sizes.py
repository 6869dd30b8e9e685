"""Arithmetic on dynamic sizes, rewritten with the few operators that both runtimes have for it."""

import math
from collections.abc import Callable
from fractions import Fraction
from typing import Any

import torch
from torch import SymBool, SymFloat, SymInt, Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.utils._pytree import tree_leaves

from shrinkship.compression.errors import MissingOperatorError
from shrinkship.compression.graph.node import Node, apply, resolve

_SYMBOLS = (SymInt, SymFloat, SymBool)
_ON_TENSORS: dict[str, Callable[..., Any]] = {  # used once a result may be fractional, and so is a tensor
    "_sym_sqrt": torch.sqrt,
    **{name: getattr(torch, name) for name in ("pow", "ceil", "floor", "trunc", "round")},
    "sym_float": Tensor.float,
    "sym_int": torch.trunc,
    "sym_max": torch.maximum,
    "sym_min": torch.minimum,
}


def call_on_sizes(node: Node, args: dict[str, Any]) -> Any:
    """Run a Python operator, whose arguments may be symbolic sizes."""
    values = list(args.values())
    if node.kind == "getitem" or not any(isinstance(each, (*_SYMBOLS, Tensor)) for each in values):
        return apply(node.op, args)
    if node.kind == "pow" and isinstance(values[1], int) and values[1] > 0:
        return math.prod([values[0]] * values[1])
    inexact = node.kind in ("pow", "_sym_sqrt") or any(isinstance(each, Tensor) for each in values)
    if inexact:
        function = _ON_TENSORS.get(node.kind, resolve(node.op))
        return function(*(_tensor(each, torch.float32) for each in values if each is not None))
    match node.kind:
        case "floor":
            return -math.ceil(-values[0])
        case "round" if values[1:] in ([], [None]):  # halves go to the even neighbour
            up, down = -math.ceil(-values[0] - 0.5), math.ceil(values[0] - 0.5)
            return up - (up - down) * (up % 2)
        # On a negative number, ONNX's quotient and ExecuTorch's remainder are those of C, and not of Python.
        case "floordiv" if not statically_known_true(values[0] >= 0):
            return -math.ceil(-values[0] / values[1])
        case "mod" if not statically_known_true(values[0] >= 0):
            return values[0] + math.ceil(-values[0] / values[1]) * values[1]
        case "abs":
            return torch.sym_max(values[0], -values[0])
        case "ne":
            return torch.sym_not(values[0] == values[1])
    return apply(node.op, args)


def times_fraction(**args: Any) -> Any:
    """`n * 0.6` as `n * 3 / 5`. ONNX works in float32, where 25 * 0.6 is over 15, and is rounded up to 16."""
    size, factor = sorted(args.values(), key=lambda each: isinstance(each, float))
    if not isinstance(size, SymInt | SymFloat) or not isinstance(factor, float) or not math.isfinite(factor):
        return None
    fraction = Fraction(factor).limit_denominator(1000)
    return size * fraction.numerator / fraction.denominator if float(fraction) == factor else None


def with_tensors_for_sizes(node: Node, args: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    """The call's operator and arguments, with a tensor in place of a symbolic size that is an element-wise operand."""
    for argument in resolve(node.op)._schema.arguments:
        takes_int = str(argument.type) in ("int", "Optional[int]", "List[int]")
        if takes_int and any(isinstance(each, Tensor) for each in tree_leaves(args.get(argument.name))):
            raise MissingOperatorError("a size that is a root of another size")
    key, op = "other" if "other" in args else "exponent", node.op
    if node.kind in ("full", "scalar_tensor"):
        value = args.get("fill_value", args.get("s"))
        if isinstance(value, Tensor):
            return "expand.default", {"self": value.to(args.get("dtype") or value.dtype), "size": args.get("size", [])}
    if not node.pointwise or not isinstance(args.get("self"), Tensor):
        return op, args
    if isinstance(value := args.get(key), _SYMBOLS):
        exact = torch.float32 if isinstance(value, SymFloat) else torch.int64
        args = args | {key: _tensor(value, args["self"].dtype if args["self"].is_floating_point() else exact)}
    if isinstance(args.get(key), Tensor) and op.endswith("Scalar"):
        op = op.replace("Scalar", "Tensor")
    return op, args


def _tensor(value: Any, dtype: torch.dtype) -> Tensor:
    if isinstance(value, Tensor):
        return value
    return torch.full((), torch.sym_ite(value, 1, 0) if isinstance(value, SymBool) else value, dtype=dtype)
