"""Runs command lines, given as JSON, with Windows' rules for files, modules and text simulated on Linux."""

import builtins
import errno
import fcntl
import json
import os
import pkgutil
import re
import shutil
import signal
import sys
from contextlib import suppress
from pathlib import Path

POSIX_MODULES = {"fcntl", "grp", "pty", "pwd", "resource", "termios"}
POSIX_NAMES = {
    os: ["fchmod", "fork", "getuid", "geteuid", "killpg", "register_at_fork", "setsid", "sysconf"],
    signal: ["SIGALRM", "SIGHUP", "SIGKILL", "SIGPIPE", "SIGQUIT", "SIGUSR1"],
}
LIBRARIES = """
    alembic.command charset_normalizer click filelock hdiffpatch jinja2 numpy.random psutil securesystemslib.dsse
    sqlalchemy sqlite3 sysconfig:get_config_vars urllib3 uuid
"""
BAD_NAME = re.compile(r'(?i)^(con|prn|aux|nul|com\d|lpt\d)(\.|$)|[<>:"|?*]|[^.][. ]$')


def is_open(path):
    links = []
    for descriptor in os.listdir("/proc/self/fd"):  # noqa: PTH208
        with suppress(OSError):
            links.append(Path("/proc/self/fd", descriptor).readlink())
    return Path(path).resolve() in links


def watch(event, arguments):
    paths = arguments[: {"open": 1, "os.mkdir": 1, "os.remove": 1, "os.rename": 2}.get(event, 0)]
    for path in (Path(os.fsdecode(each)) for each in paths if not isinstance(each, int)):
        if BAD_NAME.search(path.name):
            raise OSError(errno.EINVAL, "Windows refuses this name", str(path))
        if event == "open" and path.is_dir():
            raise PermissionError(errno.EACCES, "Windows opens no folder", str(path))
        # filelock has other code for Windows.
        if event in ("os.remove", "os.rename") and is_open(path) and not path.name.startswith(".filelock"):
            raise PermissionError(errno.EACCES, "Windows renames and deletes no open file", str(path))
    if event == "os.link":
        raise OSError(errno.EINVAL, "exFAT has no links")


def fsync(descriptor, real=os.fsync):
    if fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDONLY:
        raise OSError(errno.EBADF, "Windows syncs only what is open for writing")
    real(descriptor)


def rename(source, target, real=os.rename):
    if Path(target).exists():
        raise FileExistsError(errno.EEXIST, "Windows renames over nothing", str(target))
    real(source, target)


def rmtree(folder, **_):
    """By name, as on Windows. On Linux, shutil opens each folder."""
    for path in Path(folder).iterdir():
        rmtree(path) if path.is_dir() else path.unlink()
    Path(folder).rmdir()


def import_module(name, scope=None, *arguments, real=builtins.__import__, **options):
    if name in POSIX_MODULES and (scope or {}).get("__name__", "").startswith("shrinkship"):
        raise ModuleNotFoundError(f"No module named {name!r}", name=name)
    return real(name, scope, *arguments, **options)


def become_windows():
    for name in LIBRARIES.split():  # these must still see the real system
        if callable(found := pkgutil.resolve_name(name)):
            found()
    for module, names in POSIX_NAMES.items():
        for name in names:
            delattr(module, name)
    sys.platform, builtins.__import__ = "win32", import_module
    os.fsync, os.rename, shutil.rmtree = fsync, rename, rmtree
    sys.stdout.reconfigure(encoding="cp1252")
    sys.addaudithook(watch)


if __name__ == "__main__":
    become_windows()
    from shrinkship.cli import main

    codes = []
    for line in json.loads(sys.argv[1]):
        try:
            main(line)
        except SystemExit as end:
            codes.append(end.code)
    print(json.dumps(codes))
