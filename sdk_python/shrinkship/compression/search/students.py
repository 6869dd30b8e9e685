"""The search for students: cycles of cutting and distilling, from the highest floor down to the lowest."""

import functools
import math
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import msgspec

from shrinkship.compression.graph.network import Network
from shrinkship.compression.graph.weight_grid import Grid, on_grid
from shrinkship.compression.search.context import SearchContext
from shrinkship.compression.search.forecast import FIRST_FLOOR, LATER_FLOOR, Goal, Progress, plan
from shrinkship.compression.techniques import refit, word_models
from shrinkship.compression.techniques.architectures import derive
from shrinkship.compression.techniques.pruning import prune_to_cost
from shrinkship.compression.training.loop import RATE, Cycle, train

GRID = Grid(bits=3.5)
GENTLE_RATE = RATE / 8  # for a teacher that knows more than the data could teach again
HURRIED_RATE = RATE / 3  # with no time for even a few passes over the data
LEAST_CALM = 0.1
STUDENT_KINDS = (
    ("early-stride", "strided"),
    ("low-rank",),
    (),
    ("strided",),
    ("early-stride",),
    ("shallower",),
    ("depthwise",),
)
DEEP = 16  # layers, from which on losing some is the likeliest winner
HEAT_ROWS = 50_000  # with fewer, a race shows only which student was hurt least by its cut
MILD_CUT = 0.75
ROUND = 0.8  # of the cost is left after one round of pruning


@dataclass(frozen=True)
class Checkpoint:
    """A trained student. `metric` is with its weights on `GRID`, and `history` says how it came about."""

    reached: Progress
    rate: float
    history: tuple[str, ...]


class _Journal(msgspec.Struct):
    rungs: list[Checkpoint] = []
    cycles_done: int = 0
    seconds: float = 0


