"""Find the tensors in an ExecuTorch file. Field numbers follow its `program.fbs` and XNNPACK's `schema.fbs`."""

from collections.abc import Iterator
from math import prod
from typing import TypeVar

from shrinkship_registry.delta.flatbuffer import Buffer, Table
from shrinkship_registry.delta.tensor import Tensor, UnreadableError

T = TypeVar("T")

# Type codes, as (width, floating). Every other type is made of bytes.
_BYTES, _HALF, _FLOAT, _INT = (1, False), (2, True), (4, True), (4, False)
_SCALAR_TYPES = {2: (2, False), 3: _INT, 4: (8, False), 5: _HALF, 6: _FLOAT, 7: (8, True), 14: _INT, 15: _HALF}
_XNNPACK_TYPES = {1: _FLOAT, 2: _HALF, 5: _INT, 7: _INT, 12: _INT, 14: _HALF}
_TENSOR_VALUE, _QUANTIZED_VALUE = 5, 2
# For each kind of quantization with a buffer of scales: the field that names it, and its type.
_SCALES = {1: (2, _FLOAT), 4: (4, _HALF)}


def is_pte(data: bytes) -> bool:
    return data[4:6] == b"ET" and data[8:10] == b"eh"


def pte_tensors(data: bytes) -> Iterator[Tensor]:
    buffer = Buffer(data)
    program, first = buffer.root(0), buffer.read("Q", 24)
    segments = [Tensor(first + entry.number(0, "Q"), entry.number(1, "Q")) for entry in program.tables(4)]
    named = {entry.key(0): _at(segments, entry.number(1, "I")) for entry in program.tables(7)}
    if program.has(5):
        yield from _constants(program, segments)
    for segment in segments:
        if data[segment.offset + 4 : segment.offset + 8] == b"XH00":
            yield from _delegated(buffer, segment.offset, named)
    # Named data that no XNNPACK graph described is still worth pairing and stamping.
    yield from named.values()


def _at(items: list[T], index: int) -> T:
    if index >= len(items):
        raise UnreadableError
    return items[index]


def _constants(program: Table, segments: list[Tensor]) -> Iterator[Tensor]:
    offsets = program.table(5).numbers(1, "Q")
    for plan in program.tables(1):
        for value in plan.tables(2):
            if value.number(0, "B") != _TENSOR_VALUE:
                continue
            tensor = value.table(1)
            index = tensor.number(5, "I")
            # A tensor with an allocation is mutable, and its index refers to another segment.
            if index and not tensor.has(6):
                width, floating = _SCALAR_TYPES.get(tensor.number(0, "b"), _BYTES)
                shape = tensor.numbers(2, "i")[:16]
                start = _at(segments, program.table(5).number(0, "I")).offset + _at(offsets, index)
                yield Tensor(start, prod(shape) * width, width, floating, shape[0] if shape else 1)


def _delegated(buffer: Buffer, start: int, named: dict[bytes, Tensor]) -> Iterator[Tensor]:
    graph, inline = buffer.root(start + buffer.read("I", start + 10)), start + buffer.read("I", start + 18)
    constants = [
        named.get(entry.key(2)) or Tensor(inline + entry.number(0, "Q"), entry.number(1, "Q"))
        for entry in graph.tables(8)
    ]

    def constant(index: int, kind: tuple[int, bool], rows: int) -> Tensor:
        return _at(constants, index)._replace(width=kind[0], floating=kind[1], rows=rows)

    for value in graph.tables(2):
        quantized = value.table(1) if value.number(0, "B") == _QUANTIZED_VALUE else None
        tensor = quantized.table(0) if quantized else value.table(1)
        shape = tensor.numbers(2, "I")
        rows = shape[0] if shape else 1
        if index := tensor.number(3, "I"):
            yield constant(index, _XNNPACK_TYPES.get(tensor.number(0, "h"), _BYTES), rows)
        if quantized and quantized.number(1, "B") in _SCALES:
            field, kind = _SCALES[quantized.number(1, "B")]
            if index := quantized.table(2).number(field, "I"):
                yield constant(index, kind, rows)
