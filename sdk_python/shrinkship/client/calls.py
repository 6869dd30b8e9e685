"""What each part of the client builds on."""

import msgspec

from shrinkship.transport import Transport
from shrinkship_bridge.errors import InputError
from shrinkship_registry.admin.common import Number, check_model_name


class Calls:
    def __init__(self, url: str, token: str, *, allow_http: bool = False) -> None:
        """Plain HTTP is refused except on loopback, unless `allow_http` says that the network is trusted."""
        self._server = Transport(url, token, allow_http)


def model_path(model: str, release: int | None = None) -> str:
    path = f"models/{check_model_name(model)}"
    return path if release is None else f"{path}/releases/{release_number(release)}"


def release_number(release: int) -> int:
    try:  # through its text, so that NumPy's integers and "2" pass, and 1.9 does not become release 1
        return msgspec.convert(str(release), Number, strict=False)
    except msgspec.ValidationError as error:
        raise InputError(f"{release!r} is no release number: they are whole numbers from 1 up") from error
