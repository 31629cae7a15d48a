"""The command line. Each public module here is one command, named `command`.

Those modules import heavy code inside their functions, so that `--help` starts quickly.
"""

import atexit
import gc
import importlib
import os
from typing import Any

import click

_SECTIONS = {
    "Try it on files": ["replay", "parse", "score"],
    "Set it up": ["init", "check", "test-alert", "run", "install-service", "compile", "worker"],
    "Work with the daemon": [
        *("status", "link", "incidents", "explain"),
        *("feedback", "accept", "ack", "silence", "event", "resend", "backup"),
    ],
    "Extend it": ["plugins", "new-plugin", "schema", "completion"],
}


def _load_command(name: str) -> click.Command:
    command: click.Command = importlib.import_module(f"{__name__}.{name.replace('-', '_')}").command
    return command


class _LazyGroup(click.Group):
    """A group whose `commands` are placeholders, so that only the invoked one is imported."""

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        return _load_command(cmd_name) if cmd_name in self.commands else None

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        width = max(map(len, self.commands))
        for title, names in _SECTIONS.items():
            with formatter.section(title):
                formatter.write_dl(
                    (name.ljust(width), _load_command(name).get_short_help_str(120))
                    for name in names
                )

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except (click.ClickException, click.exceptions.Exit, click.Abort, BrokenPipeError):
            raise
        except Exception as error:
            from isolarm.api import InputError
            from isolarm.config.document import ConfigError
            from isolarm.offline import UsageError

            if isinstance(error, ConfigError):
                click.echo(error, err=True)
                ctx.exit(2)
            if isinstance(error, UsageError) and (name := ctx.invoked_subcommand):
                subcontext = click.Context(_load_command(name), ctx, name)  # selects the usage line
                raise click.UsageError(str(error), subcontext) from error
            if isinstance(error, InputError | OSError):
                raise click.ClickException(str(error)) from error
            raise


@click.group(
    cls=_LazyGroup,
    commands=[click.Command(name) for names in _SECTIONS.values() for name in names],
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(package_name="isolarm")
def main() -> None:
    """Turn logs and metrics into a few explained alerts."""
    # Idle OpenBLAS threads busy-wait, and detectors parallelize large batches themselves.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    # Collecting numba's objects at exit would take a fifth of a short command's run time.
    atexit.register(gc.freeze)
