"""Decide the blocks that rebuild a target from a base."""

from collections import deque
from collections.abc import Iterator

import numpy as np

from shrinkship_bridge.patch import BASE, MAX_BLOCK, RAW, ZEROS, Bytes
from shrinkship_registry.delta.layout import Layout
from shrinkship_registry.delta.matching import Container, match_bytes
from shrinkship_registry.delta.pairing import Source, pair_tensors
from shrinkship_registry.delta.planes import Plane, code_plane, split_planes
from shrinkship_registry.delta.tensor import Tensor
from shrinkship_registry.delta.writer import TEXT, Block

_NOTHING = Source(ZEROS, 0, np.zeros(0, np.uint8))


def plan_blocks(base: Layout, target: Layout) -> Iterator[Block]:
    container, sources = Container(target), pair_tensors(base, target)
    matches = deque(match_bytes(Container(base), container))
    for gap, tensor in zip(target.gaps, [*target.tensors, None], strict=True):
        position = gap.start
        while matches and matches[0].offset < gap.stop:
            offset, source, size = matches.popleft()
            yield from _literal(target, container, position, offset)
            for start, stop in _cut(0, size):
                residual = container.residual(offset + start, base.data[source + start : source + stop])
                planes = [("edits", code_plane(residual))] if residual.any() else []
                yield Block(stop - start, BASE, source + start, planes)
            position = offset + size
        yield from _literal(target, container, position, gap.stop)
        if tensor:
            yield from _tensor(target, tensor, sources[tensor])


def _cut(start: int, stop: int) -> Iterator[tuple[int, int]]:
    return ((first, min(first + MAX_BLOCK, stop)) for first in range(start, stop, MAX_BLOCK))


def _literal(target: Layout, container: Container, first: int, last: int) -> Iterator[Block]:
    for start, stop in _cut(first, last):
        if target.data[start:stop].any():
            text = container.residual(start, np.zeros(stop - start, np.uint8)).tobytes()
            yield Block(len(text), planes=[(TEXT, Plane(RAW, b"", text))])
        else:
            yield Block(stop - start)


def _tensor(target: Layout, tensor: Tensor, sources: list[Source]) -> Iterator[Block]:
    """A tensor's blocks. The first tries every source, and the rest use the cheapest for as far as it reaches."""
    data, stamps = target.of(tensor), target.stamps.get(tensor, [])
    if stamps:
        # A stamp covers one block, so the block must not end where a shorter source does.
        sources = [source for source in sources if len(source.data) >= len(data)]
    head = min(len(data), MAX_BLOCK, *(len(source.data) for source in sources))
    tried = [(_block(tensor, data, source, 0, head), source) for source in [*sources, _NOTHING]]
    first, source = min(tried, key=lambda pair: sum(plane.cost for _, plane in pair[0].planes))
    reach = min(len(source.data), len(data))
    for chosen, begin, end in ((source, 0, reach), (_NOTHING, reach, len(data))):
        for start, stop in _cut(begin, end):
            reusable = (start, stop, chosen.kind) == (0, head, first.source)
            yield (first if reusable else _block(tensor, data, chosen, start, stop))._replace(stamps=stamps)


def _block(tensor: Tensor, data: Bytes, source: Source, start: int, stop: int) -> Block:
    part = data[start:stop]
    prediction = np.zeros_like(part) if source.kind == ZEROS else source.prediction(start, stop)
    planes = [] if np.array_equal(part, prediction) else split_planes(part, prediction, tensor.width)
    coded = [(_lane(tensor, source, index), code_plane(plane)) for index, plane in enumerate(planes)]
    return Block(len(part), source.kind, source.offset + start, coded)


def _lane(tensor: Tensor, source: Source, index: int) -> str:
    """The name of a plane's lane. Planes of one kind share one, so that short ones can share a Huffman table."""
    if index < (tensor.width // 2 if tensor.floating else min(tensor.width - 1, 1)):
        return "noise"
    kind = f"float{min(tensor.width - index, 2)}" if tensor.floating else f"int{min(index, 2)}"
    return kind if source.kind == ZEROS else f"{kind} residual"
