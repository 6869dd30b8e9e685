"""Unrolls a recurrent layer over a fixed window into linear layers, to be pruned, quantized and delegated."""

import functools
from collections.abc import Callable
from typing import Any

from shrinkship.compression.graph.network import Network, Shapes
from shrinkship.compression.graph.node import Node, Ref

RECURRENT = ("gru.input", "lstm.input", "rnn_tanh.input", "rnn_relu.input")

Emit = Callable[..., Ref]


def unroll(network: Network, node: Node, shapes: Shapes) -> Ref | None:
    """A rule of `simplify`. It replaces all the results of the layer that `node` takes one from."""
    layer = network.producer(node.args["0"]) if node.kind == "getitem" else None
    if layer is None or layer.op not in RECURRENT or layer.args["input"] not in shapes:
        return None
    if not all(each in network.tensors for each in layer.args["params"]):
        return None  # not before a reparametrized weight has been folded
    return _hand_out(network, layer, node, _unrolled(network, layer, shapes))


def open_cell(network: Network, node: Node, _: Shapes) -> Ref | None:
    """A rule of `simplify`, for the single step of an `nn.GRUCell`, `nn.LSTMCell` or `nn.RNNCell`."""
    cell = network.producer(node.args["0"]) if node.kind == "getitem" else node
    if cell is None or f"{cell.kind.removesuffix('_cell')}.input" not in RECURRENT or not cell.kind.endswith("_cell"):
        return None
    if cell is node and cell.kind == "lstm_cell":
        return None  # it has two results, which are replaced where they are picked
    emit, args = functools.partial(network.insert, cell), cell.args
    state = args["hx"] if cell.kind == "lstm_cell" else [args["hx"]]
    driven = emit("linear.default", input=args["input"], weight=args["w_ih"], bias=args["b_ih"])
    recurred = emit("linear.default", input=state[0], weight=args["w_hh"], bias=args["b_hh"])
    results = _step(cell.kind, emit, driven, recurred, state, network.tensors[args["w_hh"]].shape[1])
    return results[0] if cell is node else _hand_out(network, cell, node, results)


def _hand_out(network: Network, layer: Node, asking: Node, results: list[Ref]) -> Ref:
    for other in network.users(layer.name):
        if other is not asking:
            network.redirect(other.name, results[other.args["1"]])
    index: int = asking.args["1"]
    return results[index]


def _cells(layer: Node) -> int:
    return int(layer.args["num_layers"] * (2 if layer.args["bidirectional"] else 1))


def _unrolled(network: Network, layer: Node, shapes: Shapes) -> list[Ref]:
    """Steps keep the shape [batch, 1, width], since XNNPACK takes slices and not selects."""
    emit, args = functools.partial(network.insert, layer), layer.args

    def swap(value: Ref) -> Ref:
        return emit("permute.default", self=value, dims=[1, 0, 2])

    sequence = args["input"] if args["batch_first"] else swap(args["input"])
    length = shapes[args["input"]][1 if args["batch_first"] else 0]
    starts = [swap(each) for each in (args["hx"] if layer.kind == "lstm" else [args["hx"]])]
    directions, each = 2 if args["bidirectional"] else 1, len(args["params"]) // _cells(layer)
    finals = []
    for depth in range(args["num_layers"]):
        sides = []
        for backward in range(directions):
            cell = depth * directions + backward
            w_in, w_state, *rest = args["params"][cell * each : (cell + 1) * each]
            b_in, b_state = rest[:2] if args["has_biases"] else (None, None)
            projection = rest[2:] if args["has_biases"] else rest
            width = network.tensors[projection[0] if projection else w_state].shape[1]
            driven = emit("linear.default", input=sequence, weight=w_in, bias=b_in)
            state, steps = [_piece(emit, start, 1, cell, 1) for start in starts], {}
            for time in reversed(range(length)) if backward else range(length):
                recurred = emit("linear.default", input=state[0], weight=w_state, bias=b_state)
                state = _step(layer.kind, emit, _piece(emit, driven, 1, time, 1), recurred, state, width)
                if projection:
                    state[0] = emit("linear.default", input=state[0], weight=projection[0])
                steps[time] = state[0]
            sides.append(_join(emit, [steps[time] for time in range(length)], 1))
            finals.append(state)
        sequence = _join(emit, sides, 2)
    states = [swap(_join(emit, list(parts), 1)) for parts in zip(*finals, strict=True)]
    return [sequence if args["batch_first"] else swap(sequence), *states]


def _step(kind: str, emit: Emit, driven: Ref, recurred: Ref, state: list[Ref], width: int) -> list[Ref]:
    if kind.startswith("rnn"):
        return [emit(f"{kind.split('_')[1]}.default", self=emit("add.Tensor", self=driven, other=recurred))]
    return (_lstm_step if kind.startswith("lstm") else _gru_step)(emit, driven, recurred, state, width)


def _gru_step(emit: Emit, driven: Ref, recurred: Ref, state: list[Ref], width: int) -> list[Ref]:
    both = emit(
        "add.Tensor", self=_piece(emit, driven, -1, 0, 2 * width), other=_piece(emit, recurred, -1, 0, 2 * width)
    )
    gates = emit("sigmoid.default", self=both)
    reset, keep = _piece(emit, gates, -1, 0, width), _piece(emit, gates, -1, 1, width)
    gated = emit("mul.Tensor", self=reset, other=_piece(emit, recurred, -1, 2, width))
    new = emit("tanh.default", self=emit("add.Tensor", self=_piece(emit, driven, -1, 2, width), other=gated))
    change = emit("mul.Tensor", self=keep, other=emit("sub.Tensor", self=state[0], other=new))
    return [emit("add.Tensor", self=new, other=change)]


def _lstm_step(emit: Emit, driven: Ref, recurred: Ref, state: list[Ref], width: int) -> list[Ref]:
    gates = emit("add.Tensor", self=driven, other=recurred)
    admit, keep, new, show = (
        emit("tanh.default" if index == 2 else "sigmoid.default", self=_piece(emit, gates, -1, index, width))
        for index in range(4)
    )
    kept = emit("mul.Tensor", self=keep, other=state[1])
    memory = emit("add.Tensor", self=kept, other=emit("mul.Tensor", self=admit, other=new))
    return [emit("mul.Tensor", self=show, other=emit("tanh.default", self=memory)), memory]


def _piece(emit: Emit, value: Ref, dim: int, index: int, size: int) -> Ref:
    return emit("slice.Tensor", self=value, dim=dim, start=index * size, end=(index + 1) * size)


def _join(emit: Emit, pieces: list[Any], dim: int) -> Ref:
    return emit("cat.default", tensors=pieces, dim=dim) if len(pieces) > 1 else Ref(pieces[0])
