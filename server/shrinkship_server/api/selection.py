"""Who gets which variant."""

from shrinkship_server.api.routing import Api


def add_routes(api: Api) -> None:
    pass
