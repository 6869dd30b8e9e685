"""The demo's data and teachers: 1,797 handwritten digits of 8 by 8 pixels, which come with scikit-learn."""

from collections.abc import Sequence

import torch
from sklearn.datasets import load_digits
from torch import nn

from shrinkship.compression.compress import compress
from shrinkship.compression.graph.run import seeded
from shrinkship.compression.tasks.classification import Classification
from shrinkship.family import Family
from shrinkship_bridge.runtimes.inputs import Array
from shrinkship_registry.tiers import Tier

VAL_ROWS = 500


class Digits:
    """The first teacher knows clean scans. Its successor also knows faded ones, which the shipped students misread."""

    def __init__(self) -> None:
        torch.set_num_threads(1)  # networks this small only wait for a second thread
        data = load_digits()
        order = torch.randperm(len(data.target), generator=torch.Generator().manual_seed(0))
        self.images = torch.tensor(data.images / 16, dtype=torch.float32)[order, None]
        self.labels = torch.tensor(data.target)[order]
        with seeded(0):
            self.teacher = nn.Sequential(
                *_block(1, 32), *_block(32, 64), nn.MaxPool2d(2), *_block(64, 64),
                nn.Flatten(), nn.Linear(64 * 16, 10),
            )  # fmt: skip

    def family(self, tiers: Sequence[Tier], previous: Family | None) -> Family:
        """Train the teacher and compress it. With `previous`, half the scans are faded and the family is an update."""
        images = self.images.clone()
        if previous:
            images[::2] = 0.3 + 0.5 * images[::2]
        train = images[VAL_ROWS:], self.labels[VAL_ROWS:]
        self._train(*train)
        return compress(
            self.teacher,
            train=train,
            val=(images[:VAL_ROWS], self.labels[:VAL_ROWS]),
            task=Classification(labels=list("0123456789")),
            tiers=tiers,
            max_minutes=0.8,
            previous=previous,
        )

    def calls(self, count: int) -> list[Array]:
        """The inputs of `count` calls, of one scan each."""
        return list(self.images[:count, None].numpy())

    def _train(self, images: torch.Tensor, labels: torch.Tensor, steps: int = 300) -> None:
        optimizer = torch.optim.AdamW(self.teacher.train().parameters())
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 3e-3, total_steps=steps)
        with seeded(0), torch.enable_grad():
            for rows in torch.randint(len(labels), (steps, 48)):
                nn.functional.cross_entropy(self.teacher(images[rows]), labels[rows]).backward()
                optimizer.step()
                optimizer.zero_grad()
                schedule.step()


def _block(inputs: int, outputs: int) -> list[nn.Module]:
    return [nn.Conv2d(inputs, outputs, 3, padding=1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU()]
