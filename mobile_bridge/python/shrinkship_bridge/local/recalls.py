"""Recalls, which are withdrawals and denials, that the state file could not take: on a full disk or a held lock."""

import contextlib
import re
from collections.abc import Iterable
from pathlib import Path

from shrinkship_bridge.protocol.offer import Denied

_NAME = re.compile(r"recalled-([0-9]{1,15})-([A-Za-z0-9][A-Za-z0-9._-]{0,63})")


class Recalls:
    """Each is an empty file, which needs no free block and no lock. Where even that fails, it is kept in memory."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._unwritten: frozenset[str] = frozenset()

    def all(self) -> list[Denied]:
        names = set(self._unwritten)
        with contextlib.suppress(OSError):
            names.update(path.name for path in self._folder.iterdir())
        return [Denied(found[2], int(found[1])) for found in map(_NAME.fullmatch, sorted(names)) if found]

    def add(self, recalled: Iterable[Denied]) -> None:
        for name in map(_name, recalled):
            try:
                (self._folder / name).touch()
            except OSError:
                self._unwritten |= {name}

    def remove(self, recalled: Iterable[Denied]) -> None:
        for name in map(_name, recalled):
            self._unwritten -= {name}
            (self._folder / name).unlink(missing_ok=True)


def _name(recalled: Denied) -> str:
    return f"recalled-{recalled.release}-{recalled.variant}"
