"""One call of `compress`: the teacher, data and task, checked and ready for the search to use."""

import functools
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch import Tensor

from shrinkship.compression.data import Rows
from shrinkship.compression.export.contract import example
from shrinkship.compression.graph.cost import Costs, count_macs
from shrinkship.compression.graph.network import Network, as_tuple
from shrinkship.compression.graph.run import Forward
from shrinkship.compression.outputs.agreement import Outputs, capped_metric
from shrinkship.compression.tasks.base import Task
from shrinkship.compression.training.batches import DistillationBatches
from shrinkship.compression.variants.choose import TierTarget
from shrinkship.compression.variants.evaluate import ROWS_AT_ONCE, Evaluator, concatenate
from shrinkship_registry.records import Score

CALIBRATION_ELEMENTS = 2**23


@dataclass
class SearchContext:
    """`say` shows a line of progress. `notes` collects what was tried and dropped, for the family's record.

    `with_window` gives the teacher as it is when it reads only so many tokens, if it can. `targets` are the
    tiers' floors under the `teacher_score`, which took `scoring_s` seconds to get.
    """

    teacher: Network
    teacher_score: Score
    scoring_s: float
    targets: list[TierTarget]
    with_window: Callable[[int], Network | None]
    lessons: DistillationBatches
    evaluator: Evaluator
    folder: Path
    deadline: float
    say: Callable[[str], None]
    notes: list[str] = field(default_factory=list)

    @property
    def seconds_left(self) -> float:
        return self.deadline - time.monotonic()

    def sample(self, count: int = 64) -> tuple[Tensor, ...]:
        """Up to `count` rows of the training data; fewer if they are large."""
        return self.lessons.sample(min(count, max(CALIBRATION_ELEMENTS // self.evaluator.val.inputs[0][0].numel(), 8)))

    def answers(self, network: Network, rows: Rows) -> Any:
        return answers_of(Forward(network, self.lessons.teacher.device), self.evaluator.task, rows)

    def metric(self, network: Network, about: str = "") -> float:
        """What the search steers by, which also covers the outputs that the task's metric does not read.

        With `about`, the true figures are shown after it as a line of progress.
        """
        val, task, agreement = self.evaluator.val, self.evaluator.task, self.evaluator.agreement
        assert val.labels is not None
        assert agreement
        forward = Forward(network, self.lessons.teacher.device)
        metric = float(task.metric(answers_of(forward, task, val), val.labels))
        deviation = agreement.deviation(functools.partial(outputs_of, forward))
        if about:
            self.say(f"{about}{task.name} {metric:.4f}{f'; {deviation}' if agreement.held else ''}")
        floors = [each.floor for each in self.targets]
        span = max(self.teacher_score.high, *floors) - min(floors) + 1e-6
        return capped_metric(metric, deviation, min(floors), span)

    def score(self, network: Network) -> Score:
        return self.evaluator.score(self.answers(network, self.evaluator.val), self.evaluator.val)

    def cost(self, network: Network) -> float:
        return float(Costs.of(network, network.shapes(self.sample(2))).overall())

    def macs(self, network: Network) -> int:
        return count_macs(network, network.shapes(example(self.evaluator.contract)))

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)
            self.say(text)


def answers_of(forward: Forward, task: Task, rows: Rows) -> Any:
    return concatenate(task.answer(forward(chunk.inputs)) for chunk in rows.chunks(ROWS_AT_ONCE))


def outputs_of(forward: Forward, rows: Rows) -> Outputs:
    return as_tuple(forward(rows.inputs))
