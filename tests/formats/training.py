"""The teacher and data of the saved family."""

import torch
from torch import nn

import shrinkship as ss
from shrinkship_bridge.protocol.contract import Contract, TensorSpec
from shrinkship_bridge.runtimes.sample import sample_inputs

RECIPE = {"tiers": [ss.Tier("all", max_drop=0.2)], "runtimes": ["onnxruntime"], "max_minutes": 0.3, "progress": False}


def untrained_teacher():
    return nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 3)).eval()


def rows_of(teacher):
    """The trial's noise, which no library's version changes, labelled by the teacher."""
    [noise] = sample_inputs(Contract((TensorSpec("x", "float32", (400, 8), low=-4, high=4),), ()), 0)
    inputs = torch.from_numpy(noise)
    return inputs, teacher(inputs).argmax(1)
