"""The OpenAPI document, made from the routes' annotations."""

import inspect
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from importlib.metadata import version
from types import NoneType
from typing import Any, get_type_hints

import msgspec
from flask import Response

from shrinkship_registry.admin.access import Role
from shrinkship_registry.admin.common import Problem

Json = dict[str, Any]

_BYTES = {"application/octet-stream": {"schema": {"type": "string", "format": "binary"}}}
_OF_FILES = {
    "206": {"description": "The part that `Range` asked for.", "content": _BYTES},
    "304": {"description": "The caller has the file already."},
}
_IN_BUCKET = {
    "description": "The file is in a bucket, at a URL that works for a while.",
    "headers": {"Location": {"required": True, "schema": {"type": "string"}}},
}
_RETRY_AFTER = {"Retry-After": {"required": True, "description": "Seconds.", "schema": {"type": "integer"}}}
_PART = re.compile(r"<(\w+)>")


@dataclass(frozen=True)
class Route:
    """`types` are the view's annotations. `upload` says that the body is a file, which the view reads itself."""

    method: str
    path: str
    role: Role | None
    name: str
    summary: str
    types: dict[str, Any]
    status: int = 200
    upload: bool = False

    @classmethod
    def of(cls, view: Callable[..., object], method: str, path: str, role: Role | None, **more: Any) -> "Route":
        types = get_type_hints(view, include_extras=True)
        return cls(method, path, role, view.__name__, inspect.getdoc(view) or "", types, **more)


def document(routes: Sequence[Route]) -> Json:
    kinds = [Problem, *(kind for route in routes for kind in route.types.values() if kind is not Response)]
    references, components = msgspec.json.schema_components(kinds, ref_template="#/components/schemas/{name}")
    schemas = dict(zip(kinds, references, strict=True))
    paths: dict[str, Json] = {}
    for route in routes:
        operations = paths.setdefault(_PART.sub(r"{\1}", route.path), {})
        operations[route.method.lower()] = _operation(route, schemas, components)
    return {
        "openapi": "3.1.0",
        "info": {"title": "Shrinkship", "version": version("shrinkship")},
        "paths": paths,
        "components": {"schemas": components, "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}}},
    }


def _operation(route: Route, schemas: Mapping[Any, Json], components: Json) -> Json:
    def as_json(kind: object) -> Json:
        return {"application/json": {"schema": schemas[kind]}}

    types, result = route.types, route.types["return"]
    parameters = [
        {"name": name, "in": "path", "required": True, "schema": schemas[types[name]]}
        for name in _PART.findall(route.path)
    ]
    if "query" in types:
        query = components[schemas[types["query"]]["$ref"].rpartition("/")[2]]
        parameters += [
            {"name": name, "in": "query", "required": name in query["required"], "schema": schema}
            for name, schema in query["properties"].items()
        ]
    if result is NoneType:
        success: Json = {"204": {"description": "Done."}}
    else:
        content = _BYTES if result is Response else as_json(result)
        success = {str(route.status): {"description": "The result.", "content": content}}
    if result is Response:
        success |= _OF_FILES if route.role else _OF_FILES | {"307": _IN_BUCKET}
    refused = {"content": as_json(Problem)}
    # By class and with no default, so that any other status is a breach of the document.
    refusals = {
        "4XX": {"description": "Refused, with the cause.", **refused},
        "503": {"description": "The server is busy, or its storage failed.", "headers": _RETRY_AFTER, **refused},
    }
    if route.path == "/v1/reports":
        refusals["500"] = {"description": "The reports may have been stored: do not send them again.", **refused}
    summary, _, description = route.summary.partition("\n\n")
    operation = {
        "operationId": route.name,
        "summary": summary,
        "description": description,
        "tags": [route.role or "device"],
        "security": [{"token": [route.role]}] if route.role else [],
        "parameters": parameters,
        "responses": success | refusals,
    }
    if route.upload or "body" in types:
        operation["requestBody"] = {"required": True, "content": _BYTES if route.upload else as_json(types["body"])}
    return operation
