"""What a device says about itself: coarse enough to share with many others, and spelled as one URL path segment."""

import math
import re
from collections.abc import Sequence

from msgspec import Struct, structs

from shrinkship_bridge.errors import FormatError

RAM_CLASSES_MB = (512, 1024, 1536, 2048, 3072, 4096, 6144, 8192, 12288, 16384, 24576, 32768)
# Budgets are rounded down to these steps, which loses a fifth at most. They include the usual round numbers.
_DECADE = (1, 1.2, 1.5, 1.8, 2, 2.5, 3, 3.2, 4, 5, 6, 6.4, 8)
BUDGET_STEPS = tuple(round(step * 10.0**power, 6) for power in range(-3, 5) for step in _DECADE)
MAX_SPEED = 31
MAX_SEGMENT = 400


class Runtime(Struct, frozen=True, order=True):
    """An inference library on the device, with its major.minor version and the backends linked in."""

    name: str
    version: str
    backends: tuple[str, ...] = ()


class Profile(Struct, frozen=True, kw_only=True):
    """`os` is a name and major version, such as "android-14". Two steps of `speed` double the speed."""

    chip: str
    ram_mb: int
    os: str
    abi: str
    runtimes: tuple[Runtime, ...]
    speed: int
    max_memory_mb: float | None = None
    max_p95_ms: float | None = None

    def coarse(self) -> "Profile":
        """The profile as it may leave the device. RAM rounds up, since a 6 GB phone reports about 5.6."""
        runtimes = (
            Runtime(_word(each.name), major_minor(each.version), tuple(sorted(map(_word, each.backends))))
            for each in self.runtimes
        )
        return structs.replace(
            self,
            chip=slug(self.chip),
            ram_mb=next((size for size in RAM_CLASSES_MB if size >= self.ram_mb), RAM_CLASSES_MB[-1]),
            os=slug(self.os),
            abi=slug(self.abi),
            runtimes=tuple(sorted(runtimes)),
            speed=min(max(self.speed, 0), MAX_SPEED),
            max_memory_mb=_round_down(self.max_memory_mb, BUDGET_STEPS),
            max_p95_ms=_round_down(self.max_p95_ms, BUDGET_STEPS),
        )

    def to_segment(self) -> str:
        coarse = self.coarse()
        fields = {
            "chip": coarse.chip,
            "ram": coarse.ram_mb,
            "os": coarse.os,
            "abi": coarse.abi,
            "run": "_".join("-".join((each.name, each.version, *each.backends)) for each in coarse.runtimes),
            "speed": coarse.speed,
            "mb": coarse.max_memory_mb and f"{coarse.max_memory_mb:g}",
            "ms": coarse.max_p95_ms and f"{coarse.max_p95_ms:g}",
        }
        return ",".join(f"{key}={value}" for key, value in fields.items() if value is not None)

    @classmethod
    def from_segment(cls, segment: str) -> "Profile":
        """The coarse profile that `segment` spells. Unknown fields are ignored."""
        if len(segment) > MAX_SEGMENT:
            raise FormatError(f"a profile has at most {MAX_SEGMENT} characters")
        try:
            fields = dict(field.split("=") for field in segment.split(","))
            runtimes = (each.split("-") for each in fields["run"].split("_") if each)
            return cls(
                chip=fields["chip"],
                ram_mb=int(fields["ram"]),
                os=fields["os"],
                abi=fields["abi"],
                runtimes=tuple(Runtime(name, version, tuple(backends)) for name, version, *backends in runtimes),
                speed=int(fields["speed"]),
                max_memory_mb=float(fields["mb"]) if "mb" in fields else None,
                max_p95_ms=float(fields["ms"]) if "ms" in fields else None,
            ).coarse()
        except KeyError as error:
            raise FormatError(f"the profile lacks {error}") from error
        except ValueError as error:
            raise FormatError(f"the profile is not valid: {error}") from error


def slug(text: str) -> str:
    return re.sub(r"[^a-z0-9_]+", "-", text.lower()).strip("-")[:40].rstrip("-") or "unknown"


def major_minor(version: str) -> str:
    found = re.match(r"[0-9]{1,4}\.[0-9]{1,4}", version)
    if not found:
        raise ValueError(f"{version!r} is no version such as 1.6")
    return found.group()


def _word(text: str) -> str:
    return re.sub(r"[^a-z0-9]", "", text.lower())[:20] or "unknown"


def _round_down(budget: float | None, steps: Sequence[float]) -> float | None:
    if budget is None or budget == math.inf:
        return None
    if not budget > 0:
        raise ValueError(f"a budget must be above zero, not {budget}")
    return max((step for step in steps if step <= budget), default=steps[0])
