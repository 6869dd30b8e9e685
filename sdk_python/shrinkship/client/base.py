"""The base class of the client's groups of methods, and the checks of arguments that they share."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import msgspec

from shrinkship.client.transport import Transport
from shrinkship_bridge.errors import InputError
from shrinkship_registry.admin.common import Number, check_model_name

_KEY_PARAMETERS = ("signing_key", "trusted_keys")


class ClientBase:
    """Holds the connection, and makes each public method of a subclass refuse a key or token among its arguments.

    A misplaced secret would otherwise be quoted in an error, sent to the server or stored.
    """

    def __init_subclass__(cls) -> None:
        for name, call in list(vars(cls).items()):
            if inspect.isfunction(call) and not name.startswith("_"):
                setattr(cls, name, _refusing_secrets(call))

    def __init__(self, url: str, token: str, *, allow_http: bool = False) -> None:
        """Check the URL and the token's form. No connection is opened until the first call.

        Args:
            url: The server's address, such as "https://models.example.com". The dashboard's address works too.
            token: A token of that server.
            allow_http: Allow plain HTTP to a host other than loopback. Anyone on that network can then read the token.

        Raises:
            InputError: The URL or the token is malformed, or the URL is plain HTTP and that is not allowed.
        """
        self._server = Transport(url, token, allow_http)


def _refusing_secrets(call: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(call)
    def checked(self: ClientBase, /, *args: Any, **options: Any) -> Any:
        given = dict(zip(list(inspect.signature(call).parameters)[1:], args, strict=False)) | options
        self._server.refuse_secrets({name: value for name, value in given.items() if name not in _KEY_PARAMETERS})
        return call(self, *args, **options)

    return checked


def model_path(model: str, release: int | None = None) -> str:
    """The admin API's path for a model, or for one of its releases. Raises InputError for a bad name or number."""
    path = f"models/{check_model_name(model)}"
    return path if release is None else f"{path}/releases/{release_number(release)}"


def release_number(release: int) -> int:
    try:  # converted from text, so that NumPy's integers and "2" pass, and 1.9 does not become release 1
        return msgspec.convert(str(release), Number, strict=False)
    except msgspec.ValidationError as error:
        raise InputError(f"{release!r} is no release number: they are whole numbers from 1 up") from error
