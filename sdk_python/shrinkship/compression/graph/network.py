"""A model as plain data: a list of ATen operator calls, and named tensors.

Every teacher is captured into this form, whatever library made it, so each technique is written once. It is stored
as safetensors with the calls as JSON, so a student can be trained further without its Python class or a pickle.
"""

import functools
import itertools
import json
import math
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec
import safetensors.torch
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from shrinkship.compression.graph.precision import Quantization
from shrinkship_bridge.errors import FormatError
from shrinkship_bridge.protocol.basics import FORMAT

CONVOLUTIONS = ("conv1d", "conv2d")
LAYERS = (*CONVOLUTIONS, "linear")
LOGARITHMS = ("log", "log2", "log10", "log1p")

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
# The same results as operators for which PyTorch has no derivative. An assignment is traced as a copy.
_DIFFERENTIABLE: dict[str, Callable[..., Tensor]] = {
    "copy.default": lambda self, src, non_blocking: src.to(self.dtype).expand_as(self),
    "floor_divide.default": lambda self, other: torch.div(self, other, rounding_mode="floor"),
}
_REACH_OUTSIDE = ("from_file", "_print")
SOFTMAXES = ("softmax", "log_softmax")


class Ref(str):
    """An argument that names another value: an input, a tensor or a node."""

    __slots__ = ()


@dataclass(eq=False)
class Node:
    """`op` is an ATen overload such as "conv2d.default", with `args` named as in its schema, or "python.<name>"."""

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


# Sees each node's result, and returns what takes its place.
Hook = Callable[[Node, Any], Any]
Shapes = dict[str, tuple[int, ...]]


