"""The device that previews, pages and reports assume."""

from collections.abc import Iterable

from shrinkship_bridge.protocol.profile import Profile, Runtime
from shrinkship_registry.records import FamilyRecord

ABI_64_BIT, ABI_32_BIT = "arm64-v8a", "armeabi-v7a"
_ANY_VERSION = "9999.0"


def assumed_device(families: Iterable[FamilyRecord]) -> Profile:
    """A 64-bit phone with every runtime and backend that the families use. The caller sets its RAM and speed."""
    signed = [variant.signed for family in families for variant in family.variants]
    backends = tuple(sorted({backend for each in signed for backend in each.backends}))
    runtimes = tuple(Runtime(name, _ANY_VERSION, backends) for name in sorted({each.runtime for each in signed}))
    return Profile(chip="", ram_mb=0, os="", abi=ABI_64_BIT, runtimes=runtimes, speed=0)
