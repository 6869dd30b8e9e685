"""The routes that publishers, operators and analysts use, each behind a role."""

from shrinkship_registry.registry import Registry
from shrinkship_server.api import access, analytics, guard, releases, rollouts, selection
from shrinkship_server.api.routing import Api
from shrinkship_server.catalogue import Catalogue


def admin_api(registry: Registry, catalogue: Catalogue) -> Api:
    api = Api(registry, catalogue)
    for part in (releases, rollouts, guard, selection, analytics, access):
        part.add_routes(api)
    return api
