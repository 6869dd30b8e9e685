"""Checking the arguments of `compress`, and turning them into what the search works on. Nothing is trained here."""

import dataclasses
import functools
import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Real
from pathlib import Path
from typing import Any

import torch
from torch import nn

from shrinkship.compression.arguments import checked
from shrinkship.compression.capture.eager import as_module
from shrinkship.compression.data import Rows, Split
from shrinkship.compression.export.contract import contract_of, read_dynamic
from shrinkship.compression.graph.network import Network
from shrinkship.compression.graph.run import Forward, pick_device
from shrinkship.compression.outputs.agreement import Agreement, default_limit
from shrinkship.compression.search.budget import Budget
from shrinkship.compression.search.context import answers_of, outputs_of
from shrinkship.compression.student import as_student_of, network_of, with_window
from shrinkship.compression.tasks.assets import gather_assets
from shrinkship.compression.tasks.base import Task
from shrinkship.compression.training.batches import DistillationBatches
from shrinkship.compression.variants.choose import TierTarget, targets_of
from shrinkship.compression.variants.compare import check_compatible
from shrinkship.compression.variants.evaluate import Evaluator
from shrinkship.family_files import FamilyFiles
from shrinkship_bridge.errors import InputError
from shrinkship_bridge.protocol.runtimes import RUNTIMES
from shrinkship_registry.records import Score
from shrinkship_registry.tiers import Tier


@dataclass(frozen=True)
class Arguments:
    """The arguments of `compress`, as the caller gave them."""

    teacher: nn.Module
    train: Any
    val: Any
    test: Any
    task: Task | None
    tiers: Sequence[Tier]
    max_minutes: float
    effort: float | Sequence[float] | None
    max_deviation: float | None
    students: Sequence[nn.Module]
    unlabeled: Any
    previous: FamilyFiles | None
    runtimes: Sequence[str]
    assets: Mapping[str, str | Path] | None
    example_inputs: Any
    dynamic_shapes: Any
    device: str | torch.device
    seed: int
    progress: bool


@dataclass(frozen=True)
class Prepared:
    """The checked inputs of a search. The fields that it shares with `SearchContext` are described there."""

    teacher: Network
    teacher_module: nn.Module
    teacher_score: Score
    teacher_answers: Any  # on `val`
    targets: list[TierTarget]
    with_window: Callable[[int], Network | None]
    batches: DistillationBatches
    evaluator: Evaluator
    students: list[Network]
    test: Rows | None
    train_rows: int  # zero if the data does not say
    assets: dict[str, bytes]
    resume_key: object  # all but the weights that must be equal for an interrupted search to be resumed


def budget_of(given: Arguments) -> Budget:
    def is_amount(value: object) -> bool:
        return isinstance(value, Real) and not isinstance(value, bool) and 0 < float(value) < math.inf

    if not is_amount(given.max_minutes):
        raise InputError(f"max_minutes must be a number above zero, not {given.max_minutes!r}")
    if given.effort is None:
        return Budget(wall_seconds=60 * given.max_minutes)
    totals = list(given.effort) if isinstance(given.effort, Sequence) else [given.effort]
    if not totals or not all(map(is_amount, totals)):
        raise InputError(f"effort is a family's effort, or seconds of work above zero, not {given.effort!r}")
    return Budget(effort=[float(each) for each in totals])


def prepare(given: Arguments) -> Prepared:
    """Read the data, capture the networks and score the teacher. Call it under the search's seed."""
    task, tiers = checked(given.task, given.tiers, given.previous, given.max_deviation)
    if not given.runtimes or not set(given.runtimes) <= set(RUNTIMES):
        raise InputError(f"runtimes is a list with one or more of {', '.join(RUNTIMES)}")

    teacher = as_module(given.teacher)
    splits, held_out, example = _splits(given)
    train = splits[0]
    dynamic = read_dynamic(given.dynamic_shapes, example.inputs, train.first.keywords)
    network = network_of(teacher, train.first, task, dynamic)
    forward = Forward(network, pick_device(given.device))
    val, *test = _read_checked(forward, task, splits, held_out, example)
    contract = contract_of(network, example.inputs, train.first.keywords, dynamic, task)
    students = [
        as_student_of(network, network_of(each, train.first, task, dynamic, "student"), val[:2].inputs)
        for each in given.students
    ]
    assets, evaluator = gather_assets(task, given.assets), Evaluator(contract, task, val)

    answers = answers_of(forward, task, val)
    score = evaluator.score(answers, val)
    targets = targets_of(tiers, task, score.value)

    limit = given.max_deviation or default_limit(score.value, max(each.floor for each in targets))
    names = network.output_names, () if example.keywords else _parameter_names(teacher, len(example.inputs))
    labels = (train.in_memory or train.first).labels
    agreement = Agreement.find(task, val, functools.partial(outputs_of, forward), limit, names, labels)
    evaluator = dataclasses.replace(evaluator, agreement=agreement)
    check_compatible(evaluator, given.previous)

    data = [split.fingerprint for split in splits], val.fingerprint
    settings = {key: value for key, value in vars(task).items() if isinstance(value, int | float | str)}
    parent = given.previous and given.previous.record.hash
    return Prepared(
        teacher=network,
        teacher_module=teacher,
        teacher_score=score,
        teacher_answers=answers,
        targets=targets,
        with_window=functools.partial(with_window, teacher, train.first, task, dynamic),
        batches=DistillationBatches(network, forward.device, task, splits, agreement.held, limit),
        evaluator=evaluator,
        students=students,
        test=test[0] if test else None,
        train_rows=sum(sizes) if all(sizes := [size for size, _ in data[0]]) else 0,
        assets=assets,
        resume_key=(type(task).__name__, settings, contract.hash, tiers, limit, given.seed, parent, data),
    )


def _splits(given: Arguments) -> tuple[list[Split], list[Split], Rows]:
    """The splits to train on, the held-out ones, and the rows of one call of the exported file."""
    train = Split(given.train, "train")
    splits = [train]
    if given.unlabeled is not None:
        splits.append(Split(given.unlabeled, "unlabeled", labelled=False, like=train))
    held_out = [Split(given.val, "val", like=train)]
    if given.test is not None:
        held_out.append(Split(given.test, "test", like=train))
    if given.example_inputs is None:
        return splits, held_out, train.first[:1]
    return splits, held_out, Split(given.example_inputs, "example_inputs", labelled=False, like=train).first


def _read_checked(
    teacher: Forward, task: Task, splits: Sequence[Split], held_out: Sequence[Split], example: Rows
) -> list[Rows]:
    """All the rows of the held-out splits, once every split is known to suit the teacher and the task."""
    train, *others = *splits, *held_out
    for name, rows in [*((split.name, split.first) for split in others), ("example_inputs", example)]:
        if rows.signature != train.first.signature:
            raise InputError(f"{name} has rows of {rows.signature}, and train has {train.first.signature}")
    outputs, whole = teacher(train.first[:2].inputs), [split.read() for split in held_out]
    for split, rows in zip([train, *held_out], [train.in_memory or train.first, *whole], strict=True):
        assert rows.labels is not None
        task.check(outputs, rows.labels, split.name)
    return whole


def _parameter_names(teacher: nn.Module, count: int) -> list[str]:
    """What `forward` calls the inputs that it gets by position, if there are several and it names them all."""
    parameters = inspect.signature(getattr(teacher, "forward", lambda: None)).parameters.values()
    names = [each.name for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD][:count]
    return names if len(names) == count > 1 else []
