"""The search from start to end. This module spends the budget, in the shares that `schedule.py` decides."""

import contextlib
import functools
import math
from collections.abc import Sequence

from shrinkship.compression.errors import ExportError
from shrinkship.compression.export import import_writer
from shrinkship.compression.graph.network import Network
from shrinkship.compression.graph.work import Stopwatch, estimated
from shrinkship.compression.search import schedule
from shrinkship.compression.search.checkpoints import Checkpoints
from shrinkship.compression.search.context import SearchContext
from shrinkship.compression.search.cuts import by_likely_size
from shrinkship.compression.search.export_and_measure import CandidateFiles
from shrinkship.compression.search.files_for_tier import TierQuantizer
from shrinkship.compression.search.large_teachers import GradualPruning
from shrinkship.compression.search.schedule import Timings
from shrinkship.compression.search.students import StudentSearch
from shrinkship.compression.search.update import update_shipped
from shrinkship.compression.variants.choose import Candidate, TierTarget
from shrinkship.family_files import FamilyFiles
from shrinkship_registry.records import Stage

IMPORT_S = 3  # of the exporter's libraries
RESUMED = (
    "The search was resumed after {0.cycles_done} cycle(s) and {0.seconds:.0f} s, so its effort does not repeat it."
)


def run_search(
    context: SearchContext,
    students: Sequence[Network],
    runtimes: Sequence[str],
    previous: FamilyFiles | None,
    train_rows: int,
    test_rows: int,
) -> tuple[Stage, list[Candidate]]:
    """The teacher's own figures, and every candidate file that ran.

    `students` are the user's own, if any. `train_rows` is zero if it is not known. Time is left to run `test_rows`.
    """
    budget, evaluator, files, teacher = context.budget, context.evaluator, CandidateFiles(context), context.teacher
    with estimated(IMPORT_S):
        import_writer(runtimes[0])
    budget.end_start_up()
    budget.review()
    context.batches.prepare()
    context.say(f"Teacher: {teacher.parameters:,} weights, {evaluator.task.name} {context.teacher_score.value:.4f}")
    if evaluator.agreement and (note := evaluator.agreement.note()):
        context.note(note)
    checkpoints, timings = Checkpoints(context), context.timings(teacher)
    teacher_stage = _measure_teacher(context, files, runtimes[0], timings, must_export=not students)
    budget.end_start_up()
    if checkpoints.journal.cycles_done:
        budget.add_interrupted(checkpoints.journal.seconds)
        context.note(RESUMED.format(checkpoints.journal))
    context.is_large = not students and _is_large(context, checkpoints, len(runtimes), timings, train_rows)
    if previous or not context.is_large:
        context.batches.read_ahead(schedule.first_pass_seconds(budget.left))

    targets = sorted(context.targets, key=lambda each: -each.floor)
    if previous:
        seconds = schedule.update_seconds(budget.review(), len(targets), len(runtimes), timings)
        targets = [each for each in targets if not update_shipped(context, files, previous, each, runtimes, seconds)]
    if targets and context.is_large:
        _prune_gradually(context, checkpoints, targets, len(runtimes), test_rows)
    elif targets:
        _train_students(context, checkpoints, targets, students, len(runtimes), timings)
    quantizer = TierQuantizer(context, files, checkpoints)
    for target in targets:
        for runtime in runtimes:
            quantizer.make_candidates(target, runtime)
    return teacher_stage, files.candidates


def _measure_teacher(
    context: SearchContext, files: CandidateFiles, runtime: str, timings: Timings, must_export: bool
) -> Stage:
    """With `must_export`, a failed export is raised before any training: students derived from it would fail too."""
    teacher, score = context.teacher, context.teacher_score
    if schedule.should_time_floats(context.budget.total, timings):
        with contextlib.nullcontext() if must_export else contextlib.suppress(ExportError):
            return files.export_and_measure("teacher", "fp32", teacher.copy(), runtime, score)[0]
    return Stage("teacher", "not timed", score, teacher.parameters, context.macs(teacher))


