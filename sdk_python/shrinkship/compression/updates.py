"""Training that keeps the patch small: start from the shipped codes, and let only a few of them move."""

import dataclasses
from typing import Any

import torch
from torch import Tensor

from shrinkship.compression.grid import codes_of
from shrinkship.compression.hardware import placed
from shrinkship.compression.lessons import Lessons
from shrinkship.compression.network import Network
from shrinkship.compression.training import Cycle, batch_loss, batch_size, steps_of, trainable

RATE = 0.1  # of a move, in a step, for a number with a typical gradient
DECAY = 0.002


def nudge(shipped: Network, lessons: Lessons, share: float, seconds: float) -> Network:
    """A copy in which at most `share` of the numbers have moved, each by whole steps, towards the new teacher."""
    moves, batch = _Moves(shipped, share, lessons.teacher.device), batch_size(shipped, lessons)
    with torch.enable_grad():
        for done, rate in steps_of(Cycle(seconds=seconds), lessons, batch):
            moves.learn(batch_loss(lessons, batch, moves), rate * RATE, done)
    return moves.result()


class _Moves:
    def __init__(self, shipped: Network, share: float, device: torch.device) -> None:
        self.shipped, self.share = shipped, share
        self.tensors = {name: placed(tensor, device) for name, tensor in shipped.tensors.items()}
        self.names = trainable(shipped)
        self.sizes = [shipped.tensors[name].numel() for name in self.names]
        self.steps = torch.cat([self._step(name).flatten() for name in self.names]).to(device)
        self.base = torch.cat([shipped.tensors[name].flatten() for name in self.names]).to(device)
        self.wish, self.mean, self.square = (torch.zeros_like(self.base) for _ in range(3))
        self.moved = torch.zeros_like(self.base, requires_grad=True)
        self.count = 0

    def _step(self, name: str) -> Tensor:
        tensor = self.shipped.tensors[name]
        if name in self.shipped.scales:
            codes = max(round(0.35 * float(codes_of(self.shipped, name).float().square().mean().sqrt())), 1)
            return (codes * self.shipped.scales[name][:, None]).expand_as(tensor.flatten(1))
        return torch.full_like(tensor, 2) ** (tensor.square().mean().sqrt().clamp(min=1e-2) / 8).log2().round()

    def _now(self) -> dict[str, Tensor]:
        flat = (self.base + self.moved * self.steps).split(self.sizes)
        return {name: each.view(self.shipped.tensors[name].shape) for name, each in zip(self.names, flat, strict=True)}

    def __call__(self, *inputs: Tensor) -> Any:
        return self.shipped(*inputs, tensors=self.tensors | self._now())

    def learn(self, loss: Tensor, rate: float, done: float) -> None:
        [gradient] = torch.autograd.grad(loss, self.moved)
        self.count += 1
        self.mean.lerp_(gradient, 0.1)
        self.square.lerp_(gradient.square(), max(0.01, 1 / self.count))
        self.wish.mul_(1 - DECAY * rate / RATE).addcdiv_(self.mean, self.square.sqrt() + 1e-12, value=-rate)
        with torch.no_grad():
            sizes = self.wish.abs()
            sample = sizes[:: len(sizes) // 20_000 + 1]
            bar = sample.kthvalue(max(int(len(sample) * (1 - self.share)), 1)).values.clamp(min=0.5)
            self.moved.copy_(torch.where(sizes > bar, (self.wish / bar / 2).round(), 0))

    @torch.no_grad()
    def result(self) -> Network:
        tensors = {name: tensor.cpu().clone() for name, tensor in self._now().items()}
        for name, scale in self.shipped.scales.items():
            limit = (7 if self.shipped.quantization.precision == "int4" else 127) * scale[:, None]
            tensors[name] = tensors[name].flatten(1).clamp(-limit, limit).view_as(tensors[name])
        return dataclasses.replace(self.shipped, tensors=self.shipped.tensors | tensors)
