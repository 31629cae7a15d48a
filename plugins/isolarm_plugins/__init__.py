"""The built-in plugins. Each public module of a subpackage is the plugin of that name."""

import functools
import pkgutil
from pathlib import Path

from isolarm.api import hookimpl


@functools.cache
def _list_modules(directory: str) -> dict[str, str]:
    modules = pkgutil.iter_modules([str(Path(__file__).parent / directory)])
    names = (module.name for module in modules if not module.name.startswith("_"))
    return {name: f"{__name__}.{directory}.{name}" for name in names}


@hookimpl
def isolarm_sources() -> dict[str, str]:
    return _list_modules("sources")


@hookimpl
def isolarm_parsers() -> dict[str, str]:
    return _list_modules("parsers")


@hookimpl
def isolarm_detectors() -> dict[str, str]:
    return _list_modules("detectors")


@hookimpl
def isolarm_sinks() -> dict[str, str]:
    return _list_modules("sinks")
