"""The search for students: cycles of cutting and distilling, from the highest floor down to the lowest."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import msgspec

from shrinkship.compression.grid import Grid, on_grid
from shrinkship.compression.job import Job
from shrinkship.compression.network import Network
from shrinkship.compression.planning import FIRST_FLOOR, LATER_FLOOR, Goal, Reached, plan
from shrinkship.compression.pruning import prune_to_cost
from shrinkship.compression.students import STUDENTS, derive
from shrinkship.compression.training import RATE, Cycle, train

GRID = Grid(bits=3.5)
GENTLE_RATE = RATE / 8  # for a teacher that knows more than the data could teach again
ROUND = 0.8  # of the cost is left after one round of pruning


@dataclass(frozen=True)
class Rung:
    """A trained student. `metric` is with its weights on `GRID`, and `history` says how it came about."""

    reached: Reached
    rate: float
    history: tuple[str, ...]


class _Journal(msgspec.Struct):
    rungs: list[Rung] = []
    cycles_done: int = 0
    seconds: float = 0


class Search:
    """Each finished cycle is written to the job's folder, and a search that finds some there carries on from them."""

    def __init__(self, job: Job, teacher_metric: float) -> None:
        self.job, self._file = job, job.folder / "search.json"
        if self._file.exists():
            self._journal = msgspec.json.decode(self._file.read_bytes(), type=_Journal)
            job.deadline -= self._journal.seconds
            job.say(
                f"Resuming after {self._journal.cycles_done} cycle(s) and {self._journal.seconds:.0f} s of training"
            )
        else:
            self._journal = _Journal([Rung(Reached(job.cost(job.teacher), teacher_metric, 0), RATE, ())])

    @property
    def rungs(self) -> list[Rung]:
        return self._journal.rungs

    def network(self, index: int) -> Network:
        return Network.load(self._path(index)) if index else self.job.teacher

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
            index, cost = plan([rung.reached for rung in self.rungs], goals[rest[0][0]], cycles)
            if len(self.rungs) == 1:
                network, rung = self._race(students, cost, cycles[0])
            else:
                network, rung = self._cycle(
                    self.network(index), self.rungs[index], cost, cycles[0], self.rungs[-1].rate
                )
            network.save(self._path(len(self.rungs)))
            self.rungs.append(rung)
            self._journal.cycles_done += 1
            self._journal.seconds += time.monotonic() - started
            draft = self._file.with_suffix(".part")
            draft.write_bytes(msgspec.json.encode(self._journal))
            draft.replace(self._file)

    def _race(self, students: Sequence[Network], cost: float, seconds: float) -> tuple[Network, Rung]:
        """Train each kind of student briefly, at one cost, and go on with the best."""
        job, teacher, end = self.job, self.rungs[0], time.monotonic() + seconds
        entrants = [(f"given student {number}", each, RATE) for number, each in enumerate(students, 1)]
        if not students:
            entrants = [("narrower", job.teacher, RATE), ("narrower", job.teacher, GENTLE_RATE)]
            entrants += [(kind, each, RATE) for kind in STUDENTS if (each := derive(job.teacher, job.sample(), kind))]
        results = []
        for place, (kind, network, rate) in enumerate(entrants):
            start = Rung(teacher.reached, rate, (kind,))
            share = max(end - time.monotonic(), seconds / 2 / len(entrants)) / (len(entrants) - place)
            results.append(self._cycle(network, start, job.cost(network) if students else cost, share, rate))
        return max(results, key=lambda result: result[1].reached.metric)

    def _cycle(self, network: Network, parent: Rung, cost: float, seconds: float, rate: float) -> tuple[Network, Rung]:
        job, end, rounds = self.job, time.monotonic() + seconds, 0
        # The teacher is cut at one go: time spent on a large network is time that the student does not get.
        while (now := job.cost(network)) > cost * 1.05:
            last = not parent.reached.seconds or now * ROUND**2 < cost
            network, rounds = prune_to_cost(network, job.sample(), cost if last else now * ROUND), rounds + 1
            if last or job.cost(network) >= now:
                break
            network = train(network, job.lessons, Cycle(seconds=seconds / 25, rate=rate / 2))
        network = train(
            network, job.lessons, Cycle(seconds=max(end - time.monotonic(), seconds / 2), rate=rate, grid=GRID)
        )
        reached = Reached(job.cost(network), job.metric(on_grid(network, GRID)), parent.reached.seconds + seconds)
        pruned = f"pruned to {network.parameters:,} weights in {rounds} round(s), " if rounds else ""
        rung = Rung(reached, rate, (*parent.history, f"{pruned}distilled for {seconds:.0f} s"))
        job.say(f"{rung.history[0]}: {network.parameters:,} weights, {job.examiner.task.name} {reached.metric:.4f}")
        return network, rung

    def _path(self, index: int) -> Path:
        return self.job.folder / f"rung-{index}.safetensors"