def _is_large(context: SearchContext, checkpoints: Checkpoints, runtimes: int, timings: Timings, rows: int) -> bool:
    """Whether the teacher is too large for new students to be trained, in this time and on these training rows."""
    left, weights = context.budget.review(), context.teacher.parameters
    if len(checkpoints.all) > 1:  # a resumed search goes on as it began
        return not checkpoints.trained_for_grid(1)
    seconds = left - schedule.reserved_for_files(left, len({each.floor for each in context.targets}), runtimes, timings)
    has_time = schedule.has_time_to_train(seconds, weights, len(context.evaluator.val), timings)
    return not has_time or schedule.outweighs_its_data(weights, rows)


def _train_students(
    context: SearchContext,
    checkpoints: Checkpoints,
    targets: Sequence[TierTarget],
    students: Sequence[Network],
    runtimes: int,
    timings: Timings,
) -> None:
    """Run the cycles of each floor, the highest first, until only the time for the files is left."""
    budget, journal, search = context.budget, checkpoints.journal, StudentSearch(context, checkpoints, students)
    floors = list(dict.fromkeys(each.floor for each in targets))
    most = schedule.reserved_for_files(budget.review(), len(floors), runtimes, timings)
    reserved = most
    while cycles := schedule.next_cycles(budget.review() - reserved, len(floors), journal.cycles_done):
        stopwatch, trained = Stopwatch(), checkpoints.all[1:]
        skipped = bool(trained) and schedule.should_skip(cycles, trained[0].progress.seconds)
        if not skipped:
            search.train_next(context.goal(floors[cycles.floor]), cycles.seconds)
            # A student's files take less time than the teacher's.
            latest = context.timings(checkpoints.network(len(checkpoints.all) - 1))
            reserved = min(schedule.reserved_for_files(math.inf, len(floors), runtimes, latest), most)
        again = bool(trained) and not skipped and stopwatch.seconds < schedule.SHORTENED_SHARE * cycles.seconds[0]
        journal.finish_cycle(context.folder, stopwatch.seconds, counts=not again)


def _prune_gradually(
    context: SearchContext, checkpoints: Checkpoints, targets: Sequence[TierTarget], runtimes: int, test_rows: int
) -> None:
    """Give each floor, the highest first, an equal share of the time that its rounding and its files do not need."""
    budget, search = context.budget, GradualPruning(context, checkpoints)
    goals = [context.goal(floor) for floor in dict.fromkeys(each.floor for each in targets)]

    @functools.cache
    def finishing(index: int) -> tuple[float, float]:
        """The seconds to make a checkpoint's files, and those to score it once."""
        network = checkpoints.network(index)
        timings, on_test = context.timings(network), schedule.estimate_file_seconds(context.macs(network), test_rows)
        return schedule.rounding_and_files_seconds(
            budget.total, runtimes, timings
        ) + runtimes * on_test, timings.scoring

    def spare() -> float:
        reserved = sum(finishing(by_likely_size(checkpoints.all, goal)[0])[0] for goal in goals)
        return budget.review() - reserved - finishing(len(checkpoints.all) - 1)[1]

    if spare() <= schedule.CUT_CALIBRATION_SHARE * budget.total:
        context.note("The time left allowed no training for this teacher, so it was only quantized.")
        return
    if len(checkpoints.all) == 1:
        search.try_lower_resolution(goals[0], any(each.tier.max_p95_ms or each.tier.max_macs for each in targets))
    for later, goal in zip(range(len(goals) - 1, -1, -1), goals, strict=True):
        share = spare() / (later + 1)
        while (seconds := spare() - later * share) > (cycle := share / schedule.RECOVERY_CYCLES) / 4 > 0:
            stopwatch = Stopwatch()
            if not search.add_next(goal, seconds, cycle):
                break
            checkpoints.journal.finish_cycle(context.folder, stopwatch.seconds)
