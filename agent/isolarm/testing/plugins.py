"""The base class of the source, parser and sink contract suites."""

from isolarm.api import Plugin
from isolarm.config.reference import describe_options, get_summary


class PluginContract:
    def make(self) -> Plugin:
        """Return a new instance, for example from `isolarm.testing.create`."""
        raise NotImplementedError

    def test_plugin_and_options_have_docstrings(self) -> None:
        plugin = type(self.make())
        assert get_summary(plugin), "the class needs a docstring"
        for option in describe_options(plugin.Options):
            assert option.description, f"the option {option.name} needs a docstring under it"
