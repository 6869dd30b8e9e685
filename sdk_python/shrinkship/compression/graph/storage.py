"""A network's file: safetensors, with the graph as JSON in its metadata.

So a student can be trained further without its Python class, and loading one runs no pickle.
"""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import msgspec
import safetensors.torch
import torch
from torch import Tensor

from shrinkship.compression.graph.node import SOFTMAXES, Node, Ref, resolve
from shrinkship.compression.graph.precision import Quantization
from shrinkship_bridge.errors import FormatError
from shrinkship_bridge.protocol.basics import FORMAT


@dataclass(eq=False)
class StoredNetwork:
    """The fields of a `Network` that are saved.

    Attributes:
        inputs: The names of the inputs.
        outputs: The names of the values that are returned.
        nodes: The operator calls, in the order in which they run.
        tensors: Weights and constants, by name.
        final_softmax: One of `SOFTMAXES`, if the first output ends in it. It is not among the nodes, since training
            needs logits, and export puts it back.
        scales: For each quantized weight, the step of each row. The weight's values are whole multiples of it.
        ranges: The calibrated range of each activation, once the network has been exported as static int8.
        quantization: The precision that export will write.
    """

    inputs: list[str]
    outputs: list[str]
    nodes: list[Node]
    tensors: dict[str, Tensor]
    final_softmax: str | None = None
    scales: dict[str, Tensor] = field(default_factory=dict)
    ranges: list[tuple[float, float]] = field(default_factory=list)
    quantization: Quantization = field(default_factory=Quantization)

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
    def load(cls, path: Path) -> Self:
        """Read what `save` wrote. Raises FormatError if the file is damaged, or is of a newer format."""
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
            quantization = msgspec.convert(graph["quantization"], Quantization)
            network = cls(
                graph["inputs"], graph["outputs"], nodes, tensors, graph["tail"], scales, ranges, quantization
            )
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
