"""The students that a search has made so far, with those of an interrupted run in the same folder."""

import functools

from shrinkship.compression.graph.network import Network
from shrinkship.compression.graph.work import count_work
from shrinkship.compression.search.context import SearchContext
from shrinkship.compression.search.forecast import Progress
from shrinkship.compression.search.resume import Checkpoint, Journal, checkpoint_path
from shrinkship.compression.training.loop import RATE


class Checkpoints:
    """`all[0]` is the teacher. The networks stay on disk."""

    def __init__(self, context: SearchContext) -> None:
        self._context, self._load = context, functools.lru_cache(1)(Network.load)
        teacher = Progress(context.cost(context.teacher), context.teacher_score.value, 0)
        self.journal = Journal.read(context.folder) or Journal(
            [Checkpoint(teacher, RATE, (), float_weights=context.teacher.parameters)]
        )
        self.all = self.journal.checkpoints

    def network(self, index: int) -> Network:
        return self._load(checkpoint_path(self._context.folder, index)).copy() if index else self._context.teacher

    def add(self, network: Network, checkpoint: Checkpoint) -> None:
        network.save(checkpoint_path(self._context.folder, len(self.all)))
        count_work(elements=12 * network.parameters)
        self.all.append(checkpoint)

    def trained_for_grid(self, index: int) -> bool:
        return bool(index) and not self.all[index].float_weights
