"""A model between stages, and the way in for any model."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from shrinkship.compression.capture import Dynamic, capture, split_off_softmax
from shrinkship.compression.data import Rows
from shrinkship.compression.errors import ExportError
from shrinkship.compression.hardware import Forward
from shrinkship.compression.network import Network
from shrinkship.compression.tasks import Classification, NextWord, Task
from shrinkship_bridge.errors import InputError


class Student(nn.Module):
    """What `distill`, `prune` and `quantize` return. Call it like the teacher, or hand it to the next stage.

    It simulates quantized weights, but not quantized activations: only the exported file shows those.
    """

    def __init__(self, network: Network, sample: Rows, dynamic: Dynamic | None = None) -> None:
        super().__init__()
        self.network, self.sample = network, sample
        self.dynamic = dynamic or [{} for _ in sample.inputs]

    @property
    def weight_count(self) -> int:
        return self.network.parameters

    def forward(self, *inputs: Tensor, **named: Tensor) -> Any:
        by_name = [named[key] for key in self.sample.keywords or () if key in named]
        return Forward(self.network, torch.device("cpu"))([*inputs, *by_name])


def network_of(
    model: nn.Module, rows: Rows, task: Task, dynamic: Dynamic | None = None, role: str = "teacher"
) -> Network:
    if isinstance(model, Student):
        if any(set(asked) - {0, *free} for asked, free in zip(dynamic or (), model.dynamic, strict=False)):
            raise InputError(f"the {role}'s shapes are fixed by now: give dynamic_shapes to the first stage")
        return model.network
    network = capture(model, rows.inputs, rows.keywords, dynamic, isinstance(task, NextWord), role)
    if isinstance(task, Classification):
        split_off_softmax(network)
    return network


def with_window(model: nn.Module, rows: Rows, task: Task, dynamic: Dynamic, window: int) -> Network | None:
    """A word model that reads only its last tokens. None for any other, and for one that needs them all."""
    sequences = all(each.ndim == 2 and each.shape == rows.inputs[0].shape for each in rows.inputs)
    if not isinstance(task, NextWord) or isinstance(model, Student) or not sequences or any(map(any, dynamic)):
        return None
    try:
        network = capture(model, rows.inputs, rows.keywords, dynamic, last_position=True, window=window)
    except (InputError, ExportError):
        return None
    split_off_softmax(network)
    return network


def as_student_of(teacher: Network, student: Network, inputs: Sequence[Tensor]) -> Network:
    """The student with the teacher's kind of output, so that the contract holds for both."""
    ours, theirs = ([each.shapes(inputs)[name][1:] for name in each.outputs] for each in (student, teacher))
    if ours != theirs:
        raise InputError(f"a student gives outputs of shape {ours}, and the teacher {theirs}")
    student = student.copy()
    student.tail = teacher.tail
    return student
