"""Saying what to install, when an extra is missing."""

import re
import shlex
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from shrinkship_bridge.errors import ShrinkshipError


@contextmanager
def needs_extra(extra: str) -> Iterator[None]:
    """Wrap the imports that only work with `shrinkship[extra]` installed."""
    try:
        yield
    except ModuleNotFoundError as error:
        if (error.name or "").startswith("shrinkship"):  # a broken install, which no extra would mend
            raise
        raise ShrinkshipError(
            f"{error.name} is not installed. To add the extra shrinkship[{extra}], run: {_install_line(extra)}"
        ) from error


def _install_line(extra: str) -> str:
    """The command that installs an extra's libraries by name. On a package index, "shrinkship" may be anyone's."""
    from importlib.metadata import requires
    from importlib.util import find_spec

    parts = (each.partition(";") for each in requires("shrinkship") or ())
    libraries = [library.strip() for library, _, marker in parts if re.search(f"extra == .{extra}.$", marker)]
    if find_spec("pip"):
        words = [sys.executable, "-m", "pip", "install", *libraries]
    else:
        words = ["uv", "pip", "install", "--python", sys.executable, *libraries]
    if sys.platform == "win32":  # cmd knows no single quotes
        return " ".join(f'"{word}"' if re.search(r"[ <>,&]", word) else word for word in words)
    return shlex.join(words)
