"""Admin routes, declared once for Flask, for the check of roles and for the OpenAPI document."""

from collections.abc import Callable
from typing import Any, TypeVar

from flask import Blueprint, Response, request

from shrinkship_registry.admin.access import Role
from shrinkship_registry.registry import Registry
from shrinkship_registry.tokens import holder_of
from shrinkship_server.bodies import convert_text, json_response, read_json, read_query
from shrinkship_server.catalogue import Catalogue
from shrinkship_server.openapi import Route

PREFIX = "/v1/admin"
MAX_JSON_BYTES = 4 * 2**20

View = TypeVar("View", bound=Callable[..., object])


class Api:
    def __init__(self, registry: Registry, catalogue: Catalogue) -> None:
        self.registry, self.catalogue = registry, catalogue
        self.blueprint = Blueprint("admin", __name__)
        self.routes: list[Route] = []
        self.blueprint.after_request(_forbid_caching)

    def route(self, method: str, path: str, role: Role, **more: Any) -> Callable[[View], View]:
        """The view's arguments are checked against their annotations: `body`, `query` and the parts of the path.

        `actor` is the caller's `TokenInfo`. The result is sent as JSON, unless it is a `Response` already.
        """

        def add(view: View) -> View:
            route = Route.of(view, method, PREFIX + path, role, **more)
            self.routes.append(route)
            self.blueprint.add_url_rule(
                route.path, route.name, lambda **parts: self._answer(route, role, view, parts), methods=[method]
            )
            return view

        return add

    def _answer(self, route: Route, role: Role, view: Callable[..., object], parts: dict[str, str]) -> Response:
        scheme, _, token = request.headers.get("Authorization", "").partition(" ")
        actor = holder_of(self.registry, token if scheme.lower() == "bearer" else "")
        actor.require(role)
        arguments = {
            name: convert_text(text, route.types[name], f"the {name} {text!r}") for name, text in parts.items()
        }
        if "actor" in route.types:
            arguments["actor"] = actor
        if "query" in route.types:
            arguments["query"] = read_query(route.types["query"])
        if "body" in route.types:
            arguments["body"] = read_json(request.environ, route.types["body"], MAX_JSON_BYTES)
        result = view(**arguments)
        if result is None:
            return Response(status=204)
        return result if isinstance(result, Response) else json_response(result, route.status)


def _forbid_caching(response: Response) -> Response:
    response.headers["Cache-Control"] = "no-store"
    return response
