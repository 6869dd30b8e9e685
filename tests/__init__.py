"""The tests start dozens of Python processes. Where bytecode is not kept, each would compile its libraries afresh."""

import os
import sys
from pathlib import Path

if sys.dont_write_bytecode:  # as in many containers; the sources still get no __pycache__
    sys.pycache_prefix = os.environ["PYTHONPYCACHEPREFIX"] = str(Path(__file__).parents[1] / "build/pycache")
    sys.dont_write_bytecode = False
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
