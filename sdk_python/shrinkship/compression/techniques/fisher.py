"""Measures each weight's curvature, by backpropagating random directions of the outputs. It needs no labels."""

import collections
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from shrinkship.compression.graph.memory import release_freed_memory
from shrinkship.compression.graph.network import CONVOLUTIONS, Network, as_tuple
from shrinkship.compression.graph.node import Node
from shrinkship.compression.graph.products import Gram
from shrinkship.compression.graph.run import half_precision, rows_at_once, to_device
from shrinkship.compression.graph.work import count_work
from shrinkship.compression.outputs.parts import Part, parts_of
from shrinkship.compression.techniques.curvature import Curvature, Curvatures
from shrinkship.compression.training.stream import RowStream

MOST_COLUMNS = 8192  # a wider layer gets no covariance, whose memory grows with the square of this
MOST_OUTPUTS = 2048  # likewise for the covariance of a layer's output gradients
BLOCK_ELEMENTS = 2**22  # of the inputs, in memory at once
COUNTED_ROWS = 2**15  # in which the look-ups of each row of a table are counted
POSITIONS_PER_COLUMN = 32  # more than this many positions add little to a covariance
# A classifier with few classes is too sure of its training rows to show where it is sensitive, unless it is softened.
FEW_CLASSES, TEMPERATURE = 100, 2
TEMPERING = 0.5  # a position is weighted by this power of its gradient. At 2, a few rows would outweigh all others


