"""All that an app has said about one model."""

from dataclasses import dataclass

from shrinkship_bridge.cache import Cache
from shrinkship_bridge.config import DeviceConfig
from shrinkship_bridge.device import Clock, Device
from shrinkship_bridge.state import State


@dataclass(frozen=True, kw_only=True)
class Settings:
    model: str
    contract: str
    config: DeviceConfig
    cache: Cache
    device: Device
    clock: Clock
    max_memory_mb: float | None
    max_p95_ms: float | None
    max_cache_mb: float | None
    reporting: bool
    allow_http: bool
    timeout_s: float

    def memory_budget(self, state: State) -> float | None:
        """The app's, or else the tier's."""
        return self.max_memory_mb or state.max_memory_mb

    def latency_budget(self, state: State) -> float | None:
        return self.max_p95_ms or state.max_p95_ms