class Search:
    """Each finished cycle is written to the job's folder, and a search that finds some there carries on from them."""

    def __init__(self, job: SearchContext, teacher_metric: float) -> None:
        self.job, self._file = job, job.folder / "search.json"
        self._load = functools.lru_cache(3)(Network.load)
        if self._file.exists():
            self._journal = msgspec.json.decode(self._file.read_bytes(), type=_Journal)
            job.deadline -= self._journal.seconds
            job.say(
                f"Resuming after {self._journal.cycles_done} cycle(s) and {self._journal.seconds:.0f} s of training"
            )
        else:
            self._journal = _Journal([Checkpoint(Progress(job.cost(job.teacher), teacher_metric, 0), RATE, ())])

    @property
    def rungs(self) -> list[Checkpoint]:
        return self._journal.rungs

    def network(self, index: int) -> Network:
        return self._load(self._path(index)).copy() if index else self.job.teacher

    def run(self, goals: Sequence[Goal], students: Sequence[Network], reserve: float) -> None:
        """Train until only `reserve` seconds are left."""
        schedule = [
            (place, share * (1 if place else 1.5))
            for place in range(len(goals))
            for share in (LATER_FLOOR if place else FIRST_FLOOR)
        ]
        while rest := schedule[self._journal.cycles_done :]:
            started, unit = time.monotonic(), (self.job.seconds_left - reserve) / sum(share for _, share in rest)
            if unit <= 0:
                return
            cycles = [unit * share for place, share in rest if place == rest[0][0]]
            # A cycle shorter than the race's would undo more than it mends, so its time goes to the later ones.
            if len(self.rungs) == 1 or len(cycles) <= 2 or cycles[0] > 1.2 * self.rungs[1].reached.seconds:
                network, rung = self._step(goals[rest[0][0]], cycles, students)
                network.save(self._path(len(self.rungs)))
                self.rungs.append(rung)
            self._journal.cycles_done += 1
            self._journal.seconds += time.monotonic() - started
            draft = self._file.with_suffix(".part")
            draft.write_bytes(msgspec.json.encode(self._journal))
            draft.replace(self._file)

    def _step(self, goal: Goal, cycles: Sequence[float], students: Sequence[Network]) -> tuple[Network, Checkpoint]:
        index, cost = plan([rung.reached for rung in self.rungs], goal, cycles)
        parent = self.rungs[index]
        hurried = not self.job.lessons.read_through
        if len(self.rungs) == 1:
            if hurried and not students and (trimmed := self._trim(goal, cycles[0])):
                return trimmed
            # With no time for even a few passes over the data, a student must keep most of what it knows.
            cost = MILD_CUT * parent.reached.cost if hurried else cost
            return self._race(students, cost, cycles[0])
        if not index and students:  # a given student cannot be made larger, so it trains on
            index, parent, cost = len(self.rungs) - 1, self.rungs[-1], self.rungs[-1].reached.cost
        elif not index:  # the race's winner proved too small, so this task needs the teacher's own structure
            parent = replace(parent, history=("narrower",), rate=self.rungs[1].rate)
        elif hurried and parent.reached.metric < goal.aim:  # the forecast counts on passes that it will not get
            cost = parent.reached.cost
        # The more that is left of what it has learned, the less it should be shaken.
        left = cost / parent.reached.cost
        calm = min(max(2 - 2 * left, LEAST_CALM) if hurried and not students else max(1.4 - left, 0.6), 1)
        return self._cycle(self.network(index), parent, cost, Cycle(cycles[0], rate=calm * parent.rate))

    def _trim(self, goal: Goal, seconds: float) -> tuple[Network, Checkpoint] | None:
        """A word model has cuts that cost it little, with no need to learn its vocabulary again."""
        job, end = self.job, time.monotonic() + seconds
        if not job.evaluator.task.reads_sequence:
            return None

        def good_enough(network: Network) -> bool:
            return time.monotonic() < end and job.metric(network) >= goal.floor - goal.noise / 4

        found = word_models.trimmed(job.teacher, job.with_window, job.sample(word_models.ROWS), good_enough)
        if found is None:
            return None
        kind, network = found
        rate = GENTLE_RATE if network.has_attention else HURRIED_RATE
        cycle = Cycle(max(end - time.monotonic(), seconds / 2), rate=LEAST_CALM * rate)
        return self._cycle(network, Checkpoint(self.rungs[0].reached, rate, (kind,)), math.inf, cycle)

    def _race(self, students: Sequence[Network], cost: float, seconds: float) -> tuple[Network, Checkpoint]:
        """Train kinds of student briefly, at one cost, for as many kinds as the time allows. Go on with the best."""
        job, end, results = self.job, time.monotonic() + seconds, []
        heat = Cycle(seconds / (len(students) or 2), math.inf if students else min(HEAT_ROWS / job.lessons.rows, 30))
        for kind, network, rate in self._entrants(students):
            started, start = time.monotonic(), Checkpoint(self.rungs[0].reached, rate, (kind,))
            cycle = replace(heat, rate=rate if students else rate / 2)  # a derived student starts out refitted
            results.append(self._cycle(network, start, math.inf if students else cost, cycle))
            heat = heat if len(results) > 1 or students else Cycle(time.monotonic() - started)
            if not students and time.monotonic() + heat.seconds / 2 > end:
                break
        return max(results, key=lambda result: result[1].reached.metric)

    def _entrants(self, students: Sequence[Network]) -> Iterator[tuple[str, Network, float]]:
        """The likeliest winners come first."""
        teacher = self.job.teacher
        if students:
            yield from ((f"given student {number}", each, RATE) for number, each in enumerate(students, 1))
            return
        rate = GENTLE_RATE if teacher.has_attention else RATE if self.job.lessons.read_through else HURRIED_RATE
        deep = len(teacher.weights) >= DEEP
        for kinds in sorted(STUDENT_KINDS, key=lambda kinds: not (deep and "shallower" in kinds)):
            network: Network | None = teacher
            for kind in kinds:
                network = network and derive(network, self.job.sample(refit.ROWS), kind)
            if network:
                yield " and ".join(kinds) or "narrower", network, rate
        yield "narrower", teacher, RATE if teacher.has_attention else GENTLE_RATE

    def _cycle(self, network: Network, parent: Checkpoint, cost: float, cycle: Cycle) -> tuple[Network, Checkpoint]:
        job, started, rounds = self.job, time.monotonic(), 0
        # The teacher is cut at one go: time spent on a large network is time that the student does not get.
        while (now := job.cost(network)) > cost * 1.05:
            last = not parent.reached.seconds or now * ROUND**2 < cost
            network, rounds = prune_to_cost(network, job.sample(refit.ROWS), cost if last else now * ROUND), rounds + 1
            if last or job.cost(network) >= now:
                break
            network = train(network, job.lessons, Cycle(cycle.seconds / 25, rate=cycle.rate / 2))
        left = max(cycle.seconds - (time.monotonic() - started), cycle.seconds / 2)
        network = train(network, job.lessons, replace(cycle, seconds=left, grid=GRID))
        seconds = time.monotonic() - started
        metric = job.metric(on_grid(network, GRID), f"{parent.history[0]}: {network.parameters:,} weights, ")
        reached = Progress(job.cost(network), metric, parent.reached.seconds + seconds)
        pruned = f"pruned to {network.parameters:,} weights in {rounds} round(s), " if rounds else ""
        return network, Checkpoint(reached, parent.rate, (*parent.history, f"{pruned}distilled for {seconds:.0f} s"))

    def _path(self, index: int) -> Path:
        return self.job.folder / f"rung-{index}.safetensors"
