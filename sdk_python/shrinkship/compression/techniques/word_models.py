"""Cuts for word models that need almost no training: a low-rank head for the rare words, and a shorter window."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from shrinkship.compression.graph.network import Network
from shrinkship.compression.graph.node import Ref

ROWS = 2048  # from which the covariance of the head's inputs is estimated
FEWEST_WORDS = 1000  # a smaller head costs too little to be worth factoring
COMMON_SHARE, RARE_RANK = 1 / 4, 1 / 8  # of the words, and of the head's width
RARE_AT_MOST = 0.2  # of the predicted probability: with more, the later words are not the rare ones
WINDOWS = (3 / 4, 5 / 8, 1 / 2, 3 / 8, 1 / 4)  # as shares of the teacher's window


def trimmed(
    teacher: Network,
    with_window: Callable[[int], Network | None],
    inputs: Sequence[Tensor],
    good_enough: Callable[[Network], bool],
) -> tuple[str, Network] | None:
    """The name and network of the deepest cut that is still `good_enough` before any training."""
    best, length = None, inputs[0].shape[-1]
    if (factored := factor_rare_words(teacher, inputs)) and good_enough(factored):
        best = "low-rank rare words", factored
    is_factored = best is not None
    for window in sorted({math.ceil(share * length) for share in WINDOWS} - {length}, reverse=True):
        network = with_window(window)
        network = factor_rare_words(network, inputs) if network and is_factored else network
        if network is None or not good_enough(network):
            break
        best = f"the last {window} tokens{' and low-rank rare words' if is_factored else ''}", network
    return best


@torch.no_grad()
def factor_rare_words(network: Network, inputs: Sequence[Tensor]) -> Network | None:
    """Score the later words through a bottleneck. None unless the vocabulary has its common words first."""
    student = network.copy()
    head = student.producer(Ref(student.outputs[0]))
    if head is None or head.kind != "linear" or head not in student.layers:
        return None
    weight = student.tensors[head.args["weight"]]
    bias = student.tensors.get(head.args["bias"], torch.zeros(len(weight)))
    common, rank = int(COMMON_SHARE * len(weight)) // 16 * 16, int(RARE_RANK * weight.shape[1]) // 8 * 8
    if len(weight) < FEWEST_WORDS or not rank:
        return None
    body = network.copy()
    body.outputs = [head.args["input"]]
    body.drop_unused()
    states = body(*inputs)
    if (states[:128] @ weight.T + bias).softmax(1)[:, common:].sum(1).mean() > RARE_AT_MOST:
        return None
    # Factor by how the rare words' scores vary on real inputs. An SVD of the weights alone would keep other directions.
    rare, mean = weight[common:], states.mean(0)
    variances, axes = torch.linalg.eigh(states.T.cov())
    outer = torch.linalg.svd(rare @ (axes * variances.clamp(min=0).sqrt()), full_matrices=False)[0][:, :rank]
    inner = outer.T @ rare

    def linear(source: Ref, matrix: Tensor, offset: Tensor | None) -> Ref:
        added = None if offset is None else student.add_tensor("bias", offset.clone())
        kept = student.add_tensor("words", matrix.clone())
        return student.insert(head, "linear.default", input=source, weight=kept, bias=added)

    first = linear(head.args["input"], weight[:common], bias[:common])
    rest = linear(linear(head.args["input"], inner, None), outer, bias[common:] + (rare - outer @ inner) @ mean)
    student.redirect(head.name, student.insert(head, "cat.default", tensors=[first, rest], dim=1))
    student.drop_unused()
    return student
