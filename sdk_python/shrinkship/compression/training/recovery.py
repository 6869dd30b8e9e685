"""Distillation layer by layer, for a student that was cut from the teacher and has little time to train.

Beside the task's loss, each residual sum is drawn towards the teacher's, which tells far more for each row than the
outputs do. The teacher runs on every batch, so the images may be changed freely.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from shrinkship.compression.graph.network import Network
from shrinkship.compression.graph.node import Node
from shrinkship.compression.graph.run import half_precision, to_device, to_float32
from shrinkship.compression.graph.work import count_work
from shrinkship.compression.training.batches import DistillationBatches
from shrinkship.compression.training.loop import Cycle, Gradients, steps_of, trainable
from shrinkship.compression.training.stream import RowStream

RATE = 0.001  # the peak learning rate, as a share of each tensor's typical weight
LEAST_SIZE = 0.02  # so that a bias that starts at zero can move
BATCH = 16
MATCHING = 1.0  # the size of the gradients towards the teacher's sums, together, against that of the task's loss


def recover(network: Network, batches: DistillationBatches, rows: RowStream, cycle: Cycle) -> Network:
    """A trained copy. `batches` gives the teacher and the loss."""
    device, teacher = batches.teacher.device, batches.teacher
    tables = {layer.args["weight"] for layer in network.layers if layer.kind == "embedding"}
    tensors = {name: to_device(tensor, device) for name, tensor in network.tensors.items()}
    # A table stays as it is: training would move only the few rows that it sees, away from all the others.
    names = [name for name in trainable(network) if name not in tables] or trainable(network)
    leaves = {name: tensors[name].clone().requires_grad_() for name in names}
    groups = [
        {"params": [leaf], "lr": cycle.rate * max(float(leaf.detach().square().mean().sqrt()), LEAST_SIZE)}
        for leaf in leaves.values()
    ]
    optimizer = torch.optim.Adam(groups, betas=(0.9, 0.99), fused=True)
    peaks, gradients = [group["lr"] for group in optimizer.param_groups], Gradients([optimizer])
    matched, targets = _matched(network, teacher.network, batches.sample(2)), dict[str, Tensor]()

    def record(node: Node, value: Any) -> Any:
        if node.name in matched:
            targets[node.name] = value
        return value

    def match(node: Node, value: Any) -> Any:
        if node.name in matched and value.requires_grad:
            target, dim = targets.pop(node.name), matched[node.name]
            # Relative to each position's size, or the few with huge activations would get all the attention.
            error = (value.detach() - target) / target.norm(dim=dim, keepdim=True).clamp(min=1e-6)
            value.register_hook(lambda gradient: _with_matching(gradient, error, dim, MATCHING / len(matched) ** 0.5))
        return value

    for _, share in steps_of(cycle, batches, BATCH):
        batch = rows.batch(BATCH)
        inputs, labels = [to_device(each, device) for each in batch.inputs], batch.labels
        with half_precision(device, not teacher.exact):
            answer = batches.lesson(to_float32(teacher.network(*inputs, tensors=teacher.tensors, hook=record)))
        with torch.enable_grad():
            with half_precision(device, not teacher.exact):
                outputs = network(*inputs, tensors=tensors | leaves, hook=match)
            loss = batches.loss(to_float32(outputs), answer, None if labels is None else labels.to(device))
            if not gradients.backward(loss):
                continue
        for group, peak in zip(optimizer.param_groups, peaks, strict=True):
            group["lr"] = peak * share
        optimizer.step()
    gradients.finish()
    result = network.copy()
    result.tensors |= {name: leaf.detach().cpu().contiguous() for name, leaf in leaves.items()}
    return result


def _matched(student: Network, teacher: Network, inputs: Sequence[Tensor]) -> dict[str, int]:
    """The sums of two computed values that both networks have in one shape, each with its dimension of channels."""
    ours, theirs = student.shapes(inputs), teacher.shapes(inputs)
    sums = [node for node in student.nodes if node.op == "add.Tensor" and ours.get(node.name) == theirs.get(node.name)]
    convolutional = any(layer.kind == "conv2d" for layer in student.layers) and not student.has_attention
    return {
        node.name: 1 if convolutional else -1
        for node in sums
        if len(node.refs) == 2 and len(ours[node.name]) > 1 and all(ours[ref] == ours[node.name] for ref in node.refs)
    }


def _with_matching(gradient: Tensor, error: Tensor, dim: int, share: float) -> Tensor:
    """Add the gradient of the squared `error`, at `share` of the size of `gradient`.

    Positions that have no gradient, such as padding, get none, so the student spends nothing on matching them.
    """
    count_work(elements=6 * gradient.numel(), calls=8)
    error = error * (gradient != 0).any(dim, keepdim=True)
    size, error_size = (torch.linalg.vector_norm(each, dtype=torch.float32) for each in (gradient, error))
    factor: Tensor = share * size / error_size.clamp(min=1e-12)
    return gradient + error * factor.to(gradient.dtype)
