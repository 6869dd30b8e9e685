"""Training that keeps the patch small: start from the shipped numbers, and let only a few of them move.

At first every number moves freely. Step by step, the moves that matter least to the loss are taken back, until only
the allowed share is left. Those are then rounded to whole steps, the weights first, so that the biases can adapt.
"""

import dataclasses
from typing import Any

import torch
from torch import Tensor

from shrinkship.compression.graph.network import Network
from shrinkship.compression.graph.run import to_device
from shrinkship.compression.graph.weight_grid import codes_of
from shrinkship.compression.training.batches import DistillationBatches
from shrinkship.compression.training.loop import Cycle, Gradients, batch_loss, batch_size, steps_of, trainable

RATE = 0.05  # in paces, for each batch
THINNED_BY, ROUNDED_BY = 0.5, 0.85  # as shares of the time
REVIEW_EVERY = 5  # batches


def train_sparse_update(shipped: Network, lessons: DistillationBatches, share: float, seconds: float) -> Network:
    """A copy in which at most `share` of the numbers have moved, each by whole steps, towards the new teacher."""
    moves, batch = _Moves(shipped, lessons.teacher.device), batch_size(shipped, lessons)
    optimizer, allowed = (
        torch.optim.Adam([moves.moved], betas=(0.9, 0.995), eps=1e-12, fused=True),
        share * len(moves.moved),
    )
    gradients = Gradients([optimizer])
    with torch.enable_grad():
        for count, (done, rate) in enumerate(steps_of(Cycle(seconds), lessons, batch)):
            # The fewer that still move, the further each must go.
            optimizer.param_groups[0]["lr"] = RATE * rate * min(share / moves.kept, 1) ** 0.5
            if not gradients.take(batch_loss(lessons, batch, int(allowed), moves)):
                continue
            optimizer.step()
            if count % REVIEW_EVERY == 0:
                moves.review(done, share, optimizer.state[moves.moved]["exp_avg_sq"])
            moves.hold()
    gradients.finish()
    if optimizer.state:
        moves.review(1, share, optimizer.state[moves.moved]["exp_avg_sq"])
    return moves.result()


class _Moves:
    """All the trainable numbers as one vector of moves, in paces: about a third of a layer's spread for its weights."""

    def __init__(self, shipped: Network, device: torch.device) -> None:
        self.shipped, self.names = shipped, trainable(shipped)
        self.tensors = {name: to_device(tensor, device) for name, tensor in shipped.tensors.items()}
        self.base = torch.cat([shipped.tensors[name].flatten() for name in self.names]).to(device)
        paces, steps = zip(*map(self._pace_and_step, self.names), strict=True)
        self.paces = torch.cat(paces).to(device)
        self.grain = torch.cat(steps).to(device) / self.paces
        coded = [torch.full([shipped.tensors[name].numel()], name in shipped.scales) for name in self.names]
        self.coded = torch.cat(coded).to(device)
        self.moved = torch.zeros_like(self.base, requires_grad=True)
        self.free, self.held, self.kept = torch.ones_like(self.coded), torch.zeros_like(self.base), 1.0

    def __call__(self, *inputs: Tensor) -> Any:
        return self.shipped(*inputs, tensors=self.tensors | self._tensors(self.moved))

    @torch.no_grad()
    def review(self, done: float, share: float, curvature: Tensor) -> None:
        """Take back the least useful moves or, once few enough are left, fix those nearest to a whole step."""
        if self.kept > share:
            self.kept = share ** min(done / THINNED_BY, 1)
            gain = self.moved.square() * curvature * self.free
            # A move much under one step will be rounded away, however much it helps now.
            gain *= (self.moved / self.grain).abs().clamp(max=1).square()
            self.free &= gain > _quantile(gain, 1 - self.kept)
        if done > THINNED_BY:
            whole = self._whole()
            reach = 0.5 * self.grain * (done - THINNED_BY) / (ROUNDED_BY - THINNED_BY)
            settled = self.free & self.coded & ((self.moved - whole).abs() <= reach)
            self.held, self.free = torch.where(settled, whole, self.held), self.free & ~settled

    @torch.no_grad()
    def hold(self) -> None:
        self.moved.copy_(torch.where(self.free, self.moved, self.held))

    @torch.no_grad()
    def result(self) -> Network:
        self.hold()
        tensors = {name: tensor.cpu().clone() for name, tensor in self._tensors(self._whole()).items()}
        for name, scale in self.shipped.scales.items():
            limit = (7 if self.shipped.quantization.precision == "int4" else 127) * scale[:, None]
            tensors[name] = tensors[name].flatten(1).clamp(-limit, limit).view_as(tensors[name])
        return dataclasses.replace(self.shipped, tensors=self.shipped.tensors | tensors)

    def _whole(self) -> Tensor:
        return (self.moved / self.grain).round() * self.grain

    def _pace_and_step(self, name: str) -> tuple[Tensor, Tensor]:
        """A step is a third of a pace, or as near as whole codes allow. For a bias it is a power of two."""
        tensor = self.shipped.tensors[name]
        if name in self.shipped.scales:
            code = self.shipped.scales[name].repeat_interleave(tensor[0].numel())
            pace = max(0.3 * float(codes_of(self.shipped, name).float().square().mean().sqrt()), 1)
            return pace * code, max(round(pace / 3), 1) * code
        spread = tensor.square().mean().sqrt().clamp(min=1e-2)
        step = torch.full([tensor.numel()], 2.0) ** (spread / 32).log2().round()
        return 3 * step, step

    def _tensors(self, moved: Tensor) -> dict[str, Tensor]:
        like = [self.shipped.tensors[name] for name in self.names]
        flat = (self.base + moved * self.paces).split([each.numel() for each in like])
        return {name: each.view_as(shaped) for name, each, shaped in zip(self.names, flat, like, strict=True)}


def _quantile(values: Tensor, share: float) -> Tensor:
    sample = values[:: len(values) // 100_000 + 1]
    return sample.kthvalue(max(int(len(sample) * share), 1)).values
