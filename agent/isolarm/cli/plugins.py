import click

from isolarm.cli._options import plugin_dir_option


@click.command()
@click.argument("words", nargs=-1, metavar="[KIND] [NAME]")
@plugin_dir_option
def command(words: tuple[str, ...]) -> None:
    """List the plugins of each kind, with their options."""
    from isolarm.config.reference import describe_options, get_summary
    from isolarm.registry import BASE_CLASSES, get_default_registry

    registry = get_default_registry()
    plugin_keys = [
        (kind, name)
        for kind in BASE_CLASSES
        for name in sorted(registry.list_plugins(kind))
        if all(word in (kind, f"{kind}s", name) for word in words)
    ]
    if not plugin_keys and not registry.load_errors.keys() & words:
        raise click.UsageError(f"no plugin matches {' '.join(words)}; --plugin-dir adds yours")
    formatter = click.HelpFormatter(max_width=110)
    for kind, name in plugin_keys:
        try:
            plugin = registry.load(kind, name)
        except ValueError as error:
            formatter.write(f"{kind} {name}: {error}\n\n")
            continue
        formatter.write(f"{kind} {click.style(name, bold=True)}: {get_summary(plugin)}\n")
        rows = [
            (option, text if default == "" else f"{text} [{default or 'required'}]")
            for option, default, text, _ in describe_options(plugin.Options)
        ]
        if rows:
            with formatter.indentation():
                formatter.write_dl(rows)
        formatter.write("\n")
    for load_error in registry.load_errors.values():
        formatter.write(f"{load_error}\n")
    click.echo(formatter.getvalue().rstrip())
