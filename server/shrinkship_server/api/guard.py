"""What the guard sees."""

from shrinkship_server.api.routing import Api


def add_routes(api: Api) -> None:
    pass
