"""Find the tensors in an ONNX file. Protobuf libraries do not tell offsets, so this walks the wire format."""

from collections.abc import Iterator

from shrinkship_registry.delta.tensor import Tensor, UnreadableError

_MAX_DEPTH = 48
# The fields that lead from a model to its tensors, numbered as in `onnx.proto`.
_CHILDREN = {
    "model": {7: "graph", 25: "function"},
    "function": {7: "node"},
    "graph": {1: "node", 5: "tensor"},
    "node": {5: "attribute"},
    "attribute": {5: "tensor", 6: "graph", 10: "tensor", 11: "graph"},
}
_DIMS, _DATA_TYPE, _FIXED_WIDTH_DATA = 1, 2, (4, 9, 10)
_FLOAT_WIDTHS = {1: 4, 10: 2, 11: 8, 16: 2}
_INT_WIDTHS = {4: 2, 5: 2, 6: 4, 7: 8, 12: 4, 13: 8}


def is_onnx(data: bytes) -> bool:
    """A model opens with its `ir_version` field."""
    return data[:1] == b"\x08"


def onnx_tensors(data: bytes) -> Iterator[Tensor]:
    return _walk(data, range(len(data)), "model", 0)


def _varint(data: bytes, position: int, end: int) -> tuple[int, int]:
    value = 0
    for count, byte in enumerate(data[position : min(position + 10, end)]):
        value |= (byte & 127) << 7 * count
        if byte < 128:
            return value, position + count + 1
    raise UnreadableError


def _fields(data: bytes, span: range) -> Iterator[tuple[int, int | range]]:
    """Each field's number, with its value if it is a varint and else the range of its bytes."""
    position = span.start
    while position < span.stop:
        tag, position = _varint(data, position, span.stop)
        number, wire_type = divmod(tag, 8)
        if number == 0 or wire_type not in (0, 1, 2, 5):
            raise UnreadableError
        if wire_type in (0, 2):
            value, position = _varint(data, position, span.stop)
        else:
            value = 8 if wire_type == 1 else 4
        if wire_type == 0:
            yield number, value
            continue
        if position + value > span.stop:
            raise UnreadableError
        yield number, range(position, position + value)
        position += value


def _walk(data: bytes, span: range, kind: str, depth: int) -> Iterator[Tensor]:
    if depth > _MAX_DEPTH:
        raise UnreadableError
    if kind == "tensor":
        yield from _tensor(data, span)
        return
    for number, value in _fields(data, span):
        if isinstance(value, range) and number in _CHILDREN[kind]:
            yield from _walk(data, value, _CHILDREN[kind][number], depth + 1)


def _tensor(data: bytes, span: range) -> Iterator[Tensor]:
    rows, data_type, payload = 0, 0, range(0)
    for number, value in _fields(data, span):
        if isinstance(value, range):
            payload = value if number in _FIXED_WIDTH_DATA else payload
        elif number == _DIMS:
            rows = rows or value
        elif number == _DATA_TYPE:
            data_type = value
    width = _FLOAT_WIDTHS.get(data_type) or _INT_WIDTHS.get(data_type, 1)
    yield Tensor(payload.start, len(payload), width, data_type in _FLOAT_WIDTHS, rows)
