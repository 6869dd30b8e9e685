"""The pages that people use in a browser."""

from flask import Flask

from shrinkship_registry.registry import Registry
from shrinkship_server.catalogue import Catalogue


def add_dashboard(app: Flask, registry: Registry, catalogue: Catalogue) -> None:
    pass
