import click

from isolarm.cli._options import plugin_dir_option


@click.command()
@plugin_dir_option
def command() -> None:
    """Print the config's JSON Schema, for editors."""
    import json

    from isolarm.config.schema import build_config_schema
    from isolarm.registry import get_default_registry

    click.echo(json.dumps(build_config_schema(get_default_registry()), indent=2))
