"""One call of `compress` as the search sees it: the teacher, the data, the task and the budget."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch import Tensor

from shrinkship.compression.data import Rows
from shrinkship.compression.export.contract import example
from shrinkship.compression.graph.cost import Costs, count_macs
from shrinkship.compression.graph.memory import release_freed_memory
from shrinkship.compression.graph.network import Network, as_tuple
from shrinkship.compression.graph.run import Forward
from shrinkship.compression.graph.work import Stopwatch
from shrinkship.compression.outputs.agreement import Outputs, capped_metric
from shrinkship.compression.search import schedule
from shrinkship.compression.search.budget import Budget
from shrinkship.compression.search.forecast import Goal
from shrinkship.compression.search.schedule import Timings
from shrinkship.compression.tasks.base import Task
from shrinkship.compression.techniques.curvature import Curvatures
from shrinkship.compression.techniques.fisher import curvatures_on
from shrinkship.compression.techniques.rounding import rounding_seconds
from shrinkship.compression.training.batches import DistillationBatches
from shrinkship.compression.variants.choose import TierTarget
from shrinkship.compression.variants.evaluate import ROWS_AT_ONCE, Evaluator, concatenate
from shrinkship_registry.records import Score

TIMED_ROWS = 4
CALIBRATION_ELEMENTS = 2**23  # in the first input of a sample, which bounds the memory that its activations take


@dataclass
class SearchContext:
    """What every part of the search shares.

    Attributes:
        teacher_score: The teacher's metric on `val`.
        targets: Each tier with its floor.
        with_window: Gives the teacher as it is when it reads only so many of its last tokens, or None if it cannot.
        folder: Holds the checkpoints and the candidate files.
        say: Shows a line of progress.
        is_large: Whether the teacher is too large to train again. Networks are then scored in bfloat16 where possible.
        notes: What was tried and dropped, for the family's record.
    """

    teacher: Network
    teacher_score: Score
    targets: list[TierTarget]
    with_window: Callable[[int], Network | None]
    batches: DistillationBatches
    evaluator: Evaluator
    folder: Path
    budget: Budget
    say: Callable[[str], None]
    is_large: bool = False
    notes: list[str] = field(default_factory=list)

    def goal(self, floor: float) -> Goal:
        score = self.teacher_score
        return Goal(floor, score.value, noise=(score.high - score.low) / 2)

    def sample(self, count: int = 64) -> tuple[Tensor, ...]:
        """Up to `count` rows of the training data; fewer if they are large."""
        return self.batches.sample(min(count, max(CALIBRATION_ELEMENTS // self.evaluator.val.inputs[0][0].numel(), 8)))

    def answers(self, network: Network, rows: Rows) -> Any:
        return answers_of(self._forward(network), self.evaluator.task, rows)

    def metric(self, network: Network, label: str = "") -> float:
        """The task's metric on `val`, but under every floor if the outputs that it does not read deviate too far.

        With a `label`, a line of progress shows the metric and the deviation apart.
        """
        val, task, agreement = self.evaluator.val, self.evaluator.task, self.evaluator.agreement
        assert val.labels is not None
        assert agreement
        forward = self._forward(network)
        metric = float(task.metric(answers_of(forward, task, val), val.labels))
        release_freed_memory()  # every stage ends here
        deviation = agreement.deviation(functools.partial(outputs_of, forward))
        if label:
            self.say(f"{label}{task.name} {metric:.4f}{f'; {deviation}' if agreement.held else ''}")
        floors = [each.floor for each in self.targets]
        span = max(self.teacher_score.high, *floors) - min(floors) + 1e-6
        return capped_metric(metric, deviation, min(floors), span)

    def score(self, network: Network) -> Score:
        return self.evaluator.score(self.answers(network, self.evaluator.val), self.evaluator.val)

    def cost(self, network: Network) -> float:
        """The one figure for running time and size that pruning lowers."""
        return float(Costs.of(network, network.shapes(self.sample(2))).overall())

    def macs(self, network: Network) -> int:
        return count_macs(network, network.shapes(example(self.evaluator.contract)))

    def timings(self, network: Network) -> Timings:
        """Estimates, from running a few rows."""
        forward, rows, stopwatch = self._forward(network), self.evaluator.val[:TIMED_ROWS], Stopwatch()
        forward(rows.inputs)
        few = stopwatch.seconds
        forward(rows[:1].inputs)
        # The difference leaves out what a call takes whatever its rows, which scoring spreads over many more.
        scoring = max(2 * few - stopwatch.seconds, 0) * len(self.evaluator.val) / max(len(rows) - 1, 1)
        exporting = self.export_seconds(network, len(self.evaluator.val))
        return Timings(scoring, exporting, rounding_seconds(network))

    def export_seconds(self, network: Network, rows: int) -> float:
        """An estimate for writing a file, and running this many rows through it."""
        running = schedule.estimate_file_seconds(
            count_macs(network, network.shapes(self.evaluator.val[:1].inputs)), rows
        )
        return schedule.estimate_export_seconds(network.parameters, len(network.nodes)) + running

    def curvatures(self, network: Network, seconds: float) -> Curvatures:
        """From as many training rows as take about `seconds`."""
        rows = schedule.calibration_rows(seconds, len(self.evaluator.val), self.timings(network))
        return curvatures_on(network, self.batches.stream, rows, self.evaluator.task.wants_logits)

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)
            self.say(text)

    def _forward(self, network: Network) -> Forward:
        teacher = self.batches.teacher
        return Forward(network, teacher.device, exact=teacher.exact or not self.is_large)


def answers_of(forward: Forward, task: Task, rows: Rows) -> Any:
    return concatenate(task.answer(forward(chunk.inputs)) for chunk in rows.chunks(ROWS_AT_ONCE))


def outputs_of(forward: Forward, rows: Rows) -> Outputs:
    return as_tuple(forward(rows.inputs))
