"""Requests and answers about which device gets which variant."""

from collections.abc import Iterator
from typing import Annotated

from msgspec import Meta, Struct

from shrinkship_bridge.protocol.basics import FORMAT, Count, Name, Sha256, matching
from shrinkship_bridge.protocol.profile import MAX_SPEED, Profile
from shrinkship_registry.admin.common import ContractPrefix, Number
from shrinkship_registry.admin.rollouts import normalized

# The most profiles that one request for coverage may come to, counting each at every speed that tiers tell apart.
MAX_PROFILES = 100_000

Text = Annotated[str, Meta(max_length=200)]
RamMb = Annotated[int, Meta(ge=0, le=2**31)]
Speed = Annotated[int, Meta(ge=0, le=MAX_SPEED)]
Budget = Annotated[float, Meta(gt=0, le=1e9)]
Version = Annotated[str, matching(r"^[0-9]{1,4}\.[0-9]{1,4}", "a version such as 1.20", max_length=40)]


class Linked(Struct, frozen=True, forbid_unknown_fields=True):
    """A runtime that the app includes.

    Attributes:
        name: The runtime's name.
        version: Its version. Without one, it has the version and backends that the releases need.
        backends: The backends that it was built with.
    """

    name: Text
    version: Version | None = None
    backends: Annotated[tuple[Text, ...], Meta(max_length=16)] = ()


# These refuse unknown fields, as a misspelt one would silently describe another device.
class Assumptions(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """The part of a profile that no list of hardware gives.

    Attributes:
        runtimes: The runtimes in the app. Without them, it has all that the releases need.
        speed: The device's speed class.
        max_memory_mb: The app's memory budget. Without one, the tier's applies.
        max_p95_ms: The app's latency budget. Without one, the tier's applies.
    """

    runtimes: Annotated[tuple[Linked, ...], Meta(max_length=16)] | None = None
    speed: Speed | None = None
    max_memory_mb: Budget | None = None
    max_p95_ms: Budget | None = None


class Sketch(Assumptions, frozen=True, kw_only=True):
    """A device's profile in which any field may be left out.

    It also has the fields of `Assumptions`. Without `speed`, the device is as fast as the machine that measured the
    variants.

    Attributes:
        chip: The chip's name.
        ram_mb: The device's RAM, which is rounded up to a class.
        os: The OS and its major version.
        abi: The app's ABI.
    """

    chip: Text = "unknown"
    ram_mb: RamMb = 4096
    os: Text = "android-14"
    abi: Text = "arm64-v8a"

    def taken_as(self, profile: Profile) -> Iterator[str]:
        """A sentence for each value that was rounded or respelled in `profile`, the one that was explained."""
        if self.ram_mb != profile.ram_mb:
            yield f"{self.ram_mb} MB of RAM counts as {profile.ram_mb} MB, the class that such a device reports."
        if normalized(self.os) != normalized(profile.os):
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
    """A request to explain one device's offer.

    Attributes:
        profile: The device.
        contract: A contract's hash or its start. By default, that of the newest release that is rolled out.
        format: The version of the request's format.
    """

    profile: Sketch = Sketch()
    contract: ContractPrefix | None = None
    format: int = FORMAT


class Standing(Struct, frozen=True):
    """A variant's place in a device's offer.

    Attributes:
        variant: The variant's name.
        rank: 1 for the one that the device tries first, and None if it is not offered.
        why: The reason for its rank, or for leaving it out.
        stepped_down: The lower tier whose floor it meets, if it misses that of the device's own.
        runtime: The runtime that loads it.
        metric: Its score on `val`.
        download_bytes: The size of its full download.
        peak_memory_bytes: Its measured peak memory.
        expected_p95_ms: Its expected p95 on this device, from the lab's timing and any trials on such devices.
    """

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
    """What one release offers a device.

    Attributes:
        release: The release's number.
        percent: The share of the tier that is sent to this release.
        paused: Whether it is a paused candidate.
        variant: The first choice, or None if no variant fits.
        variants: Every variant, with those on offer first and in order.
        outcome: What a device in that share gets, in words. One that can run no candidate gets the stable release.
    """

    release: Number
    percent: float
    paused: bool
    variant: Name | None
    variants: tuple[Standing, ...]
    outcome: str = ""


class Explanation(Struct, frozen=True, kw_only=True):
    """A device's offer, with the reasons for it.

    Attributes:
        model: The model's name.
        contract: The contract's hash, or None if nothing is rolled out.
        profile: The rounded profile that the offer was made for.
        tier: The device's tier, or None if it is in none.
        why_tier: The reason for that, in words.
        max_memory_mb: The memory budget that applied: the app's, or else the tier's.
        max_p95_ms: The latency budget that applied: the app's, or else the tier's.
        stable: What the stable release offers, if there is one.
        candidate: What the candidate offers, if there is one.
        withdrawn: The releases that the device must drop.
        note: Why new devices like this one get nothing, if some do.
        nothing_percent: The percentage of them that get nothing.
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
        """The words to put before `note`, such as "90% of such devices get nothing"."""
        share = self.nothing_percent
        return f"{share:g}% of such devices get nothing" if 0 < share < 100 else "The device gets nothing"


class Hardware(Struct, frozen=True, forbid_unknown_fields=True):
    """One kind of device in a `CoverageRequest`: its `chip`, `ram_mb`, `os` and `abi`."""

    chip: Text
    ram_mb: RamMb
    os: Text
    abi: Text


class CoverageRequest(Struct, frozen=True, forbid_unknown_fields=True):
    """A request for the first choices of many kinds of device.

    Attributes:
        hardware: The devices.
        assume: The rest of their profiles.
        contract: A contract's hash or its start. By default, that of the newest release that is rolled out.
        format: The version of the request's format.
    """

    hardware: Annotated[tuple[Hardware, ...], Meta(max_length=MAX_PROFILES)]
    assume: Assumptions = Assumptions()
    contract: ContractPrefix | None = None
    format: int = FORMAT


class Outcome(Struct, frozen=True, kw_only=True):
    """The first choices of an offer.

    Attributes:
        tier: The device's tier, or None if it is in none.
        release: The stable release's number.
        variant: The first choice in it.
        stepped_down: The lower tier whose floor that variant meets, if it misses that of the device's own.
        candidate: The candidate's number.
        candidate_variant: The first choice in it.
        why: The reason that there is no `variant`, or else empty.
    """

    tier: Name | None
    release: Number | None
    variant: Name | None
    stepped_down: Name | None
    candidate: Number | None
    candidate_variant: Name | None
    why: str


class Placements(Struct, frozen=True, kw_only=True):
    """The answer to a `CoverageRequest`.

    Attributes:
        contract: The contract's hash, or None if nothing is rolled out.
        speeds: The ranges of speed classes that the tier rules tell apart. Each is evaluated at its fastest.
        outcomes: The distinct outcomes.
        placed: `placed[h][s]` is the index in `outcomes` for hardware `h` at `speeds[s]`.
        caveats: What had to be assumed, in sentences.
    """

    contract: Sha256 | None
    speeds: tuple[tuple[Speed, Speed], ...]
    outcomes: tuple[Outcome, ...]
    placed: tuple[tuple[Count, ...], ...]
    caveats: tuple[str, ...]
