"""Does a variant fit a device? The server and the device ask the same questions here."""

from shrinkship_bridge.protocol.basics import MB
from shrinkship_bridge.protocol.manifest import SignedVariant
from shrinkship_bridge.protocol.profile import Profile, major_minor
from shrinkship_bridge.protocol.runtimes import RUNTIMES


def cannot_load(variant: SignedVariant, profile: Profile) -> str | None:
    """Why the device cannot load the variant, or None if it can."""
    runtime = next((each for each in profile.runtimes if each.name == variant.runtime), None)
    if runtime is None or variant.runtime not in RUNTIMES:
        return f"needs {variant.runtime}, which the device lacks"
    if profile.abi not in RUNTIMES[variant.runtime].abis:
        return f"needs {variant.runtime}, which is not built for {profile.abi}"
    if _numbers(runtime.version) < _numbers(variant.runtime_version):
        return f"needs {variant.runtime} {variant.runtime_version} or newer, and the device has {runtime.version}"
    if missing := sorted(set(variant.backends) - set(runtime.backends)):
        return f"needs the {', '.join(missing)} backend, which the device lacks"
    return None


def over_memory(peak_bytes: int, max_memory_mb: float | None) -> str | None:
    if max_memory_mb is None or peak_bytes <= max_memory_mb * MB:
        return None
    return f"needs {peak_bytes / MB:.3g} MB of memory, and the budget is {max_memory_mb:g} MB"


def over_latency(p95_ms: float, max_p95_ms: float | None) -> str | None:
    if max_p95_ms is None or p95_ms <= max_p95_ms:
        return None
    return f"takes {p95_ms:.3g} ms at p95, and the budget is {max_p95_ms:g} ms"


def _numbers(version: str) -> tuple[int, ...]:
    return tuple(map(int, major_minor(version).split(".")))
