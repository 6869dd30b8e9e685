"""A simulated fleet: real bridges in one process, on a real server. Profiles, speeds and days are simulated."""

import dataclasses
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from shrinkship_bridge import Bridge, Model, UpdateResult
from shrinkship_bridge.bridge import PathLike, read_config
from shrinkship_bridge.local.device import Clock
from shrinkship_bridge.protocol.basics import DAY_S
from shrinkship_bridge.protocol.config import DeviceConfig
from shrinkship_bridge.runtimes.inputs import Array


@dataclass(frozen=True)
class Phone:
    """The description of one simulated phone.

    Attributes:
        profile: Fields that replace those of this machine's profile, such as {"chip": "mt6765", "ram_mb": 2048}.
        slowdown: Multiplies the timings that are measured on this machine.
        max_memory_mb: The app's memory budget. The default is the tier's.
        max_p95_ms: The app's latency budget. The default is the tier's.
    """

    profile: dict[str, Any]
    slowdown: float = 1
    max_memory_mb: float | None = None
    max_p95_ms: float | None = None

    def open(self, config: DeviceConfig, model: str, folder: Path, clock: Clock) -> Model:
        """Open a model on a real bridge that describes itself as this phone. `Fleet` calls this for each phone.

        Args:
            config: The content of `device.json`.
            model: The model's name.
            folder: The device's cache folder.
            clock: The device's time, and the factor on its timings.
        """
        bridge = Bridge(config, folder, profile=self.profile, clock=clock, durable=False)
        return bridge.model(model, max_memory_mb=self.max_memory_mb, max_p95_ms=self.max_p95_ms)


class Fleet:
    """Simulated devices, each a real bridge that downloads and runs real files from a real server.

    The devices run one after another, so that they do not disturb each other's timings. The server takes their reports
    for real ones, so use a server that no real device does.

    Example:
        phones = [Phone({"chip": "mt6765", "ram_mb": 2048}, slowdown=4)] * 25
        with Fleet("device.json", "digits", "fleet", phones) as fleet:
            fleet.update()
            fleet.use(images)
            fleet.next_day()

    Attributes:
        phones: The phones that were given.
        models: Each device's `Model`, in the same order.
    """

    def __init__(self, config: DeviceConfig | PathLike, model: str, folder: PathLike, phones: Sequence[Phone]) -> None:
        """Open the model on one device for each phone. Nothing is downloaded until `update`.

        Args:
            config: The path of `device.json`, or what `Client.device_config` returned.
            model: The model's name.
            folder: The folder that holds each device's cache.
            phones: The devices to simulate.
        """
        config = config if isinstance(config, DeviceConfig) else read_config(config)
        self.phones = list(phones)
        self._now = time.time()
        self.models = [
            phone.open(config, model, Path(folder) / f"device-{index:04}", Clock(lambda: self._now, phone.slowdown))
            for index, phone in enumerate(self.phones)
        ]

    def update(self) -> list[UpdateResult]:
        """Update each device, as an app would that reloads a new model at once.

        Returns:
            A result for each device, in the order of `phones`.
        """
        return [_update(model) for model in self.models]

    def use(self, calls: Sequence[Array | tuple[Array, ...]]) -> list[list[list[Array]]]:
        """Run the model on each device that has one.

        Args:
            calls: The input of each call: an array, or a tuple of arrays for a model with several inputs.

        Returns:
            For each device, the outputs of each call. The list of a device with no model is empty.
        """
        inputs = [call if isinstance(call, tuple) else (call,) for call in calls]
        return [[model.run(*each) for each in inputs] if model.ready else [] for model in self.models]

    def next_day(self) -> list[UpdateResult]:
        """Move the devices' clocks on by a day and update them, which sends the usage reports of the day before.

        Returns:
            The results of `update`.
        """
        self._now += DAY_S
        return self.update()

    def close(self) -> None:
        """Close every device's model. Leaving a `with` block does this."""
        for model in self.models:
            model.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _update(model: Model) -> UpdateResult:
    """Update and reload until nothing new is pending, and merge the results into one.

    The update after a reload reports the trial, and downloads the next variant if the trial failed.
    """
    results = [model.update()]
    tried = set()
    while (last := results[-1]).status == "pending" and (last.release, last.variant) not in tried:
        tried.add((last.release, last.variant))
        model.reload()
        results.append(model.update())
    return dataclasses.replace(
        last,
        status="activated" if last.status == "current" and (last.release, last.variant) in tried else last.status,
        downloaded_bytes=sum(each.downloaded_bytes for each in results),
        patched=any(each.patched for each in results),
    )
