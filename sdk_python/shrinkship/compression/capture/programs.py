"""Reads a program from `torch.export` into a `Network`."""

from typing import Any

import torch
from torch import Tensor, fx
from torch.export import ExportedProgram
from torch.export.graph_signature import OutputKind

from shrinkship.compression.capture.eager import identity
from shrinkship.compression.graph.network import Network
from shrinkship.compression.graph.node import PYTHON_OPERATORS, Node, Ref, defaults, renamed


class UnsupportedError(Exception):
    """An exported program holds something that a `Network` cannot. The message says what, and how to avoid it."""


def network_from(program: ExportedProgram) -> Network:
    signature, stored = program.graph_signature, {**program.state_dict, **program.constants}
    network = Network([], [], [], {})
    by_identity: dict[object, Ref] = {}  # tied weights become one tensor
    refs: dict[str, Ref] = {}
    for spec in signature.input_specs:
        if spec.target is None:
            network.inputs.append(refs.setdefault(spec.arg.name, Ref(spec.arg.name)))
            continue
        tensor = stored[spec.target]
        if type(tensor) not in (Tensor, torch.nn.Parameter) or tensor.is_quantized or tensor.layout != torch.strided:
            name = spec.target.removeprefix("model.")
            raise UnsupportedError(f"{name} is quantized, sparse or packed. Give the model with plain float weights.")
        refs[spec.arg.name] = by_identity.setdefault(identity(tensor), Ref(spec.arg.name))
        network.tensors[refs[spec.arg.name]] = tensor.detach().cpu().clone(memory_format=torch.contiguous_format)

    def to_argument(value: Any) -> Any:
        if isinstance(value, fx.Node):
            return refs.get(value.name, Ref(value.name))
        return [to_argument(each) for each in value] if isinstance(value, list | tuple) else value

    program.graph.eliminate_dead_code(is_impure_node=lambda node: node.op != "call_function")
    for node in program.graph.nodes:
        if node.op == "call_function":
            op, args = _call(node)
            network.nodes.append(Node(node.name, op, {key: to_argument(value) for key, value in args.items()}))
    results = list(zip(signature.output_specs, to_argument(program.graph.output_node().args[0]), strict=True))
    network.outputs = [ref for spec, ref in results if spec.kind == OutputKind.USER_OUTPUT]
    network.drop_unused()
    read = {spec.target for spec in signature.input_specs if refs[spec.arg.name] in network.tensors}
    for spec, _ in results:
        if spec.kind == OutputKind.BUFFER_MUTATION and spec.target in read:
            raise UnsupportedError(
                f"it changes its buffer {str(spec.target).removeprefix('model.')} as it runs. "
                "Pass such state as an input and an output."
            )
    _fold_items(network)
    _store_complex_as_real(network)
    return network


def _call(node: fx.Node) -> tuple[str, dict[str, Any]]:
    target: Any = node.target
    name, namespace = getattr(target, "__name__", str(target)), getattr(target, "namespace", None)
    if namespace == "aten":
        names = [argument.name for argument in target._schema.arguments]
        return _explicit_squeeze(name, defaults(name) | dict(zip(names, node.args, strict=False)) | dict(node.kwargs))
    if name in PYTHON_OPERATORS:
        return f"python.{name}", {str(index): value for index, value in enumerate(node.args)}
    if namespace == "higher_order":
        raise UnsupportedError(
            f"it uses the control-flow operator {name}. "
            "Compute both branches and choose with torch.where, or loop a fixed number of times."
        )
    raise UnsupportedError(
        f"it uses {target}, which is not one of PyTorch's own operators, so no runtime has it. "
        "Write that step with torch functions, or do it in the app."
    )


def _explicit_squeeze(op: str, args: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    """Restrict a squeeze to the dimensions that are always 1. A bare squeeze() would also drop a batch of one row."""
    if op.startswith("squeeze."):
        shape = args["self"].meta["val"].shape
        asked = args.get("dim", range(len(shape)))
        dims = [asked] if isinstance(asked, int) else asked
        dims = [dim for dim in dims if shape and isinstance(shape[dim], int) and shape[dim] == 1]
        return (
            ("squeeze.dims", {"self": args["self"], "dim": dims}) if dims else ("alias.default", {"self": args["self"]})
        )
    return op, args


def _fold_items(network: Network) -> None:
    """Replace each `item()` of a stored tensor with its number."""
    for node in network.nodes:
        if node.kind in ("item", "_local_scalar_dense") and node.args["self"] in network.tensors:
            number = network.tensors[node.args["self"]].item()
            for user in network.users(node.name):
                user.args = {key: renamed(value, node.name, number) for key, value in user.args.items()}
    network.drop_unused()


def _store_complex_as_real(network: Network) -> None:
    for name, tensor in list(network.tensors.items()):
        if tensor.is_complex():
            pairs = network.add_tensor(name, torch.view_as_real(tensor.resolve_conj()))
            network.redirect(name, network.insert(network.nodes[0], "view_as_complex.default", self=pairs))
            del network.tensors[name]
