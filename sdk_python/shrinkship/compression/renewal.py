"""Updating a shipped family: for each tier, the smallest change to its variant that reaches the new floor."""

import dataclasses
from collections.abc import Iterator, Sequence

from shrinkship.compression.candidates import Workshop
from shrinkship.compression.examiner import patch_bytes
from shrinkship.compression.export import runtime_of
from shrinkship.compression.network import Network
from shrinkship.compression.planning import Goal
from shrinkship.compression.selection import Demand
from shrinkship.compression.updates import nudge
from shrinkship.family import Family
from shrinkship_registry.records import VariantRecord

# Of the numbers, the share that may move. The first try is the second of these; how it goes decides which way to go on.
SHARES = (0.01, 0.035, 0.15, 1.0)


def renew(
    workshop: Workshop, previous: Family, demand: Demand, goal: Goal, runtimes: Sequence[str], seconds: float
) -> bool:
    """Whether the tier now has a candidate for each runtime. If not, a note says why."""
    job, tier = workshop.job, demand.tier.name
    if previous.contract != job.examiner.contract:
        job.note("The contract has changed, so the students are new.")
        return False
    for runtime in runtimes:
        shipped = _shipped(previous, tier, runtime)
        if shipped is None or shipped.state is None:
            job.note(f"Tier {tier!r} has no shipped {runtime} student to start from, so it gets a new one.")
            return False
        if not _renew(workshop, previous, shipped, demand, goal, seconds / len(runtimes)):
            job.note(
                f"No update of {shipped.signed.name} reached the floor of tier {tier!r}, so it gets a new student."
            )
            return False
    return True


def _shipped(previous: Family, tier: str, runtime: str) -> VariantRecord | None:
    floor = previous.record.floors.get(tier, float("inf"))
    served = [
        each for each in previous.record.variants if each.signed.runtime == runtime and each.signed.metric >= floor
    ]
    return min(served, key=lambda each: each.download_bytes, default=None)


def _renew(
    workshop: Workshop, previous: Family, shipped: VariantRecord, demand: Demand, goal: Goal, seconds: float
) -> bool:
    assert shipped.state
    job, base = workshop.job, previous.paths[shipped.signed.file.sha256]
    if any(each.previous == shipped.signed.file.sha256 and demand.accepts(each) for each in workshop.made):
        return True  # a higher tier shares the variant
    start = Network.load(previous.paths[shipped.state.sha256])

    def attempt(share: float) -> tuple[float, Network, float]:
        network = nudge(start, job.lessons, share, seconds / 2.5) if share else start
        metric = job.metric(network)
        job.say(f"{shipped.signed.name} with {share:.1%} of its numbers free: {job.examiner.task.name} {metric:.4f}")
        return share, network, metric

    def attempts() -> Iterator[tuple[float, Network, float]]:
        """Fewest changes first."""
        yield attempt(0)
        usual = attempt(SHARES[1])
        if usual[2] > goal.aim + goal.noise / 4:
            yield attempt(SHARES[0])
        yield usual
        yield from map(attempt, SHARES[2:])

    for share, network, metric in attempts():
        if metric < goal.floor:
            continue
        detail = f"{network.quantization}, with at most {share:.1%} of the shipped numbers changed"
        made = workshop.candidate(network, runtime_of(base), (), "update", detail)
        if made and demand.accepts(made):
            size = 0 if made.measured.signed.file == shipped.signed.file else patch_bytes(base, made.measured.path)
            workshop.made[-1] = dataclasses.replace(made, previous=shipped.signed.file.sha256, patch_bytes=size)
            return True
    return False
