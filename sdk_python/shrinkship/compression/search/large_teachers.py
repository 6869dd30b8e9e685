"""Students of a teacher that is too large to train again: small cuts by measured effect, and distillation between."""

from msgspec import structs

from shrinkship.compression.graph.network import Network
from shrinkship.compression.graph.work import Stopwatch
from shrinkship.compression.search import schedule
from shrinkship.compression.search.checkpoints import Checkpoints
from shrinkship.compression.search.context import SearchContext
from shrinkship.compression.search.cuts import likely_size, next_step, wanted_before_cut
from shrinkship.compression.search.forecast import Goal, Progress
from shrinkship.compression.search.resume import Checkpoint
from shrinkship.compression.techniques.architectures import lower_resolution
from shrinkship.compression.techniques.pruning_by_effect import prune_by_effect
from shrinkship.compression.techniques.tables import factor_tables
from shrinkship.compression.training import recovery
from shrinkship.compression.training.loop import Cycle

RESOLUTION = 6 / 7  # of each side, as from 224 pixels to 192


class GradualPruning:
    """Adds checkpoints in floats, which are rounded when the files are made."""

    def __init__(self, context: SearchContext, checkpoints: Checkpoints) -> None:
        self._context, self._checkpoints = context, checkpoints
        self._rows = context.batches.stream()

    def try_lower_resolution(self, goal: Goal, time_is_limited: bool) -> None:
        """It saves time and no bytes, so it is kept only if it costs next to nothing, or a tier limits the time."""
        context, teacher = self._context, self._checkpoints.all[0]
        if network := lower_resolution(context.teacher, context.teacher.shapes(context.sample(2)), RESOLUTION):
            student = self._scored(network, teacher, "lower resolution", 0)
            holds = student.progress.metric >= wanted_before_cut(goal)
            if holds and (time_is_limited or likely_size(student, goal) <= likely_size(teacher, goal)):
                self._checkpoints.add(network, student)

    def add_next(self, goal: Goal, seconds: float, cycle_seconds: float) -> bool:
        """Cut or train, with `seconds` left for this floor. False if no cut is worth more time."""
        context, stopwatch = self._context, Stopwatch()
        step = next_step([each.progress for each in self._checkpoints.all], goal, seconds / cycle_seconds)
        if step is None:
            return False
        index, kept = step
        network, parent = self._checkpoints.network(index), self._checkpoints.all[index]
        if kept == 1:
            cycle = Cycle(schedule.recovery_cycle(seconds, cycle_seconds), rate=recovery.RATE)
            network = recovery.recover(network, context.batches, self._rows, cycle)
            detail = f"distilled layer by layer for {stopwatch.seconds:.0f} s"
        else:
            network = self._cut(network, kept * parent.progress.cost, goal)
            detail = f"pruned by effect to {network.parameters:,} weights"
            if context.cost(network) >= parent.progress.cost:
                return False
        self._checkpoints.add(network, self._scored(network, parent, detail, stopwatch.seconds))
        return True

    def _cut(self, network: Network, cost: float, goal: Goal) -> Network:
        context = self._context
        curvatures = context.curvatures(network, schedule.CUT_CALIBRATION_SHARE * context.budget.total)
        pruned = prune_by_effect(network, curvatures, context.sample(2), cost)
        # A table is factored once, and only if the student that has not been trained yet still holds with it.
        untrained = len(self._checkpoints.all) == 1
        factored = factor_tables(pruned, curvatures) if untrained else None
        return factored if factored and context.metric(factored) >= goal.floor - goal.noise else pruned

    def _scored(self, network: Network, parent: Checkpoint, detail: str, seconds: float) -> Checkpoint:
        metric = self._context.metric(network, f"{detail}: ")
        progress = Progress(self._context.cost(network), metric, parent.progress.seconds + seconds)
        history = (*parent.history, detail)
        return structs.replace(parent, progress=progress, history=history, float_weights=network.parameters)
