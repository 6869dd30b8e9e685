"""Which patches to build, and which to offer. No I/O."""

import heapq
from collections import defaultdict
from collections.abc import Iterable, Sequence

from shrinkship_bridge.protocol.basics import EMPTY, File
from shrinkship_bridge.protocol.offer import Patch
from shrinkship_registry.records import FamilyRecord

# Every check-in carries the routes, so they pass through no more files than this, however many releases there are.
MAX_STOPS = 32


def plausible_bases(family: FamilyRecord, older: Sequence[FamilyRecord]) -> dict[File, set[str]]:
    """For each file that devices download, the hashes of the older files that are worth patching from."""
    bases: dict[File, set[str]] = {file: set() for file in family.public_files}
    for old in older:
        for name in family.assets.keys() & old.assets.keys():
            bases[family.assets[name]].add(old.assets[name].sha256)
        for variant in family.variants:
            new = variant.signed
            alike = [each.signed for each in old.variants if each.signed.runtime == new.runtime]
            # The search may rename a student, and one of the same size most likely has the same layers.
            nearest = sorted(alike, key=lambda each: (abs(each.file.size - new.file.size), each.name != new.name))[:1]
            namesakes = [each for each in alike if each.name == new.name]
            bases[new.file].update(each.file.sha256 for each in nearest + namesakes)
    for variant in family.variants:
        if variant.previous:
            bases[variant.signed.file].add(variant.previous)
    return {file: hashes - {file.sha256, EMPTY.sha256} for file, hashes in bases.items()}


def cheapest_routes(target: str, patches: Iterable[Patch]) -> tuple[Patch, ...]:
    """The full download, and the first step of the cheapest route from each file that has a cheaper one than that."""
    into: dict[str, list[Patch]] = defaultdict(list)
    for patch in patches:
        into[patch.target.sha256].append(patch)
    full = min((patch for patch in into[target] if patch.base == EMPTY.sha256), key=lambda patch: patch.file.size)
    costs, steps, queue = {target: 0}, {EMPTY.sha256: full}, [(0, target)]
    stops = set[str]()
    while queue and len(stops) < MAX_STOPS:
        cost, file = heapq.heappop(queue)
        stops.add(file)
        for patch in into[file]:
            through = cost + patch.file.size
            if patch.base != EMPTY.sha256 and through < costs.get(patch.base, full.file.size):
                costs[patch.base], steps[patch.base] = through, patch
                heapq.heappush(queue, (through, patch.base))
    return tuple(steps.values())
