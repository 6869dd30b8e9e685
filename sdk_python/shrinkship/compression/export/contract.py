"""A network's contract, from its structure and the declared shapes. Nothing in it is observed from data."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from shrinkship.compression.errors import first_line
from shrinkship.compression.graph.dynamic_shapes import Dynamic
from shrinkship.compression.graph.network import Network, as_tuple
from shrinkship.compression.tasks.base import Task
from shrinkship_bridge.errors import InputError
from shrinkship_bridge.protocol.contract import Contract, TensorSpec
from shrinkship_bridge.runtimes.inputs import Array, check_inputs
from shrinkship_bridge.runtimes.sample import sample_inputs

_KEEPS_VALUES = ("reshape", "slice", "select", "permute", "unsqueeze", "squeeze", "expand", "_to_copy", "where")


def read_dynamic(declared: Any, inputs: Sequence[Tensor], keywords: Sequence[str] | None) -> Dynamic:
    """`dynamic_shapes` as `torch.export` takes it, with `(least, greatest)` allowed in place of a `Dim`."""
    if declared is None:
        return [{} for _ in inputs]
    if isinstance(declared, Mapping):
        if keywords and set(declared) <= set(keywords):
            declared = [declared.get(name) for name in keywords]
        else:
            declared = [declared] if all(isinstance(key, int) for key in declared) else list(declared.values())
    if not isinstance(declared, tuple | list) or not all(isinstance(each, Mapping | None) for each in declared):
        raise InputError("give dynamic_shapes as [{dimension: (least, greatest)}, ...], with an entry for each input")
    if len(declared) != len(inputs):
        raise InputError(f"dynamic_shapes has {len(declared)} entries, and the model has {len(inputs)} input(s)")
    return [
        {dim: _bounds(dim, size, tensor) for dim, size in (dims or {}).items()}
        for dims, tensor in zip(declared, inputs, strict=True)
    ]


def _bounds(dim: int, size: Any, tensor: Tensor) -> tuple[int, int]:
    # A Dim's minimum defaults to 0, so here 0 does not ask for empty inputs.
    if isinstance(size, torch.export.Dim):
        size = max(size.min, 1), size.max
    elif not isinstance(size, tuple | list):
        size = getattr(size, "min", None), getattr(size, "max", None)
    if len(size) != 2 or not all(map(_is_size, (dim, *size))) or dim >= tensor.ndim or not max(size[0], 1) <= size[1]:
        raise InputError(
            "each entry of dynamic_shapes needs a dimension of the input, and its least and greatest size, "
            f"as whole numbers in that order: not {dim!r}: {size!r}"
        )
    least, greatest = map(int, size)
    if not dim and not least:
        raise InputError("a call takes one row or more, so dimension 0 of dynamic_shapes cannot start at 0")
    if dim and not least <= tensor.shape[dim] <= greatest:
        raise InputError(f"the data has size {tensor.shape[dim]} in dimension {dim}, outside {least} to {greatest}")
    return least, greatest


def _is_size(value: Any) -> bool:
    return isinstance(value, int | np.integer) and not isinstance(value, bool) and bool(0 <= value < 2**31)


def contract_of(
    network: Network, inputs: Sequence[Tensor], keywords: Sequence[str] | None, dynamic: Dynamic, task: Task
) -> Contract:
    names = keywords or numbered("input", len(inputs))
    specs = []
    for name, value, tensor, sizes in zip(names, network.inputs, inputs, dynamic, strict=True):
        least, greatest = (
            tuple(sizes.get(dim, (size, size))[end] for dim, size in enumerate(tensor.shape)) for end in (0, 1)
        )
        rows = _table_rows(network, value)
        specs.append(
            TensorSpec(
                name,
                _dtype(tensor),
                greatest,
                least if sizes else None,
                0 if rows else None,
                rows - 1 if rows else None,
            )
        )
    try:
        with torch.no_grad():
            small, large = (as_tuple(network(*example(Contract(tuple(specs), ()), least))) for least in (True, False))
    except (RuntimeError, IndexError) as error:
        raise InputError(
            f"the model does not run on all the shapes that dynamic_shapes declares: {first_line(error)}"
        ) from error
    for high, low in zip(large, small, strict=True):
        if (
            0 in (size for spec in specs for size in spec.min_shape or ())
            and high.isfinite().all() > low.isfinite().all()
        ):
            raise InputError("the model gives NaN or infinity on an empty input: start dynamic_shapes at 1")
    outputs = (
        TensorSpec(name, _dtype(high), tuple(high.shape), tuple(low.shape) if low.shape != high.shape else None)
        for name, low, high in zip(numbered("output", len(large)), small, large, strict=True)
    )
    return Contract(tuple(specs), tuple(outputs), task.meaning, tuple(task.outcomes))


def example(contract: Contract, least: bool = False) -> tuple[Tensor, ...]:
    """Synthetic inputs of the greatest shape that the contract allows, or of the least."""
    return tuple(
        torch.from_numpy(array)[tuple(map(slice, (least and spec.min_shape) or spec.shape))].contiguous()
        for spec, array in zip(contract.inputs, sample_inputs(contract, 0), strict=True)
    )


def as_calls(contract: Contract, rows: Sequence[Tensor]) -> Iterator[list[Array]]:
    """The rows as the validated inputs of one call after another. A last, short batch is padded with repeated rows."""
    count, total = (contract.inputs[0].min_shape or contract.inputs[0].shape)[0], len(rows[0])
    arrays = [each.numpy() for each in rows]
    for start in range(0, total, count):
        yield check_inputs(contract, [each.take(range(start, start + count), 0, mode="wrap") for each in arrays])


def _table_rows(network: Network, value: str) -> int | None:
    """The size of the smallest embedding table that the value indexes."""
    found = [
        len(network.tensors[user.args["weight"]]) if user.kind == "embedding" else _table_rows(network, user.name)
        for user in network.users(value)
        if user.kind in _KEEPS_VALUES or (user.kind == "embedding" and user in network.layers)
    ]
    return min(filter(None, found), default=None)


def numbered(stem: str, count: int) -> list[str]:
    return [stem] if count == 1 else [f"{stem}_{index}" for index in range(count)]


def _dtype(tensor: Tensor) -> Any:
    return str(tensor.dtype).removeprefix("torch.")


def dynamic_dims(contract: Contract) -> tuple[dict[int, Any] | None, ...]:
    """The contract's dynamic dimensions, as `torch.export` takes them."""
    return tuple(
        {
            dim: torch.export.Dim.DYNAMIC(min=least, max=greatest)
            for dim, (least, greatest) in enumerate(zip(spec.min_shape or spec.shape, spec.shape, strict=True))
            if least < greatest
        }
        or None
        for spec in contract.inputs
    )
