"""Everything that needs torch."""

import sys

from shrinkship_bridge.errors import ShrinkshipError

if sys.platform == "win32":  # files are measured in child processes, with POSIX calls
    raise ShrinkshipError("compression does not run on Windows. Run it in WSL: `wsl --install`")
