import re
import shlex
from pathlib import Path
from string import Template

import click

_TEMPLATES = Path(__file__).with_name("_templates")
_CONFIG_SNIPPETS = {
    "source": "sources: {$name: {type: $name}}",
    "parser": "format: $name    # in a source's section",
    "detector": "detect: {detectors: [iforest, knn, $name]}",
    "sink": "sinks: {$name: {type: $name, path: alerts.txt}}",
}


@click.command()
@click.argument("kind", type=click.Choice(list(_CONFIG_SNIPPETS)))
@click.argument("name")
@click.option(
    "--dir",
    "directory",
    type=click.Path(file_okay=False, path_type=Path),
    default="plugins",
    show_default=True,
    help="The output directory.",
)
def command(kind: str, name: str, directory: Path) -> None:
    """Write a small working plugin and its test, to build on."""
    if not re.fullmatch(r"(?!test_|conftest$)[a-z][a-z0-9_]*", name):
        message = "use lowercase letters, digits and _; pytest reserves conftest and test_*"
        raise click.BadParameter(message, param_hint="NAME")
    files = {directory / f"{name}.py": kind, directory / f"test_{name}.py": f"test_{kind}"}
    if existing := next(filter(Path.exists, files), None):
        raise click.ClickException(f"{existing} exists")
    variables = {"name": name, "Name": name.title().replace("_", "")}
    directory.mkdir(parents=True, exist_ok=True)
    for path, template in files.items():
        path.write_text(
            Template((_TEMPLATES / f"{template}.txt").read_text()).substitute(variables)
        )
    click.echo(f"Wrote {' and '.join(map(str, files))}.")
    click.echo(f"Test it with: pytest {shlex.quote(str(directory))}")
    snippet = Template(_CONFIG_SNIPPETS[kind]).substitute(variables)
    click.echo(f"Use it with:\n  plugin_dirs: [{directory}]\n  {snippet}")
