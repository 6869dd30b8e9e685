"""Unrolls a recurrent layer over a fixed window into linear layers, to be pruned, quantized and delegated."""

import functools
from collections.abc import Callable
from typing import Any

from shrinkship.compression.graph.network import Network, Shapes
from shrinkship.compression.graph.node import Node, Ref

RECURRENT = ("gru.input", "lstm.input", "rnn_tanh.input", "rnn_relu.input")

Emit = Callable[..., Ref]


def unroll(network: Network, node: Node, shapes: Shapes) -> Ref | None:
    """A rule of `simplify`: if `node` takes a result of a recurrent layer, unroll it and replace all its results."""
    layer = network.producer(node.args["0"]) if node.kind == "getitem" else None
    if layer is None or layer.op not in RECURRENT or layer.args["input"] not in shapes:
        return None
    if not all(each in network.tensors for each in layer.args["params"]):
        return None  # wait until its reparametrized weights have been folded
    return _replace_results(network, layer, node, _unrolled(network, layer, shapes))


def expand_cell(network: Network, node: Node, _: Shapes) -> Ref | None:
    """A rule of `simplify`, for the single step of an `nn.GRUCell`, `nn.LSTMCell` or `nn.RNNCell`."""
    cell = network.producer(node.args["0"]) if node.kind == "getitem" else node
    if cell is None or f"{cell.kind.removesuffix('_cell')}.input" not in RECURRENT or not cell.kind.endswith("_cell"):
        return None
    if cell is node and cell.kind == "lstm_cell":
        return None  # it has two results, so the rule applies at the getitem nodes that read them
    emit, args = functools.partial(network.insert, cell), cell.args
    state = args["hx"] if cell.kind == "lstm_cell" else [args["hx"]]
    from_input = emit("linear.default", input=args["input"], weight=args["w_ih"], bias=args["b_ih"])
    from_state = emit("linear.default", input=state[0], weight=args["w_hh"], bias=args["b_hh"])
    results = _step(cell.kind, emit, from_input, from_state, state, network.tensors[args["w_hh"]].shape[1])
    return results[0] if cell is node else _replace_results(network, cell, node, results)


def _replace_results(network: Network, layer: Node, getitem: Node, results: list[Ref]) -> Ref:
    """Redirect the other readers of the layer to `results`, and return the result that `getitem` reads."""
    for other in network.users(layer.name):
        if other is not getitem:
            network.redirect(other.name, results[other.args["1"]])
    index: int = getitem.args["1"]
    return results[index]


def _cell_count(layer: Node) -> int:
    return int(layer.args["num_layers"] * (2 if layer.args["bidirectional"] else 1))


def _unrolled(network: Network, layer: Node, shapes: Shapes) -> list[Ref]:
    """The layer's output and final states. Steps keep the shape [batch, 1, width]: XNNPACK has slice, but no select."""
    emit, args = functools.partial(network.insert, layer), layer.args

    def swap(value: Ref) -> Ref:
        return emit("permute.default", self=value, dims=[1, 0, 2])

    sequence = args["input"] if args["batch_first"] else swap(args["input"])
    length = shapes[args["input"]][1 if args["batch_first"] else 0]
    starts = [swap(each) for each in (args["hx"] if layer.kind == "lstm" else [args["hx"]])]
    directions, per_cell = 2 if args["bidirectional"] else 1, len(args["params"]) // _cell_count(layer)
    finals = []
    for depth in range(args["num_layers"]):
        by_direction = []
        for backward in range(directions):
            cell = depth * directions + backward
            w_in, w_state, *rest = args["params"][cell * per_cell : (cell + 1) * per_cell]
            b_in, b_state = rest[:2] if args["has_biases"] else (None, None)
            projection = rest[2:] if args["has_biases"] else rest
            width = network.tensors[projection[0] if projection else w_state].shape[1]
            from_input = emit("linear.default", input=sequence, weight=w_in, bias=b_in)
            state, steps = [_slice(emit, start, 1, cell, 1) for start in starts], {}
            for time in reversed(range(length)) if backward else range(length):
                from_state = emit("linear.default", input=state[0], weight=w_state, bias=b_state)
                state = _step(layer.kind, emit, _slice(emit, from_input, 1, time, 1), from_state, state, width)
                if projection:
                    state[0] = emit("linear.default", input=state[0], weight=projection[0])
                steps[time] = state[0]
            by_direction.append(_cat(emit, [steps[time] for time in range(length)], 1))
            finals.append(state)
        sequence = _cat(emit, by_direction, 2)
    states = [swap(_cat(emit, list(parts), 1)) for parts in zip(*finals, strict=True)]
    return [sequence if args["batch_first"] else swap(sequence), *states]


def _step(kind: str, emit: Emit, from_input: Ref, from_state: Ref, state: list[Ref], width: int) -> list[Ref]:
    if kind.startswith("rnn"):
        return [emit(f"{kind.split('_')[1]}.default", self=emit("add.Tensor", self=from_input, other=from_state))]
    return (_lstm_step if kind.startswith("lstm") else _gru_step)(emit, from_input, from_state, state, width)


def _gru_step(emit: Emit, from_input: Ref, from_state: Ref, state: list[Ref], width: int) -> list[Ref]:
    both = emit(
        "add.Tensor", self=_slice(emit, from_input, -1, 0, 2 * width), other=_slice(emit, from_state, -1, 0, 2 * width)
    )
    gates = emit("sigmoid.default", self=both)
    reset, update = _slice(emit, gates, -1, 0, width), _slice(emit, gates, -1, 1, width)
    gated = emit("mul.Tensor", self=reset, other=_slice(emit, from_state, -1, 2, width))
    new = emit("tanh.default", self=emit("add.Tensor", self=_slice(emit, from_input, -1, 2, width), other=gated))
    change = emit("mul.Tensor", self=update, other=emit("sub.Tensor", self=state[0], other=new))
    return [emit("add.Tensor", self=new, other=change)]


def _lstm_step(emit: Emit, from_input: Ref, from_state: Ref, state: list[Ref], width: int) -> list[Ref]:
    gates = emit("add.Tensor", self=from_input, other=from_state)
    input_gate, forget_gate, candidate, output_gate = (
        emit("tanh.default" if index == 2 else "sigmoid.default", self=_slice(emit, gates, -1, index, width))
        for index in range(4)
    )
    kept = emit("mul.Tensor", self=forget_gate, other=state[1])
    cell = emit("add.Tensor", self=kept, other=emit("mul.Tensor", self=input_gate, other=candidate))
    return [emit("mul.Tensor", self=output_gate, other=emit("tanh.default", self=cell)), cell]


def _slice(emit: Emit, value: Ref, dim: int, index: int, size: int) -> Ref:
    return emit("slice.Tensor", self=value, dim=dim, start=index * size, end=(index + 1) * size)


def _cat(emit: Emit, pieces: list[Any], dim: int) -> Ref:
    return emit("cat.default", tensors=pieces, dim=dim) if len(pieces) > 1 else Ref(pieces[0])
