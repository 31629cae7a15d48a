"""A plugin factory and test doubles."""

import contextlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self
from unittest import mock
from zoneinfo import ZoneInfo

from isolarm.api import Alert, ParserContext, Sink
from isolarm.config.reference import COMMON_OPTIONS
from isolarm.registry import PluginKind, Registry, get_default_registry


def create(kind: PluginKind, section: str | dict[str, Any], plugin_dir: Path | None = None) -> Any:
    """Create a plugin from its name or config section. A parser's default time zone is UTC."""
    registry = Registry([plugin_dir]) if plugin_dir else get_default_registry()
    spec = registry.create_spec(kind, section, COMMON_OPTIONS[kind])
    return spec.create(ParserContext(ZoneInfo("UTC"))) if kind == "parser" else spec.create()


class RecordingSink(Sink):
    """Records the alerts that it is sent. Its receipt is the 1-based message number."""

    def __init__(self, options: Sink.Options | None = None) -> None:
        super().__init__(options or Sink.Options())
        self.alerts: list[Alert] = []
        self.receipts: list[Any] = []
        """The `receipt` argument of each successful `send`."""
        self.errors: list[Exception] = []
        """Exceptions for the next calls of `send` to raise, in order."""

    def send(self, alerts: Sequence[Alert], receipt: Any) -> int:
        if self.errors:
            raise self.errors.pop(0)
        self.alerts += alerts
        self.receipts.append(receipt)
        return len(self.receipts)


class FakeClock:
    """A context manager that freezes `time.time`; `time.sleep` advances it without blocking."""

    def __init__(self, now: float = 1_700_000_000.0) -> None:
        self.now = now
        self._patches = contextlib.ExitStack()

    def time(self) -> float:
        return self.now

    def sleep(self, seconds: float) -> None:
        self.now += seconds

    def __enter__(self) -> Self:
        self._patches.enter_context(mock.patch.multiple("time", time=self.time, sleep=self.sleep))
        return self

    def __exit__(self, *_: object) -> None:
        self._patches.close()
