"""The entry point for an app: one server, one cache, any number of models."""

import json
import numbers
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from shrinkship_bridge.errors import InputError, refuse_secrets
from shrinkship_bridge.local.cache import Cache
from shrinkship_bridge.local.context import ModelContext
from shrinkship_bridge.local.device import Clock, Device
from shrinkship_bridge.local.space_note import SpaceNote, note_path
from shrinkship_bridge.model import Model
from shrinkship_bridge.protocol.basics import DAY_S, decode
from shrinkship_bridge.protocol.config import DeviceConfig

PathLike = str | os.PathLike[str]


class Bridge:
    """An app's connection to one server and one cache. Making one uses no network.

        model = Bridge.from_config("device.json", cache_dir="models").model("digits")
        if model.update().status == "pending":
            model.reload()
        [scores] = model.run(image)

    Args:
        config: The contents of a `device.json`. `from_config` reads one.
        cache_dir: The folder for the models. Keep it private to the app, and out of backups.
        profile: Overrides for any of the detected `chip`, `ram_mb`, `os`, `abi`, `runtimes` and `speed`.
        reporting: With False, no report or outcome is kept or sent, and waiting ones are deleted.
        max_cache_mb: A quota on the files of all models together.
        allow_http: Whether plain HTTP is allowed to a server that is not on loopback.
        timeout_s: The longest wait for a reply's headers, or for another process's update.
        clock: For simulations: the date, and a factor on every timing.
        durable: For simulations: False does not wait for writes to reach the disk.

    Raises:
        InputError: If an argument is out of range.
    """

    def __init__(
        self,
        config: DeviceConfig,
        cache_dir: PathLike,
        *,
        profile: Mapping[str, Any] | None = None,
        reporting: bool = True,
        max_cache_mb: float | None = None,
        allow_http: bool = False,
        timeout_s: float = 20,
        clock: Clock | None = None,
        durable: bool = True,
    ) -> None:
        refuse_secrets(cache_dir=cache_dir, profile=profile)
        self.config = config
        self.cache_dir = Path(cache_dir).expanduser().absolute()
        # A model's name cannot start with an underscore, so this is no model's folder.
        self._device = Device(self.cache_dir / "_speed.json", profile or {})
        self._reporting = reporting
        self._max_cache_mb = _limit("max_cache_mb", max_cache_mb)
        self._allow_http = allow_http
        self._timeout_s = min(_limit("timeout_s", timeout_s) or DAY_S, DAY_S)  # a socket takes no endless wait
        self._clock = clock or Clock()
        self._durable = durable

    @classmethod
    def from_config(cls, path: PathLike, cache_dir: PathLike, **options: Any) -> "Bridge":
        """Make a bridge from the file that `shrinkship device-config` wrote.

        Args:
            path: The `device.json`.
            cache_dir: The folder for the models.
            options: Any other argument of `Bridge`.

        Raises:
            InputError: If the file cannot be read, or an argument is out of range.
            FormatError: If the file is damaged, or is from a newer Shrinkship.
        """
        return cls(read_config(path), cache_dir, **options)

    def model(
        self,
        name: str,
        *,
        max_memory_mb: float | None = None,
        max_p95_ms: float | None = None,
        bundled: PathLike | None = None,
        enrolled_space: str | None = None,
    ) -> Model:
        """Open a model from the cache, with no network. A release that is new on this device gets its trial now.

        Args:
            name: The model, as `device.json` names it.
            max_memory_mb: The app's memory budget. By default it is the tier's.
            max_p95_ms: The app's latency budget. By default it is the tier's.
            bundled: A folder that `shrinkship bundle` wrote. Its release runs until a better one has been downloaded.
            enrolled_space: The embedding space of the app's templates, for a device that has no note of it.

        Returns:
            The model. If there is nothing to run yet, it is not `ready` until an `update()` has succeeded.

        Raises:
            InputError: If `device.json` lacks the model, `bundled` is no folder, or a budget is not above zero.
        """
        refuse_secrets(name=name, bundled=bundled)
        if name not in self.config.contracts:
            known = ", ".join(self.config.contracts) or "none"
            raise InputError(f"the device config pins no contract for the model {name!r}; it has {known}")
        bundle = None if bundled is None else Path(bundled).expanduser().absolute()
        if bundle and not bundle.is_dir():
            raise InputError(f"the bundled release {bundle} is not a folder")
        given, folder = self._device.given, self.cache_dir / name
        space = SpaceNote(note_path(folder) if self._durable else None, enrolled_space and str(enrolled_space))
        context = ModelContext(
            model=name,
            contract=self.config.contracts[name],
            config=self.config,
            cache=Cache(folder, bundle, self._durable, self.config.origin, space),
            device=self._device,
            clock=self._clock,
            max_memory_mb=_limit("max_memory_mb", max_memory_mb) or given.max_memory_mb,
            max_p95_ms=_limit("max_p95_ms", max_p95_ms) or given.max_p95_ms,
            max_cache_mb=self._max_cache_mb,
            reporting=self._reporting,
            allow_http=self._allow_http,
            timeout_s=self._timeout_s,
        )
        return Model(context)


def read_config(path: PathLike) -> DeviceConfig:
    refuse_secrets(path=path)
    try:
        data = Path(path).expanduser().read_bytes()
    except OSError as error:
        raise InputError(f"cannot read the device config {path}: {error.strerror}") from error
    text = data.decode(json.detect_encoding(data), "replace")  # Windows PowerShell's `>` writes UTF-16
    config = decode(text.encode(), DeviceConfig, f"the device config {path}")
    server = config.server.strip()
    if not server.lower().startswith(("http://", "https://")):
        raise InputError(f"the server in the device config {path} must start with https://, and is {server!r}")
    return replace(config, server=server, app_key=config.app_key.strip())


def _limit(name: str, value: object) -> float | None:
    """A plain float, as a NumPy number could not be written to the state file."""
    if value is None:
        return None
    if not isinstance(value, numbers.Real) or not float(value) > 0:
        raise InputError(f"{name} must be above zero, not {value!r}")
    return float(value)
