"""Each example from a copy of its folder, on tiny made-up data, against a real server."""

import gzip
import os
import pty
import re
import runpy
import select
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner

from shrinkship.cli import main
from shrinkship.family import Family
from shrinkship_bridge import Bridge
from tests.bridge.app import PROFILE
from tests.families import make_family

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.fixture
def enter(server, tmp_path, monkeypatch):
    def enter(name):
        left_by_runs = shutil.ignore_patterns("out", "models", "*.json")
        monkeypatch.chdir(shutil.copytree(EXAMPLES / name, tmp_path / name, ignore=left_by_runs))
        monkeypatch.syspath_prepend(tmp_path / name)

    monkeypatch.setenv("SHRINKSHIP_URL", server.url)
    monkeypatch.setenv("SHRINKSHIP_TOKEN", server.token)
    monkeypatch.setenv("SHRINKSHIP_SIGNING_KEY", str(server.signing_key))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("KERAS_HOME", str(tmp_path / "keras"))
    yield enter
    for name in ("pytorch_teacher", "keras_teacher", "tokens"):
        sys.modules.pop(name, None)


def run(line):
    """The publisher's side, in this process, so that torch is imported once."""
    program, *arguments = shlex.split(os.path.expandvars(line))
    command = main if program == "shrinkship" else runpy.run_path(program)["main"]
    result = CliRunner().invoke(command, arguments, catch_exceptions=False)
    assert result.exit_code == 0, result.output


def app(line, typed=""):
    """The app's side, in a process of its own, which must not import torch."""
    command = [sys.executable, "-X", "importtime", *line.split()]
    done = subprocess.run(command, input=typed, capture_output=True, text=True)
    assert not re.search(r"\| +torch$", done.stderr, re.MULTILINE)
    return done.returncode, done.stdout + re.sub(r"import time:.*\n", "", done.stderr)


# Keras calls np.array on torch tensors, whose __array__ lacks the copy keyword of NumPy 2.
@pytest.mark.filterwarnings("ignore:__array__ implementation doesn.t accept a copy keyword:DeprecationWarning")
def test_images_from_a_pytorch_teacher_and_then_a_keras_one(enter):
    enter("images")
    rng = np.random.default_rng(0)
    patterns = rng.integers(0, 2, (3, 4, 4)).repeat(7, 1).repeat(7, 2) * 200
    for part, count in ("train", 500), ("t10k", 40):
        labels = rng.integers(0, 3, count).astype("uint8")
        images = (patterns[labels] + rng.integers(0, 50, (count, 28, 28))).astype("uint8")
        Path(f"{part}-images-idx3-ubyte.gz").write_bytes(gzip.compress(bytes(16) + images.tobytes()))
        Path(f"{part}-labels-idx1-ubyte.gz").write_bytes(gzip.compress(bytes(8) + labels.tobytes()))
    for release, (framework, recipe) in enumerate([("pytorch", "recipe.toml"), ("keras", "keras.toml")], 1):
        run(f"train.py --data . --framework {framework} --epochs 3")
        run(f"shrinkship compress {recipe} --minutes 0.02 -o {framework}")
        assert "On test" in Path(framework, "report.html").read_text("utf-8")
        run(f"shrinkship publish fashion {framework}")
        run(f"shrinkship rollout fashion {release}")
        if release == 1:
            run("shrinkship device-config fashion --trusted-key $SHRINKSHIP_SIGNING_KEY -o device.json")
        _, said = app("classify.py")
        assert (f"Release {release}" in said, said.count("right")) == (True, 10), said


def test_a_face_unlocks_until_a_fresh_model_voids_the_template(enter):
    enter("face_unlock")
    rng = np.random.default_rng(0)
    people = np.arange(200) // 4
    faces = rng.integers(0, 240, (50, 8, 8)).repeat(8, 1).repeat(8, 2)[people] + rng.integers(0, 8, (200, 64, 64))
    np.savez("faces.npz", images=faces.astype("uint8"), labels=people, dev_test=people < 20)
    build = "build.py --data faces.npz --far 0.02 --epochs 4 --minutes 0.02"
    run(build)
    run("shrinkship device-config face --trusted-key $SHRINKSHIP_SIGNING_KEY -o device.json")
    assert "Release 1" in app("unlock.py update")[1]
    app("unlock.py enrol 0 --data faces.npz")
    status, said = app("unlock.py check 1 --data faces.npz")
    assert status == 0, said
    assert any(f"threshold {each.threshold:.3f}" in said for each in Family.load("out").variants)
    status, said = app("unlock.py check 40 --data faces.npz")
    assert (status, said.split(":")[0]) == (1, "Locked")

    run(f"{build} --seed 1")
    assert "Staying on release 1" in app("unlock.py update", "n\n")[1]
    assert "Release 2" in app("unlock.py update", "y\n")[1]
    status, said = app("unlock.py check 1 --data faces.npz")
    assert (status, "enrol again" in said) == (1, True)


def test_a_label_or_word_with_an_odd_line_break_keeps_its_number(enter, server, tmp_path):
    words = [f"a{mark}b" for mark in "\x85\u2028\u2029\x0b\x0c\x1c\x1d\x1e\r"] + ["last"]
    text = "".join(f"{word}\r\n" for word in words).encode("utf-8-sig")
    server.ship("odd", make_family(tmp_path / "files", assets={"labels.txt": text, "vocabulary.txt": text}))
    config = server.device_json(tmp_path / "device.json", "odd")
    with Bridge.from_config(config, tmp_path / "cache", profile=PROFILE).model("odd") as model:
        model.update()
        enter("keyboard")
        assert runpy.run_path("suggest.py")["Keyboard"](model).words == words
        assert runpy.run_path(EXAMPLES / "images/classify.py")["labels_of"](model) == words


def test_the_keyboard_suggests_from_a_pipe_and_in_a_terminal(enter):
    enter("keyboard")
    Path("text.txt").write_text("How are you today?\nThe café opens late.\n" * 100, "utf-8-sig", newline="\r\n")
    run("build.py --data text.txt --epochs 6 --minutes 0.02")
    run("shrinkship device-config keyboard --trusted-key $SHRINKSHIP_SIGNING_KEY -o device.json")
    _, said = app("suggest.py", "How are \nHello. The c\n")
    assert [line.split()[0] for line in said.splitlines()] == ["you", "café"], said

    ours, theirs = pty.openpty()
    command, settings = [sys.executable, "suggest.py"], os.environ | {"TERM": "vt100"}
    with subprocess.Popen(command, stdin=theirs, stdout=theirs, env=settings) as program:
        try:
            # Only what changes on the screen is sent again.
            for keys, awaited in (b"", b"quits"), (b"how are you to", b"today"), (b"\t", b"day"):
                os.write(ours, keys)
                screen = b""
                while awaited not in screen:
                    assert select.select([ours], [], [], 60)[0], screen
                    screen += os.read(ours, 4096)
        finally:
            program.terminate()
            os.close(ours)
            os.close(theirs)
