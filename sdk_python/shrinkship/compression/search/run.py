"""The search from start to end. This module spends the budget, in the shares that `schedule.py` decides."""

from collections.abc import Sequence

from shrinkship.compression.errors import ExportError
from shrinkship.compression.export import import_writer
from shrinkship.compression.graph.network import Network
from shrinkship.compression.search import schedule
from shrinkship.compression.search.context import SearchContext
from shrinkship.compression.search.export_and_measure import CandidateFiles
from shrinkship.compression.search.files_for_tier import TierQuantizer
from shrinkship.compression.search.schedule import Timings
from shrinkship.compression.search.students import StudentSearch
from shrinkship.compression.search.update import update_shipped
from shrinkship.compression.variants.choose import Candidate, TierTarget
from shrinkship.family_files import FamilyFiles
from shrinkship_registry.records import Stage


def run_search(
    context: SearchContext, students: Sequence[Network], runtimes: Sequence[str], previous: FamilyFiles | None
) -> tuple[Stage, list[Candidate]]:
    """The teacher's own figures, and every candidate file that ran. `students` are the user's own, if any."""
    budget, evaluator, files = context.budget, context.evaluator, CandidateFiles(context)
    context.batches.prepare(schedule.first_pass_seconds(budget.left))
    context.say(
        f"Teacher: {context.teacher.parameters:,} weights, {evaluator.task.name} {context.teacher_score.value:.4f}"
    )
    if evaluator.agreement and (note := evaluator.agreement.note()):
        context.note(note)

    left_before = budget.left
    teacher_stage, exporting = _measure_teacher(context, files, runtimes[0], must_export=not students)
    budget.refund(schedule.teacher_export_refund(left_before, budget.left))
    timings = Timings(context.scoring_seconds, exporting)

    targets = sorted(context.targets, key=lambda each: -each.floor)
    if previous:
        seconds = schedule.update_seconds(budget.left, len(targets), len(runtimes), timings)
        targets = [each for each in targets if not update_shipped(context, files, previous, each, runtimes, seconds)]
    if targets:
        search = _train_students(context, targets, students, len(runtimes), timings)
        quantizer = TierQuantizer(context, files, search, timings)
        for target in targets:
            for runtime in runtimes:
                quantizer.make_candidates(target, runtime)
    return teacher_stage, files.candidates


def _measure_teacher(
    context: SearchContext, files: CandidateFiles, runtime: str, must_export: bool
) -> tuple[Stage, float]:
    """The teacher's own figures, and about how many seconds a file takes to write and measure.

    With `must_export`, a failed export is raised before any training: students derived from it would fail too.
    """
    teacher, score = context.teacher, context.teacher_score
    estimate = schedule.estimate_export_seconds(teacher.parameters, len(teacher.nodes))
    untimed = Stage("teacher", "not timed", score, teacher.parameters, context.macs(teacher))
    if not schedule.should_export_teacher(context.budget.left, estimate):
        return untimed, estimate
    import_writer(runtime)  # before the stopwatch starts, since later files do not wait for the import
    stopwatch = context.budget.stopwatch()
    try:
        stage, _ = files.export_and_measure("teacher", "fp32", teacher.copy(), runtime, score)
    except ExportError:
        if must_export:
            raise
        return untimed, estimate
    return stage, stopwatch.seconds


def _train_students(
    context: SearchContext, targets: Sequence[TierTarget], students: Sequence[Network], runtimes: int, timings: Timings
) -> StudentSearch:
    """Run the cycles of each floor, the highest first, until only the time for the files is left."""
    budget, search = context.budget, StudentSearch(context, students)
    journal = search.journal
    if journal.cycles_done:
        budget.charge(journal.seconds)
        context.say(f"Resuming after {journal.cycles_done} cycle(s) and {journal.seconds:.0f} s of training")
    floors = list(dict.fromkeys(each.floor for each in targets))
    reserved = schedule.reserved_for_files(budget.left, len(floors), runtimes, timings)
    weights, val_rows = context.teacher.parameters, len(context.evaluator.val)
    if not students and not schedule.has_time_to_train(budget.left - reserved, weights, val_rows, timings):
        context.note("The time left allowed too little training for this teacher, so it was only quantized.")
        return search
    while cycles := schedule.next_cycles(budget.left - reserved, len(floors), journal.cycles_done):
        stopwatch, trained = budget.stopwatch(), search.checkpoints[1:]
        if not (trained and schedule.should_skip(cycles, trained[0].progress.seconds)):
            search.train_next(context.goal(floors[cycles.floor]), cycles.seconds)
        journal.finish_cycle(context.folder, stopwatch.seconds)
    return search
