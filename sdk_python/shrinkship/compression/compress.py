"""`compress`: a teacher and some data in, a family out."""

import dataclasses
import functools
import inspect
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from rich.console import Console
from torch import nn

from shrinkship.compression.arguments import checked
from shrinkship.compression.capture.eager import as_module
from shrinkship.compression.data import Rows, Split
from shrinkship.compression.errors import ExportError
from shrinkship.compression.export import import_writer
from shrinkship.compression.export.contract import contract_of, read_dynamic
from shrinkship.compression.graph.network import Network
from shrinkship.compression.graph.run import Forward, pick_device, seeded
from shrinkship.compression.outputs.agreement import Agreement, default_limit
from shrinkship.compression.search.context import SearchContext, answers_of, outputs_of
from shrinkship.compression.search.files_for_tier import TierQuantizer, Workshop
from shrinkship.compression.search.forecast import Goal
from shrinkship.compression.search.resume import work_folder
from shrinkship.compression.search.students import Search
from shrinkship.compression.search.update import update_shipped
from shrinkship.compression.student import as_student_of, network_of, with_window
from shrinkship.compression.tasks.assets import gather_assets
from shrinkship.compression.tasks.base import Task
from shrinkship.compression.training.batches import DistillationBatches
from shrinkship.compression.variants.build_family import FamilyBuilder
from shrinkship.compression.variants.certify import Certifier
from shrinkship.compression.variants.choose import targets_of
from shrinkship.compression.variants.compare import check_compatible
from shrinkship.compression.variants.evaluate import Evaluator
from shrinkship.family import Family, family_of
from shrinkship_bridge.errors import InputError
from shrinkship_bridge.protocol.runtimes import DEFAULT_RUNTIME, RUNTIMES
from shrinkship_registry.records import Score, Stage, TeacherRecord
from shrinkship_registry.tiers import Tier

WEIGHTS_PER_ROW = 300  # a network with more weights than this for each row that there is time for is only quantized


def compress(
    teacher: nn.Module,
    *,
    train: Any,
    val: Any,
    test: Any = None,
    task: Task | None = None,
    tiers: Sequence[Tier] = (Tier("all"),),
    max_minutes: float = 10,
    max_deviation: float | None = None,
    students: Sequence[nn.Module] = (),
    unlabeled: Any = None,
    previous: Family | None = None,
    runtimes: Sequence[str] = (DEFAULT_RUNTIME,),
    assets: Mapping[str, str | Path] | None = None,
    example_inputs: Any = None,
    dynamic_shapes: Any = None,
    device: str | torch.device = "cpu",
    seed: int = 0,
    progress: bool = True,
) -> Family:
    """Find, for each tier, the smallest and fastest student that still reaches its floor."""
    started = time.monotonic()
    task, tiers = checked(task, tiers, previous, max_deviation)
    if not 0 < max_minutes < float("inf"):
        raise InputError(f"max_minutes must be above zero, not {max_minutes}")
    if not runtimes or not set(runtimes) <= set(RUNTIMES):
        raise InputError(f"runtimes is a list with one or more of {', '.join(RUNTIMES)}")
    teacher = as_module(teacher)
    with seeded(seed):
        splits = [first := Split(train, "train")]
        if unlabeled is not None:
            splits.append(Split(unlabeled, "unlabeled", labelled=False, like=first))
        held = [Split(val, "val", like=first), *([] if test is None else [Split(test, "test", like=first)])]
        call = first.first[:1]
        if example_inputs is not None:
            call = Split(example_inputs, "example_inputs", labelled=False, like=first).first
        dynamic = read_dynamic(dynamic_shapes, call.inputs, splits[0].first.keywords)
        network = network_of(teacher, splits[0].first, task, dynamic)
        forward = Forward(network, pick_device(device))
        val_rows, *test_rows = _checked(forward, task, splits, held, call)
        contract = contract_of(network, call.inputs, splits[0].first.keywords, dynamic, task)
        given = [
            as_student_of(network, network_of(each, splits[0].first, task, dynamic, "student"), val_rows[:2].inputs)
            for each in students
        ]
        files, evaluator = gather_assets(task, assets), Evaluator(contract, task, val_rows)
        scoring_started = time.monotonic()
        answers = answers_of(forward, task, val_rows)
        score, scoring_s = evaluator.score(answers, val_rows), time.monotonic() - scoring_started
        targets = targets_of(tiers, task, score.value)
        limit = max_deviation or default_limit(score.value, max(each.floor for each in targets))
        names = network.output_names, () if call.keywords else _parameter_names(teacher, len(call.inputs))
        run, labels = functools.partial(outputs_of, forward), (first.in_memory or first.first).labels
        agreement = Agreement.find(task, val_rows, run, limit, names, labels)
        builder = FamilyBuilder(dataclasses.replace(evaluator, agreement=agreement), files)
        check_compatible(builder.evaluator, previous)
        lessons = DistillationBatches(network, forward.device, task, splits, agreement.held, limit)
        data = [split.fingerprint for split in splits], val_rows.fingerprint
        settings = {key: value for key, value in vars(task).items() if isinstance(value, int | float | str)}
        parent = previous and previous.record.hash
        options = (type(task).__name__, settings, contract.hash, tiers, limit, seed, parent, data)
        with work_folder([network, *given], options) as folder:
            windowed = functools.partial(with_window, teacher, first.first, task, dynamic)
            job = SearchContext(
                network,
                score,
                scoring_s,
                targets,
                windowed,
                lessons,
                builder.evaluator,
                folder,
                started + 60 * max_minutes,
                _reporter(progress, started),
            )
            workshop = Workshop(job)
            stage = _run(workshop, given, runtimes, previous)
            weights = {
                name: tensor.detach().cpu().contiguous().clone() for name, tensor in teacher.state_dict().items()
            }
            safetensors.torch.save_file(weights, folder / "teacher.safetensors")
            record = TeacherRecord(type(teacher).__name__, builder.keep(folder / "teacher.safetensors"), stage)
            certifier = None
            for rows in test_rows:
                certifier = Certifier(job.evaluator, rows, (answers, job.answers(network, rows)))
            built = builder.build(targets, workshop.made, job.notes, record, previous, runtimes, certifier=certifier)
            return family_of(built)


