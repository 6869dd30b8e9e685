"""Each technique on its own. They take a teacher or an earlier step's `Student`, and never change it.

Give `dynamic_shapes` to the first step. Its student remembers them.
"""

import math
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, get_args

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map

from shrinkship.compression.capture import squeezed_like_teacher
from shrinkship.compression.data import Rows, Split
from shrinkship.compression.export import check_other_shape, explain_nonzero_errors, write_model
from shrinkship.compression.export.contract import contract_of, read_dynamic
from shrinkship.compression.graph.dynamic_shapes import Dynamic
from shrinkship.compression.graph.network import Network, as_tuple
from shrinkship.compression.graph.precision import Precision, Quantization
from shrinkship.compression.graph.run import Forward, pick_device, seeded
from shrinkship.compression.outputs.agreement import MAX_OUTPUT_ELEMENTS
from shrinkship.compression.outputs.parts import parts_of
from shrinkship.compression.student import Student, as_student_of, network_of
from shrinkship.compression.tasks.base import Task
from shrinkship.compression.tasks.classification import Classification
from shrinkship.compression.techniques.architectures import STUDENTS, derive
from shrinkship.compression.techniques.curvature import Curvatures
from shrinkship.compression.techniques.fisher import curvatures_on
from shrinkship.compression.techniques.pruning import Importance, prune_share, prune_weights
from shrinkship.compression.techniques.quantization import (
    SecondOrder,
    by_sensitivity,
    grid_for,
    natural_precision,
    quantized,
)
from shrinkship.compression.techniques.rounding import by_sensitivity_of_rows
from shrinkship.compression.training.batches import DistillationBatches
from shrinkship.compression.training.loop import RATE, Cycle
from shrinkship.compression.training.loop import train as train_cycle
from shrinkship.compression.training.stream import RowStream
from shrinkship_bridge.disk import atomic_write
from shrinkship_bridge.errors import InputError, refuse_secrets
from shrinkship_bridge.protocol.runtimes import runtime_of

CALIBRATION_ROWS, CURVATURE_ROWS = 256, 512


def distill(
    teacher: nn.Module,
    student: nn.Module | str = "narrower",
    *,
    train: Any = None,
    unlabeled: Any = None,
    task: Task | None = None,
    epochs: float = 5,
    dynamic_shapes: Any = None,
    device: str | torch.device = "cpu",
    seed: int = 0,
) -> Student:
    """Train a student to give the teacher's outputs. The models that are given stay unchanged.

    Args:
        teacher: A module, or an earlier step's `Student`.
        student: A module with the teacher's output shapes, or the kind to derive from the teacher: "narrower",
            "shallower", "strided", "depthwise", "low-rank" or "lower-resolution".
        train: A DataLoader, a Dataset or `(inputs, labels)`.
        unlabeled: Inputs with no labels, beside `train` or in its place.
        task: Sets the loss. The default is `Classification()`; give the same one to each step.
        epochs: Passes over the data.
        dynamic_shapes: The sizes that may vary, as `torch.export` takes them or as `(least, greatest)`.
        device: Where to train, such as "cuda".
        seed: The seed of all random choices. The caller's random state is left as it was.

    Raises:
        InputError: If an argument or the data does not fit.
        ExportError: If a model cannot be captured as a graph.
    """
    _check_epochs(epochs)
    with seeded(seed):
        given = _Inputs(teacher, "teacher", train, unlabeled, task, dynamic_shapes)
        network, rows = given.network, given.rows
        if not isinstance(student, str):
            start: Network | None = as_student_of(network, given.capture(student, "student"), rows[:2].inputs)
        elif student == "narrower":
            start = prune_share(network, rows.inputs, 0.5)
        elif student in STUDENTS:
            start = derive(network, rows.inputs, student)
        else:
            raise InputError(f"student is a module, or one of {', '.join(['narrower', *STUDENTS])}")
        if start is None:
            raise InputError(f"the teacher has no layers from which to make a {student} student")
        if epochs:
            rate = RATE / 4 if isinstance(student, str) else RATE  # the full rate would undo a derived student's refit
            start = train_cycle(start, given.batches(None, device), Cycle(epochs=epochs, rate=rate))
        return given.student(start)


