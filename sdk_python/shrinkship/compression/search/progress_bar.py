"""What a search shows on standard error: a line for each result and, on a terminal, a bar with the time left."""

import contextlib
import sys
from collections.abc import Callable, Iterator

from rich.console import Console, RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table

from shrinkship.compression.search.budget import Budget


@contextlib.contextmanager
def shown_progress(budget: Budget, wanted: bool) -> Iterator[Callable[[str], None]]:
    """Gives the function that shows a line."""
    # The stream itself, since `sys.stderr` is replaced while a file is exported.
    console = Console(file=sys.stderr, quiet=not wanted, markup=False, highlight=False, soft_wrap=True)

    def time_left() -> str:
        return f"{_minutes(budget.wall_left)} left" if budget.wall_left > 0 else "finishing"

    def bar() -> RenderableType:
        row, elapsed = Table.grid(padding=(0, 1)), budget.wall_elapsed
        row.add_row("Compressing", ProgressBar(elapsed + max(budget.wall_left, 0), elapsed, width=40), time_left())
        return row

    live = Live(console=console, get_renderable=bar, transient=True, refresh_per_second=1, redirect_stdout=False)
    with live if wanted and console.is_terminal else contextlib.nullcontext():
        yield lambda text: console.print(f"[{_minutes(budget.wall_elapsed)}, {time_left()}] {text}")


def _minutes(seconds: float) -> str:
    return "{}:{:02}".format(*divmod(round(seconds), 60))
