"""Reads a `.pte` file's input and output names, and the backends that it needs."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from shrinkship.compression.errors import ExportError
from shrinkship.compression.export.exporter import ModelFile
from shrinkship_registry.delta.flatbuffer import Buffer
from shrinkship_registry.delta.tensor import UnreadableError

# Fields of ExecuTorch's `program.fbs`: a program's plans, and then a plan's own.
_PLANS, _NAME, _CONTAINERS, _DELEGATES = 1, 0, 1, 7


def describe_pte(path: Path) -> ModelFile:
    try:
        [plan] = [each for each in Buffer(path.read_bytes()).root(0).tables(_PLANS) if each.key(_NAME) == b"forward"]
        backends = {each.key(0).decode().lower().removesuffix("backend") for each in plan.tables(_DELEGATES)}
        inputs, outputs = (plan.table(_CONTAINERS).text(field) if plan.has(_CONTAINERS) else b"" for field in (0, 1))
    except (UnreadableError, ValueError) as error:
        raise ExportError("it is damaged, or is no ExecuTorch program with a method named forward") from error
    return ModelFile(_leaf_names(inputs), _leaf_names(outputs), tuple(sorted(backends)))


def _leaf_names(tree: bytes) -> tuple[str, ...]:
    """The tensors' names, from a serialized pytree spec. Empty unless every tensor has a name."""

    def names(node: dict[str, Any], name: str) -> Iterator[str]:
        if node["type"] is None:
            yield name
        keys = json.loads(node["context"]) if node["type"] in ("builtins.dict", "collections.OrderedDict") else None
        for index, child in enumerate(node["children_spec"]):
            key = keys[index] if keys else index if name else ""
            yield from names(child, f"{name}.{key}" if name else str(key))

    try:
        found = tuple(names(json.loads(tree)[1], ""))
    except (ValueError, LookupError, TypeError, RecursionError):  # other exporters need not write a spec
        return ()
    return found if all(found) else ()
