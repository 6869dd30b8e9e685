"""One cycle of the search for students: choose a checkpoint, cut it, and distil the teacher into it."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from msgspec import structs

from shrinkship.compression.graph.network import Network
from shrinkship.compression.graph.run import Forward
from shrinkship.compression.graph.weight_grid import Grid, on_grid
from shrinkship.compression.graph.work import Stopwatch
from shrinkship.compression.search import schedule
from shrinkship.compression.search.checkpoints import Checkpoints
from shrinkship.compression.search.context import SearchContext
from shrinkship.compression.search.forecast import Goal, Progress, plan
from shrinkship.compression.search.resume import Checkpoint
from shrinkship.compression.techniques import refit, word_models
from shrinkship.compression.techniques.architectures import derive
from shrinkship.compression.techniques.pruning import prune_to_cost
from shrinkship.compression.training.loop import RATE, Cycle, batch_size, train

GRID = Grid(bits=3.5)  # the weight grid that every student is trained for

FINE_TUNING_RATE = RATE / 8  # for a teacher that knows more than the data could teach again
UNREAD_DATA_RATE = RATE / 3  # with no time for even a few passes over the data
LEAST_RATE_FACTOR = 0.1

# Each is the architectures to apply in turn, the likeliest to win first. With none, the teacher is only narrowed.
STUDENT_KINDS = (
    ("early-stride", "strided"),
    ("low-rank",),
    (),
    ("strided",),
    ("lower-resolution",),
    ("early-stride",),
    ("shallower",),
    ("depthwise",),
)
DEEP_LAYERS = 16  # from this many on, a shallower student is the likeliest to win

# As shares of the cost that is kept.
UNREAD_DATA_FIRST_CUT = 0.75  # with no time to learn again, the first student must keep most of what it knows
PRUNING_ROUND = 0.8
COST_TOLERANCE = 1.05  # a network this near its target cost is not pruned again

Trained = tuple[Network, Checkpoint]


class StudentSearch:
    """Adds checkpoints that are trained for `GRID`.

    If the user has `given` students, the search starts from those, and derives none from the teacher.
    """

    def __init__(self, context: SearchContext, store: Checkpoints, given: Sequence[Network]) -> None:
        self._context, self._store, self._given = context, store, given
        self.checkpoints = store.all

    def train_next(self, goal: Goal, cycles: Sequence[float]) -> None:
        """Add a checkpoint, in `cycles[0]` seconds. The later cycles tell the forecast how much time is to come."""
        index, cost = plan([each.progress for each in self.checkpoints], goal, cycles)
        if len(self.checkpoints) == 1:
            network, checkpoint = self._first_student(goal, cost, cycles[0])
        else:
            network, checkpoint = self._later_student(goal, index, cost, cycles[0])
        self._store.add(network, checkpoint)

    def _first_student(self, goal: Goal, cost: float, seconds: float) -> Trained:
        if self._given:
            return self._pick_given(seconds)
        if self._context.batches.data_unread:
            if trimmed := self._trim_word_model(goal, seconds):
                return trimmed
            cost = UNREAD_DATA_FIRST_CUT * self.checkpoints[0].progress.cost
        return self._pick_kind(cost, seconds)

    def _later_student(self, goal: Goal, index: int, cost: float, seconds: float) -> Trained:
        """Carry out the forecast's plan to cut checkpoint `index` to `cost`, where that can be done."""
        parent, data_unread = self.checkpoints[index], self._context.batches.data_unread
        if not index and self._given:  # a given student cannot be made larger, so it trains on
            index, parent = len(self.checkpoints) - 1, self.checkpoints[-1]
            cost = parent.progress.cost
        elif not index:  # the kind that was picked proved too small, so this task needs the teacher's own structure
            parent = structs.replace(parent, history=("narrower",), rate=self.checkpoints[1].rate)
        elif data_unread and parent.progress.metric < goal.aim:  # the forecast counts on passes that it will not get
            cost = parent.progress.cost
        factor = _rate_factor(cost / parent.progress.cost, cannot_relearn=data_unread and not self._given)
        return self._prune_and_train(
            self._store.network(index), parent, cost, Cycle(seconds, rate=factor * parent.rate)
        )

    def _trim_word_model(self, goal: Goal, seconds: float) -> Trained | None:
        """Try the cuts after which a word model need not learn its vocabulary again. None if none of them holds."""
        context, stopwatch = self._context, Stopwatch()
        if not context.evaluator.task.reads_sequence:
            return None

        def good_enough(network: Network) -> bool:
            return stopwatch.seconds < seconds and context.metric(network) >= goal.floor - goal.noise / 4

        found = word_models.trimmed(context.teacher, context.with_window, context.sample(word_models.ROWS), good_enough)
        if found is None:
            return None
        kind, network = found
        rate = FINE_TUNING_RATE if network.has_attention else UNREAD_DATA_RATE
        cycle = Cycle(schedule.training_seconds(seconds, stopwatch.seconds), rate=LEAST_RATE_FACTOR * rate)
        return self._prune_and_train(network, self._untrained(kind, rate), math.inf, cycle)

    def _pick_given(self, seconds: float) -> Trained:
        """Train each given student, uncut, for an equal time. Return the best."""
        cycle = Cycle(seconds / len(self._given))
        return _best(
            [
                self._prune_and_train(network, self._untrained(f"given student {number}", RATE), math.inf, cycle)
                for number, network in enumerate(self._given, 1)
            ]
        )

    def _pick_kind(self, cost: float, seconds: float) -> Trained:
        """Cut each kind of student to `cost` and train it briefly, for as many kinds as fit. Return the best."""
        all_kinds, cycle = Stopwatch(), Cycle(*schedule.first_kind_limits(seconds, self._context.batches.rows))
        results: list[Trained] = []
        for kind, network, rate in self._derived_students():
            this_kind = Stopwatch()
            # A derived student starts out refitted, which the full learning rate would undo.
            own_cycle = replace(cycle, rate=rate / 2)
            results.append(self._prune_and_train(network, self._untrained(kind, rate), cost, own_cycle))
            if len(results) == 1:
                cycle = Cycle(this_kind.seconds)
            if not schedule.has_time_for_a_kind(seconds - all_kinds.seconds, cycle.seconds):
                break
        return _best(results)

    def _derived_students(self) -> Iterator[tuple[str, Network, float]]:
        """The name, network and learning rate of each kind that applies to the teacher, the likeliest to win first."""
        context, teacher = self._context, self._context.teacher
        rate = FINE_TUNING_RATE if teacher.has_attention else UNREAD_DATA_RATE if context.batches.data_unread else RATE
        deep = len(teacher.weights) >= DEEP_LAYERS
        for kinds in sorted(STUDENT_KINDS, key=lambda kinds: not (deep and "shallower" in kinds)):
            network: Network | None = teacher
            for kind in kinds:
                network = network and derive(network, context.sample(refit.ROWS), kind)
            if network:
                yield " and ".join(kinds) or "narrower", network, rate
        # Last, the other extreme of learning rate, in case the guess from the teacher's structure was wrong.
        yield "narrower", teacher, RATE if teacher.has_attention else FINE_TUNING_RATE

    def _untrained(self, kind: str, rate: float) -> Checkpoint:
        return Checkpoint(self.checkpoints[0].progress, rate, (kind,))

    def _prune_and_train(self, network: Network, parent: Checkpoint, cost: float, cycle: Cycle) -> Trained:
        context, stopwatch, rounds = self._context, Stopwatch(), 0
        while (current := context.cost(network)) > cost * COST_TOLERANCE:
            # An untrained network is cut at one go: time spent on it while it is large is lost to the student.
            last = not parent.progress.seconds or current * PRUNING_ROUND**2 < cost
            network = prune_to_cost(network, context.sample(refit.ROWS), cost if last else current * PRUNING_ROUND)
            rounds += 1
            if last or context.cost(network) >= current:
                break
            recovery = Cycle(schedule.recovery_seconds(cycle.seconds), rate=cycle.rate / 2)
            network = train(network, context.batches, recovery)
        seconds = schedule.training_seconds(cycle.seconds, stopwatch.seconds)
        training = replace(cycle, seconds=seconds, grid=GRID)
        if not context.batches.data_unread:
            training = replace(
                training, seconds=schedule.shortened(seconds, context.budget.total, self._epoch_seconds(network))
            )
        network = train(network, context.batches, training)
        seconds = stopwatch.seconds
        metric = context.metric(on_grid(network, GRID), f"{parent.history[0]}: {network.parameters:,} weights, ")
        progress = Progress(context.cost(network), metric, parent.progress.seconds + seconds)
        pruned = f"pruned to {network.parameters:,} weights in {rounds} round(s), " if rounds else ""
        return network, Checkpoint(progress, parent.rate, (*parent.history, f"{pruned}distilled for {seconds:.0f} s"))

    def _epoch_seconds(self, network: Network) -> float:
        """An estimate, from a forward pass over one batch."""
        batches = self._context.batches
        rows, stopwatch = batches.sample(batch_size(network, batches)), Stopwatch()
        Forward(network, batches.teacher.device, exact=batches.teacher.exact)(rows)
        return schedule.STEP_PASSES * stopwatch.seconds * batches.rows / len(rows[0])


def _rate_factor(cost_kept: float, cannot_relearn: bool) -> float:
    """A smaller cut gets a lower learning rate, and a much lower one if there is no time to relearn what is lost."""
    return min(max(2 - 2 * cost_kept, LEAST_RATE_FACTOR) if cannot_relearn else max(1.4 - cost_kept, 0.6), 1)


def _best(results: Sequence[Trained]) -> Trained:
    return max(results, key=lambda result: result[1].progress.metric)
