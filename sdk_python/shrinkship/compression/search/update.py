"""Updating a shipped family: for each tier, the smallest change to its variant that reaches the new floor."""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path

from msgspec import structs

from shrinkship.compression.errors import ExportError
from shrinkship.compression.export import describe
from shrinkship.compression.graph.network import Network
from shrinkship.compression.search.files_for_tier import Workshop
from shrinkship.compression.search.forecast import Goal
from shrinkship.compression.techniques.sparse_update import train_sparse_update
from shrinkship.compression.variants.choose import Candidate, TierTarget
from shrinkship.compression.variants.evaluate import patch_bytes
from shrinkship.family_files import FamilyFiles
from shrinkship_bridge.protocol.runtimes import runtime_of
from shrinkship_registry.meaning import declared
from shrinkship_registry.records import VariantRecord

# The share of the numbers that may move, and of the tier's time for the try. What is left is for a new student.
FEWER, USUAL, MORE = (0.01, 0.3), (0.035, 0.36), ((0.15, 0.14), (1.0, 0.12))


def update_shipped(
    workshop: Workshop, previous: FamilyFiles, target: TierTarget, goal: Goal, runtimes: Sequence[str], seconds: float
) -> bool:
    """Whether the tier now has a candidate for each runtime. If not, a note says why."""
    job, tier = workshop.job, target.tier.name
    if declared(previous.contract) != job.evaluator.contract:
        job.note("The contract has changed, so the students are new.")
        return False
    for runtime in runtimes:
        shipped = _shipped(previous, target, runtime)
        if shipped is None or shipped.state is None:
            job.note(f"Tier {tier!r} has no shipped {runtime} student to start from, so it gets a new one.")
            return False
        if not _renew(workshop, previous, shipped, target, goal, seconds / len(runtimes)):
            job.note(f"No update of {shipped.signed.name} met tier {tier!r}, so it gets a new student.")
            return False
    return True


def _shipped(previous: FamilyFiles, target: TierTarget, runtime: str) -> VariantRecord | None:
    """What the tier was served. A new tier starts from the shipped tier whose floor is nearest its own."""
    floors = previous.record.floors
    floor = floors.get(target.tier.name, min(floors.values(), key=lambda each: abs(each - target.floor)))
    served = [
        each for each in previous.record.variants if each.signed.runtime == runtime and each.signed.metric >= floor
    ]
    return min(served, key=lambda each: each.download_bytes, default=None)


def _renew(
    workshop: Workshop, previous: FamilyFiles, shipped: VariantRecord, target: TierTarget, goal: Goal, seconds: float
) -> bool:
    assert shipped.state
    job, base = workshop.job, previous.paths[shipped.signed.file.sha256]
    if any(each.previous == shipped.signed.file.sha256 and target.accepts(each) for each in workshop.made):
        return True  # a higher tier shares the variant
    start = Network.load(previous.paths[shipped.state.sha256])

    if job.metric(start) >= goal.floor - goal.noise / 2 and (same := _as_shipped(workshop, shipped, base, start)):
        if target.accepts(same):
            workshop.made.append(same)
            return True
        if target.over_limits(same):  # as every update of it would be
            return False

    def attempt(share: float, time: float) -> tuple[float, Network, float]:
        network = train_sparse_update(start, job.lessons, share, seconds * time)
        return share, network, job.metric(network, f"{shipped.signed.name} with {share:.1%} of its numbers free: ")

    def attempts() -> Iterator[tuple[float, Network, float]]:
        """Fewest changes first."""
        usual = attempt(*USUAL)
        if usual[2] > goal.aim + goal.noise / 4:
            yield attempt(*FEWER)
        yield usual
        yield from itertools.starmap(attempt, MORE)

    for share, network, metric in attempts():
        if metric < goal.floor:
            continue
        detail = f"{network.quantization}, with at most {share:.1%} of the shipped numbers changed"
        made = workshop.candidate(network, runtime_of(base), (), "update", detail)
        worse = made and (made.metric < metric - goal.noise / 4 or made.measured.deviation.too_far)
        if made and network.ranges and not target.meets_floor(made) and worse:
            # The shipped activation ranges keep the patch small, but these inputs have outgrown them.
            made = workshop.candidate(dataclasses.replace(network, ranges=[]), runtime_of(base), (), "update", detail)
        if made and target.over_limits(made):
            return False
        if made and target.accepts(made):
            size = 0 if made.measured.signed.file == shipped.signed.file else patch_bytes(base, made.measured.path)
            workshop.made[-1] = dataclasses.replace(made, previous=shipped.signed.file.sha256, patch_bytes=size)
            return True
    return False


def _as_shipped(workshop: Workshop, shipped: VariantRecord, path: Path, network: Network) -> Candidate | None:
    """The very file, scored on today's `val`. Written again it might differ, which would cost a patch and a space."""
    job, last = workshop.job, shipped.stages[-1]
    try:
        measured = job.evaluator.measure(path)
    except ExportError as error:
        job.note(f"The shipped {shipped.signed.name} no longer runs here: {error}")
        return None
    if describe(path).runtime_version is None:  # then it needs the runtime that wrote it, and not today's
        signed = structs.replace(measured.signed, runtime_version=shipped.signed.runtime_version)
        measured = dataclasses.replace(measured, signed=signed)
    stage = measured.stage("update", f"{network.quantization}, as shipped", last.parameters, last.macs, last.delegated)
    same = Candidate(measured, (stage,), network, shipped.signed.file.sha256, 0)
    job.say(f"{shipped.signed.name} as shipped: {same}")
    return same
