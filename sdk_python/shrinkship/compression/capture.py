"""From a user's module to a `Network`, through `torch.export`."""

import contextlib
import copy
import dataclasses
import inspect
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.export import Dim
from torch.utils import _pytree

from shrinkship.compression.errors import ExportError, first_line
from shrinkship.compression.network import PYTHON_OPERATORS, TAILS, Network, Node, Ref, as_tuple, defaults
from shrinkship.compression.quiet import quietly
from shrinkship.compression.simplify import simplify
from shrinkship_bridge.errors import InputError

# For each input, the least and greatest size of each dimension that may vary.
Dynamic = Sequence[Mapping[int, tuple[int, int]]]


class _Flat(nn.Module):
    """Tensors in, a tuple of tensors out. A Hugging Face model gives its logits alone."""

    def __init__(
        self, model: nn.Module, keywords: Sequence[str] | None, last_position: bool, window: int | None
    ) -> None:
        super().__init__()
        self.model, self.keywords, self.last_position, self.window = model, keywords, last_position, window
        config = getattr(model, "config", None)
        takes = inspect.signature(model.forward).parameters
        self.options = {"use_cache": False} if config is not None and "use_cache" in takes else {}

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        return tuple(tensor for _, tensor in self.outputs(*inputs))

    def outputs(self, *inputs: Tensor) -> list[tuple[tuple[str | int, ...], Tensor]]:
        """Each tensor of the result, with the keys, fields and positions that lead to it."""
        if self.window:
            inputs = tuple(each[:, -self.window :] for each in inputs)
        if self.keywords:
            result = self.model(**dict(zip(self.keywords, inputs, strict=True)), **self.options)
        else:
            result = self.model(*inputs, **self.options)
        if isinstance(result, Mapping) and "logits" in result:
            result = {"logits": result["logits"]}
        outputs = list(_tensors_in(result))
        if not outputs:
            raise TypeError("it returns no tensor")
        if self.last_position and outputs[0][1].ndim == 3:
            outputs[0] = outputs[0][0], outputs[0][1][:, -1]
        return outputs


def _tensors_in(value: Any, path: tuple[str | int, ...] = ()) -> Iterator[tuple[tuple[str | int, ...], Tensor]]:
    parts: Iterable[tuple[str | int, Any]] = ()
    if isinstance(value, Tensor):
        yield path, value
    elif isinstance(value, Mapping):
        parts = ((str(key), part) for key, part in value.items())
    elif isinstance(value, tuple) and (fields := getattr(value, "_fields", getattr(value, "__match_args__", None))):
        parts = zip(fields, value, strict=True)
    elif dataclasses.is_dataclass(value):
        parts = ((field.name, getattr(value, field.name)) for field in dataclasses.fields(value))
    elif not _pytree.tree_is_leaf(value):
        parts = enumerate(_pytree.tree_leaves(value, is_leaf=lambda part: part is not value))
    for key, part in parts:
        yield from _tensors_in(part, (*path, key))


def capture(
    model: nn.Module,
    inputs: Sequence[Tensor],
    keywords: Sequence[str] | None = None,
    dynamic: Dynamic | None = None,
    last_position: bool = False,
    role: str = "teacher",
    window: int | None = None,
) -> Network:
    """The model in inference mode, checked against the original on `inputs`: a few rows of real data.

    With a `window`, the network takes the same inputs, and shows the model only that many of their last tokens.
    """
    if not isinstance(model, nn.Module):
        raise InputError(f"the {role} must be a torch.nn.Module, not {type(model).__name__}")
    fixed_shapes = not any(dim for sizes in dynamic or () for dim in sizes)
    if not fixed_shapes and any(isinstance(each, nn.RNNBase) for each in model.modules()):
        raise ExportError(
            f"the {role} has a recurrent layer, which is unrolled, so only its batch size may vary: "
            "pad to a fixed window, or pass its state as an input and an output"
        )
    if any(each.is_floating_point() and each.dtype != torch.float32 for each in model.parameters()):
        model = copy.deepcopy(model).float()  # Hugging Face loads many models in bfloat16
    flat = _Flat(model, keywords, last_position, window)
    device = next((each.device for each in model.parameters()), torch.device("cpu"))
    rows = tuple(each[torch.arange(3) % len(each)].to(device) for each in inputs)  # export fixes a size of 0 or 1
    with _inference(model), torch.no_grad():
        try:
            paths, expected = zip(*flat.outputs(*rows), strict=True)
        except Exception as error:
            given = ", ".join(f"{str(each.dtype).removeprefix('torch.')}{list(each.shape)}" for each in rows)
            raise InputError(f"the {role} cannot run on a batch of the data, {given}: {first_line(error)}") from error
        try:
            with quietly():
                varying = [dict.fromkeys((0, *sizes), Dim.AUTO) for sizes in dynamic or [{}] * len(rows)]
                program = torch.export.export(flat, rows, dynamic_shapes=(tuple(varying),)).run_decompositions({})
            network = _from_program(program)
        except Exception as error:
            raise ExportError(
                f"the {role} cannot be exported: {first_line(error)}\nIts forward must work under torch.export, "
                "which rules out Python branches and loops on a tensor's values."
            ) from error
    if any(isinstance(key, str) for path in paths for key in path):
        network.output_names = [".".join(map(str, path)) for path in paths]
    rows = tuple(each.cpu() for each in rows)
    simplify(network, rows, fixed_shapes)
    _check(network, rows, [each.cpu() for each in expected], role)
    return network


