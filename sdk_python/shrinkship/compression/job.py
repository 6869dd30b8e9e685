"""One call of `compress`: the teacher, data and task, checked and ready for the search to use."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch import Tensor

from shrinkship.compression.cost import Costs, count_macs
from shrinkship.compression.data import Rows
from shrinkship.compression.examiner import ROWS_AT_ONCE, Examiner, joined
from shrinkship.compression.hardware import Forward
from shrinkship.compression.lessons import Lessons
from shrinkship.compression.network import Network
from shrinkship.compression.signature import example
from shrinkship_registry.records import Score

CALIBRATION_ELEMENTS = 2**23


@dataclass
class Job:
    """`say` shows a line of progress. `notes` collects what was tried and dropped, for the family's record.

    `with_window` gives the teacher as it is when it reads only so many tokens, if it can.
    """

    teacher: Network
    with_window: Callable[[int], Network | None]
    lessons: Lessons
    examiner: Examiner
    folder: Path
    deadline: float
    say: Callable[[str], None]
    notes: list[str] = field(default_factory=list)

    @property
    def seconds_left(self) -> float:
        return self.deadline - time.monotonic()

    def sample(self, count: int = 64) -> tuple[Tensor, ...]:
        """Up to `count` rows of the training data; fewer if they are large."""
        return self.lessons.sample(min(count, max(CALIBRATION_ELEMENTS // self.examiner.val.inputs[0][0].numel(), 8)))

    def answers(self, network: Network, rows: Rows) -> Any:
        forward = Forward(network, self.lessons.teacher.device)
        return joined(self.examiner.task.answer(forward(chunk.inputs)) for chunk in rows.chunks(ROWS_AT_ONCE))

    def metric(self, network: Network) -> float:
        val = self.examiner.val
        assert val.labels is not None
        return float(self.examiner.task.metric(self.answers(network, val), val.labels))

    def score(self, network: Network) -> Score:
        return self.examiner.score(self.answers(network, self.examiner.val), self.examiner.val)

    def cost(self, network: Network) -> float:
        return float(Costs.of(network, network.shapes(self.sample(2))).overall())

    def macs(self, network: Network) -> int:
        return count_macs(network, network.shapes(example(self.examiner.contract)))

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)
            self.say(text)
