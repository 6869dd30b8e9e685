"""Updating a shipped family: for each tier, the smallest change to its variant that reaches the new floor."""

import dataclasses
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from msgspec import structs

from shrinkship.compression.errors import ExportError
from shrinkship.compression.export import describe
from shrinkship.compression.graph.network import Network
from shrinkship.compression.search.context import SearchContext
from shrinkship.compression.search.export_and_measure import CandidateFiles
from shrinkship.compression.search.schedule import (
    LARGER_UPDATES,
    SMALLER_UPDATE,
    USUAL_UPDATE,
    UpdateAttempt,
    changed_share,
)
from shrinkship.compression.techniques.sparse_update import train_sparse_update
from shrinkship.compression.variants.choose import Candidate, TierTarget
from shrinkship.compression.variants.evaluate import patch_bytes
from shrinkship.family_files import FamilyFiles
from shrinkship_bridge.protocol.runtimes import runtime_of
from shrinkship_registry.meaning import declared
from shrinkship_registry.records import VariantRecord


class _Update(NamedTuple):
    changed_share: float
    network: Network
    metric: float


def update_shipped(
    context: SearchContext,
    files: CandidateFiles,
    previous: FamilyFiles,
    target: TierTarget,
    runtimes: Sequence[str],
    seconds: float,
) -> bool:
    """Whether the tier got a candidate for each runtime, in `seconds` of training each. If not, a note says why."""
    tier = target.tier.name
    if declared(previous.contract) != context.evaluator.contract:
        context.note("The contract has changed, so the students are new.")
        return False
    for runtime in runtimes:
        shipped = _shipped_variant(previous, target, runtime)
        if shipped is None or shipped.state is None:
            context.note(f"Tier {tier!r} has no shipped {runtime} student to start from, so it gets a new one.")
            return False
        if not _update_variant(context, files, previous, shipped, target, seconds):
            context.note(f"No update of {shipped.signed.name} met tier {tier!r}, so it gets a new student.")
            return False
    return True


def _shipped_variant(previous: FamilyFiles, target: TierTarget, runtime: str) -> VariantRecord | None:
    """What the tier was served. A new tier starts from the shipped tier whose floor is nearest its own."""
    floors = previous.record.floors
    floor = floors.get(target.tier.name, min(floors.values(), key=lambda each: abs(each - target.floor)))
    served = [
        each for each in previous.record.variants if each.signed.runtime == runtime and each.signed.metric >= floor
    ]
    return min(served, key=lambda each: each.download_bytes, default=None)


def _update_variant(
    context: SearchContext,
    files: CandidateFiles,
    previous: FamilyFiles,
    shipped: VariantRecord,
    target: TierTarget,
    seconds: float,
) -> bool:
    """Whether the shipped file, or an update of it, is now a candidate that the tier accepts."""
    assert shipped.state
    goal, base = context.goal(target.floor), previous.paths[shipped.signed.file.sha256]
    if any(each.previous == shipped.signed.file.sha256 and target.accepts(each) for each in files.candidates):
        return True  # a higher tier shares the variant
    start = Network.load(previous.paths[shipped.state.sha256])

    may_still_pass = context.metric(start) >= goal.floor - goal.noise / 2
    if may_still_pass and (unchanged := _as_shipped(context, shipped, base, start)):
        if target.accepts(unchanged):
            files.candidates.append(unchanged)
            return True
        if target.over_limits(unchanged):  # an update would be as large and as slow
            return False

    def train(attempt: UpdateAttempt) -> _Update:
        share = changed_share(attempt, start.parameters)
        network = train_sparse_update(start, context.batches, share, seconds * attempt.time_share)
        label = f"{shipped.signed.name} with {share:.1%} of its numbers free: "
        return _Update(share, network, context.metric(network, label))

    def updates() -> Iterator[_Update]:
        """Fewest changes first. The smaller update is trained only if the usual one has metric to spare."""
        usual = train(USUAL_UPDATE)
        if usual.metric > goal.aim + goal.noise / 4:
            yield train(SMALLER_UPDATE)
        yield usual
        yield from map(train, LARGER_UPDATES)

    for share, network, metric in updates():
        if metric < goal.floor:
            continue
        detail = f"{network.quantization}, with at most {share:.1%} of the shipped numbers changed"
        candidate = files.add_candidate(network, runtime_of(base), (), "update", detail)
        worse_as_a_file = candidate and (
            candidate.metric < metric - goal.noise / 4 or candidate.measured.deviation.too_far
        )
        if candidate and network.ranges and not target.meets_floor(candidate) and worse_as_a_file:
            # The shipped activation ranges keep the patch small, but these inputs have outgrown them.
            candidate = files.add_candidate(
                dataclasses.replace(network, ranges=[]), runtime_of(base), (), "update", detail
            )
        if candidate and target.over_limits(candidate):
            return False
        if candidate and target.accepts(candidate):
            identical = candidate.measured.signed.file == shipped.signed.file
            size = 0 if identical else patch_bytes(base, candidate.measured.path)
            files.candidates[-1] = dataclasses.replace(candidate, previous=shipped.signed.file.sha256, patch_bytes=size)
            return True
    return False


def _as_shipped(context: SearchContext, shipped: VariantRecord, path: Path, network: Network) -> Candidate | None:
    """The shipped file itself, scored on the new `val`.

    Written again, its bytes might differ, which would cost devices a patch and could change its embedding space.
    """
    last = shipped.stages[-1]
    try:
        measured = context.evaluator.measure(path)
    except ExportError as error:
        context.note(f"The shipped {shipped.signed.name} no longer runs here: {error}")
        return None
    if describe(path).runtime_version is None:  # then it needs the runtime that wrote it, and not today's
        signed = structs.replace(measured.signed, runtime_version=shipped.signed.runtime_version)
        measured = dataclasses.replace(measured, signed=signed)
    stage = measured.stage("update", f"{network.quantization}, as shipped", last.parameters, last.macs, last.delegated)
    unchanged = Candidate(measured, (stage,), network, shipped.signed.file.sha256, 0)
    context.say(f"{shipped.signed.name} as shipped: {unchanged}")
    return unchanged
