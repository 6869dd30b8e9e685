"""Which channels must go together, and how to take them out.

Each position along each dimension of each tensor gets an id, which is followed through the graph. An operator that
needs two dimensions to agree links their ids; one that is not understood pins them, so that they cannot be removed.
A set of linked ids is a *unit*: a channel with its counterparts across residuals and depthwise layers, a neuron, or a
whole attention head.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from torch import Tensor

from shrinkship.compression.graph.network import CONVOLUTIONS, Network, Shapes
from shrinkship.compression.graph.node import Node, Ref

Ids = NDArray[np.intp]
Dims = list[Ids | None]  # None: this dimension keeps its size

_PINNED = 0
_SPATIAL = ("pool2d", "pool1d", "upsample_nearest2d", "upsample_bilinear2d")
_SAME_SHAPE = (
    *("softmax", "log_softmax", "layer_norm", "rms_norm", "expand", "copy", "masked_fill", "fill"),
    *("zeros_like", "ones_like", "full_like"),
)
_POOLS_WITH_INDICES = ("adaptive_max_pool1d", "adaptive_max_pool2d")
_SIZE_ARGUMENT = {"reshape": "shape", "expand": "size", "zeros": "size", "ones": "size", "full": "size"}
_SIZE_ARGUMENT |= {"layer_norm": "normalized_shape", "rms_norm": "normalized_shape"}


@dataclass
class Units:
    """`of[value][dim]` has the unit of each position. Unit `pinned` stands for all that cannot be removed."""

    of: dict[str, Dims]
    count: int
    pinned: int

    def groups(self, network: Network) -> list[Ids]:
        """The units that can be removed, grouped by the weights that they run through."""
        places: dict[int, list[tuple[str, int]]] = {}
        for name in network.weights:
            for dim, units in enumerate(self.of[name]):
                for unit in [] if units is None else np.unique(units).tolist():
                    places.setdefault(unit, []).append((name, dim))
        places.pop(self.pinned, None)
        grouped: dict[tuple[tuple[str, int], ...], list[int]] = {}
        for unit, where in places.items():
            grouped.setdefault(tuple(where), []).append(unit)
        return [np.array(units) for units in grouped.values()]

    def leaving_none_empty(self, keep: NDArray[np.bool_]) -> NDArray[np.bool_]:
        """`keep`, with one unit added back for each dimension that would otherwise be left empty."""
        keep = keep.copy()
        for units in (each for dims in self.of.values() for each in dims if each is not None):
            if not keep[units].any():
                keep[units[:1]] = True
        return keep


def find_units(network: Network, shapes: Shapes) -> Units:
    tracer = _ChannelTracer(network, shapes)
    for node in network.nodes:
        tracer.visit(node)
    for name in network.outputs:
        tracer.pin(*tracer.dims[name])
    first, second = np.concatenate(tracer.links, axis=1)
    count, unit = connected_components(coo_array((np.ones(len(first)), (first, second)), shape=(tracer.count,) * 2))
    of = {name: [None if each is None else unit[each] for each in dims] for name, dims in tracer.dims.items()}
    return Units(of, count, int(unit[_PINNED]))


def remove_units(network: Network, units: Units, keep: NDArray[np.bool_]) -> Network:
    pruned = network.copy()
    for name, tensor in network.tensors.items():
        for dim, each in enumerate(units.of[name]):
            if each is not None and not keep[each].all():
                tensor = tensor.index_select(dim, torch.from_numpy(np.flatnonzero(keep[each])))
        pruned.tensors[name] = tensor

    def resized(size: Any, along: Ids | None) -> Any:
        if along is None or size == -1 or keep[along].all():
            return size
        return -1 if isinstance(size, Ref) else int(keep[along].sum())

    for node in pruned.nodes:
        args, dims = node.args, units.of.get(node.name, [])
        if (key := _SIZE_ARGUMENT.get(node.kind)) and args[key] and dims:
            args[key] = list(map(resized, args[key], dims[-len(args[key]) :]))
        elif node.kind in CONVOLUTIONS and args["groups"] != 1:
            args["groups"] = resized(args["groups"], dims[1])
        elif node.kind in ("slice", "slice_scatter"):
            along = units.of[args["self"]][args["dim"]]
            if along is not None and not keep[along].all():
                args["start"], args["end"] = (int(keep[along[:end]].sum()) for end in (args["start"] or 0, args["end"]))
    return pruned


class _ChannelTracer:
    """Follows ids through the nodes. `dims` has each value's ids, and `links` the pairs that must go together."""

    def __init__(self, network: Network, shapes: Shapes) -> None:
        self.network, self.shapes = network, shapes
        self.count = _PINNED + 1
        self.links = [np.zeros((2, 1), np.intp)]
        self.dims: dict[str, Dims] = {name: [None] * len(shapes[name]) for name in network.inputs}
        self.dims |= {name: [self.new_ids(size) for size in shapes[name]] for name in network.tensors}

    def new_ids(self, size: int) -> Ids | None:
        self.count += size
        return np.arange(self.count - size, self.count) if size > 1 else None

    def pin(self, *dims: Ids | None) -> None:
        self.links += [np.stack([each, np.full_like(each, _PINNED)]) for each in dims if each is not None]

    def link(self, *dims: Ids | None) -> Ids | None:
        """Link the dimensions position by position, and return their ids. If one has a fixed size, pin them all."""
        free = [each for each in dims if each is not None]
        if not free or len(free) < len(dims):
            self.pin(*free)
            return None
        self.links += [np.stack([free[0], each]) for each in free[1:]]
        return free[0]

    def visit(self, node: Node) -> None:
        if node.kind == "sym_size":
            self.pin(self.dims[node.args["self"]][node.args["dim"]])
            return
        dims = self.follow(node) if node.name in self.shapes else None
        if node.kind in _POOLS_WITH_INDICES and all(user.args["1"] == 0 for user in self.network.users(node.name)):
            return  # its ids are followed at the getitem that picks its first result
        if dims is None:
            self.pin(*(each for ref in node.refs for each in self.dims.get(ref, ())))
        if node.name in self.shapes:
            self.dims[node.name] = dims or [None] * len(self.shapes[node.name])

    def follow(self, node: Node) -> Dims | None:
        """The ids of the node's result, or None for an operator that is not understood."""
        args, kind, shape = node.args, node.kind, self.shapes[node.name]
        tensors = [ref for ref in node.refs if ref in self.dims]
        if kind in ("zeros", "ones", "full"):
            return [None if isinstance(size, Ref) else self.new_ids(size) for size in args["size"]]
        if kind == "getitem" and (pool := self.network.producer(args["0"])) and pool.kind in _POOLS_WITH_INDICES:
            return self.resized(self.dims[pool.args["self"]], int(pool.kind[-2]))
        if not tensors:
            return None
        x = self.dims[next(ref for ref in (args.get("input"), args.get("self"), tensors[0]) if ref in tensors)]
        if node.pointwise or kind in _SAME_SHAPE:
            return self.broadcast(shape, tensors)
        if kind in (*CONVOLUTIONS, "linear", "embedding"):
            return self.layer(node, x)
        if kind == "prelu" and len(shape) > 1:
            if self.shapes[args["weight"]] != (1,):
                self.link(x[1], *self.dims[args["weight"]])
            return x
        if kind.endswith(_SPATIAL) or (kind == "pad" and len(args["pad"]) < 2 * len(shape)):
            return self.resized(x, len(args["pad"]) // 2 if kind == "pad" else int(kind[-2]))
        if kind in ("mean", "sum", "amax", "amin", "linalg_vector_norm") and args.get("dim"):
            gone = {dim % len(x) for dim in args["dim"]}
            return [None if dim in gone else each for dim, each in enumerate(x) if args["keepdim"] or dim not in gone]
        if kind in ("matmul", "bmm", "scaled_dot_product_attention") and all(
            len(self.dims[ref]) > 1 for ref in tensors
        ):
            return self.attention(node, tensors)
        return self.rearranged(node, x)

    def resized(self, x: Dims, count: int) -> Dims:
        """The last `count` dimensions change, and the channels do not."""
        self.pin(*x[-count:])
        return [*x[:-count], *[None] * count]

    def broadcast(self, shape: Sequence[int], tensors: Sequence[str], skip: int = 0) -> Dims:
        """Link the dimensions that broadcasting lines up, but for the last `skip`."""
        return [
            self.link(
                *(self.dims[t][dim] for t in tensors if len(self.dims[t]) >= -dim and self.shapes[t][dim] == shape[dim])
            )
            for dim in range(-len(shape), -skip)
        ]

    def layer(self, node: Node, x: Dims) -> Dims | None:
        weight, bias = self.dims[node.args["weight"]], self.dims.get(node.args.get("bias") or "", [])
        if node.kind == "embedding":
            self.pin(weight[0])
            return [*self.dims[node.args["indices"]], weight[1]]
        if node.kind == "linear":
            self.link(x[-1], weight[1])
            return [*x[:-1], self.link(weight[0], *bias)]
        if len(x) != len(weight):
            return None  # no batch dimension
        if node.args["groups"] == 1:
            self.link(x[1], weight[1])
        elif node.args["groups"] == self.shapes[node.name][1] == self.shapes[node.args["input"]][1]:
            self.link(x[1], weight[0])
        else:
            return None
        self.pin(*x[2:], *weight[2:])
        return [x[0], self.link(weight[0], *bias), *[None] * len(x[2:])]

    def attention(self, node: Node, tensors: Sequence[str]) -> Dims:
        """Heads are a leading dimension of these products. The matrices themselves keep their size."""
        self.pin(*(each for ref in tensors for each in self.dims[ref][-2:]))
        shape = self.shapes[node.name]
        dims = self.broadcast(shape, tensors, skip=2)
        for ref in (node.args["key"], node.args["value"]) if node.args.get("enable_gqa") else ():
            heads, shared = self.shapes[ref][-3], self.dims[ref][-3]
            if 1 < heads < shape[-3]:  # a key or value head goes with its whole group of query heads
                self.link(dims[-1], None if shared is None else shared.repeat(shape[-3] // heads))
        return [*dims, None, None]

    def rearranged(self, node: Node, x: Dims) -> Dims | None:
        args = node.args
        match node.kind:
            case "permute":
                return [x[dim] for dim in args["dims"]]
            case "reshape" | "unsqueeze" | "squeeze":
                return self.reshaped(node, x)
            case "select":
                self.pin(x[args["dim"]])
                return [each for dim, each in enumerate(x) if dim != args["dim"] % len(x)]
            case "slice" if len(node.refs) == 1 and args["step"] == 1:
                dims, along = list(x), x[args["dim"]]
                dims[args["dim"]] = None if along is None else along[args["start"] : args["end"]]
                return dims
            case "slice_scatter" if len(node.refs) == 2 and args["step"] == 1:
                at, piece = args["dim"] % len(x), self.dims[args["src"]]
                for dim, each in enumerate(x):
                    self.link(each[args["start"] : args["end"]] if dim == at and each is not None else each, piece[dim])
                return x
            case "index_put" if not self.dims[args["values"]] and len(node.refs) == 3:  # x[mask] = number
                mask = args["indices"][0]
                if self.shapes.get(mask) == self.shapes[node.name] and _compares(self.network.producer(mask)):
                    return self.broadcast(self.shapes[node.name], [args["self"], mask])
            case "cat" if all(len(self.dims[ref]) == len(x) for ref in args["tensors"]):
                pieces, along = [self.dims[ref] for ref in args["tensors"]], args["dim"] % len(x)
                sizes = [self.shapes[ref][along] for ref in args["tensors"]]
                parts = [
                    np.full(n, _PINNED) if p[along] is None else p[along] for p, n in zip(pieces, sizes, strict=True)
                ]
                joined = np.concatenate(parts) if any(piece[along] is not None for piece in pieces) else None
                return [joined if dim == along else self.link(*(p[dim] for p in pieces)) for dim in range(len(x))]
        return None

    def reshaped(self, node: Node, x: Dims) -> Dims:
        """Take the two shapes apart into runs of equal size. In each run, one dimension carries the units."""
        old, new = self.shapes[node.args["self"]], self.shapes[node.name]
        sources, targets = ([dim for dim, size in enumerate(shape) if size > 1] for shape in (old, new))
        result: Dims = [None] * len(new)
        while sources and targets:
            merged, split = [sources.pop(0)], [targets.pop(0)]
            while (have := math.prod(old[d] for d in merged)) != (want := math.prod(new[d] for d in split)):
                merged.append(sources.pop(0)) if have < want else split.append(targets.pop(0))
            free = [(place, each) for place, dim in enumerate(merged) if (each := x[dim]) is not None]
            if not free:
                continue
            (place, ids), *others = free
            self.pin(*(each for _, each in others))
            spread = np.broadcast_to(
                ids.reshape([-1 if at == place else 1 for at in range(len(merged))]), [old[d] for d in merged]
            )
            grid = spread.reshape([new[dim] for dim in split])
            axis = self.unit_axis(node, grid)
            result[split[axis]] = self.link(
                *np.unique(np.moveaxis(grid, axis, -1).reshape(-1, grid.shape[axis]), axis=0)
            )
        return result

    def unit_axis(self, node: Node, grid: Ids) -> int:
        """Which of the dimensions into which a reshape splits the channels can be pruned."""
        varying = [axis for axis in range(grid.ndim) if np.diff(grid, axis=axis).any()]
        if len(varying) < 2:
            return varying[0] if varying else 0
        # Channels split into (heads, size of a head), but `nn.MultiheadAttention` first splits them into q, k, v.
        return -1 if any(user.kind == "unsqueeze" for user in self.network.users(node.name)) else -2


def _compares(node: Node | None) -> bool:
    return node is not None and node.kind in ("lt", "le", "gt", "ge", "eq", "ne")


def magnitudes(units: Units, name: str, dim: int, values: Tensor) -> NDArray[np.float64]:
    """`values`, one for each position along a dimension, summed by unit."""
    along = units.of[name][dim]
    return (
        np.zeros(units.count)
        if along is None
        else np.bincount(along, values.double().numpy(), units.count).astype(float)
    )
