"""The client and the command line under Windows' rules, which `windows.py` simulates."""

import json
import os
import shlex
import subprocess
import sys
from pathlib import Path

from shrinkship.family import Family
from shrinkship_registry.registry import Registry
from tests.families import Spec, make_family

REASON = "naïve 理由 *"
AWKWARD = {"specs": (Spec("aux.int8", 32, 0.96),), "assets": {"labels.": b"a\nb"}}


def on_windows(folder, lines, **variables):
    """Returns each line's exit code, and all that was printed."""
    strict = ["-X", "warn_default_encoding", "-W", "error::EncodingWarning"]
    command = [sys.executable, *strict, Path(__file__).with_name("windows.py"), json.dumps([*map(shlex.split, lines)])]
    done = subprocess.run(command, cwd=folder, env=os.environ | variables, capture_output=True, encoding="utf-8")
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1]), done.stdout + done.stderr


def test_the_clients_commands_work_and_the_others_name_wsl(server, tmp_path):
    for version in (1, 2):
        make_family(tmp_path / "made", version, **AWKWARD).save(tmp_path / f"v{version}")
    for name in ("old", "new"):
        (tmp_path / name).write_bytes(name.encode() * 100)
    Registry.open(tmp_path / "home").close()
    working = [
        "keygen key.pem",
        "publish windows v1 --signing-key key.pem",
        "publish windows v2 --signing-key key.pem",
        "sign-again windows 1 --signing-key key.pem --trusted-key key.pem",
        f"rollout windows 1 --reason '{REASON}'",
        *(f"{command} windows" for command in ("audit", "releases", "status", "explain", "latency", "guard")),
        *(f"download windows {release} -o saved" for release in (1, 2)),
        *(f"bundle windows {release} -o assets --trusted-key key.pem" for release in (1, 2)),
        "device-config windows --trusted-key key.pem -o device.json",
        "delta make old new -o patch",
        "delta apply old patch -o old",
        *["backup backups --home home --keep 1"] * 2,
        "restore backups --home restored",
    ]
    refused = ["keygen key.pem", "compress recipe.toml", "serve --port 0", "demo --port 0", "simulate windows 1"]
    codes, output = on_windows(tmp_path, working + refused, SHRINKSHIP_URL=server.url, SHRINKSHIP_TOKEN=server.token)
    assert codes == [0] * len(working) + [1] * len(refused), output
    assert REASON in output
    assert "key.pem already exists" in output
    assert output.count("Run it in WSL") == len(refused) - 1
    assert Family.load(tmp_path / "saved").record == Family.load(tmp_path / "v2").record
    assert (tmp_path / "old").read_bytes() == (tmp_path / "new").read_bytes()
    assert not [*tmp_path.rglob("*.part"), *tmp_path.rglob("*.tmp")]


def test_a_family_that_was_saved_under_names_that_windows_refuses_still_loads(tmp_path):
    family = make_family(tmp_path / "made", **AWKWARD)
    family.save(tmp_path / "saved")
    renamed = [
        path.rename(path.with_name(path.name.strip("_"))) for path in tmp_path.glob("saved/*/*") if "_" in path.name
    ]
    assert len(renamed) == 2
    assert Family.load(tmp_path / "saved").record == family.record
