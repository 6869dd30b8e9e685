"""Running a user's module as it runs for inference, in float32, without changing it."""

import contextlib
import copy
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from torch import Tensor, fx, nn
from torch._dynamo import OptimizedModule
from torch.export import ExportedProgram
from torch.nn.modules import transformer
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map

from shrinkship.compression.quiet import quietly

OTHER_FLOATS = (torch.float16, torch.bfloat16, torch.float64)
_WRAPPERS = (nn.DataParallel, nn.parallel.DistributedDataParallel)
_CASTS = (Tensor.half, Tensor.bfloat16, Tensor.double)
_SIZED = ("view", "reshape", "_unsafe_view", "expand")


def as_module(model: Any) -> Any:
    """An exported program as a module. Anything else is returned as it is."""
    if not isinstance(model, ExportedProgram):
        return model
    with quietly():
        return model.module()


def unwrapped(model: nn.Module) -> nn.Module:
    """The module inside `torch.compile` and the data-parallel wrappers, which hide its signature and its config."""
    if isinstance(model, OptimizedModule):
        return unwrapped(model._orig_mod)
    return unwrapped(model.module) if isinstance(model, _WRAPPERS) else model


@contextlib.contextmanager
def isolated(model: nn.Module) -> Iterator[None]:
    """Inside, the model is in eval mode and holds float32 copies of its tensors. Afterwards it is as it was.

    A deep copy would not do: it fails on `weight_norm`, and a closure would still reach the original.
    """
    modules = list(model.modules())
    attributes = [(module, dict(vars(module))) for module in modules]
    tables = [(each, dict(each)) for module in modules for each in (module._parameters, module._buffers)]
    held = {id(value): value for _, table in (*attributes, *tables) for value in table.values()}
    originals = [(each, each.data) for each in held.values() if type(each) in (Tensor, nn.Parameter) and each.is_leaf]
    copies: dict[object, Tensor] = {}
    try:
        for tensor, data in originals:
            if data.layout == torch.strided and not tensor.is_inference():
                dtype = torch.float32 if data.is_floating_point() else data.dtype
                tensor.data = copies.setdefault(identity(data), data.to(dtype, copy=True))
        with contextlib.suppress(NotImplementedError):  # an exported program's module has no modes
            model.eval()
        for module in modules:
            module.training = False
            if isinstance(module, fx.GraphModule) and hasattr(module, "range_constraints"):
                _free_batch(module)
        with torch.no_grad(), torch.compiler.set_stance("force_eager"):
            yield
    finally:
        for tensor, data in originals:
            tensor.data = data
        for table, saved in (*tables, *((vars(module), saved) for module, saved in attributes)):
            table.clear()
            table.update(saved)


def identity(tensor: Tensor) -> object:
    """The same for tied weights."""
    return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype


def _free_batch(module: Any) -> None:
    """Let an exported program's module take any number of rows, though it was exported for one batch size."""
    graph = copy.deepcopy(module.graph)
    first = graph.find_nodes(op="placeholder")[0]
    batch = first.meta["val"].shape[0]
    for node in list(graph.nodes):
        kind = getattr(node.target, "__name__", "").partition(".")[0]
        if node.target == "_guards_fn" or kind == "_assert_tensor_metadata":
            graph.erase_node(node)
        elif kind in _SIZED and isinstance(batch, int) and list(node.args[1][:1]) == [batch]:
            with graph.inserting_before(node):
                rows = graph.call_function(torch.ops.aten.sym_size.int, (first, 0))
            node.update_arg(1, [rows, *node.args[1][1:]])
    code = graph.python_code("self")
    scope = dict(code.globals)
    exec(code.src, scope)  # as GraphModule.recompile does, but that replaces the method on the module's class
    module.forward, module.validate_inputs = functools.partial(scope["forward"], module), False


class Float32(TorchFunctionMode):
    """Turns a model's casts to other float types into casts to float32, the type that its weights now have."""

    def __torch_function__(self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        def widened(value: Any) -> Any:
            if isinstance(value, torch.dtype):
                return torch.float32 if value in OTHER_FLOATS else value
            return value.float() if isinstance(value, Tensor) and value.dtype in OTHER_FLOATS else value

        args, kwargs = tree_map(widened, (args, kwargs or {}))
        return (Tensor.float if function in _CASTS else function)(*args, **kwargs)


@contextlib.contextmanager
def traceable_math() -> Iterator[None]:
    """Functions that would turn a size into a constant keep it symbolic, as `torch.export` arranges for `math.pow`."""

    def log(size: Any, base: float = math.e) -> Any:
        return torch.full((), size, dtype=torch.float32).log() / math.log(base)  # a graph has none for sizes

    def linspace(start: Any, end: Any, steps: Any, **options: Any) -> Any:
        return start + torch.arange(steps, **options) * ((end - start) / torch.sym_max(steps - 1, 1))

    def for_symbols(symbolic: Callable[..., Any], plain: Callable[..., Any], *args: Any, **options: Any) -> Any:
        varies = any(isinstance(each, torch.SymInt | torch.SymFloat) for each in (*args, *options.values()))
        return (symbolic if varies else plain)(*args, **options)

    with contextlib.ExitStack() as stack:
        for owner, name, symbolic in (
            (math, "sqrt", torch.sym_sqrt),
            (math, "log", log),
            (math, "log2", functools.partial(log, base=2)),
            (torch, "linspace", linspace),
        ):
            either = functools.partial(for_symbols, symbolic, getattr(owner, name))
            stack.enter_context(mock.patch.object(owner, name, either))
        yield


@contextlib.contextmanager
def traceable_encoders(model: nn.Module, run: Callable[[], object]) -> Iterator[None]:
    """Takes each `nn.TransformerEncoder` off its fast path, which cannot be traced, and keeps that path's results.

    The fast path gives zeros at padded positions, and the plain path does not. `run` shows which encoders take it.
    """
    encoders = [each for each in model.modules() if isinstance(each, nn.TransformerEncoder)]
    fast: set[nn.Module] = set()

    def note(layer: nn.Module, _: object, result: Tensor) -> None:
        if result.is_nested:
            fast.add(layer)

    def zero_padding(_: nn.Module, __: object, named: dict[str, Any], result: Tensor) -> Tensor:
        if (mask := named.get("src_key_padding_mask")) is None:
            return result
        padded = (mask != 0).float()
        gaps = (padded[:, :-1] - padded[:, 1:]).relu().sum(1, keepdim=True)  # a row with one takes the plain path
        return result * (1 - padded * (1 - gaps).relu())[..., None]

    with contextlib.ExitStack() as stack:
        if encoders:
            with contextlib.ExitStack() as watching:
                for encoder in encoders:
                    watching.enter_context(encoder.layers[-1].register_forward_hook(note))
                run()
        for layer in fast:
            stack.enter_context(layer.register_forward_hook(zero_padding, with_kwargs=True))
        # To find out whether a mask is causal, which is only a hint, PyTorch would branch on the mask's values.
        stack.enter_context(mock.patch.object(transformer, "_detect_is_causal_mask", lambda _, hint, __: bool(hint)))
        stack.callback(torch.backends.mha.set_fastpath_enabled, torch.backends.mha.get_fastpath_enabled())
        torch.backends.mha.set_fastpath_enabled(False)
        yield
