"""Operating systems as people type them, and as devices report them."""

import re

from shrinkship_bridge.errors import InputError

OLDEST_ANDROID, BRIDGE_MIN_SDK = 7, 24  # the Android bridge's minSdk
NO_BRIDGE = f"the bridge needs android-{OLDEST_ANDROID} (SDK {BRIDGE_MIN_SDK}) or later"

_TYPED = re.compile(r"(?:([a-z][a-z0-9]*?)[\s_-]*)??v?([0-9]{1,4})(?:\.[0-9]+)*l?")


def reported_os(typed: str) -> str:
    """What a device would report: "13" and "Android 13.0" are both "android-13". Other text stays as it is."""
    if not (found := _TYPED.fullmatch(typed.strip().lower())):
        return typed
    name, version = found[1] or "android", int(found[2])
    if name in ("api", "sdk") or (not found[1] and version >= BRIDGE_MIN_SDK):
        raise InputError(f"give the OS's name and version, such as android-14, and not an SDK level such as {typed!r}")
    return f"{name}-{version}"


def lacks_bridge(os: str) -> bool:
    """Whether the OS, as devices report it, is too old to run the bridge."""
    return os in {f"android-{version}" for version in range(OLDEST_ANDROID)}