def curvatures_on(network: Network, stream: Callable[[], RowStream], rows: int, logits: bool) -> Curvatures:
    """The curvatures on this many rows of the training data, or as many as it has. They are read a block at a time."""
    block = max(BLOCK_ELEMENTS // max(sum(each.numel() for each in stream().inputs(1)), 1), 16)
    has_table = any(layer.kind == "embedding" for layer in network.layers)
    counted, source = stream().inputs(min(COUNTED_ROWS, block)) if has_table else None, stream()
    first = source.inputs(min(rows, block))
    later = range(block, rows - block // 2, block) if len(first[0]) == block else range(0)
    more = (source.inputs(block) for _ in later)
    return measure_curvature(network, first, logits, counted, (len(later), more))


def measure_curvature(
    network: Network,
    inputs: Sequence[Tensor],
    logits: bool,
    counted: Sequence[Tensor] | None = None,
    more: tuple[int, Iterable[Sequence[Tensor]]] = (0, ()),
) -> Curvatures:
    """The curvature of every weight, from one backward pass over `inputs` and so many `more` blocks of their size.

    With `logits`, the first output is scores for a softmax. A table's look-ups are counted in `counted`, if given.
    """
    cpu, layers = torch.device("cpu"), network.layers
    size = max(rows_at_once(network, inputs, cpu) // 4, 4)  # the backward pass keeps every layer's activations
    tensors = {name: to_device(tensor, cpu) for name, tensor in network.tensors.items()}
    sums = {layer: _Sums(network, layer, len(inputs[0]) * (1 + more[0])) for layer in layers}
    parts = parts_of(as_tuple(network(*(each[:16] for each in inputs))))
    for block in itertools.chain([inputs], more[1]):
        for chunk in zip(*(to_device(each, cpu).split(size) for each in block), strict=True):
            for layer, source, gradient in _gradients(network, tensors, chunk, logits, parts):
                sums[layer].add(source, gradient, len(chunk[0]))
        release_freed_memory()
    uses = collections.defaultdict(list)
    for layer in layers:
        uses[layer.args["weight"]].append(layer)
    result = {}
    for name, users in uses.items():
        products = [each for each in users if each.kind != "embedding"]
        centred = len(products) == 1 and products[0].args["bias"] in (None, *network.tensors)
        result[name] = _combined(
            [
                sums.pop(each).of_table(_lookups(network, each, counted or inputs))
                if each.kind == "embedding"
                else sums.pop(each).of_layer(centred)
                for each in users
            ]
        )
    release_freed_memory()
    return result


def _gradients(
    network: Network, tensors: dict[str, Tensor], inputs: Sequence[Tensor], logits: bool, parts: Sequence[Part]
) -> Iterator[tuple[Node, Tensor, Tensor]]:
    """Each layer's input, and its output's gradient for a random direction of the network's outputs."""
    layers, sources, results = set(network.layers), {}, {}

    def call(node: Node, values: Any, device: torch.device) -> Any:
        result = node.call(values, device)
        if node in layers:
            sources[node] = values[node.args.get("input") or node.args["indices"]].detach()
            results[node] = result = result if result.requires_grad else result.detach().requires_grad_()
        return result

    with torch.enable_grad():
        with half_precision(inputs[0].device):
            outputs = as_tuple(network(*inputs, tensors=tensors, call=call))
        probe = _probe(outputs, logits, parts)
        found = (
            torch.autograd.grad(probe, list(results.values()), allow_unused=True)
            if probe.requires_grad and results
            else [None] * len(results)
        )
    for (layer, result), gradient in zip(results.items(), found, strict=True):
        if gradient is None:  # as before an argmax: the layer's own output is all that there is to go by
            gradient = torch.randn_like(result) / result.detach().float().norm().clamp(min=1e-12)
        yield layer, sources[layer], gradient.nan_to_num(0, 0, 0)


def _probe(outputs: Sequence[Tensor], logits: bool, parts: Sequence[Part]) -> Tensor:
    """A random sum of the outputs, whose gradient's covariance is the curvature of the divergence from them."""
    total = torch.zeros(())
    logits = logits and outputs[0].is_floating_point() and outputs[0].ndim == 2 and outputs[0].shape[1] > 1
    if logits:
        scores = outputs[0].float() / (TEMPERATURE if outputs[0].shape[-1] < FEW_CLASSES else 1)
        shares = scores.detach().softmax(-1)
        noise = shares.sqrt() * torch.randn_like(shares)
        total = total + (scores * (noise - shares * noise.sum(-1, keepdim=True))).sum()
    for part in parts:
        if not part.discrete and not (logits and part.output == 0 and part.dim is None):
            values = part.of(outputs).float()
            total = total + (values * torch.randn_like(values)).sum() / (part.spread * values[0].numel() ** 0.5)
    return total


class _Sums:
    """One layer's running sums over `rows` rows."""

    def __init__(self, network: Network, layer: Node, rows: int) -> None:
        self.layer, self.shape, self.rows = layer, network.tensors[layer.args["weight"]].shape, rows
        self.groups, self.width = layer.args.get("groups", 1), self.shape[1:].numel()
        self.squares, self.counts = torch.zeros(self.shape[0]), torch.zeros(self.shape[0])
        self.second = Gram(self.groups, self.width) if self.width <= MOST_COLUMNS else None
        self.first, self.origin = torch.zeros(self.groups, 1, self.width), torch.zeros(0)
        full = layer.kind != "embedding" and self.shape[0] <= MOST_OUTPUTS
        self.outputs = Gram(1, self.shape[0]) if full else None
        self.weight = self.weight_squares = 1e-30

    def add(self, source: Tensor, gradient: Tensor, rows: int) -> None:
        count_work(elements=8 * gradient.numel() + 4 * source.numel(), calls=30)
        if self.layer.kind in CONVOLUTIONS:
            if gradient.ndim < len(self.shape):  # no batch dimension
                source, gradient = source[None], gradient[None]
            gradient = gradient.movedim(1, -1)
        gradient = gradient.reshape(-1, gradient.shape[-1])
        sizes = torch.linalg.vector_norm(gradient, dim=1, dtype=torch.float32)
        if self.layer.kind == "embedding":
            self.squares.index_add_(0, source.flatten(), sizes.square())
            self.counts += source.flatten().bincount(minlength=len(self.counts))
            if self.second is not None:
                self.second.add(self._tempered(gradient[sizes > 0], sizes[sizes > 0]))
            return
        self.squares += torch.linalg.vector_norm(gradient, dim=0, dtype=torch.float32).square()
        live = sizes.nonzero().flatten()
        wanted = max(POSITIONS_PER_COLUMN * max(self.width, 512) * rows // self.rows, 1)
        chosen = live[torch.randperm(len(live))[:wanted]]
        if self.second is None or not len(chosen):
            return
        tempered = self._tempered(gradient[chosen], sizes[chosen])
        if self.outputs is not None:
            self.outputs.add(tempered)
        weights, features = sizes[chosen] ** TEMPERING, self._features(source, chosen).float()
        if not len(self.origin):  # taken out before the product, or a large mean would leave bfloat16 no digits
            self.origin = features.mean(1, keepdim=True)
        features = (features - self.origin).mul_(weights.sqrt()[:, None])
        count_work(elements=6 * features.numel())
        self.first += weights.sqrt()[None] @ features
        self.second.add(features)

    def _tempered(self, gradients: Tensor, sizes: Tensor) -> Tensor:
        """Count these positions, and give their gradients with the squared length that is their weight."""
        weights = sizes**TEMPERING
        self.weight += float(weights.sum())
        self.weight_squares += float(weights.square().sum())
        return (gradients * (weights.sqrt() / sizes)[:, None])[None]

    def of_layer(self, centred: bool) -> Curvature:
        rows, means = self.squares / self.rows, None
        columns = self.second.total() if self.second else None
        outputs = self.outputs.total()[0] if self.outputs else None
        if columns is not None and len(self.origin):
            shift = self.first / self.weight
            columns = columns.div_(self.weight).baddbmm_(shift.mT, shift, alpha=-1)
            means = shift + self.origin
            if not centred:
                columns, means = columns.baddbmm_(means.mT, means), None
        if outputs is not None:
            outputs *= rows.sum() / outputs.trace().clamp(min=1e-30)
        return Curvature(rows, columns, means, outputs, self._positions)

    def of_table(self, lookups: Tensor) -> Curvature:
        """A row that the sample lacks gets the Good-Turing share of look-ups, and the mean gradient of rare rows."""
        counts = lookups.flatten().bincount(minlength=len(self.counts)).float()
        unseen = min(float((counts == 1).sum() + 1) / max(int((counts == 0).sum()), 1), 1)
        rare = (self.counts > 0) & (self.counts <= self.counts[self.counts > 0].median())
        usual = self.squares[rare].sum() / self.counts[rare].sum()
        each = (self.squares + 4 * usual) / (self.counts + 4)
        rows = each * counts.clamp(min=unseen) * self.counts.sum() / counts.sum() / self.rows
        columns = self.second.total() / self.second.total()[0].trace().clamp(min=1e-30) if self.second else None
        return Curvature(rows, columns, None, None, self._positions)

    @property
    def _positions(self) -> float:
        return max(float(self.weight) ** 2 / float(self.weight_squares), 1)

    def _features(self, source: Tensor, chosen: Tensor) -> Tensor:
        """What the weights meet at the chosen positions: [group, position, column]."""
        if self.layer.kind == "linear":
            return source.reshape(-1, self.width)[chosen][None]
        args, kernel = self.layer.args, self.shape[2:]
        stride, dilation, padding = (list(args[key]) * len(kernel) for key in ("stride", "dilation", "padding"))
        patches = F.pad(source, [side for size in reversed(padding[: len(kernel)]) for side in (size, size)])
        for dim, size in enumerate(kernel):
            patches = patches.unfold(2 + dim, dilation[dim] * (size - 1) + 1, stride[dim])[..., :: dilation[dim]]
        patches = patches.movedim(1, 1 + len(kernel))
        places = torch.unravel_index(chosen, patches.shape[: 1 + len(kernel)])
        return patches[places].reshape(len(chosen), self.groups, self.width).transpose(0, 1)


def _lookups(network: Network, table: Node, inputs: Sequence[Tensor]) -> Tensor:
    indices = network.copy()
    indices.outputs = [table.args["indices"]]
    indices.drop_unused()
    if indices.layers:  # running those on a large sample would take long
        inputs = [each[:256] for each in inputs]
    return as_tuple(indices(*inputs))[0]


def _combined(uses: Sequence[Curvature]) -> Curvature:
    """One curvature for a weight with several uses, as in an unrolled recurrence or a tied table."""
    if len(uses) == 1 or uses[0].columns is None:
        return uses[0]
    columns = [use.columns * use.rows.sum() for use in uses if use.columns is not None]
    scales = [use.columns.diagonal(dim1=1, dim2=2).mean() for use in uses if use.columns is not None]
    total = torch.stack(columns).sum(0)
    return Curvature(
        torch.stack([use.rows * scale for use, scale in zip(uses, scales, strict=True)]).sum(0),
        total / total.diagonal(dim1=1, dim2=2).mean().clamp(min=1e-30),
        next((use.means for use in uses if use.means is not None), None),
        None,
        sum(use.positions for use in uses),
    )
