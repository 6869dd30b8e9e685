"""Who gets which variant, on the wire."""

from collections.abc import Iterator
from typing import Annotated

from msgspec import Meta, Struct

from shrinkship_bridge.protocol.basics import FORMAT, Count, Name, Sha256, matching
from shrinkship_bridge.protocol.profile import MAX_SPEED, Profile
from shrinkship_registry.admin.common import ContractPrefix, Number
from shrinkship_registry.admin.rollouts import bare

# The most profiles that one request for coverage may come to, counting each at every speed that tiers tell apart.
MAX_PROFILES = 100_000

Text = Annotated[str, Meta(max_length=200)]
RamMb = Annotated[int, Meta(ge=0, le=2**31)]
Speed = Annotated[int, Meta(ge=0, le=MAX_SPEED)]
Budget = Annotated[float, Meta(gt=0, le=1e9)]
Version = Annotated[str, matching(r"^[0-9]{1,4}\.[0-9]{1,4}", "a version such as 1.20", max_length=40)]


class Linked(Struct, frozen=True, forbid_unknown_fields=True):
    """A runtime in the app. Without a version, it has the version and backends that the releases need."""

    name: Text
    version: Version | None = None
    backends: Annotated[tuple[Text, ...], Meta(max_length=16)] = ()


# These refuse unknown fields, as a misspelt one would silently describe another device.
class Assumptions(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """The part of a profile that no list of hardware gives. Without `runtimes`, the app has all that releases need."""

    runtimes: Annotated[tuple[Linked, ...], Meta(max_length=16)] | None = None
    speed: Speed | None = None
    max_memory_mb: Budget | None = None
    max_p95_ms: Budget | None = None


class Sketch(Assumptions, frozen=True, kw_only=True):
    """A profile in which any field may be left out. Without `speed`, the device is as fast as the lab's machine."""

    chip: Text = "unknown"
    ram_mb: RamMb = 4096
    os: Text = "android-14"
    abi: Text = "arm64-v8a"

    def taken_as(self, profile: Profile) -> Iterator[str]:
        """A sentence for each value that is another in `profile`, the one that was explained."""
        if self.ram_mb != profile.ram_mb:
            yield f"{self.ram_mb} MB of RAM counts as {profile.ram_mb} MB, the class that such a device reports."
        if bare(self.os) != bare(profile.os):
            yield f"The OS {self.os!r} counts as {profile.os}, as devices report only a name and a major version."
        elif not profile.os[-1].isdigit():
            yield f"The OS {profile.os} has no version, so no denial by OS applies. Give one, as in android-14."
        for name, unit, given, step in (
            ("memory", "MB", self.max_memory_mb, profile.max_memory_mb),
            ("p95", "ms", self.max_p95_ms, profile.max_p95_ms),
        ):
            if given != step:
                yield f"The {name} budget of {given:g} {unit} counts as {step:g} {unit}, as a device rounds it down."


class ExplainRequest(Struct, frozen=True, forbid_unknown_fields=True):
    """`contract` is a hash or its start. Without it, that of the newest release which is rolled out."""

    profile: Sketch = Sketch()
    contract: ContractPrefix | None = None
    format: int = FORMAT


class Standing(Struct, frozen=True):
    """How a variant fared. The device tries rank 1 first, and a variant without a rank is not offered."""

    variant: Name
    rank: Count | None
    why: str
    stepped_down: Name | None
    runtime: str
    metric: float
    download_bytes: Count
    peak_memory_bytes: Count
    expected_p95_ms: float


class ExplainedRelease(Struct, frozen=True):
    """`variant` is the first choice, if there is one. `percent` is the share of the tier that is sent to it.

    `outcome` says what such a device gets in that share, which is the stable release if it can run no candidate.
    """

    release: Number
    percent: float
    paused: bool
    variant: Name | None
    variants: tuple[Standing, ...]
    outcome: str = ""


class Explanation(Struct, frozen=True, kw_only=True):
    """`profile` is the coarse one that the offer was made for. The budgets are the app's, or else the tier's.

    `note` says why new devices like this one get nothing, and `nothing_percent` how many of them do.
    """

    model: Name
    contract: Sha256 | None
    profile: Profile
    tier: Name | None
    why_tier: str
    max_memory_mb: float | None
    max_p95_ms: float | None
    stable: ExplainedRelease | None
    candidate: ExplainedRelease | None
    withdrawn: tuple[Number, ...]
    note: str
    nothing_percent: float = 0

    @property
    def who_gets_nothing(self) -> str:
        share = self.nothing_percent
        return f"{share:g}% of such devices get nothing" if 0 < share < 100 else "The device gets nothing"


class Hardware(Struct, frozen=True, forbid_unknown_fields=True):
    chip: Text
    ram_mb: RamMb
    os: Text
    abi: Text


class CoverageRequest(Struct, frozen=True, forbid_unknown_fields=True):
    hardware: Annotated[tuple[Hardware, ...], Meta(max_length=MAX_PROFILES)]
    assume: Assumptions = Assumptions()
    contract: ContractPrefix | None = None
    format: int = FORMAT


class Outcome(Struct, frozen=True, kw_only=True):
    """The first choices of an offer. `why` is the reason that there is no `variant` of a stable release."""

    tier: Name | None
    release: Number | None
    variant: Name | None
    stepped_down: Name | None
    candidate: Number | None
    candidate_variant: Name | None
    why: str


class Placements(Struct, frozen=True, kw_only=True):
    """`placed[h][s]` is the index in `outcomes` for hardware `h` in the range of speed classes `speeds[s]`.

    Each range is judged at its fastest. `caveats` say what had to be assumed.
    """

    contract: Sha256 | None
    speeds: tuple[tuple[Speed, Speed], ...]
    outcomes: tuple[Outcome, ...]
    placed: tuple[tuple[Count, ...], ...]
    caveats: tuple[str, ...]