@dataclass(eq=False)
class Network:
    """`tail` is a final softmax, which training leaves off and export puts back.

    `scales` has a step for each row of a quantized weight: the weight's values are whole multiples of it.
    `ranges` has the calibrated range of each activation, once the network has been exported as static int8.
    `output_names` are the teacher's own keys or fields, one for each output, if it has any. `squeezed` has the
    outputs from which the teacher drops the batch dimension when it is given one row. Neither is saved.
    """

    inputs: list[str]
    outputs: list[str]
    nodes: list[Node]
    tensors: dict[str, Tensor]
    final_softmax: str | None = None
    scales: dict[str, Tensor] = field(default_factory=dict)
    ranges: list[tuple[float, float]] = field(default_factory=list)
    quantization: Quantization = field(default_factory=Quantization)
    output_names: list[str] = field(default_factory=list)
    squeezed: list[int] = field(default_factory=list)
    _named: int = 0

    def __call__(
        self,
        *inputs: Tensor,
        tensors: Mapping[str, Tensor] | None = None,
        hook: Hook | None = None,
        call: Callable[[Node, Mapping[str, Any], torch.device], Any] = Node.call,
    ) -> Any:
        """One tensor, or a tuple if there are several outputs. `tensors` stand in for the network's own."""
        values: dict[str, Any] = {**self.tensors, **(tensors or {}), **dict(zip(self.inputs, inputs, strict=True))}
        device = inputs[0].device
        reads = [node.refs for node in self.nodes]
        last_use = {ref: index for index, refs in enumerate(reads) for ref in refs}
        for index, node in enumerate(self.nodes):
            result = call(node, values, device)
            values[node.name] = hook(node, result) if hook else result
            for ref in reads[index]:
                if last_use[ref] == index and ref not in self.outputs:
                    values.pop(ref, None)
        outputs = tuple(values[name] for name in self.outputs)
        return outputs if len(outputs) > 1 else outputs[0]

    def copy(self) -> "Network":
        """A float network to edit. Tensors are shared, so they are replaced and never changed in place."""
        nodes = [Node(node.name, node.op, dict(node.args)) for node in self.nodes]
        tensors, names = dict(self.tensors), list(self.output_names)
        return Network(
            self.inputs,
            list(self.outputs),
            nodes,
            tensors,
            self.final_softmax,
            output_names=names,
            squeezed=self.squeezed,
        )

    def shapes(self, inputs: Sequence[Tensor]) -> Shapes:
        """The shape of every tensor value."""
        found = {
            name: tuple(value.shape) for name, value in [*self.tensors.items(), *zip(self.inputs, inputs, strict=True)]
        }

        def note(node: Node, value: Any) -> Any:
            if isinstance(value, Tensor):
                found[node.name] = tuple(value.shape)
            return value

        with torch.no_grad():
            self(*inputs, hook=note)
        return found

    @property
    def layers(self) -> list[Node]:
        """The convolutions, linear layers and embeddings whose weights are the network's own."""
        return [n for n in self.nodes if n.kind in (*LAYERS, "embedding") and n.args["weight"] in self.tensors]

    @property
    def weights(self) -> dict[str, Tensor]:
        return {layer.args["weight"]: self.tensors[layer.args["weight"]] for layer in self.layers}

    @property
    def parameters(self) -> int:
        return sum(tensor.numel() for tensor in self.tensors.values() if tensor.is_floating_point())

    @property
    def has_attention(self) -> bool:
        return any(node.kind in ("scaled_dot_product_attention", "softmax") for node in self.nodes)

    def producer(self, name: object) -> Node | None:
        return next((node for node in self.nodes if node.name == name), None) if isinstance(name, Ref) else None

    def users(self, name: str) -> list[Node]:
        return [node for node in self.nodes if name in node.refs]

    def sole_user(self, name: str) -> Node | None:
        users = self.users(name)
        return users[0] if len(users) == 1 and name not in self.outputs else None

    def varies_with_data(self, name: str) -> bool:
        """Whether the value depends on what the inputs hold, and not on their shapes alone."""
        varying = set(self.inputs)
        for node in self.nodes:
            if node.kind != "sym_size" and varying.intersection(node.refs):
                varying.add(node.name)
        return name in varying

    def add_tensor(self, hint: str, tensor: Tensor) -> Ref:
        name = self._unused(hint)
        self.tensors[name] = tensor.detach().contiguous()
        return name

    def insert(self, before: Node | None, op: str, /, **args: Any) -> Ref:
        """Add a call ahead of `before`, or at the end. Arguments left out take their defaults."""
        name = self._unused(op.partition(".")[0])
        position = len(self.nodes) if before is None else self.nodes.index(before)
        self.nodes.insert(position, Node(name, op, defaults(op) | args))
        return name

    def redirect(self, old: str, new: str) -> None:
        """Make everything that reads `old` read `new`."""
        for node in self.users(old):
            if node.name != new:
                node.args = {key: renamed(value, old, Ref(new)) for key, value in node.args.items()}
        self.outputs = [new if name == old else name for name in self.outputs]

    def drop_unused(self) -> None:
        needed = set(self.outputs)
        for node in reversed(self.nodes):
            if node.name in needed:
                needed.update(node.refs)
        self.nodes = [node for node in self.nodes if node.name in needed]
        self.tensors = {name: tensor for name, tensor in self.tensors.items() if name in needed}

    def save(self, path: Path) -> None:
        graph = {
            "format": FORMAT,
            "inputs": self.inputs,
            "outputs": self.outputs,
            "tail": self.final_softmax,
            "ranges": self.ranges,
            "quantization": msgspec.to_builtins(self.quantization, order="sorted", enc_hook=str),
            "nodes": [[node.name, node.op, {k: _to_json(v) for k, v in node.args.items()}] for node in self.nodes],
        }
        tensors = self.tensors | {f"scale:{name}": scale for name, scale in self.scales.items()}
        tensors = {
            name: tensor.detach().cpu().clone(memory_format=torch.contiguous_format) for name, tensor in tensors.items()
        }
        safetensors.torch.save_file(tensors, path, {"network": json.dumps(graph)})

    @classmethod
    def load(cls, path: Path) -> "Network":
        try:
            with safetensors.safe_open(path, "pt") as file:
                graph = json.loads(file.metadata()["network"])
                if graph["format"] > FORMAT:
                    raise FormatError(f"{path} comes from a newer Shrinkship: upgrade it")
                stored = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
            nodes = [Node(name, op, {k: _from_json(v) for k, v in args.items()}) for name, op, args in graph["nodes"]]
            tensors = {name: tensor for name, tensor in stored.items() if not name.startswith("scale:")}
            scales = {name.removeprefix("scale:"): stored[name] for name in stored if name not in tensors}
            ranges = [(low, high) for low, high in graph["ranges"]]
            how = msgspec.convert(graph["quantization"], Quantization)
            network = cls(graph["inputs"], graph["outputs"], nodes, tensors, graph["tail"], scales, ranges, how)
            network._check()
        except (safetensors.SafetensorError, KeyError, TypeError, ValueError, AttributeError, RuntimeError) as error:
            raise FormatError(f"{path} holds no network that can be read: {error!r}") from error
        return network

    def _check(self) -> None:
        known = {*self.inputs, *self.tensors}
        for node in self.nodes:
            resolve(node.op)
            if not known.issuperset(node.refs):
                raise ValueError(f"{node.name} reads a value that nothing gives")
            known.add(node.name)
        if not known.issuperset([*self.outputs, *self.scales]) or self.final_softmax not in (None, *SOFTMAXES):
            raise ValueError("its outputs or steps belong to nothing")

    def _unused(self, hint: str) -> Ref:
        taken = {*self.inputs, *self.tensors, *(node.name for node in self.nodes)}
        # Counting on, so that a name is not used again while a caller still knows the old value's shape by it.
        self._named = next(count for count in itertools.count(self._named + 1) if f"{hint}_{count}" not in taken)
        return Ref(f"{hint}_{self._named}")


