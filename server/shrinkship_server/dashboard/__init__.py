"""The pages that people use in a browser."""

import operator
from datetime import UTC, datetime
from urllib.parse import urlencode

from flask import Flask, request, url_for
from flask_wtf.csrf import generate_csrf
from markupsafe import Markup
from werkzeug.exceptions import NotFound

from shrinkship_registry.display import figures, plot
from shrinkship_registry.registry import Registry
from shrinkship_server.catalogue import Catalogue
from shrinkship_server.dashboard import audit, changes, explain, field, login, releases, rollouts
from shrinkship_server.dashboard.routing import Answer, Site, go_to


def add_dashboard(app: Flask, registry: Registry, catalogue: Catalogue) -> None:
    login.configure_sessions(app, registry)
    site = Site(registry, catalogue)
    for subject in (login, rollouts, changes, explain, releases, field, audit):
        subject.add_pages(site)

    @site.page("/<path:rest>")
    def unknown(rest: str) -> str:
        raise NotFound("there is no such page")

    @app.get("/")
    def home() -> Answer:
        return go_to("models")

    app.register_blueprint(site.blueprint)
    app.jinja_env.trim_blocks = app.jinja_env.lstrip_blocks = True
    app.jinja_env.globals.update(
        figures=figures, plot=plot, here=_here, form_token=_form_token, revisions_of=changes.revisions_of
    )
    app.jinja_env.filters.update(moment=_moment, sentence=_sentence, whole="{:,}".format)
    app.jinja_env.tests.update(holding=operator.contains)


def _here(page: str | None = None, view: str | None = None, **changes: object) -> str:
    """This page's address, or that of another with the same query, after `changes`. None removes a field."""
    fields = {name: values for name, values in request.args.lists() if any(values)} | changes
    query = urlencode({name: value for name, value in fields.items() if value is not None}, doseq=True)
    return url_for(page or str(request.endpoint), view=view, **request.view_args or {}) + (f"?{query}" if query else "")


def _form_token() -> Markup:
    return Markup('<input type="hidden" name="csrf_token" value="{}">').format(generate_csrf())


def _moment(at: datetime) -> str:
    return f"{at.astimezone(UTC) if at.tzinfo else at:%Y-%m-%d %H:%M} UTC"


def _sentence(message: str) -> str:
    return f"{message[:1].upper()}{message[1:].removesuffix('.')}."
