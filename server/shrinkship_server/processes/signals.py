"""The signals that stop the server, and how long it then has to finish its requests."""

import signal

GRACE_S = 25


def stop_signals() -> list[signal.Signals]:
    """SIGHUP is one unless nohup has said to ignore it."""
    hang_up = [] if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN else [signal.SIGHUP]
    return [signal.SIGTERM, signal.SIGINT, *hang_up]
