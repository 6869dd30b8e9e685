"""HTTP requests to the admin API. An error status is raised as the exception class that the server raised."""

import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any, TypeVar, cast
from urllib.parse import urlencode

import msgspec
import urllib3

from shrinkship_bridge.errors import InputError, refuse_secrets
from shrinkship_bridge.protocol.basics import File
from shrinkship_bridge.update.transport import is_loopback
from shrinkship_registry.admin.access import clean_token
from shrinkship_registry.admin.common import Problem
from shrinkship_registry.errors import STATUSES, ServerError
from shrinkship_registry.files import save_verified

T = TypeVar("T")

# The long wait is for publishing, which answers once every patch is built.
TIMEOUT = urllib3.Timeout(connect=10, read=3600)
_ERRORS = {status: error for error, status in STATUSES.items()} | {400: InputError}


def clean_url(text: str) -> str:
    """The server's base URL, without any user name or password, so that messages and `device.json` can hold it.

    Raises InputError if it is not valid. The error does not quote the text, which may be a misplaced token.
    """
    refuse_secrets(url=text)
    url = text.strip() if isinstance(text, str) else ""
    url = re.sub(r"(?<!/)/dashboard(/.*)?$", "", url).rstrip("/")  # people copy it from their browser
    if not re.match(r"https?://[^/]", url, re.IGNORECASE):
        raise InputError("the server's URL must start with http:// or https://")
    with suppress(urllib3.exceptions.LocationParseError):
        parts = urllib3.util.parse_url(url)
        if parts.host and parts.query is None and parts.fragment is None:
            return parts._replace(auth=None).url if parts.auth else url
    raise InputError("the server's URL is not valid: give it as https://host:port/path, with no query")


class Transport:
    def __init__(self, url: str, token: str, allow_http: bool) -> None:
        self.url, token = clean_url(url), clean_token(token, "the token")
        self._token = token
        self.refuse_secrets({"url": url})
        parts = urllib3.util.parse_url(self.url)
        if parts.scheme == "http" and not (allow_http or is_loopback(parts.host or "")):
            raise InputError(
                f"plain HTTP would show the token on its way to {parts.host}: "
                "use HTTPS, or pass allow_http=True (--allow-http)"
            )
        # Only reads are repeated: a rollback that was sent twice would go back two releases.
        retries = urllib3.Retry(2, allowed_methods=["GET"], other=0, backoff_factor=0.1)
        self._http = urllib3.PoolManager(retries=retries, timeout=TIMEOUT, blocksize=1 << 20)

    def refuse_secrets(self, arguments: dict[str, object]) -> None:
        refuse_secrets([self._token], **arguments)

    def call(self, method: str, path: str, kind: type[T], body: object = None, *, query: object = None) -> T:
        """Send `body` as JSON and `query` as the query string, both msgspec structs. Decode the answer as `kind`."""
        if query is not None:
            fields = msgspec.to_builtins(query).items()
            path += "?" + urlencode({name: value for name, value in fields if value is not None}, doseq=True)
        data = None if body is None else msgspec.json.encode(body)
        with self._request(method, f"admin/{path}", data, {"Content-Type": "application/json"}) as response:
            try:
                return msgspec.json.decode(response.data, type=kind)
            except msgspec.DecodeError as error:
                raise ServerError(f"{self.url} does not answer like a Shrinkship server: {error}") from error

    def upload(self, file: File, source: Path) -> None:
        if not source.is_file() or source.stat().st_size != file.size:
            raise InputError(f"{source} is missing, or has changed since the family was made")
        headers = {"Content-Length": str(file.size)}
        with source.open("rb") as stream, self._request("PUT", f"admin/blobs/{file.sha256}", stream, headers):
            pass

    def download(self, file: File, target: Path) -> Path:
        with self._request("GET", f"admin/blobs/{file.sha256}", None, {}) as response:
            save_verified(cast(IO[bytes], response), file.sha256, target)
        return target

    def read(self, file: File) -> bytes:
        with self._request("GET", f"admin/blobs/{file.sha256}", None, {}) as response:
            return response.read(file.size)

    @contextmanager
    def _request(
        self, method: str, path: str, body: Any, headers: dict[str, str]
    ) -> Iterator[urllib3.BaseHTTPResponse]:
        url, headers = f"{self.url}/v1/{path}", {"Authorization": f"Bearer {self._token}"} | headers
        try:
            response = self._http.request(method, url, body, headers=headers, redirect=False, preload_content=False)
            with response:
                if response.status >= 300:
                    raise self._error_for(response)
                yield response
        except urllib3.exceptions.HTTPError as error:
            cause = error.reason if isinstance(error, urllib3.exceptions.MaxRetryError) else error
            raise ServerError(f"cannot reach {self.url}: {cause and (cause.__cause__ or cause)}") from error

    def _error_for(self, response: urllib3.BaseHTTPResponse) -> Exception:
        try:
            message = msgspec.json.decode(response.read(65536), type=Problem).error
        except msgspec.DecodeError:  # a proxy's own page
            moved = f", and points to {target}" if (target := response.get_redirect_location()) else ""
            return ServerError(f"{self.url} answered {response.status} {response.reason}{moved}")
        return _ERRORS.get(response.status, ServerError)(message)
