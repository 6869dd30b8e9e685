"""The ceiling for `benchmarks.server`: a Flask app with one empty route, on Granian as Shrinkship sets it up."""

import sys
import tempfile
from pathlib import Path

from flask import Flask

from shrinkship_server.process import LOOPBACK
from shrinkship_server.serving import Server


def empty_app() -> Flask:
    app = Flask(__name__, static_folder=None)
    app.get("/health")(lambda: "")
    return app


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        Server(LOOPBACK, int(sys.argv[1]), 1, Path(folder, "draining"), 0).serve(None, empty_app, wrap_loader=False)
