"""`Student`, the model that passes between steps, and the capture of any model as a network."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from shrinkship.compression.capture import capture, split_off_softmax
from shrinkship.compression.data import Rows
from shrinkship.compression.errors import ExportError
from shrinkship.compression.graph.dynamic_shapes import Dynamic
from shrinkship.compression.graph.network import Network
from shrinkship.compression.graph.run import Forward, to_float32
from shrinkship.compression.graph.work import estimated
from shrinkship.compression.tasks.base import Task
from shrinkship_bridge.errors import InputError

CAPTURE_S = 1


class Student(nn.Module):
    """The module that `distill`, `prune` and `quantize` return. Call it like the teacher, or hand it to the next step.

    It simulates quantized weights, but not quantized activations: only the exported file shows those. Its
    `state_dict` has its weights and their quantization steps, and loads into a student of the same structure.

    Args:
        network: The graph and its weights, which are copied.
        sample: Rows of real data, on which `export` calibrates.
        dynamic: The sizes of each input that may vary.
    """

    def __init__(self, network: Network, sample: Rows, dynamic: Dynamic | None = None) -> None:
        super().__init__()
        self._graph, self.sample = dataclasses.replace(network, tensors={}, scales={}), sample
        self.tensors, self.scales = _owned(network.tensors), _owned(network.scales)
        self.dynamic = dynamic or [{} for _ in sample.inputs]

    @property
    def network(self) -> Network:
        """The graph with the present weights, in float32 on the CPU."""
        tensors, scales = (
            {name: to_float32(value.detach().cpu()) for name, value in each.items()}
            for each in (self.tensors, self.scales)
        )
        return dataclasses.replace(self._graph, tensors=tensors, scales=scales)

    @property
    def weight_count(self) -> int:
        """The number of weights, with a tied table counted once."""
        return self.network.parameters

    def forward(self, *inputs: Tensor, **named: Tensor) -> Any:
        """Run the student on `inputs` by position, or `named` as in the data. Raises InputError if they do not fit."""
        keywords = self.sample.keywords or ()
        rest = keywords[len(inputs) :]
        if set(named) != set(rest) or len(inputs) + len(rest) != len(self.sample.inputs):
            takes = ", ".join(keywords) or f"{len(self.sample.inputs)} input(s), by position"
            raise InputError(
                f"the student takes {takes}, and got {len(inputs)} by position and {sorted(named)} by name"
            )
        return Forward(self.network, torch.device("cpu"))([*inputs, *(named[key] for key in rest)])


def _owned(tensors: Mapping[str, Tensor]) -> nn.ParameterDict:
    """Copies, since networks share tensors and `load_state_dict` writes in place."""
    return nn.ParameterDict({str(name): nn.Parameter(each.clone(), False) for name, each in tensors.items()})


def network_of(
    model: nn.Module, rows: Rows, task: Task, dynamic: Dynamic | None = None, role: str = "teacher"
) -> Network:
    if isinstance(model, Student):
        if any(set(asked) - {0, *free} for asked, free in zip(dynamic or (), model.dynamic, strict=False)):
            raise InputError(f"the {role}'s shapes are fixed by now: give dynamic_shapes to the first step")
        return model.network
    with estimated(CAPTURE_S):
        network = capture(model, rows.inputs, rows.keywords, dynamic, task.reads_sequence, role)
    if task.wants_logits:
        split_off_softmax(network)
    return network


def with_window(model: nn.Module, rows: Rows, task: Task, dynamic: Dynamic, window: int) -> Network | None:
    """A word model that reads only its last tokens. None for any other, and for one that needs them all."""
    sequences = all(each.ndim == 2 and each.shape == rows.inputs[0].shape for each in rows.inputs)
    if not task.reads_sequence or isinstance(model, Student) or not sequences or any(map(any, dynamic)):
        return None
    try:
        with estimated(CAPTURE_S):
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
    student.final_softmax = teacher.final_softmax
    return student