def split_off_softmax(network: Network) -> None:
    """Distillation needs logits: a softmax of a softmax is nearly flat."""
    last = network.producer(Ref(network.outputs[0]))
    if last and last.kind.lstrip("_") in TAILS and last.args["dim"] in (1, -1):
        network.tail, network.outputs[0] = last.kind.lstrip("_"), last.args["self"]
        network.drop_unused()


@contextlib.contextmanager
def _inference(model: nn.Module) -> Iterator[None]:
    modes = {module: module.training for module in model.modules()}
    model.eval()
    try:
        yield
    finally:
        for module, training in modes.items():
            module.training = training


def _from_program(program: torch.export.ExportedProgram) -> Network:
    signature = program.graph_signature
    if signature.buffers_to_mutate:
        raise ValueError("it changes its own buffers as it runs; pass such state as an input and an output")
    stored = {**program.state_dict, **program.constants}
    network = Network([], [], [], {})
    same: dict[object, Ref] = {}  # tied weights become one tensor
    refs: dict[str, Ref] = {}
    for spec in signature.input_specs:
        if spec.target is None:
            network.inputs.append(refs.setdefault(spec.arg.name, Ref(spec.arg.name)))
            continue
        tensor: Any = stored[spec.target]
        key = (tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype)
        refs[spec.arg.name] = same.setdefault(key, Ref(spec.arg.name))
        network.tensors[refs[spec.arg.name]] = tensor.detach().cpu().clone(memory_format=torch.contiguous_format)

    def plain(value: Any) -> Any:
        if isinstance(value, fx.Node):
            return refs.get(value.name, Ref(value.name))
        return [plain(each) for each in value] if isinstance(value, list | tuple) else value

    program.graph.eliminate_dead_code(is_impure_node=lambda node: node.op != "call_function")
    for node in program.graph.nodes:
        if node.op == "output":
            network.outputs = plain(node.args[0])
        elif node.op == "call_function":
            name = getattr(node.target, "__name__", str(node.target))
            if getattr(node.target, "namespace", None) == "aten":
                names = [argument.name for argument in node.target._schema.arguments]
                args = defaults(name) | dict(zip(names, node.args, strict=False)) | dict(node.kwargs)
            elif name in PYTHON_OPERATORS:
                name, args = f"python.{name}", {str(index): value for index, value in enumerate(node.args)}
            else:
                raise ValueError(f"it uses {name}, which is no ATen operator")
            network.nodes.append(Node(node.name, name, {key: plain(value) for key, value in args.items()}))
    return network


def _check(network: Network, rows: Sequence[Tensor], expected: Sequence[Tensor], role: str) -> None:
    try:
        with torch.no_grad():
            outputs = as_tuple(network(*(each[:2] for each in rows)))
    except RuntimeError as error:
        raise ExportError(f"the {role} works for one batch size only: {first_line(error)}") from error
    for got, wanted in zip(outputs, expected, strict=True):
        if wanted.shape[:1] != (3,):
            raise ExportError(f"each output of the {role} must have the batch as its first dimension")
        if not wanted.isfinite().all():
            raise InputError(f"the {role} gives NaN or infinity on the data")
        if (got.double() - wanted[:2].double()).abs().max() > 1e-2 * wanted.double().abs().max() + 1e-5:
            raise ExportError(f"the exported {role} disagrees with the original: is it random even in eval mode?")