def _run(workshop: Workshop, students: Sequence[Network], runtimes: Sequence[str], previous: Family | None) -> Stage:
    """Make the candidates, and return the teacher's own figures."""
    job = workshop.job
    score, scoring, targets = job.teacher_score, job.scoring_s, job.targets
    job.lessons.prepare(0.1 * job.seconds_left)
    job.say(f"Teacher: {job.teacher.parameters:,} weights, {job.evaluator.task.name} {score.value:.4f}")
    if job.evaluator.agreement and (note := job.evaluator.agreement.note()):
        job.note(note)
    before = job.seconds_left
    stage, exporting = _teacher_stage(workshop, score, runtimes[0], needed=not students)
    job.deadline += max(before / 2 - job.seconds_left, 0)  # in a very short run, the exporter's start-up is not charged
    goals = {each.floor: Goal(each.floor, score.value, (score.high - score.low) / 2) for each in targets}
    open_targets = sorted(targets, key=lambda each: -each.floor)
    if previous:
        seconds = max(job.seconds_left / len(targets) - exporting * len(runtimes), job.seconds_left / len(targets) / 2)
        open_targets = [
            d
            for d in open_targets
            if not update_shipped(workshop, previous, d, goals[d.floor], runtimes, max(seconds, 3))
        ]
        if not open_targets:
            return stage
    search = Search(job, score.value)
    floors = list(dict.fromkeys(each.floor for each in open_targets))
    reserve = min(len(floors) * (exporting * (1 + 1.5 * len(runtimes)) + 5 * scoring), 0.6 * job.seconds_left)
    rows_in_time = (job.seconds_left - reserve) * len(job.evaluator.val) / scoring
    if job.teacher.parameters <= WEIGHTS_PER_ROW * rows_in_time or students:
        search.run([goals[floor] for floor in floors], students, reserve)
    else:
        job.note("The time left allowed too little training for this teacher, so it was only quantized.")
    quantizer = TierQuantizer(workshop, search, scoring, exporting)
    for target in open_targets:
        for runtime in runtimes:
            quantizer.serve(target, goals[target.floor], runtime)
    return stage


def _teacher_stage(workshop: Workshop, score: Score, runtime: str, needed: bool) -> tuple[Stage, float]:
    """The teacher's own figures, and about how many seconds a file takes to write and measure.

    It is `needed` if the students are to be derived from it: what cannot be exported of it, cannot be of them.
    """
    job = workshop.job
    guess = 2 + job.teacher.parameters / 1e6 + len(job.teacher.nodes) / 15
    untimed = Stage("teacher", "not timed", score, job.teacher.parameters, job.macs(job.teacher))
    if guess > 30 and guess > 0.2 * job.seconds_left:
        return untimed, guess
    import_writer(runtime)
    started = time.monotonic()
    try:
        return workshop.stage("teacher", "fp32", job.teacher.copy(), runtime, score)[0], time.monotonic() - started
    except ExportError:
        if needed:
            raise
        return untimed, guess


def _checked(teacher: Forward, task: Task, splits: Sequence[Split], held: Sequence[Split], call: Rows) -> list[Rows]:
    """All the rows of the held-out splits, once every split is known to suit the teacher and the task."""
    train = splits[0]
    for name, rows in [*((split.name, split.first) for split in (*splits[1:], *held)), ("example_inputs", call)]:
        if rows.signature != train.first.signature:
            raise InputError(f"{name} has rows of {rows.signature}, and train has {train.first.signature}")
    outputs, whole = teacher(train.first[:2].inputs), [split.read() for split in held]
    for split, rows in zip([train, *held], [train.in_memory or train.first, *whole], strict=True):
        assert rows.labels is not None
        task.check(outputs, rows.labels, split.name)
    return whole


def _parameter_names(teacher: nn.Module, count: int) -> list[str]:
    """What `forward` calls the inputs that it gets by position, if there are several and it names them all."""
    parameters = inspect.signature(getattr(teacher, "forward", lambda: None)).parameters.values()
    names = [each.name for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD][:count]
    return names if len(names) == count > 1 else []


def _reporter(wanted: bool, started: float) -> Callable[[str], None]:
    console = Console(stderr=True, quiet=not wanted, markup=False, highlight=False, soft_wrap=True)
    return lambda text: console.print(f"[{time.monotonic() - started:4.0f} s] {text}")
