"""Which patches lead to a file in the fewest bytes. No I/O."""

import heapq
from collections.abc import Collection, Sequence

from shrinkship_bridge.protocol.basics import EMPTY, File
from shrinkship_bridge.protocol.offer import Patch

_PATCH_OVERHEAD = 4096


def cheapest_chain(patches: Sequence[Patch], held: Collection[str], target: File) -> list[Patch] | None:
    """The patches with the fewest bytes that lead from a held file, or from nothing, to `target`.

    Only the target's size is signed, so it bounds every step and the whole download.
    """
    limit = 2 * target.size + _PATCH_OVERHEAD
    leading_to: dict[str, list[int]] = {}
    for index, patch in enumerate(patches):
        if patch.target.size <= limit and (patch.target.sha256 != target.sha256 or patch.target == target):
            leading_to.setdefault(patch.target.sha256, []).append(index)
    queue: list[tuple[int, str, tuple[int, ...]]] = [(0, target.sha256, ())]
    while queue:
        cost, sha256, chain = heapq.heappop(queue)
        if cost > limit:
            break
        if sha256 in held or sha256 == EMPTY.sha256:
            return [patches[index] for index in chain]
        for index in leading_to.pop(sha256, ()):
            heapq.heappush(queue, (cost + patches[index].file.size, patches[index].base, (index, *chain)))
    return None
