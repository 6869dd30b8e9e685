"""What every page shares: the login, the role and the form's token are checked, and a refusal is a page too."""

from collections.abc import Callable
from http import HTTPStatus
from typing import Any, TypeVar, cast, get_type_hints

from flask import Blueprint, current_app, g, redirect, render_template, request, session, url_for
from flask_wtf.csrf import validate_csrf
from werkzeug import Response
from werkzeug.exceptions import BadRequest, HTTPException
from wtforms import ValidationError

from shrinkship_bridge.errors import ShrinkshipError
from shrinkship_registry.admin.access import Role, TokenInfo
from shrinkship_registry.errors import status_of
from shrinkship_registry.registry import Registry
from shrinkship_registry.releases import require_model
from shrinkship_registry.storage.database import DatabaseFailure
from shrinkship_registry.tokens import logged_in
from shrinkship_server.bodies import convert_text, read_query
from shrinkship_server.catalogue import Catalogue

PREFIX = "/dashboard"
MAX_FORM_BYTES = 64 * 2**10
HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; style-src 'self'; img-src 'self'; form-action 'self'; base-uri 'none'; "
        "frame-ancestors 'none'"
    ),
    "Cross-Origin-Opener-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}

Answer = str | tuple[str, int] | Response
View = TypeVar("View", bound=Callable[..., Answer])


class Site:
    def __init__(self, registry: Registry, catalogue: Catalogue) -> None:
        self.registry, self.catalogue = registry, catalogue
        self.blueprint = Blueprint("dashboard", __name__, "static", template_folder="templates", url_prefix=PREFIX)
        self.blueprint.after_request(_add_headers)
        self.blueprint.register_error_handler(ShrinkshipError, lambda error: _refusal(str(error), status_of(error)))
        self.blueprint.register_error_handler(HTTPException, lambda error: _refusal(error.description, error.code))
        self.blueprint.register_error_handler(DatabaseFailure, _storage_failed)

    def page(self, path: str, role: Role | None = "analyst", methods: str = "GET") -> Callable[[View], View]:
        """The parts of the path and `query` are checked against the view's annotations. `g.user` is who logged in."""

        def add(view: View) -> View:
            types = get_type_hints(view, include_extras=True)
            self.blueprint.add_url_rule(
                path, view.__name__, lambda **parts: self._answer(view, types, role, parts), methods=methods.split()
            )
            return view

        return add

    def _answer(
        self, view: Callable[..., Answer], types: dict[str, Any], role: Role | None, parts: dict[str, str]
    ) -> Answer:
        request.max_content_length = MAX_FORM_BYTES
        g.user = logged_in(self.registry, session["login"]) if "login" in session else None
        if role and not g.user:
            back = request.full_path.removesuffix("?") if request.method == "GET" else None
            return go_to("log_in", next=back)
        if request.method == "POST":
            _check_form_token()
        arguments = {name: convert_text(text, types[name], f"the {name} {text!r}") for name, text in parts.items()}
        if "model" in arguments:
            require_model(self.registry, arguments["model"])
            g.model = arguments["model"]
        if role:
            user().require(role)
        if "query" in types:
            arguments["query"] = read_query(types["query"])
        return view(**arguments)


def user() -> TokenInfo:
    return cast(TokenInfo, g.user)


def go_to(page: str, **values: Any) -> Answer:
    return redirect(url_for(f"dashboard.{page}", **values), HTTPStatus.SEE_OTHER)


def _check_form_token() -> None:
    try:
        validate_csrf(request.form.get("csrf_token"))
    except ValidationError as error:
        raise BadRequest(
            "this form is out of date, or came from another site, so nothing was changed; "
            "allow cookies, load the page again and repeat it"
        ) from error


def _add_headers(response: Response) -> Response:
    response.headers.update(HEADERS)
    response.headers.setdefault("Cache-Control", "no-store")
    return response


def _refusal(message: str, status: int) -> Answer:
    return render_template("error.html", message=message, status=HTTPStatus(status)), status


def _storage_failed(error: Exception) -> Answer:
    current_app.logger.error("the storage failed: %s", error)
    return _refusal("the server's storage failed; its log has more", HTTPStatus.SERVICE_UNAVAILABLE)
