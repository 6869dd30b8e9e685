"""Tiny models with random weights, and a way to run the files made from them."""

import numpy as np
import torch
from torch import nn

from shrinkship.isolated_runtime import load_isolated

CLASSES = 10


def labelled(*shape, tokens=None, rows=48):
    inputs = torch.randint(tokens, (rows, *shape)) if tokens else torch.randn(rows, *shape)
    return inputs, torch.randint(CLASSES, (rows,))


def conv(inputs, outputs, kernel=3, **options):
    layer, norm = nn.Conv2d(inputs, outputs, kernel, padding=kernel // 2, **options), nn.BatchNorm2d(outputs)
    nn.init.kaiming_normal_(layer.weight)
    nn.init.normal_(norm.running_mean, std=0.2)
    nn.init.uniform_(norm.weight, 0.5, 1.5)
    return nn.Sequential(layer, norm, nn.ReLU())


def cnn():
    return nn.Sequential(conv(1, 8), nn.MaxPool2d(2), conv(8, 16), nn.Flatten(), nn.Linear(16 * 16, CLASSES))


def mlp(width=128):
    return nn.Sequential(nn.Linear(64, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU(), nn.Linear(width, CLASSES))


class Lambda(nn.Module):
    """`function(self, *inputs)` as a module that holds `layers`."""

    def __init__(self, function, **layers):
        super().__init__()
        self.function = function
        for name, layer in layers.items():
            setattr(self, name, layer)

    def forward(self, *inputs, **named):
        return self.function(self, *inputs, **named)


def keyboard(words=2000, width=48):
    model = Lambda(
        lambda m, tokens: m.head(m.gru(m.embed(tokens))[0][:, -1]),
        embed=nn.Embedding(words, width),
        gru=nn.GRU(width, width, batch_first=True),
        head=nn.Linear(width, words),
    )
    model.head.weight = model.embed.weight
    return model


def run_file(path, *inputs, batch=1):
    """Each output of the file, for all the rows."""
    calls = [[each.numpy() for each in call] for call in zip(*(each.split(batch) for each in inputs), strict=True)]
    with load_isolated("executorch" if path.suffix == ".pte" else "onnxruntime", path, calls[0]) as file:
        return [torch.from_numpy(np.concatenate(column)) for column in zip(*file.run(calls), strict=True)]


@torch.no_grad()
def error(got, wanted):
    """The size of the difference, as a share of the size of what was wanted."""
    assert got.shape == wanted.shape
    return float((got - wanted).norm() / wanted.norm())