def prune(
    model: nn.Module,
    *,
    train: Any,
    amount: float = 0.2,
    rounds: int = 1,
    by: Importance = "l1",
    sparsity: float | None = None,
    threshold: float | None = None,
    teacher: nn.Module | None = None,
    task: Task | None = None,
    epochs: float = 1,
    dynamic_shapes: Any = None,
    device: str | torch.device = "cpu",
    seed: int = 0,
) -> Student:
    """Remove channels, neurons and heads, or zero single weights. The model that is given stays unchanged.

    Args:
        model: A module, or an earlier step's `Student`.
        train: A DataLoader, a Dataset or `(inputs, labels)`.
        amount: The share of each layer's channels, neurons or heads to remove in each round.
        rounds: How many times to prune and then distil.
        by: "l1" ranks by the size of the weights, and "bn" ranks channels by the spread of their outputs.
        sparsity: In place of `amount`, the share of single weights to zero. That shrinks only the download.
        threshold: In place of `sparsity`, the size under which weights are zeroed.
        teacher: The model to distil from. By default it is `model`.
        task: Sets the loss. The default is `Classification()`; give the same one to each step.
        epochs: Passes over the data after each round.
        dynamic_shapes: The sizes that may vary, as `torch.export` takes them or as `(least, greatest)`.
        device: Where to train, such as "cuda".
        seed: The seed of all random choices. The caller's random state is left as it was.

    Raises:
        InputError: If an argument or the data does not fit.
        ExportError: If a model cannot be captured as a graph.
    """
    _check_epochs(epochs)
    if not (0 < amount < 1 and 0 <= (sparsity or 0) < 1 and _is_count(rounds, 1) and by in get_args(Importance)):
        raise InputError('amount and sparsity are shares between 0 and 1, rounds is 1 or more, and by is "l1" or "bn"')
    if threshold is not None and (sparsity is not None or not 0 <= threshold < math.inf):
        raise InputError("threshold is a size of weight, zero or more, to give in place of sparsity")
    sparse = sparsity is not None or threshold is not None
    with seeded(seed):
        given = _Inputs(model, "model", train, None, task, dynamic_shapes)
        network, batches = given.network, given.batches(teacher, device) if epochs else None
        for done in range(1, rounds + 1):
            if sparse:
                network = prune_weights(network, *(each and each * done / rounds for each in (sparsity, threshold)))
            else:
                network = prune_share(network, given.rows.inputs, amount, by)
            if batches:
                network = train_cycle(network, batches, Cycle(epochs=epochs, rate=RATE / 2, sparse=sparse))
        return given.student(network)


def quantize(
    model: nn.Module,
    *,
    train: Any,
    precision: Precision | None = None,
    bits: float = 8,
    keep_wide: int = 0,
    epochs: float = 0,
    teacher: nn.Module | None = None,
    task: Task | None = None,
    dynamic_shapes: Any = None,
    device: str | torch.device = "cpu",
    seed: int = 0,
) -> Student:
    """Quantize weights and embedding tables. Do this last, since the other steps return float students.

    Args:
        model: A module, or an earlier step's `Student`. It stays unchanged.
        train: A DataLoader, a Dataset or `(inputs, labels)`, to calibrate and train on.
        precision: "int8", "dynamic", "int4", "fp16" or "fp32". By default it is "int8" for convolutions, and "dynamic"
            for tables, attention and recurrence.
        bits: Under 8, weights are rounded to a coarser grid, so that each costs about this many bits to download
            on average. The rows that move the outputs most get the finest steps.
        keep_wide: How many of the most sensitive layers stay float.
        epochs: Passes of quantization-aware training. Its result is kept only if it has the lower loss.
        teacher: The model to distil from. By default it is `model`.
        task: Sets the loss. The default is `Classification()`; give the same one to each step.
        dynamic_shapes: The sizes that may vary, as `torch.export` takes them or as `(least, greatest)`.
        device: Where to train, such as "cuda".
        seed: The seed of all random choices. The caller's random state is left as it was.

    Raises:
        InputError: If an argument or the data does not fit.
        ExportError: If a model cannot be captured as a graph.
    """
    _check_epochs(epochs)
    if precision not in (None, *get_args(Precision)) or not 1 <= bits <= 8 or not _is_count(keep_wide, 0):
        choices = ", ".join(get_args(Precision))
        raise InputError(f"precision is one of {choices}, bits runs from 1 to 8, and keep_wide counts layers")
    with seeded(seed):
        given = _Inputs(model, "model", train, None, task, dynamic_shapes)
        network, rows = given.network, given.rows
        wide = by_sensitivity(network, rows[:16].inputs)[:keep_wide] if keep_wide else ()
        how = Quantization(precision or natural_precision(network), frozenset(wide))
        grid, sample = grid_for(how, bits), rows[:64].inputs
        if how.integer and (bits < 8 or how.precision == "int4"):
            rounded = SecondOrder(network, how.precision, sample, given.curvatures).quantized(how, bits)
        else:
            rounded = quantized(network, how, grid, sample)
        if not epochs or not how.integer:
            return given.student(rounded)
        grid = by_sensitivity_of_rows(network, given.curvatures(network), grid) if bits < 8 else grid
        batches = given.batches(teacher, device)
        cycle = Cycle(epochs=epochs, rate=RATE / 8, grid=grid, int8_activations=True, sparse=True)
        trained = quantized(train_cycle(network, batches, cycle), how, grid, sample, trained=True)
        return given.student(_with_least_loss([trained, rounded], batches))


