"""This machine, as a profile and a clock."""

import contextlib
import os
import platform
import re
import subprocess
import sys
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from msgspec import Struct

from shrinkship_bridge import runtimes
from shrinkship_bridge.disk import newer_format, read_json, write_json
from shrinkship_bridge.errors import EngineError, InputError
from shrinkship_bridge.protocol.basics import DAY_S, FORMAT, cause_of
from shrinkship_bridge.protocol.profile import Profile, Runtime
from shrinkship_bridge.runtimes.speed import measure_speed

_BLANK = Profile(chip="", ram_mb=0, os="", abi="", runtimes=(), speed=0)


class Clock:
    """A simulator gives its own date, and a `slowdown` that multiplies every measured timing."""

    def __init__(self, now: Callable[[], float] = time.time, slowdown: float = 1) -> None:
        self._now = now
        self.slowdown = float(slowdown)

    def now(self) -> float:
        return float(self._now())

    def today(self) -> int:
        return int(self.now() // DAY_S)


class _Probe(Struct, frozen=True):
    chip: str
    os: str
    speed: int
    format: int = FORMAT


class Device:
    """Each field of the profile is found only when needed, and never if the app has overridden it."""

    def __init__(self, probe_file: Path, overrides: Mapping[str, Any]) -> None:
        if unknown := sorted(set(overrides) - set(Profile.__struct_fields__)):
            raise InputError(f"a profile has no field {unknown[0]!r}; it has {', '.join(Profile.__struct_fields__)}")
        try:
            fields = msgspec.to_builtins(msgspec.structs.replace(_BLANK, **overrides), enc_hook=_from_numpy)
            self.given = msgspec.convert(fields, Profile, strict=False)
            self.given.coarse()
        except (msgspec.ValidationError, TypeError, ValueError) as error:
            raise InputError(f"the profile is not valid: {cause_of(error)}") from error
        self._overridden = set(overrides)
        self._probe_file = probe_file
        self._import_errors: dict[str, str] = {}

    def profile_for_loading(self, runtime: str) -> Profile:
        """Just enough of the profile for `cannot_load`. It imports no other runtime."""
        profile = self._found(abi=_abi, runtimes=lambda: self._runtimes(runtime))
        return msgspec.structs.replace(profile, runtimes=tuple(r for r in profile.runtimes if r.name == runtime))

    def profile(self) -> Profile:
        return self._found(
            chip=_chip,
            ram_mb=_ram_mb,
            os=_os,
            abi=_abi,
            runtimes=lambda: self._runtimes(*runtimes.ENGINES),
            speed=self._speed,
        )

    def explain(self, reasons: Mapping[str, str]) -> str:
        """The reasons in words. A runtime that is installed but broken looks like a missing one, so add its error."""
        why = "; ".join(f"{name} {reason}" for name, reason in reasons.items())
        return "; ".join([why, *(error for runtime, error in self._import_errors.items() if runtime in why)])

    def _found(self, **finders: Callable[[], object]) -> Profile:
        found = {name: find() for name, find in finders.items() if name not in self._overridden}
        return msgspec.structs.replace(self.given, **found)

    def _runtimes(self, *names: str) -> tuple[Runtime, ...]:
        found = []
        for name in filter(runtimes.ENGINES.__contains__, names):
            try:
                found.append(runtimes.start(name))
            except EngineError as error:
                self._import_errors[name] = str(error)
        return tuple(found)

    def _speed(self) -> int:
        """The highest speed class measured so far on this chip and OS version, since a busy moment only lowers it."""
        probe, best = _Probe(_chip(), _os(), round(measure_speed())), read_json(self._probe_file, _Probe)
        if best and (best.chip, best.os) == (probe.chip, probe.os) and best.speed >= probe.speed:
            return best.speed
        if not newer_format(self._probe_file):
            with contextlib.suppress(OSError):  # another model's update may be writing it too
                self._probe_file.parent.mkdir(parents=True, exist_ok=True)
                write_json(self._probe_file, probe, durable=False)
        return probe.speed


def _from_numpy(value: object) -> object:
    if not isinstance(value, np.generic):
        raise TypeError(f"{value!r} is no number or text")
    return value.item()


def _chip() -> str:
    if sys.platform == "darwin":
        command = ["/usr/sbin/sysctl", "-n", "machdep.cpu.brand_string"]
        return subprocess.run(command, capture_output=True, text=True, check=False).stdout.strip()
    with contextlib.suppress(OSError), Path("/proc/cpuinfo").open(errors="replace") as lines:
        for line in lines:
            if named := re.match(r"(?:model name|Hardware|Model)\s*:(.+)", line):
                return re.sub(r"\((?:R|TM)\)|@.*", "", named[1]).strip()
    return platform.machine()


def _ram_mb() -> int:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2**20


def _os() -> str:
    name, version = ("macos", platform.mac_ver()[0]) if sys.platform == "darwin" else (sys.platform, platform.release())
    return f"{name}-{version.partition('.')[0]}"


def _abi() -> str:
    """The ABI of this process, by Android's name. It is 32-bit on many 64-bit chips."""
    machine, wide = platform.machine().lower(), sys.maxsize > 2**32
    if machine.startswith(("arm", "aarch64")):
        return "arm64-v8a" if wide else "armeabi-v7a"
    if machine in ("x86_64", "i386", "i686"):
        return "x86_64" if wide else "x86"
    return machine
