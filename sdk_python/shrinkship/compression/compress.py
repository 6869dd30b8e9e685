"""`compress`: a teacher and some data in, a family out."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from rich.console import Console
from torch import nn

from shrinkship.compression.graph.run import seeded
from shrinkship.compression.prepare import Arguments, prepare
from shrinkship.compression.search.budget import Budget
from shrinkship.compression.search.context import SearchContext
from shrinkship.compression.search.resume import work_folder
from shrinkship.compression.search.run import run_search
from shrinkship.compression.tasks.base import Task
from shrinkship.compression.training.clock import Clock
from shrinkship.compression.variants.build_family import FamilyBuilder
from shrinkship.compression.variants.certify import Certifier
from shrinkship.family import Family, family_of
from shrinkship_bridge.protocol.runtimes import DEFAULT_RUNTIME
from shrinkship_registry.records import TeacherRecord
from shrinkship_registry.tiers import Tier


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
    """Find, for each tier of device, the smallest and fastest student that still reaches the tier's quality floor.

    The search distils, prunes and quantizes students of the teacher, then exports each candidate and measures the file
    itself. The teacher is never changed. After Ctrl-C or a kill, the same call resumes from its last finished cycle.

        family = ss.compress(teacher, train=train, val=val, tiers=[ss.Tier("all", max_drop=0.02)])
        family.save("out/v1")

    Args:
        teacher: The model to shrink: a torch module, or a `torch.export.ExportedProgram`.
        train: The labelled training data: a DataLoader, a Dataset or `(inputs, labels)`.
        val: Labelled data in the same forms, on which the floors are checked. It is held in memory.
        test: A third labelled split. Only the chosen files run on it, once, to certify them.
        task: The metric and the loss. The default is `Classification()`.
        tiers: The classes of device, each with its floor and its limits. The default is one, with `max_drop=0.01`.
        max_minutes: The time for the whole call. Each tier still gets its file when the time is up, so it can overrun.
        max_deviation: How far the outputs that the metric does not read may be from the teacher's, as a share between
            0 and 1, or `math.inf` for no limit. The default follows from the strictest tier.
        students: Your own modules to start from, in place of students derived from the teacher.
        unlabeled: More inputs, which are learned from the teacher's outputs alone.
        previous: A shipped family, whose variants are changed as little as the floors allow, for a small patch.
        runtimes: One or more of "executorch" and "onnxruntime". Each must meet each tier.
        assets: The paths of files to ship beside the model, by name.
        example_inputs: The inputs of one call of the exported file, for their shapes. The default is one row.
        dynamic_shapes: The sizes that may vary between calls, as `[{dimension: (least, greatest)}, ...]` with an entry
            for each input, or as a mapping by input name.
        device: The torch device to train on.
        seed: For every random choice. Cycles end by the clock, so two runs with one seed are alike but not identical.
        progress: Whether to show lines of progress on standard error.

    Returns:
        The family, with a variant for each tier and runtime; tiers may share one. Until `Family.save`, its files are
        in a temporary folder.

    Raises:
        UnmetTierError: Nothing met a tier. The error's `family` serves the tiers that were met, if any was.
        ExportError: The teacher or a given student cannot be captured as a graph or, with no `students`, the teacher
            cannot be exported.
        InputError: An argument, the data or the task does not suit the teacher, or the same search is already running
            in another process.
    """
    return compress_on_clock(Arguments(**locals()), Clock())


def compress_on_clock(arguments: Arguments, clock: Clock) -> Family:
    """`compress`, with `max_minutes` measured on `clock`."""
    budget, runtimes, previous = Budget(60 * arguments.max_minutes, clock), arguments.runtimes, arguments.previous
    with seeded(arguments.seed):
        inputs = prepare(arguments, clock)
        with work_folder([inputs.teacher, *inputs.students], inputs.resume_key) as folder:
            context = SearchContext(
                teacher=inputs.teacher,
                teacher_score=inputs.teacher_score,
                scoring_seconds=inputs.scoring_seconds,
                targets=inputs.targets,
                with_window=inputs.with_window,
                batches=inputs.batches,
                evaluator=inputs.evaluator,
                folder=folder,
                budget=budget,
                say=_progress_printer(arguments.progress, budget),
            )
            teacher_stage, candidates = run_search(context, inputs.students, runtimes, previous)

            builder, module = FamilyBuilder(inputs.evaluator, inputs.assets), inputs.teacher_module
            teacher = TeacherRecord(type(module).__name__, builder.keep(_save_weights(module, folder)), teacher_stage)
            certifier = None
            if inputs.test is not None:
                answers = inputs.teacher_answers, context.answers(inputs.teacher, inputs.test)
                certifier = Certifier(inputs.evaluator, inputs.test, answers)
            return family_of(
                builder.build(
                    inputs.targets, candidates, context.notes, teacher, previous, runtimes, certifier=certifier
                )
            )


def _save_weights(teacher: nn.Module, folder: Path) -> Path:
    """Each tensor is cloned, since safetensors refuses tied weights that share their memory."""
    path = folder / "teacher.safetensors"
    weights = {name: tensor.detach().cpu().contiguous().clone() for name, tensor in teacher.state_dict().items()}
    safetensors.torch.save_file(weights, path)
    return path


def _progress_printer(wanted: bool, budget: Budget) -> Callable[[str], None]:
    console = Console(stderr=True, quiet=not wanted, markup=False, highlight=False, soft_wrap=True)
    return lambda text: console.print(f"[{budget.elapsed:4.0f} s] {text}")
