"""Training that keeps the patch small: start from the shipped weights, and let only a few of them change.

At first every weight may change. Gradually, the changes that matter least to the loss are reset, until only the allowed
share is left. Those are then rounded to whole steps, the quantized weights first, so that the biases can adapt.
"""

import dataclasses
from typing import Any

import torch
from torch import Tensor

from shrinkship.compression.graph.network import Network
from shrinkship.compression.graph.run import to_device
from shrinkship.compression.graph.weight_grid import codes_of
from shrinkship.compression.graph.work import count_work
from shrinkship.compression.training.batches import DistillationBatches
from shrinkship.compression.training.loop import Cycle, Gradients, batch_loss, batch_size, steps_of, trainable

RATE = 0.05  # the peak learning rate, in the units of `_Deltas`
SPARSE_BY, ROUNDED_BY = 0.5, 0.85  # the shares of the time by which each of the two phases ends
SPARSIFY_EVERY = 5  # batches


def train_sparse_update(shipped: Network, batches: DistillationBatches, share: float, seconds: float) -> Network:
    """A copy, trained towards the new teacher, in which at most `share` of the weights differ, each by whole steps."""
    deltas, batch = _Deltas(shipped, batches.teacher.device), batch_size(shipped, batches)
    optimizer, allowed = (
        torch.optim.Adam([deltas.values], betas=(0.9, 0.995), eps=1e-12, fused=True),
        share * len(deltas.values),
    )
    gradients = Gradients([optimizer])
    with torch.enable_grad():
        for count, (done, rate) in enumerate(steps_of(Cycle(seconds), batches, batch)):
            # The fewer weights that may still change, the larger each change must be.
            optimizer.param_groups[0]["lr"] = RATE * rate * min(share / deltas.active_share, 1) ** 0.5
            if not gradients.backward(batch_loss(batches, batch, int(allowed), deltas)):
                continue
            optimizer.step()
            if count % SPARSIFY_EVERY == 0:
                deltas.sparsify(done, share, optimizer.state[deltas.values]["exp_avg_sq"])
            deltas.restore_fixed()
            count_work(elements=16 * len(deltas.values), calls=3 * len(deltas.names))
    gradients.finish()
    if optimizer.state:
        deltas.sparsify(1, share, optimizer.state[deltas.values]["exp_avg_sq"])
    return deltas.result()


class _Deltas:
    """The change to every trainable number, as one vector.

    Each is in its own unit, about a third of its layer's typical weight, so that one learning rate suits them all.
    A change that is not `active` has been reset or rounded, and stays at its `fixed` value.
    """

    def __init__(self, shipped: Network, device: torch.device) -> None:
        self.shipped, self.names = shipped, trainable(shipped)
        self.tensors = {name: to_device(tensor, device) for name, tensor in shipped.tensors.items()}
        self.base = torch.cat([shipped.tensors[name].flatten() for name in self.names]).to(device)
        units, steps = zip(*map(self._unit_and_step, self.names), strict=True)
        self.units = torch.cat(units).to(device)
        self.steps = torch.cat(steps).to(device) / self.units
        quantized = [torch.full([shipped.tensors[name].numel()], name in shipped.scales) for name in self.names]
        self.quantized = torch.cat(quantized).to(device)
        self.values = torch.zeros_like(self.base, requires_grad=True)
        self.active, self.fixed, self.active_share = torch.ones_like(self.quantized), torch.zeros_like(self.base), 1.0

    def __call__(self, *inputs: Tensor) -> Any:
        return self.shipped(*inputs, tensors=self.tensors | self._tensors(self.values))

    @torch.no_grad()
    def sparsify(self, done: float, share: float, curvature: Tensor) -> None:
        """Reset the least useful changes and, once few enough are left, fix those that are nearest to a whole step."""
        if self.active_share > share:
            self.active_share = share ** min(done / SPARSE_BY, 1)
            saliency = self.values.square() * curvature * self.active
            # A change much under one step will be rounded away, however much it helps now.
            saliency *= (self.values / self.steps).abs().clamp(max=1).square()
            self.active &= saliency > _quantile(saliency, 1 - self.active_share)
        if done > SPARSE_BY:
            rounded = self._rounded()
            tolerance = 0.5 * self.steps * (done - SPARSE_BY) / (ROUNDED_BY - SPARSE_BY)
            settled = self.active & self.quantized & ((self.values - rounded).abs() <= tolerance)
            self.fixed, self.active = torch.where(settled, rounded, self.fixed), self.active & ~settled

    @torch.no_grad()
    def restore_fixed(self) -> None:
        self.values.copy_(torch.where(self.active, self.values, self.fixed))

    @torch.no_grad()
    def result(self) -> Network:
        self.restore_fixed()
        tensors = {name: tensor.cpu().clone() for name, tensor in self._tensors(self._rounded()).items()}
        for name, scale in self.shipped.scales.items():
            limit = (7 if self.shipped.quantization.precision == "int4" else 127) * scale[:, None]
            tensors[name] = tensors[name].flatten(1).clamp(-limit, limit).view_as(tensors[name])
        return dataclasses.replace(self.shipped, tensors=self.shipped.tensors | tensors)

    def _rounded(self) -> Tensor:
        return (self.values / self.steps).round() * self.steps

    def _unit_and_step(self, name: str) -> tuple[Tensor, Tensor]:
        """A step is a third of a unit, or as near as whole codes allow. For a bias it is a power of two."""
        tensor = self.shipped.tensors[name]
        if name in self.shipped.scales:
            code = self.shipped.scales[name].repeat_interleave(tensor[0].numel())
            unit = max(0.3 * float(codes_of(self.shipped, name).float().square().mean().sqrt()), 1)
            return unit * code, max(round(unit / 3), 1) * code
        rms = tensor.square().mean().sqrt().clamp(min=1e-2)
        step = torch.full([tensor.numel()], 2.0) ** (rms / 32).log2().round()
        return 3 * step, step

    def _tensors(self, values: Tensor) -> dict[str, Tensor]:
        like = [self.shipped.tensors[name] for name in self.names]
        flat = (self.base + values * self.units).split([each.numel() for each in like])
        return {name: each.view_as(shaped) for name, each, shaped in zip(self.names, flat, like, strict=True)}


def _quantile(values: Tensor, share: float) -> Tensor:
    sample = values[:: len(values) // 100_000 + 1]
    return sample.kthvalue(max(int(len(sample) * share), 1)).values
