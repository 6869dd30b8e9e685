"""Small teachers on scikit-learn's digits, for tests of the whole search."""

import itertools
from importlib import import_module
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.nn import functional as F

import shrinkship as ss
from shrinkship.compression.training.batches import DistillationBatches
from shrinkship_bridge import runtimes

SECONDS_A_BATCH = 0.012
DIGITS = load_digits()
ORDER = np.random.default_rng(0).permutation(len(DIGITS.target))
X, Y = torch.tensor(DIGITS.data[ORDER] / 16).float(), torch.tensor(DIGITS.target[ORDER])
TRAIN, VAL, TEST = (X[:1000], Y[:1000]), (X[1000:1400], Y[1000:1400]), (X[1400:], Y[1400:])


def trained(outputs=10, loss=F.cross_entropy, x=TRAIN[0], width=96):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(64, width), nn.BatchNorm1d(width), nn.ReLU(), nn.Linear(width, outputs))
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    for _ in range(80):
        optimizer.zero_grad()
        loss(model(x), TRAIN[1]).backward()
        optimizer.step()
    return model


def compress(model, **options):
    """On a clock that counts batches, so that a slow machine trains as much as a fast one."""
    defaults = {"train": TRAIN, "val": VAL, "tiers": [ss.Tier("all", max_drop=0.1)], "max_minutes": 0.1}
    batches, draw = [], DistillationBatches.draw

    def counted(*arguments):
        batches.append(None)
        return draw(*arguments)

    def now():
        return len(batches) * SECONDS_A_BATCH + next(readings) * 1e-4

    readings = itertools.count()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(DistillationBatches, "draw", counted)
        for name in ("compress", "job", "lessons", "search", "training"):
            clock = SimpleNamespace(monotonic=now, perf_counter=now)
            patch.setattr(import_module(f"shrinkship.compression.{name}"), "time", clock)
        return ss.compress(model, **defaults | options)


def outputs_of(variant, rows):
    engine = runtimes.load(variant.runtime, variant.path)
    return torch.tensor(np.concatenate([engine([row[None].numpy()])[0] for row in rows]))
