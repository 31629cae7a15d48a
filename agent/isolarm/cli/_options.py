"""Options that several commands share."""

from pathlib import Path

import click

DEFAULT_PATHS = (Path("isolarm.yaml"), Path("/etc/isolarm/isolarm.yaml"))

config_option = click.option(
    "-c",
    "--config",
    "config_path",
    type=click.Path(dir_okay=False, path_type=Path),
    envvar="ISOLARM_CONFIG",
    default=lambda: next(filter(Path.exists, DEFAULT_PATHS), DEFAULT_PATHS[0]),
    help=f"The config file.  [default: $ISOLARM_CONFIG, {' or '.join(map(str, DEFAULT_PATHS))}]",
)


def _add_plugins(context: click.Context, _option: click.Parameter, directories: list[Path]) -> None:
    if context.resilient_parsing or not directories:  # shell completion must not run plugin code
        return
    from isolarm.registry import get_default_registry

    for directory in directories:
        get_default_registry().add_directory(directory)


plugin_dir_option = click.option(
    "--plugin-dir",
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    multiple=True,
    expose_value=False,
    callback=_add_plugins,
    help="Also load the plugins in this directory.",
)

json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")

windows_option = click.option(
    "--windows",
    "windows_path",
    type=click.Path(dir_okay=False, path_type=Path),
    metavar="OUT.csv",
    help="Write time,stream,metric,value as each window closes.",
)
