"""The base class and hook marker shared by all plugin kinds."""

import pluggy

from isolarm.api import options as _options

hookimpl = pluggy.HookimplMarker("isolarm")


class InputError(Exception):
    """Input that cannot be used. The message is shown to the user as one line."""


class Plugin:
    """A class with an options model, and a constructor that does no I/O.

    The first line of its docstring describes it in `isolarm plugins`.
    """

    class Options(_options.Options):
        pass

    options: Options

    def __init__(self, options: Options) -> None:
        self.options = options
