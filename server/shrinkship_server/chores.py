"""What a worker does between requests."""

from shrinkship_registry.registry import Registry
from shrinkship_server.catalogue import Catalogue


def start_chores(registry: Registry, catalogue: Catalogue) -> None:
    pass
