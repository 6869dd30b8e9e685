"""Small teachers on scikit-learn's digits, for tests of the whole search."""

import numpy as np
import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.nn import functional as F

import shrinkship as ss
from shrinkship.compression.compress import compress_on_clock
from shrinkship.compression.prepare import Arguments
from shrinkship.compression.training.clock import Clock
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


class BatchClock(Clock):
    """Only training takes time, so that a slow machine trains as much as a fast one."""

    def now(self):
        return self.batches * SECONDS_A_BATCH


def compress(model, clock=None, **options):
    defaults = {"train": TRAIN, "val": VAL, "tiers": [ss.Tier("all", max_drop=0.1)], "max_minutes": 0.1}
    return compress_on_clock(Arguments(model, **ss.compress.__kwdefaults__ | defaults | options), clock or BatchClock())


def outputs_of(variant, rows):
    engine = runtimes.load(variant.runtime, variant.path)
    return torch.tensor(np.concatenate([engine([row[None].numpy()])[0] for row in rows]))
