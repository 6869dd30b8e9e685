"""Small teachers on scikit-learn's digits, for tests of the whole search."""

import numpy as np
import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.nn import functional as F

import shrinkship as ss
from shrinkship_bridge import runtimes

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
    """With an effort, so that a slow machine trains as much as a fast one. About 6 of it goes to start-up."""
    defaults = {"train": TRAIN, "val": VAL, "tiers": [ss.Tier("all", max_drop=0.1)], "effort": 9.5}
    return ss.compress(model, **defaults | options)


def outputs_of(variant, rows):
    engine = runtimes.load(variant.runtime, variant.path)
    return torch.tensor(np.concatenate([engine([row[None].numpy()])[0] for row in rows]))
