import click


@click.command()
def command() -> None:
    """Compile all kernels now, instead of at first use.

    Run it after installing or upgrading, as the owner of the installation. The result is stored in
    the installation, where every user reads it, or in $NUMBA_CACHE_DIR if that is set.
    """
    from isolarm.cli._kernels import compile_all_kernels

    compile_all_kernels()
