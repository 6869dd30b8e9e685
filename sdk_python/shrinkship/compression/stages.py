"""Each technique on its own. They take a teacher or an earlier stage's `Student`, and never change it."""

import math
from pathlib import Path
from typing import Any, get_args

import torch
from torch import nn

from shrinkship.compression.data import Rows, Split
from shrinkship.compression.export import check_other_shape, runtime_of, write_model
from shrinkship.compression.hardware import Forward, pick_device, seeded
from shrinkship.compression.lessons import Lessons
from shrinkship.compression.network import Network
from shrinkship.compression.precision import Precision, Quantization
from shrinkship.compression.pruning import Importance, prune_share, prune_weights
from shrinkship.compression.quantization import by_sensitivity, grid_for, natural_precision, quantized
from shrinkship.compression.signature import contract_of, read_dynamic
from shrinkship.compression.student import Student, as_student_of, network_of
from shrinkship.compression.students import STUDENTS, derive
from shrinkship.compression.tasks import Classification, Task
from shrinkship.compression.training import RATE, Cycle
from shrinkship.compression.training import train as train_cycle
from shrinkship_bridge.errors import InputError

CALIBRATION_ROWS = 256


def distill(
    teacher: nn.Module,
    student: nn.Module | str = "narrower",
    *,
    train: Any = None,
    unlabeled: Any = None,
    task: Task | None = None,
    epochs: float = 5,
    device: str | torch.device = "cpu",
    seed: int = 0,
) -> Student:
    """Train `student` to answer as the teacher does. It is a module, or the kind of student to derive."""
    task = task or Classification()
    with seeded(seed):
        network, lessons, rows = _classroom(teacher, train, unlabeled, task, device)
        if not isinstance(student, str):
            start: Network | None = as_student_of(
                network, network_of(student, rows, task, role="student"), rows[:2].inputs
            )
        elif student == "narrower":
            start = prune_share(network, rows.inputs, 0.5)
        elif student in STUDENTS:
            start = derive(network, rows.inputs, student)
        else:
            raise InputError(f"student is a module, or one of {', '.join(['narrower', *STUDENTS])}")
        if start is None:
            raise InputError(f"the teacher has no layers from which to make a {student} student")
        return Student(train_cycle(start, lessons, Cycle(epochs=epochs)), rows)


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
    device: str | torch.device = "cpu",
    seed: int = 0,
) -> Student:
    """Remove `amount` of each layer's channels, neurons or heads in each round, and distil for `epochs` after it.

    With `sparsity` or `threshold`, zero single weights instead. That shrinks the download, but not the file or its time.
    """
    if not (0 < amount < 1 and 0 < (sparsity or 0.5) < 1 and rounds > 0 and by in get_args(Importance)):
        raise InputError('amount and sparsity are shares between 0 and 1, rounds is 1 or more, and by is "l1" or "bn"')
    task, sparse = task or Classification(), sparsity is not None or threshold is not None
    with seeded(seed):
        network, lessons, rows = _classroom(teacher or model, train, None, task, device)
        network = network_of(model, rows, task, role="model") if teacher else network
        for done in range(1, rounds + 1):
            if sparse:
                network = prune_weights(
                    network, sparsity and sparsity * done / rounds, threshold and threshold * done / rounds
                )
            else:
                network = prune_share(network, rows.inputs, amount, by)
            if epochs:
                network = train_cycle(network, lessons, Cycle(epochs=epochs, rate=RATE / 2, sparse=sparse))
        return Student(network, rows)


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
    device: str | torch.device = "cpu",
    seed: int = 0,
) -> Student:
    """Quantize weights and embeddings, but leave the `keep_wide` most sensitive layers in float.

    `bits` under 8 coarsens the weights for a smaller download. `epochs` of quantization-aware training come first.
    """
    if precision not in (None, *get_args(Precision)) or not 1 <= bits <= 8:
        raise InputError(f"precision is one of {', '.join(get_args(Precision))}, and bits runs from 1 to 8")
    task = task or Classification()
    with seeded(seed):
        rows = Split(train, "train").read(CALIBRATION_ROWS)
        network = network_of(model, rows, task, role="model")
        wide = by_sensitivity(network, rows[:16].inputs)[:keep_wide] if keep_wide else ()
        how = Quantization(precision or natural_precision(network), frozenset(wide))
        if epochs and how.integer:
            lessons = _classroom(teacher or model, train, None, task, device)[1]
            cycle = Cycle(epochs=epochs, rate=RATE / 8, grid=grid_for(how, bits), int8_activations=True, sparse=True)
            network = train_cycle(network, lessons, cycle)
        return Student(quantized(network, how, bits, rows[:64].inputs), rows)


def export(model: nn.Module, path: str | Path, *, example_inputs: Any = None, dynamic_shapes: Any = None) -> Path:
    """Write a `.pte` or `.onnx` file, and check that it runs. A `Student` needs no `example_inputs`: it takes one row."""
    path = Path(path)
    runtime_of(path)
    given = None if example_inputs is None else Split(example_inputs, "example_inputs", labelled=False).first
    rows = model.sample if isinstance(model, Student) else given
    if rows is None:
        raise InputError("export needs example_inputs for a model that came from no earlier stage")
    call = (given or rows[:1]).inputs
    dynamic = read_dynamic(dynamic_shapes, call, rows.keywords)
    network = network_of(model, rows, Task(), dynamic, role="model")
    contract = contract_of(network, call, rows.keywords, dynamic, Task())
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_stem(f"{path.stem}.part")
    try:
        write_model(network, contract, rows.inputs, draft)
        check_other_shape(network, contract, rows.inputs, draft)
        return draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def _classroom(
    teacher: nn.Module, train: Any, unlabeled: Any, task: Task, device: str | torch.device
) -> tuple[Network, Lessons, Rows]:
    given = (("train", train), ("unlabeled", unlabeled))
    splits = [Split(data, name, labelled=name == "train") for name, data in given if data is not None]
    if not splits:
        raise InputError("give train, unlabeled or both")
    rows = splits[0].read(CALIBRATION_ROWS)
    network = network_of(teacher, rows, task)
    lessons = Lessons(Forward(network, pick_device(device), teaching=True), task, splits)
    lessons.prepare(math.inf, timed=False)
    return network, lessons, rows
