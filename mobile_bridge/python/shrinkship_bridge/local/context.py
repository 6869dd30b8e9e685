"""What the bridge's parts share for one model: the app's options, the cache, the device and the clock."""

from dataclasses import dataclass

from msgspec.structs import replace

from shrinkship_bridge.local.cache import Cache
from shrinkship_bridge.local.device import Clock, Device
from shrinkship_bridge.protocol.config import DeviceConfig
from shrinkship_bridge.protocol.manifest import SignedVariant
from shrinkship_bridge.protocol.profile import Profile
from shrinkship_bridge.rules.state import State, with_budgets


@dataclass(frozen=True, kw_only=True)
class ModelContext:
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

    def profile(self) -> Profile:
        """The whole profile, with the app's budgets."""
        return self._budgeted(self.device.profile())

    def profile_for(self, variant: SignedVariant) -> Profile:
        """Enough of the profile to judge one variant. It needs no speed probe, and imports no other runtime."""
        return self._budgeted(self.device.profile_for_loading(variant.runtime))

    def latency_budget(self, state: State) -> float | None:
        return with_budgets(state, self._budgeted(self.device.given)).max_p95_ms

    def _budgeted(self, profile: Profile) -> Profile:
        return replace(profile, max_memory_mb=self.max_memory_mb, max_p95_ms=self.max_p95_ms)
