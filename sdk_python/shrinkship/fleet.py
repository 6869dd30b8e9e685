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
    """`profile` overrides fields of this machine's profile, and `slowdown` multiplies the real timings."""

    profile: dict[str, Any]
    slowdown: float = 1
    max_memory_mb: float | None = None
    max_p95_ms: float | None = None

    def open(self, config: DeviceConfig, model: str, folder: Path, clock: Clock) -> Model:
        bridge = Bridge(config, folder, profile=self.profile, clock=clock, durable=False)
        return bridge.model(model, max_memory_mb=self.max_memory_mb, max_p95_ms=self.max_p95_ms)


class Fleet:
    """One device for each phone, with its cache under `folder`. They take turns, to keep timings clean."""

    def __init__(self, config: DeviceConfig | PathLike, model: str, folder: PathLike, phones: Sequence[Phone]) -> None:
        config = config if isinstance(config, DeviceConfig) else read_config(config)
        self.phones = list(phones)
        self._now = time.time()
        self.models = [
            phone.open(config, model, Path(folder) / f"device-{index:04}", Clock(lambda: self._now, phone.slowdown))
            for index, phone in enumerate(self.phones)
        ]

    def update(self) -> list[UpdateResult]:
        """Update each device, as an app that reloads at once would. The results are in the order of `phones`."""
        return [_update(model) for model in self.models]

    def use(self, calls: Sequence[Array | tuple[Array, ...]]) -> list[list[list[Array]]]:
        """Make the calls on each device that has a model. Returns each device's outputs, call by call."""
        inputs = [call if isinstance(call, tuple) else (call,) for call in calls]
        return [[model.run(*each) for each in inputs] if model.ready else [] for model in self.models]

    def next_day(self) -> list[UpdateResult]:
        """Move the devices to the next day and update them, which sends the usage reports of the day before."""
        self._now += DAY_S
        return self.update()

    def close(self) -> None:
        for model in self.models:
            model.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _update(model: Model) -> UpdateResult:
    """After a reload, a further update reports the trial, and gets the next variant if that one failed."""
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
