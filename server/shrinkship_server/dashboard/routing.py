"""What every page shares: the login, the role and the form's token are checked, and a refusal is a page too."""

from collections.abc import Callable
from http import HTTPStatus
from typing import Any, TypeVar, cast, get_args, get_type_hints
from urllib.parse import quote, urlencode, urlsplit

import msgspec
from flask import Blueprint, current_app, g, make_response, redirect, render_template, request, session, url_for
from flask_wtf.csrf import validate_csrf
from werkzeug import Response
from werkzeug.exceptions import BadRequest, HTTPException
from wtforms import ValidationError

from shrinkship_bridge.errors import InputError, ShrinkshipError
from shrinkship_bridge.redaction import redacted
from shrinkship_registry.admin.access import Role, TokenInfo
from shrinkship_registry.errors import status_of
from shrinkship_registry.registry import Registry
from shrinkship_registry.releases import require_model
from shrinkship_registry.storage.database import DatabaseFailure
from shrinkship_registry.tokens import logged_in
from shrinkship_server.catalogue import Catalogue
from shrinkship_server.dashboard.forms import FormError, read_query, rule_of

PREFIX = "/dashboard"
MAX_FORM_BYTES = 64 * 2**10
MAX_CARRIED_REASON = 1500  # characters of a URL, which proxies limit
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
        """The parts of the path and `query` are checked against the view's annotations. `g.user` is who logged in.

        A page with a form declares `query: Kind | None`. If the query is refused, the view gets None and renders its
        form alone. The page then gives the cause, its fields show what was typed, and its status is 400.
        """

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
            return _ask_for_login()
        if request.method == "POST":
            _check_form_token()
        arguments = {name: _path_part(name, text, types[name]) for name, text in parts.items()}
        if "model" in arguments:
            require_model(self.registry, arguments["model"])
            g.model = arguments["model"]
        if role:
            user().require(role)
        if "query" not in types:
            return view(**arguments)
        kind, *optional = get_args(types["query"]) or (types["query"],)
        try:
            return view(**arguments, query=read_query(kind))
        except FormError as error:
            if not optional:
                raise
            g.refused = error
            return make_response(view(**arguments, query=None), HTTPStatus.BAD_REQUEST)


def user() -> TokenInfo:
    return cast(TokenInfo, g.user)


def go_to(page: str, **values: Any) -> Answer:
    return redirect(url_for(f"dashboard.{page}", **values), HTTPStatus.SEE_OTHER)


def carried_reason() -> str:
    """The reason of a change that was not saved, if it can travel in the URL of the next attempt."""
    reason = redacted(request.form.get("reason", ""))
    return reason if len(quote(quote(reason))) <= MAX_CARRIED_REASON else ""


def _ask_for_login() -> Answer:
    """Redirect to the login page, which leads back here and says if a change or a download was not carried out."""
    back = request.full_path.removesuffix("?")
    if request.path.endswith(".csv"):
        referrer = urlsplit(request.referrer or "")
        if referrer.netloc == request.host and referrer.path.startswith(f"{PREFIX}/models/"):
            back = f"{referrer.path}?{referrer.query}".removesuffix("?")
        return go_to("log_in", next=back, undone="download")
    if request.method != "POST":
        return go_to("log_in", next=back)
    if request.endpoint != "dashboard.change":
        return go_to("log_in")
    if reason := carried_reason():
        back = f"{request.path}?{urlencode(request.args.to_dict() | {'reason': reason})}"
    return go_to("log_in", next=back, undone="change")


def _path_part(name: str, text: str, kind: Any) -> Any:
    try:
        return msgspec.convert(text, kind, strict=False)
    except msgspec.ValidationError as error:
        raise InputError(f"the {name} {text!r} is not valid: it must be {rule_of(kind)}") from error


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
