"""What each part of the client builds on."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import msgspec

from shrinkship.client.transport import Transport
from shrinkship_bridge.errors import InputError
from shrinkship_registry.admin.common import Number, check_model_name

_TAKE_KEYS = ("signing_key", "trusted_keys")


class Calls:
    """Every public call refuses a secret among its arguments, which would otherwise be quoted, sent or stored."""

    def __init_subclass__(cls) -> None:
        for name, call in list(vars(cls).items()):
            if inspect.isfunction(call) and not name.startswith("_"):
                setattr(cls, name, _refusing_secrets(call))

    def __init__(self, url: str, token: str, *, allow_http: bool = False) -> None:
        """Plain HTTP is refused except on loopback, unless `allow_http` says that the network is trusted."""
        self._server = Transport(url, token, allow_http)


def _refusing_secrets(call: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(call)
    def checked(self: Calls, /, *args: Any, **options: Any) -> Any:
        given = dict(zip(list(inspect.signature(call).parameters)[1:], args, strict=False)) | options
        self._server.refuse_secrets({name: value for name, value in given.items() if name not in _TAKE_KEYS})
        return call(self, *args, **options)

    return checked


def model_path(model: str, release: int | None = None) -> str:
    path = f"models/{check_model_name(model)}"
    return path if release is None else f"{path}/releases/{release_number(release)}"


def release_number(release: int) -> int:
    try:  # through its text, so that NumPy's integers and "2" pass, and 1.9 does not become release 1
        return msgspec.convert(str(release), Number, strict=False)
    except msgspec.ValidationError as error:
        raise InputError(f"{release!r} is no release number: they are whole numbers from 1 up") from error
