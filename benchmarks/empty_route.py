"""The ceiling for `benchmarks.server`: a Flask app with one empty route."""

from flask import Flask

app = Flask(__name__, static_folder=None)
app.get("/health")(lambda: "")
