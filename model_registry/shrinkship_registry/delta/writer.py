"""Lay blocks out as a patch: their descriptions in the control lane, and their bytes in lanes of like bytes."""

from collections.abc import Sequence
from typing import NamedTuple

from shrinkship_bridge import patch
from shrinkship_bridge.protocol.basics import File
from shrinkship_registry.delta.deflate import deflate_numbers, deflate_text
from shrinkship_registry.delta.planes import Plane, varint

TEXT = "text"
_CONTROL = "control"


class Block(NamedTuple):
    size: int
    source: int = patch.ZEROS
    source_offset: int = 0
    planes: Sequence[tuple[str, Plane]] = ()
    """Each with the name of its lane."""
    stamps: Sequence[int] = ()


def _signed(value: int) -> bytes:
    return varint(2 * value if value >= 0 else -2 * value - 1)


class Writer:
    def __init__(self) -> None:
        self._control: list[bytes] = []
        self._lanes = {_CONTROL: self._control}
        self._written = 0
        self._shifts, self._places = [0, 0], [0, 0]

    def add(self, block: Block) -> None:
        flags = block.source + patch.WIDTH_UNIT * len(block.planes) + patch.STAMPED * bool(block.stamps)
        self._control.append(bytes([flags]) + varint(block.size))
        if block.source != patch.ZEROS:
            self._step(self._shifts, block.source != patch.BASE, block.source_offset - self._written)
        for lane, plane in block.planes:
            self._plane(lane, plane)
        if block.stamps:
            self._control.append(varint(len(block.stamps)))
            for index, place in enumerate(block.stamps):
                self._step(self._places, index > 0, place)
        self._written += block.size

    def _step(self, registers: list[int], index: int, value: int) -> None:
        self._control.append(_signed(value - registers[index]))
        registers[index] = value

    def _plane(self, name: str, plane: Plane) -> None:
        lane = 0
        if plane.payload:
            name = {patch.PACKED: "packed", patch.SPARSE: "gaps"}.get(plane.coding, name)
            self._lanes.setdefault(name, []).append(plane.payload)
            lane = list(self._lanes).index(name)
        self._control.append(bytes([plane.coding + patch.CODING_UNIT * lane]) + plane.arguments)
        if plane.values:
            self._plane("values", plane.values)

    def finish(self, base: File, target: File) -> list[bytes]:
        """The patch, in parts."""
        lanes = [
            deflate_text(pieces) if name in (_CONTROL, TEXT) else deflate_numbers(pieces)
            for name, pieces in self._lanes.items()
        ]
        hashes = bytes.fromhex(base.sha256)[: patch.BASE_HASH_BYTES] + bytes.fromhex(target.sha256)
        numbers = map(varint, [target.size, len(lanes), *map(len, lanes)])
        return [patch.MAGIC, bytes([patch.PATCH_FORMAT]), hashes, *numbers, *lanes]