@functools.cache
def resolve(op: str) -> Any:
    packet, overload = op.split(".")
    if packet == "python":
        return PYTHON_OPERATORS[overload]
    # TorchScript's own operators, such as `save`, share the namespace but have no kernel.
    if packet in _REACH_OUTSIDE or not torch._C._dispatch_has_kernel(f"aten::{op.removesuffix('.default')}"):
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


def as_tuple(outputs: Tensor | tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    return outputs if isinstance(outputs, tuple) else (outputs,)


def _leaves(value: Any) -> Iterator[Any]:
    yield from value if isinstance(value, list) else (value,)


def _look_up(value: Any, values: Mapping[str, Any], device: torch.device) -> Any:
    if isinstance(value, Ref):
        return values[value]
    if isinstance(value, list):
        return [_look_up(each, values, device) for each in value]
    return device if isinstance(value, torch.device) else value


def renamed(value: Any, old: str, new: Any) -> Any:
    if isinstance(value, list):
        return [renamed(each, old, new) for each in value]
    return new if isinstance(value, Ref) and value == old else value


def _to_json(value: Any) -> Any:
    if isinstance(value, Ref):
        return {"ref": value}
    if isinstance(value, list):
        return [_to_json(each) for each in value]
    if isinstance(value, complex):
        return {"complex": [value.real, value.imag]}
    if isinstance(value, torch.device):
        return {"device": None}
    if isinstance(value, torch.dtype | torch.layout | torch.memory_format):
        return {"torch": str(value).removeprefix("torch.")}
    return value


def _from_json(value: Any) -> Any:
    match value:
        case {"ref": name}:
            return Ref(name)
        case {"complex": [float(real), float(imaginary)]}:
            return complex(real, imaginary)
        case {"device": _}:
            return torch.device("cpu")
        case {"torch": name} if isinstance(vars(torch).get(name), torch.dtype | torch.layout | torch.memory_format):
            return getattr(torch, name)
        case dict():
            raise ValueError(f"unknown argument {value}")
        case list():
            return [_from_json(each) for each in value]
    return value
