"""One cycle of distillation: the learning rate warms up and decays to zero, and the last part is quantization-aware."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.utils._pytree import tree_map

from shrinkship.compression.graph.channel_stats import measure_moments, rescale, unshared_convolutions
from shrinkship.compression.graph.cost import count_macs
from shrinkship.compression.graph.network import LAYERS, Network
from shrinkship.compression.graph.node import Node
from shrinkship.compression.graph.run import half_precision, to_device, to_float32
from shrinkship.compression.graph.weight_grid import Grid, fake_int8
from shrinkship.compression.graph.work import Stopwatch, count_work, product_seconds
from shrinkship.compression.training.batches import DistillationBatches
from shrinkship_bridge.errors import InputError

RATE = 0.04  # the peak learning rate: each step's size, as a share of the size of the weights
WARMUP_STEPS = 20
DECAY_SHARE = 0.8  # the last part of a cycle, over which the learning rate falls to zero
ON_GRID_FROM = 0.6  # the share of a cycle after which the forward pass rounds the weights
MOST_SKIPPED = 20  # batches in a row whose gradients are not finite
STEP_CALLS, STEP_ELEMENTS = 30, 5  # the work of a step beside the network's own: for each step, and for each weight
_EPS = 1e-5


@dataclass(frozen=True)
class Cycle:
    """One run of training, which ends after `seconds` or `epochs`, whichever comes first.

    Attributes:
        rate: The peak learning rate.
        grid: The grid to which the weights are rounded in the last part of the cycle.
        int8_activations: Whether the layers' inputs are rounded too in that part.
        sparse: Whether weights that are zero stay zero.
    """

    seconds: float = math.inf
    epochs: float = math.inf
    rate: float = RATE
    grid: Grid | None = None
    int8_activations: bool = False
    sparse: bool = False


def steps_of(cycle: Cycle, batches: DistillationBatches, batch: int) -> Iterator[tuple[float, float]]:
    """For each step, the share of the cycle that is done, and the share of the peak learning rate to use."""
    stopwatch, step = Stopwatch(), 0
    while True:
        step += 1
        passes = (step - 1) * min(batch, batches.rows) / batches.rows
        done = max(stopwatch.seconds / cycle.seconds, passes / cycle.epochs)
        if done >= 1:
            return
        yield done, min(step / WARMUP_STEPS, (1 - done) / DECAY_SHARE, 1)


def batch_size(network: Network, batches: DistillationBatches) -> int:
    """Smaller for a heavy network or a small data set, so that a short cycle still has many steps."""
    macs = count_macs(network, network.shapes(batches.sample(1)))
    most_for_speed = 2**31 // max(macs, 1) if batches.teacher.device.type == "cpu" else 2**31
    # Where each weight is used only a few times a row, the optimizer's step would take most of a small batch's time.
    usual = max(batches.task.batch_size, 192 if macs < 30 * network.parameters else 0)
    return max(min(usual, most_for_speed, batches.rows // 16), 16)


def batch_loss(batches: DistillationBatches, batch: int, weights: int, forward: Callable[..., Any]) -> Tensor:
    device = batches.teacher.device
    inputs, answer, labels = tree_map(
        lambda each: each if each is None else to_device(each, device), batches.draw(batch, weights)
    )
    with half_precision(device, not batches.teacher.exact):
        outputs = forward(*inputs)
    return batches.loss(to_float32(outputs), answer, labels)


class Gradients:
    """Backpropagates each batch. One with NaN or infinite gradients is skipped, and too many are an InputError."""

    def __init__(self, optimizers: Sequence[torch.optim.Optimizer]) -> None:
        self._leaves = [leaf for each in optimizers for group in each.param_groups for leaf in group["params"]]
        self._weights = sum(leaf.numel() for leaf in self._leaves)
        self._finite = self._skipped = self._skipped_in_a_row = 0

    def backward(self, loss: Tensor) -> bool:
        """Whether the gradients are finite, so that the optimizers may step."""
        for leaf in self._leaves:
            leaf.grad = None
        loss.backward()
        count_work(elements=STEP_ELEMENTS * self._weights, calls=STEP_CALLS + 3 * len(self._leaves))
        size = torch.nn.utils.get_total_norm([leaf.grad for leaf in self._leaves if leaf.grad is not None])
        if (loss + size).isfinite():
            self._finite, self._skipped_in_a_row = self._finite + 1, 0
            return True
        self._skipped, self._skipped_in_a_row = self._skipped + 1, self._skipped_in_a_row + 1
        if self._skipped_in_a_row >= MOST_SKIPPED:
            self._refuse()
        return False

    def finish(self) -> None:
        """Refuse a cycle that skipped most of its batches."""
        if self._skipped > self._finite:
            self._refuse()

    def _refuse(self) -> None:
        raise InputError(
            f"the loss or its gradient was NaN or infinite in {self._skipped} of {self._skipped + self._finite} "
            "batches, so the student cannot learn. Look for a logarithm, a root or a division that meets zero."
        )


def train(network: Network, batches: DistillationBatches, cycle: Cycle) -> Network:
    """A trained copy, in floats. With a grid, it loses little when it is then put on that grid."""
    student, batch = (
        _Trainable(network, batches.sample(64), batches.teacher.device, cycle),
        batch_size(network, batches),
    )
    optimizers, weights = student.optimizers(), network.parameters
    groups = [(group, group["lr"]) for each in optimizers for group in each.param_groups]
    gradients, muon = Gradients(optimizers), [group["params"][0] for group, _ in groups if "ns_steps" in group]
    orthogonalising = product_seconds(sum(9 * each.numel() * min(each.shape) for each in muon), torch.bfloat16)
    with torch.enable_grad():
        for done, share in steps_of(cycle, batches, batch):
            student.on_grid = done >= ON_GRID_FROM
            if not gradients.backward(batch_loss(batches, batch, weights, student)):
                continue
            for group, peak in groups:
                group["lr"] = peak * share
            for optimizer in optimizers:
                optimizer.step()
            rounding = len(student.grids) * student.on_grid
            count_work(orthogonalising, calls=10 * len(muon) + 4 * len(student.weights) + 4 * rounding)
    gradients.finish()
    return student.folded()


def trainable(network: Network) -> list[str]:
    """The names of the weights, biases and learned offsets, but not of masks, frequencies and other constants.

    Factors that normalise the raw inputs are left out too: one step would move 1e-5 by a hundred times its size.
    """
    after_weights: set[str] = set()
    for node in network.nodes:
        if "weight" in node.args or (node.kind != "sym_size" and after_weights.intersection(node.refs)):
            after_weights.add(node.name)
    names = [n.args[key] for n in network.nodes for key in ("weight", "bias") if n.args.get(key) in network.tensors]
    affine = [n for n in network.nodes if n.op in ("add.Tensor", "mul.Tensor")]
    affine = [n for n in affine if n.name in after_weights or not after_weights or not network.varies_with_data(n.name)]
    names += [ref for n in affine for ref in n.refs if ref in network.tensors]
    found = [
        n
        for n in dict.fromkeys(names)
        if network.tensors[n].is_floating_point() and network.tensors[n].abs().max() < 1e4
    ]
    if not found:
        raise InputError("the model has no weights to train")
    return found


class _Trainable:
    """A network in training. Convolutions get batch normalisation for the cycle, which starts as the identity.

    Weights are held as matrices, in channels-last order, since both Muon and the grid work on rows.
    """

    def __init__(self, network: Network, sample: Sequence[Tensor], device: torch.device, cycle: Cycle) -> None:
        self.network, self.cycle, self.on_grid = network.copy(), cycle, False
        self.grids = cycle.grid.for_weights(network) if cycle.grid else {}
        self.weights = set(network.weights)
        self.layer_inputs = {node.args["input"] for node in network.nodes if node.kind in LAYERS}
        self.norms: dict[str, tuple[Tensor, ...]] = {}
        self._add_norms(sample, device)
        self.constants = {name: to_device(tensor, device) for name, tensor in self.network.tensors.items()}
        self.leaves = {name: self._leaf(name).to(device).clone().requires_grad_() for name in trainable(self.network)}
        self.masks = {name: self.leaves[name] != 0 for name in self.weights if cycle.sparse and name in self.leaves}

    def __call__(self, *inputs: Tensor) -> Any:
        tensors = {name: self._tensor(name, self.on_grid) for name in self.leaves}
        return self.network(*inputs, tensors=self.constants | tensors, hook=self._after_node)

    def optimizers(self) -> list[torch.optim.Optimizer]:
        """Muon for hidden layers, where it needs far fewer steps; Adam for tables, heads and vectors."""
        rate, muon, adam = self.cycle.rate, [], []
        tables = {
            layer.args["weight"]
            for layer in self.network.layers
            if layer.kind == "embedding" or layer.args.get("groups", 1) > 1
        }
        vectors = [each for norm in self.norms.values() for each in norm[2:]]
        for name, leaf in self.leaves.items():
            size = max(float(leaf.detach().square().mean().sqrt()), 1e-3)
            if name not in self.weights and leaf.squeeze().ndim < 2:
                vectors.append(leaf)
            elif name in self.weights - tables and 12 <= min(leaf.shape) <= 512:
                peak = rate * size * leaf.shape[1] ** 0.5
                muon.append({"params": [leaf], "lr": peak, "weight_decay": rate**2 / peak / 2})
            else:
                adam.append({"params": [leaf], "lr": rate * size})
        adam.append({"params": vectors, "lr": rate / 4})
        optimizers: list[torch.optim.Optimizer] = [torch.optim.Adam(adam, betas=(0.9, 0.99), fused=True)]
        return [*optimizers, torch.optim.Muon(muon, momentum=0.9, ns_steps=3)] if muon else optimizers

    @torch.no_grad()
    def folded(self) -> Network:
        """The trained network, with the batch normalisation folded into its convolutions."""
        result = self.network.copy()
        result.tensors |= {name: self._tensor(name, False).detach().cpu().contiguous() for name in self.leaves}
        for layer in result.layers:
            if layer.name in self.norms:
                mean, variance, gain, offset = (each.detach().cpu() for each in self.norms[layer.name])
                gain = gain / (variance + _EPS).sqrt()
                rescale(result, layer, gain, offset - mean * gain)
        return result

    @torch.no_grad()
    def _add_norms(self, sample: Sequence[Tensor], device: torch.device) -> None:
        network, moments = self.network, measure_moments(self.network, sample)
        for layer in unshared_convolutions(network):
            (variance, mean), weight = moments[layer.name], network.tensors[layer.args["weight"]]
            # Every row is scaled to length one, so that one learning rate suits them all.
            length = weight.flatten(1).norm(dim=1).clamp(min=1e-8)
            network.tensors[layer.args["weight"]] = weight / length.view(-1, *[1] * (weight.ndim - 1))
            running = (mean - network.tensors.get(layer.args["bias"], 0)) / length, variance / length**2
            learned = (running[1] + _EPS).sqrt() * length, mean
            self.norms[layer.name] = (
                *(each.to(device) for each in running),
                *(each.to(device).requires_grad_() for each in learned),
            )
            layer.args["bias"] = None
        network.drop_unused()

    def _leaf(self, name: str) -> Tensor:
        tensor = self.network.tensors[name]
        return tensor.movedim(1, -1).flatten(1).contiguous() if name in self.weights else tensor

    def _tensor(self, name: str, on_grid: bool) -> Tensor:
        rows = self.leaves[name]
        if name not in self.weights:
            return rows
        if name in self.masks:
            rows = rows * self.masks[name]
        if on_grid and name in self.grids:
            rows = self.grids[name].simulate(rows)
        return rows.view(self.network.tensors[name].movedim(1, -1).shape).movedim(-1, 1)

    def _after_node(self, node: Node, value: Any) -> Any:
        if node.name in self.norms:
            mean, variance, gain, offset = self.norms[node.name]
            value = F.batch_norm(value, mean, variance, gain, offset, training=True, momentum=0.05, eps=_EPS)
            count_work(elements=3 * value.numel(), calls=4)
        if self.on_grid and self.cycle.int8_activations and node.name in self.layer_inputs:
            value = fake_int8(value)
        return value
