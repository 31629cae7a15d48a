"""Compiles the kernels of the whole installation."""

import asyncio
import contextlib
import importlib
import pkgutil
import sys

import click

import isolarm
from isolarm.cli._progress import show_progress
from isolarm.registry import BASE_CLASSES, get_default_registry
from isolarm.util.formatting import format_count
from isolarm.util.jit import Kernel, list_entry_kernels
from isolarm.util.jit.precompile import fill_cache, find_uncached


def list_installed_kernels() -> list[Kernel]:
    """Import every module of the core and every plugin, and return their entry kernels."""
    for module in pkgutil.walk_packages(isolarm.__path__, "isolarm."):
        if not module.name.startswith(("isolarm.__main__", "isolarm.util.jit.")):
            with contextlib.suppress(ImportError):  # it needs an extra that is not installed
                importlib.import_module(module.name)
    for kind in BASE_CLASSES:
        get_default_registry().load_all(kind)
    return list(filter(_is_importable, list_entry_kernels()))


def _is_importable(kernel: Kernel) -> bool:
    """A package that lacks its extra fails to import, but may have loaded some kernels first."""
    return kernel.py_func.__module__.rpartition(".")[0] in {"", *sys.modules}


def compile_all_kernels() -> None:
    kernels = list_installed_kernels()
    pending = find_uncached(kernels)
    total = len(pending)
    if not all(kernel.dispatcher.cache.directory for kernel in pending):
        raise click.ClickException("no cache directory is writable: set NUMBA_CACHE_DIR")
    with show_progress() as report_progress:

        def record_progress(kernel: Kernel) -> None:
            pending.remove(kernel)
            report_progress("Compiling kernels", 1 - len(pending) / total)

        asyncio.run(fill_cache(list(pending), record_progress))
    if failed := find_uncached(kernels):
        name, directory = failed[0].name, failed[0].dispatcher.cache.directory
        raise click.ClickException(
            f"{format_count(len(failed), 'kernel')} could not be compiled or stored, such as "
            f"{name}: check for free memory, and for free space in {directory}"
        )
    from isolarm.util.jit.cache import remove_unused_entries

    remove_unused_entries(kernels)
    click.echo(f"Compiled {format_count(total, 'kernel')}; {len(kernels) - total} were up to date.")
