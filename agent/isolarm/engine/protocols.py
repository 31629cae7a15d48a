"""The parts of a pipeline that differ between the daemon, a cluster and replay."""

from collections.abc import Iterable
from typing import NamedTuple, Protocol

from isolarm.api import Alert, Labels
from isolarm.engine.events import WindowTable
from isolarm.engine.exclusions import ExclusionProvider
from isolarm.engine.settings import SourceSettings
from isolarm.state import State


class ScorerContext(NamedTuple):
    """The arguments from which a pipeline creates its `WindowScorer`."""

    source: str
    settings: SourceSettings
    step: float
    state: State
    in_history: bool


class WindowScorer(Protocol):
    """Consumes the closed windows of one source: `Detection`, or an agent's `Publisher`."""

    def score_windows(self, table: WindowTable, until: float, /) -> list[Alert]:
        """Score `table`, and check all streams for missing data up to `until`."""

    def record_downtime(self, start: float, end: float) -> None:
        """Treat the interval from `start` to `end` as unobserved."""

    def remove_stream(self, labels: Labels) -> list[Alert]:
        """Delete a stream's state, and return the resolutions of its incidents."""

    def remove_metric(self, labels: Labels, name: str) -> list[Alert]:
        """Delete one metric's state, and return the resolutions of its incidents."""

    def end_history(self) -> list[Alert]:
        """Return an `opened` alert for each incident that is still open after the history."""


class IncidentHandler(Protocol):
    """Receives a source's alerts: an `AlertManager`, or a forwarder to one."""

    @property
    def silencer(self) -> ExclusionProvider: ...

    def handle_alerts(self, alerts: Iterable[Alert], *, announce: bool) -> None:
        """`announce` is false while the source reads its history at a first start."""
