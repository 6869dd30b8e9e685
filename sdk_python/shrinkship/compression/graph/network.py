"""A model as plain data: a list of ATen operator calls, and named tensors.

Every teacher is captured into this form, whatever library made it, so each technique is written once.
"""

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from shrinkship.compression.graph.node import Node, Ref, defaults, renamed
from shrinkship.compression.graph.storage import StoredNetwork
from shrinkship.compression.graph.work import count_work, is_counting, seconds_of

CONVOLUTIONS = ("conv1d", "conv2d")
LAYERS = (*CONVOLUTIONS, "linear")
LOGARITHMS = ("log", "log2", "log10", "log1p")


# Called with each node and its result. What it returns replaces the result.
Hook = Callable[[Node, Any], Any]
Shapes = dict[str, tuple[int, ...]]


@dataclass(eq=False)
class Network(StoredNetwork):
    """A graph that can be run, edited and saved. `StoredNetwork` has the fields that are saved; these are not.

    Attributes:
        output_names: The teacher's own keys or fields, one for each output, if it has any.
        squeezed: The positions of the outputs from which the teacher drops the batch dimension when given one row.
    """

    output_names: list[str] = field(default_factory=list)
    squeezed: list[int] = field(default_factory=list)
    _name_counter: int = 0

    def __call__(
        self,
        *inputs: Tensor,
        tensors: Mapping[str, Tensor] | None = None,
        hook: Hook | None = None,
        call: Callable[[Node, Mapping[str, Any], torch.device], Any] = Node.call,
    ) -> Any:
        """Run the graph. Returns one tensor, or a tuple if there are several outputs.

        `tensors` override the network's own, and `call` evaluates each node.
        """
        values: dict[str, Any] = {**self.tensors, **(tensors or {}), **dict(zip(self.inputs, inputs, strict=True))}
        device = inputs[0].device
        reads = [node.refs for node in self.nodes]
        last_use = {ref: index for index, refs in enumerate(reads) for ref in refs}
        counting, work = is_counting(), 0.0
        for index, node in enumerate(self.nodes):
            result = call(node, values, device)
            work += seconds_of(node, values, result) if counting else 0
            values[node.name] = hook(node, result) if hook else result
            for ref in reads[index]:
                if last_use[ref] == index and ref not in self.outputs:
                    values.pop(ref, None)
        count_work(work)
        outputs = tuple(values[name] for name in self.outputs)
        return outputs if len(outputs) > 1 else outputs[0]

    def copy(self) -> "Network":
        """A copy to edit, without quantization. Tensors are shared with the original: replace them, never mutate."""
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

        def record(node: Node, value: Any) -> Any:
            if isinstance(value, Tensor):
                found[node.name] = tuple(value.shape)
            return value

        with torch.no_grad():
            self(*inputs, hook=record)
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
        name = self._unique_name(hint)
        self.tensors[name] = tensor.detach().contiguous()
        return name

    def shift_bias(self, layer: Node, offset: Tensor) -> None:
        """Add to a layer's bias, which keeps its name unless another node reads it too."""
        name = layer.args["bias"]
        if name in self.tensors and self.sole_user(name) is layer:
            self.tensors[name] = self.tensors[name] + offset
        else:
            layer.args["bias"] = self.add_tensor("bias", self.tensors.get(name, 0) + offset)

    def insert(self, before: Node | None, op: str, /, **args: Any) -> Ref:
        """Add a call ahead of `before`, or at the end. Arguments left out take their defaults."""
        name = self._unique_name(op.partition(".")[0])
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

    def _unique_name(self, hint: str) -> Ref:
        taken = {*self.inputs, *self.tensors, *(node.name for node in self.nodes)}
        # The counter only goes up, so a removed node's name is not reused while a caller's `Shapes` still holds it.
        self._name_counter = next(
            count for count in itertools.count(self._name_counter + 1) if f"{hint}_{count}" not in taken
        )
        return Ref(f"{hint}_{self._name_counter}")


def as_tuple(outputs: Tensor | tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    return outputs if isinstance(outputs, tuple) else (outputs,)
