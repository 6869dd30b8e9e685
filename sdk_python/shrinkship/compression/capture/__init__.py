"""From a user's module to a `Network`, through `torch.export`."""

import contextlib
import dataclasses
import inspect
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import Dim
from torch.utils import _pytree

from shrinkship.compression.capture.causes import TORCHSCRIPT, cause_of
from shrinkship.compression.capture.eager import OTHER_FLOATS, Float32, as_module, isolated, unwrapped
from shrinkship.compression.capture.programs import network_from
from shrinkship.compression.capture.simplify import simplify
from shrinkship.compression.capture.traceable import traceable_encoders, traceable_math
from shrinkship.compression.errors import ExportError, first_line
from shrinkship.compression.graph.dynamic_shapes import Dynamic, resized
from shrinkship.compression.graph.network import Network, as_tuple
from shrinkship.compression.graph.node import SOFTMAXES, Ref
from shrinkship.compression.quiet import quietly
from shrinkship_bridge.errors import InputError

MOST_WEIGHTS = 500_000_000  # 2 GB in float32, which is the most that an ONNX file holds
_TRACED_SIZE = 3  # torch.export takes a size of 0 or 1 for a constant
_TOLERANCE = 1e-2  # of an output's largest value


class _TensorsOnly(nn.Module):
    """Wraps a model to take positional tensors and return a flat tuple. A Hugging Face model gives only its logits."""

    def __init__(
        self, model: nn.Module, keywords: Sequence[str] | None, last_position: bool, window: int | None
    ) -> None:
        super().__init__()
        self.model, self.keywords, self.last_position, self.window = model, keywords, last_position, window
        config = getattr(model, "config", None)
        parameters = inspect.signature(model.forward).parameters
        self.options = {"use_cache": False} if config is not None and "use_cache" in parameters else {}
        self.force_float32 = False

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        return tuple(tensor for _, tensor in self.outputs(*inputs))

    def outputs(self, *inputs: Tensor) -> list[tuple[tuple[str | int, ...], Tensor]]:
        """Each tensor of the result, with the keys, fields and positions that lead to it."""
        # Copies, since a model may work in place on its input.
        inputs = tuple((each[:, -self.window :] if self.window else each).clone() for each in inputs)
        if self.force_float32:
            with Float32():
                result = self._result(inputs)
        else:
            result = self._result(inputs)
        if isinstance(result, Mapping) and "logits" in result:
            result = {"logits": result["logits"]}
        outputs = list(_tensors_in(result))
        if not outputs:
            raise TypeError("it returns no tensor")
        if self.last_position and outputs[0][1].ndim == 3:
            outputs[0] = outputs[0][0], outputs[0][1][:, -1]
        return outputs

    def _result(self, inputs: Sequence[Tensor]) -> Any:
        if self.keywords:
            return self.model(**dict(zip(self.keywords, inputs, strict=True)), **self.options)
        return self.model(*inputs, **self.options)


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
    """Trace the model in eval mode, and check the network against it on `inputs`, a few rows of real data.

    `keywords` name the inputs, if the model takes them by name. `last_position` keeps only the last position of a first
    output of shape [batch, length, width]. With a `window`, the network takes the same inputs, but passes only that
    many of their last tokens to the model. `role` is what error messages call the model.
    """
    model, dynamic = _checked_module(model, role), dynamic or [{}] * len(inputs)
    if any(map(any, dynamic)) and any(isinstance(each, nn.RNNBase) for each in model.modules()):
        raise ExportError(
            f"the {role} has a recurrent layer, which is unrolled, so only its batch size may vary: "
            "pad to a fixed window, or pass its state as an input and an output"
        )
    wrapper = _TensorsOnly(model, keywords, last_position, window)
    device = next((each.device for each in model.parameters()), torch.device("cpu"))
    rows = [rows_for_tracing(each, sizes).to(device) for each, sizes in zip(inputs, dynamic, strict=True)]
    with isolated(model), quietly():
        paths, expected = zip(*_first_run(wrapper, rows, role), strict=True)
        _check_model(wrapper, rows, expected, role)
        with traceable_encoders(model, lambda: wrapper(*rows)):
            network = _checked_network(wrapper, rows, dynamic, role)
        network.squeezed = _squeezed_outputs(wrapper, rows, expected)
    if any(isinstance(key, str) for path in paths for key in path):
        network.output_names = [".".join(map(str, path)) for path in paths]
    return network


def rows_for_tracing(rows: Tensor, sizes: Mapping[int, tuple[int, int]]) -> Tensor:
    """A few of the rows, padded so that no dynamic dimension has size 0 or 1, which `torch.export` would specialize."""
    short = {dim: min(_TRACED_SIZE, greatest) for dim, (_, greatest) in sizes.items() if rows.shape[dim] < 2}
    return resized(rows, short | {0: _TRACED_SIZE})


