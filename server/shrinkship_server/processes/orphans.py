"""Ending a process when its parent has ended, however that happened."""

import os
import threading
import time

POLL_S = 0.02


def end_with_parent(parent: int) -> None:
    """Exit as soon as the process `parent` has ended.

    It polls, because macOS has no PDEATHSIG, and a pipe would stay open in any process that the parent has forked.
    """

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(POLL_S)
        os._exit(1)

    threading.Thread(target=watch, name="watching the parent", daemon=True).start()
