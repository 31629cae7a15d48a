import click


@click.command()
@click.argument("shell", type=click.Choice(["bash", "zsh", "fish"]))
@click.pass_context
def command(context: click.Context, shell: str) -> None:
    """Print a shell's completion script."""
    from click.shell_completion import shell_complete

    shell_complete(
        context.find_root().command, {}, "isolarm", "_ISOLARM_COMPLETE", f"{shell}_source"
    )
