"""Running a user's module as it runs for inference, in float32, without changing it."""

import contextlib
import copy
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch._dynamo import OptimizedModule
from torch.export import ExportedProgram
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map

from shrinkship.compression.quiet import quietly

OTHER_FLOATS = (torch.float16, torch.bfloat16, torch.float64)
_WRAPPERS = (nn.DataParallel, nn.parallel.DistributedDataParallel)
_CASTS = (Tensor.half, Tensor.bfloat16, Tensor.double)
_TAKE_SHAPE = ("view", "reshape", "_unsafe_view", "expand")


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
    modes = {module: module.training for module in model.modules()}
    modules = [module for module in modes if not isinstance(module, torch.jit.ScriptModule)]
    attributes = [(module, dict(vars(module))) for module in modules]
    tables: list[tuple[Any, dict[str, Any]]]
    tables = [(each, dict(each)) for module in modules for each in (module._parameters, module._buffers)]
    values = {id(value): value for _, table in (*attributes, *tables) for value in table.values()}
    lists = [(each, list(each)) for each in values.values() if type(each) is list]
    tables += [(each, dict(each)) for each in values.values() if type(each) is dict]
    originals = [(each, each.data) for each in values.values() if _replaceable(each)]
    copies: dict[object, Tensor] = {}
    try:
        for tensor, data in originals:
            dtype = torch.float32 if data.is_floating_point() else data.dtype
            tensor.data = copies.setdefault(identity(data), data.to(dtype, copy=True))
        for table, saved in tables:  # an inference tensor's data cannot be swapped, and it cannot be traced
            for name, tensor in saved.items():
                if isinstance(tensor, Tensor) and tensor.is_inference():
                    fresh = nn.Parameter(tensor.clone(), False) if isinstance(tensor, nn.Parameter) else tensor.clone()
                    table[name] = copies.setdefault(identity(tensor), fresh)
        with contextlib.suppress(NotImplementedError):  # an exported program's module has no modes
            model.eval()
        for module in modules:
            module.training = False
            if isinstance(module, fx.GraphModule) and hasattr(module, "range_constraints"):
                _make_batch_dynamic(module)
        with torch.no_grad(), torch.compiler.set_stance("force_eager"):
            yield
    finally:
        for tensor, data in originals:
            tensor.data = data
        for items, saved_items in lists:
            items[:] = saved_items
        for table, saved in (*tables, *((vars(module), saved) for module, saved in attributes)):
            table.clear()
            table.update(saved)
        for module, training in modes.items():
            module.training = training


def _replaceable(value: Any) -> bool:
    plain = type(value) in (Tensor, nn.Parameter) and value.layout == torch.strided
    return plain and value.is_leaf and not value.is_inference()


def identity(tensor: Tensor) -> object:
    """A key that is equal for tied weights."""
    return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype


def _make_batch_dynamic(module: Any) -> None:
    """Let an exported program's module take any number of rows, though it was exported for one batch size."""
    graph = copy.deepcopy(module.graph)
    first = graph.find_nodes(op="placeholder")[0]
    batch = first.meta["val"].shape[0]
    for node in list(graph.nodes):
        kind = getattr(node.target, "__name__", "").partition(".")[0]
        if node.target == "_guards_fn" or kind == "_assert_tensor_metadata":
            graph.erase_node(node)
        elif kind in _TAKE_SHAPE and isinstance(batch, int) and list(node.args[1][:1]) == [batch]:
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
        def to_float32(value: Any) -> Any:
            if isinstance(value, torch.dtype):
                return torch.float32 if value in OTHER_FLOATS else value
            return value.float() if isinstance(value, Tensor) and value.dtype in OTHER_FLOATS else value

        args, kwargs = tree_map(to_float32, (args, kwargs or {}))
        return (Tensor.float if function in _CASTS else function)(*args, **kwargs)