def split_off_softmax(network: Network) -> None:
    """Move a softmax at the end of the graph into `final_softmax`, in place.

    Distillation needs logits: its loss applies a softmax, and a softmax of probabilities is nearly uniform.
    """
    last = network.producer(Ref(network.outputs[0]))
    if last and last.kind.lstrip("_") in SOFTMAXES and last.args["dim"] in (1, -1):
        network.final_softmax, network.outputs[0] = last.kind.lstrip("_"), last.args["self"]
        network.drop_unused()


def squeezed_like_teacher(network: Network) -> Network:
    """A copy for a batch of one row, which drops the batch dimension from the outputs that the teacher squeezes."""
    result = dataclasses.replace(network, nodes=list(network.nodes), outputs=list(network.outputs))
    for index in network.squeezed:
        result.outputs[index] = result.insert(None, "squeeze.dim", self=Ref(network.outputs[index]), dim=0)
    return result


def _checked_module(model: Any, role: str) -> nn.Module:
    model = as_module(model)
    if isinstance(model, torch.jit.ScriptModule | torch.jit.ScriptFunction):
        raise ExportError(f"the {role} cannot be exported: {TORCHSCRIPT}")
    if not isinstance(model, nn.Module):
        raise InputError(f"the {role} must be a torch.nn.Module, not {type(model).__name__}")
    if any(map(nn.parameter.is_lazy, (*model.parameters(), *model.buffers()))):
        raise InputError(f"the {role} has lazy layers with no weights yet: run it once first")
    if (weights := sum(each.numel() for each in model.parameters())) > MOST_WEIGHTS:
        raise InputError(f"the {role} has {weights:,} weights, and the most that can be compressed is {MOST_WEIGHTS:,}")
    return unwrapped(model)


def _first_run(wrapper: _TensorsOnly, rows: Sequence[Tensor], role: str) -> list[tuple[tuple[str | int, ...], Tensor]]:
    with contextlib.suppress(Exception):
        return wrapper.outputs(*rows)
    # `isolated` made the weights float32, and the model may still cast its input to their original dtype.
    wrapper.force_float32 = True
    try:
        return wrapper.outputs(*rows)
    except Exception as error:
        given = ", ".join(f"{str(each.dtype).removeprefix('torch.')}{list(each.shape)}" for each in rows)
        advice = ""
        with contextlib.suppress(Exception):
            wrapper(*(each[:1] for each in rows))
            advice = ". It runs on one row: use x.shape[0] or -1 for the batch."
        if hasattr(wrapper.model, "range_constraints"):
            advice = ". It is an exported program: export it for this shape, with a dynamic batch size."
        raise InputError(
            f"the {role} cannot run on a batch of the data, {given}: {first_line(error)}{advice}"
        ) from error


def _check_model(wrapper: _TensorsOnly, rows: Sequence[Tensor], outputs: Sequence[Tensor], role: str) -> None:
    for output in outputs:
        if output.is_complex():
            raise ExportError(
                f"the {role} gives complex numbers, which no app can read: return torch.view_as_real of them"
            )
        if not output.isfinite().all():
            raise InputError(f"the {role} gives NaN or infinity on the data")
    if not _agree(wrapper(*rows), outputs):
        raise ExportError(
            f"the {role} gives other outputs for the same rows at a second call, so it is random in eval mode or keeps "
            "state. Tie dropout and noise to self.training, and pass state as an input and an output."
        )


