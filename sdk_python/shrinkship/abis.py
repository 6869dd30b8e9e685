"""Which runtimes an ABI can use, from the table of runtimes, for messages about devices that get no variant."""

from collections.abc import Collection, Iterable

from shrinkship_bridge.protocol.runtimes import RUNTIMES


def runtimes_for(abi: str) -> tuple[str, ...]:
    """The runtimes that are built for `abi`."""
    return tuple(name for name, spec in RUNTIMES.items() if abi in spec.abis)


def group_by_runtimes(abis: Iterable[str]) -> dict[tuple[str, ...], list[str]]:
    """The distinct `abis`, by the runtimes that are built for them. An ABI with no runtime is left out."""
    groups: dict[tuple[str, ...], list[str]] = {}
    for abi in dict.fromkeys(abis):
        if runtimes := runtimes_for(abi):
            groups.setdefault(runtimes, []).append(abi)
    return groups


def describe_abis(abis: Collection[str]) -> str:
    """Words such as "32-bit apps (armeabi-v7a, x86)". Every 64-bit ABI has 64 in its name."""
    return f"{'' if any('64' in abi for abi in abis) else '32-bit '}apps ({', '.join(abis)})"
