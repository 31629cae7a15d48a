"""Shows the progress of a long command on standard error."""

import contextlib
import sys
import time
from collections.abc import Callable, Iterator

import click

LINE_INTERVAL = 10.0


@contextlib.contextmanager
def show_progress() -> Iterator[Callable[[str, float | None], None]]:
    """Yield a callback for a stage and its fraction done: a bar on a terminal, else lines."""
    if sys.stderr.isatty():
        from rich.console import Console
        from rich.progress import Progress

        console = Console(stderr=True)
        with Progress(console=console, transient=True, redirect_stdout=sys.stdout.isatty()) as bar:
            task = bar.add_task("", total=1.0)
            yield lambda stage, fraction: bar.update(task, description=stage, completed=fraction)
        return
    next_line_at = time.monotonic() + LINE_INTERVAL

    def print_line(stage: str, fraction: float | None) -> None:
        nonlocal next_line_at
        if time.monotonic() >= next_line_at:
            next_line_at = time.monotonic() + LINE_INTERVAL
            click.echo(f"{stage}: {fraction:.0%}" if fraction else stage, err=True)

    yield print_line