def _checked_network(wrapper: _TensorsOnly, rows: Sequence[Tensor], dynamic: Dynamic, role: str) -> Network:
    try:
        network = _traced(wrapper, rows, dynamic, strict=False)
    except Exception as error:
        raise ExportError(f"the {role} cannot be exported: {cause_of(error, wrapper.model)}") from error
    mismatch = _mismatch(network, wrapper, rows, dynamic)
    if mismatch is None:
        return network
    # `torch.export` specializes a size if a slice by it covers the whole tensor, as `mask[:n, :n]` does at the greatest
    # n. So retry with shorter inputs.
    shorter = [
        resized(
            each,
            {
                dim: max(least, greatest // 2, 2)
                for dim, (least, greatest) in sizes.items()
                if dim and each.shape[dim] == greatest
            },
        )
        for each, sizes in zip(rows, dynamic, strict=True)
    ]
    retries = [(shorter, False)] if [each.shape for each in shorter] != [each.shape for each in rows] else []
    # len(x), int(n) and float(n) specialize a size too, except in the slower strict mode, which is tried last.
    for traced_rows, strict in (*retries, (rows, True)):
        with contextlib.suppress(Exception):
            network = _traced(wrapper, traced_rows, dynamic, strict)
            if _mismatch(network, wrapper, rows, dynamic) is None:
                return network
    raise ExportError(f"the {role} cannot be exported: {mismatch}")


def _traced(wrapper: _TensorsOnly, rows: Sequence[Tensor], dynamic: Dynamic, strict: bool) -> Network:
    varying = tuple(dict.fromkeys((0, *sizes), Dim.AUTO) for sizes in dynamic)
    with traceable_math() if any(map(any, dynamic)) and not strict else contextlib.nullcontext():
        program = torch.export.export(wrapper, tuple(rows), dynamic_shapes=(varying,), strict=strict)
    network, rows = network_from(program.run_decompositions({})), [each.cpu() for each in rows]
    network = _in_float32(network, rows)
    simplify(network, rows, fixed_shapes=not any(map(any, dynamic)))
    return network


def _in_float32(network: Network, rows: Sequence[Tensor]) -> Network:
    """The network with its other float dtypes changed to float32, unless that changes its results.

    A float16 output stays float16.
    """
    result = network.copy()
    casts = [node for node in result.nodes if node.args.get("dtype") in OTHER_FLOATS]
    others = {name: each.float() for name, each in result.tensors.items() if each.dtype in OTHER_FLOATS}
    if not casts and not others:
        return network
    result.tensors |= others
    for node in casts:
        node.args["dtype"] = torch.float32
    before = as_tuple(network(*rows))
    if not _agree(as_tuple(result(*rows)), before):
        result = network.copy()
    for index, output in enumerate(before):
        if output.dtype in OTHER_FLOATS:
            dtype = torch.float16 if output.dtype == torch.float16 else torch.float32
            result.outputs[index] = result.insert(
                None, "_to_copy.default", self=Ref(result.outputs[index]), dtype=dtype
            )
    return result


def _mismatch(network: Network, wrapper: _TensorsOnly, rows: Sequence[Tensor], dynamic: Dynamic) -> str | None:
    """Why the network differs from the model, at a smaller batch or at either end of the dynamic sizes, or None."""
    expected, fewer = wrapper(*rows), [each[:2] for each in rows]
    if any(each.shape[:1] != (_TRACED_SIZE,) for each in expected):
        return "each of its outputs must have the batch as its first dimension."
    if not _reproduces(network, fewer, [each[:2] for each in expected]):
        if not _reproduces(network, rows, expected):
            return "the graph that torch.export made of it gives other outputs than it does."
        with contextlib.suppress(Exception):
            if not _agree(wrapper(*fewer), [each[:2] for each in expected]):
                return (
                    "its output for one row depends on the other rows of the batch. "
                    "Take statistics within each row, and give batch normalisation running statistics."
                )
        return "it works for one batch size only. Use x.shape[0] or -1 for the batch, and no Python loop over rows."
    for end in (0, 1) if any(map(any, dynamic)) else ():
        sized = [
            resized(each, {dim: ends[end] for dim, ends in sizes.items() if dim})
            for each, sizes in zip(fewer, dynamic, strict=True)
        ]
        try:
            expected = wrapper(*sized)
        except Exception:
            continue  # the model itself fails at this size, which `contract_of` reports
        if not _reproduces(network, sized, expected):
            return (
                f"its graph holds for the data's size, but not for inputs of shape {[list(e.shape) for e in sized]}, "
                "as happens when Python code branches on a size, loops over it or hands it to another library. "
                "Narrow dynamic_shapes, or pad to one size."
            )
    return None


def _reproduces(network: Network, rows: Sequence[Tensor], expected: Sequence[Tensor]) -> bool:
    try:
        outputs = as_tuple(network(*(each.cpu() for each in rows)))
    except (RuntimeError, IndexError, ValueError):
        return False
    # At a length of 1, the model's own squeeze() may drop a dimension that the network keeps.
    return _agree([each.squeeze() for each in outputs], [each.squeeze() for each in expected])


def _agree(outputs: Sequence[Tensor], expected: Sequence[Tensor]) -> bool:
    def close(got: Tensor, wanted: Tensor) -> bool:
        got, wanted = got.cpu().double(), wanted.cpu().double()
        largest = float(wanted.nan_to_num(0, 0, 0).abs().max()) if wanted.numel() else 0
        return got.shape == wanted.shape and got.allclose(wanted, 0, _TOLERANCE * largest + 1e-5, equal_nan=True)

    return len(outputs) == len(expected) and all(map(close, outputs, expected))


def _squeezed_outputs(wrapper: _TensorsOnly, rows: Sequence[Tensor], outputs: Sequence[Tensor]) -> list[int]:
    """The positions of the outputs that lose their batch dimension when the model is given one row."""
    try:
        one_row = wrapper(*(each[:1] for each in rows))
        return [at for at, output in enumerate(outputs) if output.ndim > 1 and one_row[at].shape == output.shape[1:]]
    except Exception:
        return []  # the model itself fails on one row, though its network does not
