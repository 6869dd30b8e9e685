"""Peers whose requirements conflict with Shrinkship's get a virtual environment each, in `build/`."""

import subprocess
import sys
from pathlib import Path

BUILD = Path(__file__).parent.parent / "build"


def environment(name: str, *requirements: str) -> Path:
    """The folder of its programs, which include this version of Python."""
    venv = BUILD / name
    subprocess.run(["uv", "venv", "--quiet", "--allow-existing", "--python", sys.executable, venv], check=True)
    subprocess.run(["uv", "pip", "install", "--quiet", "--python", venv, *requirements], check=True)
    return venv / "bin"
