"""One operator call in a network, and how to run it."""

import functools
import math
import operator
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

# Arithmetic on sizes, and picking one of an operator's several results. They take their arguments by position.
_ARITHMETIC = ("add", "sub", "mul", "floordiv", "truediv", "mod", "neg", "pos", "abs", "pow", "lshift", "rshift")

_LOGIC = ("eq", "ne", "lt", "le", "gt", "ge", "and_", "or_")

_SYMBOLIC = ("sym_max", "sym_min", "sym_float", "sym_int", "sym_not", "sym_ite", "sym_sum")

PYTHON_OPERATORS: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in ("getitem", *_ARITHMETIC, *_LOGIC)},
    **{name: getattr(math, name) for name in ("trunc", "ceil", "floor")},
    **{name: getattr(torch, name) for name in _SYMBOLIC},
    "_sym_sqrt": torch.sym_sqrt,
    "round": round,
}

# Equivalents of operators for which PyTorch has no derivative. An assignment is traced as a copy.
_DIFFERENTIABLE: dict[str, Callable[..., Tensor]] = {
    "copy.default": lambda self, src, non_blocking: src.to(self.dtype).expand_as(self),
    "floor_divide.default": lambda self, other: torch.div(self, other, rounding_mode="floor"),
}

_DO_IO = ("from_file", "_print")  # refused, so that a stored network cannot read files or print

SOFTMAXES = ("softmax", "log_softmax")


class Ref(str):
    """An argument that names another value: an input, a tensor or a node."""

    __slots__ = ()


@dataclass(eq=False)
class Node:
    """One operator call, whose result is the value `name`.

    `op` is an ATen overload such as "conv2d.default", with `args` named as in its schema, or "python.<name>".
    """

    name: str
    op: str
    args: dict[str, Any]

    @property
    def kind(self) -> str:
        return self.op.removeprefix("python.").partition(".")[0]

    @property
    def refs(self) -> list[Ref]:
        return [leaf for value in self.args.values() for leaf in _leaves(value) if isinstance(leaf, Ref)]

    @property
    def pointwise(self) -> bool:
        if self.kind in ("_to_copy", "hardswish", "hardsigmoid", "hardtanh", "relu6", "elu", "softplus", "mish"):
            return True
        return not self.op.startswith("python.") and torch.Tag.pointwise in resolve(self.op).tags

    def arguments(self, values: Mapping[str, Any], device: torch.device) -> dict[str, Any]:
        return {key: _look_up(value, values, device) for key, value in self.args.items()}

    def call(self, values: Mapping[str, Any], device: torch.device) -> Any:
        return apply(self.op, self.arguments(values, device))


@functools.cache
def resolve(op: str) -> Any:
    """The function that `op` names.

    `op` may come from a file, so anything but a tensor operator or one of `PYTHON_OPERATORS` is refused.
    """
    packet, overload = op.split(".")
    if packet == "python":
        return PYTHON_OPERATORS[overload]
    # TorchScript's own operators, such as `save`, share the namespace but have no kernel.
    if packet in _DO_IO or not torch._C._dispatch_has_kernel(f"aten::{op.removesuffix('.default')}"):
        raise ValueError(f"{op} is no tensor operator")
    return getattr(getattr(torch.ops.aten, packet), overload)


def apply(op: str, args: Mapping[str, Any]) -> Any:
    if op.startswith("python."):
        return resolve(op)(*args.values())
    run = _DIFFERENTIABLE.get(op) or resolve(op)
    try:
        return run(**args)
    except RuntimeError:
        # Under autocast, many operators lack a bfloat16 kernel, refuse mixed types, or overflow on a mask's value.
        tensors = [each for each in tree_leaves(args) if isinstance(each, Tensor)]
        if not any(each.dtype == torch.bfloat16 for each in tensors):
            raise
    with torch.autocast(tensors[0].device.type, enabled=False):
        return run(**tree_map_only(Tensor, lambda each: each.float() if each.dtype == torch.bfloat16 else each, args))


def defaults(op: str) -> dict[str, Any]:
    return {each.name: each.default_value for each in resolve(op)._schema.arguments if each.has_default_value()}


def _leaves(value: Any) -> Iterator[Any]:
    yield from value if isinstance(value, list) else (value,)


def _look_up(value: Any, values: Mapping[str, Any], device: torch.device) -> Any:
    if isinstance(value, Ref):
        return values[value]
    if isinstance(value, list):
        return [_look_up(each, values, device) for each in value]
    return device if isinstance(value, torch.device) else value


def renamed(value: Any, old: str, new: Any) -> Any:
    """An argument, with `new` in place of each reference to `old`."""
    if isinstance(value, list):
        return [renamed(each, old, new) for each in value]
    return new if isinstance(value, Ref) and value == old else value
