"""The ceiling for `benchmarks.server`: a Flask app with one empty route, served as Shrinkship's own app is."""

import sys
import threading

from flask import Flask

from shrinkship_server.process import LOOPBACK, listen
from shrinkship_server.worker import serve_app


def empty_app() -> Flask:
    app = Flask(__name__, static_folder=None)
    app.get("/health")(lambda: "")
    return app


if __name__ == "__main__":
    serve_app(listen(LOOPBACK, int(sys.argv[1])), empty_app(), {}, threading.Event(), 0)