def export(model: nn.Module, path: str | Path, *, example_inputs: Any = None, dynamic_shapes: Any = None) -> Path:
    """Write a model file, and check its outputs against the model's on the real runtime.

    Args:
        model: A module, or an earlier step's `Student`.
        path: Ends in `.pte` for ExecuTorch or `.onnx` for ONNX Runtime. A file there is replaced only by a good one.
        example_inputs: The inputs of one call. A `Student` needs none, and its file then takes one row.
        dynamic_shapes: The sizes that may vary, as `torch.export` takes them or as `(least, greatest)`.

    Returns:
        The path of the file.

    Raises:
        InputError: If an argument does not fit.
        ExportError: If the model cannot be exported, or the file disagrees with it.
    """
    refuse_secrets(path=path)
    path = Path(path).expanduser()
    runtime_of(path)
    given = None if example_inputs is None else Split(example_inputs, "example_inputs", labelled=False).first
    rows = model.sample if isinstance(model, Student) else given
    if rows is None:
        raise InputError("export needs example_inputs for a model that came from no earlier step")
    call = given or rows[:1]
    dynamic = _dynamic(model, dynamic_shapes, call)
    network = network_of(model, rows, Task(), dynamic, role="model")
    if len(call) == 1 and not any(0 in sizes for sizes in dynamic):
        network = squeezed_like_teacher(network)
    contract = contract_of(network, call.inputs, rows.keywords, dynamic, Task())
    path.parent.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory() as folder, explain_nonzero_errors(network):
        checked = Path(folder, path.name)
        write_model(network, contract, rows.inputs, checked)
        check_other_shape(network, contract, rows.inputs, checked)
        with atomic_write(path) as stream:
            stream.write(checked.read_bytes())
    return path


class _Inputs:
    """What each step starts from: the data, and the model as a network."""

    def __init__(self, model: nn.Module, role: str, train: Any, unlabeled: Any, task: Task | None, shapes: Any) -> None:
        sources = (("train", train, not isinstance(train, Tensor | np.ndarray)), ("unlabeled", unlabeled, False))
        self.splits: list[Split] = []
        for name, data, labelled in sources:
            if data is not None:
                self.splits.append(Split(data, name, labelled, like=next(iter(self.splits), None)))
        if not self.splits:
            raise InputError("give train, unlabeled or both")
        self.rows, self.task = self.splits[0].read(CALIBRATION_ROWS), task or Classification()
        self._has_task = task is not None
        self.dynamic = _dynamic(model, shapes, self.rows)
        self.network = self.capture(model, role)

    def capture(self, model: nn.Module, role: str) -> Network:
        return network_of(model, self.rows, self.task, self.dynamic, role)

    def batches(self, teacher: nn.Module | None, device: str | torch.device) -> DistillationBatches:
        network = self.network if teacher is None else network_of(teacher, self.rows, self.task)
        as_student_of(network, self.network, self.rows[:2].inputs)  # refuses a teacher with other outputs
        forward = Forward(network, pick_device(device), logits=True, exact=False)
        outputs = forward(self.rows[: max(MAX_OUTPUT_ELEMENTS // _output_size(network, self.rows), 2)].inputs)
        if (labels := (self.splits[0].in_memory or self.rows).labels) is not None:
            self.task.check(outputs, labels, "train")
        # A step has no metric, so every part of the outputs is matched to the teacher's, unless the loss covers it.
        whole = self.task.scores_first_output
        held = [part for part in parts_of(as_tuple(outputs)) if part.output or not (whole or part.dim is None)]
        batches = DistillationBatches(network, forward.device, self.task, self.splits, held)
        batches.prepare(timed=False)
        return batches

    def curvatures(self, network: Network) -> Curvatures:
        """With no task given, the outputs are taken for class scores only if the labels are class numbers."""
        labels = self.rows.labels
        has_classes = self._has_task or (labels is not None and labels.ndim == 1 and not labels.is_floating_point())
        logits = self.task.wants_logits and has_classes
        return curvatures_on(network, lambda: RowStream(self.splits), CURVATURE_ROWS, logits)

    def student(self, network: Network) -> Student:
        return Student(network, self.rows, self.dynamic)


def _with_least_loss(networks: Sequence[Network], batches: DistillationBatches) -> Network:
    inputs, answer, labels = batches.draw(CURVATURE_ROWS, weights=0)

    def loss(network: Network) -> float:
        outputs = Forward(network, batches.teacher.device, logits=True)(inputs)
        with torch.enable_grad():  # the loss refuses outputs that have no gradient
            outputs = tree_map(lambda each: each.requires_grad_(each.is_floating_point()), outputs)
            return float(batches.loss(outputs, answer, labels).detach())

    return min(networks, key=loss)


def _output_size(network: Network, rows: Rows) -> int:
    shapes = network.shapes(rows[:2].inputs)
    return max(sum(math.prod(shapes[name][1:]) for name in network.outputs), 1)


def _check_epochs(epochs: float) -> None:
    if not 0 <= epochs < math.inf:
        raise InputError(f"epochs is a number of passes over the data, zero or more, not {epochs}")


def _is_count(value: object, least: int) -> bool:
    return isinstance(value, int | np.integer) and bool(value >= least)


def _dynamic(model: nn.Module, declared: Any, rows: Rows) -> Dynamic:
    if declared is None and isinstance(model, Student):
        return model.dynamic
    return read_dynamic(declared, rows.inputs, rows.keywords)
