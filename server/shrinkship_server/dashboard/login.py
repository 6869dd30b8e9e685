"""Logging in and out. The cookie holds a secret of its own, never the token."""

import re
from http import HTTPStatus

from flask import Flask, Request, flash, g, redirect, render_template, request, session
from flask.sessions import SecureCookieSession, SecureCookieSessionInterface

from shrinkship_bridge.errors import InputError
from shrinkship_registry import tokens
from shrinkship_registry.admin.access import clean_token
from shrinkship_registry.errors import AccessError
from shrinkship_registry.registry import Registry
from shrinkship_server.dashboard.routing import PREFIX, Answer, Site, go_to

_OWN_PAGE = re.compile(rf"{PREFIX}/[\w./-]*(\?[!-~]*)?", re.ASCII)
_UNDONE = {
    "change": "Your login had ended, so nothing was changed.",
    "download": "You were not logged in, so nothing was downloaded.",
}


class DashboardSessions(SecureCookieSessionInterface):
    """Outside the dashboard there is no session, so a device's request costs no cookie work."""

    def open_session(self, app: Flask, request: Request) -> SecureCookieSession | None:
        return super().open_session(app, request) if request.path.startswith(PREFIX) else None

    def get_cookie_secure(self, app: Flask) -> bool:
        # A forged header can only make the forger's own cookie stricter.
        return request.is_secure or request.headers.get("X-Forwarded-Proto", "").lower().startswith("https")


def configure_sessions(app: Flask, registry: Registry) -> None:
    app.session_interface = DashboardSessions()
    app.config.update(
        SECRET_KEY=registry.cookie_key,
        SESSION_COOKIE_NAME=f"shrinkship_{registry.app_key[:8]}",  # servers on one host share their cookies
        SESSION_COOKIE_PATH=PREFIX,
        SESSION_COOKIE_SAMESITE="Lax",
        WTF_CSRF_TIME_LIMIT=None,  # a form lasts as long as its login
    )


def add_pages(site: Site) -> None:
    @site.page("/login", role=None, methods="GET POST")
    def log_in() -> Answer:
        undone, wanted = request.args.get("undone", ""), request.args.get("next", "")
        notice = _UNDONE.get(undone)
        if request.method == "POST":
            try:
                login = tokens.log_in(site.registry, clean_token(request.form.get("token", ""), "the token"))
            except (AccessError, InputError) as error:
                return render_template("login.html", problem=str(error), notice=notice), 403
            session.clear()
            session["login"] = login
        elif not g.user:
            # A browser or a script saves whatever a download ends in, unless its status is an error.
            status = HTTPStatus.FORBIDDEN if undone == "download" else HTTPStatus.OK
            return render_template("login.html", notice=notice), status
        if notice and not wanted.partition("?")[0].endswith(".csv"):
            flash(f"{notice} You can do it now.", "undone")
        return redirect(wanted, 303) if _OWN_PAGE.fullmatch(wanted) and ".." not in wanted else go_to("models")

    @site.page("/logout", methods="POST")
    def log_out() -> Answer:
        tokens.log_out(site.registry, session["login"])
        session.clear()
        return go_to("log_in")
