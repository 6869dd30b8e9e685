"""`compress`: a teacher and some data in, a family out."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import nn

from shrinkship.compression.graph.run import seeded
from shrinkship.compression.graph.work import counted_on
from shrinkship.compression.prepare import Arguments, budget_of, prepare
from shrinkship.compression.search.context import SearchContext
from shrinkship.compression.search.progress_bar import shown_progress
from shrinkship.compression.search.resume import work_folder
from shrinkship.compression.search.run import run_search
from shrinkship.compression.tasks.base import Task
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
    effort: float | Sequence[float] | None = None,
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
        effort: The work to do, in place of `max_minutes`: an earlier family's `effort`, or a number, in about seconds
            of one core. With the same seed, data and kind of machine, one effort gives the same files.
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
        seed: For every random choice.
        progress: Whether to show each result and the time left on standard error.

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
    return _compress(Arguments(**locals()))


def _compress(arguments: Arguments) -> Family:
    budget, runtimes, previous = budget_of(arguments), arguments.runtimes, arguments.previous
    with seeded(arguments.seed), counted_on(budget), shown_progress(budget, arguments.progress) as say:
        inputs = prepare(arguments)
        with work_folder([inputs.teacher, *inputs.students], inputs.resume_key) as folder:
            context = SearchContext(
                teacher=inputs.teacher,
                teacher_score=inputs.teacher_score,
                targets=inputs.targets,
                with_window=inputs.with_window,
                batches=inputs.batches,
                evaluator=inputs.evaluator,
                folder=folder,
                budget=budget,
                say=say,
            )
            certifier = None
            if inputs.test is not None:  # first, so that the search knows how much time it has left
                answers = inputs.teacher_answers, context.answers(inputs.teacher, inputs.test)
                certifier = Certifier(inputs.evaluator, inputs.test, answers)
            teacher_stage, candidates = run_search(
                context, inputs.students, runtimes, previous, inputs.train_rows, len(inputs.test or ())
            )

            builder, module = FamilyBuilder(inputs.evaluator, inputs.assets, budget.effort), inputs.teacher_module
            teacher = TeacherRecord(type(module).__name__, builder.keep(_save_weights(module, folder)), teacher_stage)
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
