"""Runs the engine over the history of sources, merged by event time."""

import heapq
import itertools
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from operator import attrgetter
from typing import NamedTuple

from isolarm.alerting.manager import AlertManager
from isolarm.api import Alert, InputError
from isolarm.config.loading import Config
from isolarm.correlation.correlator import get_event_time
from isolarm.engine.events import WindowTable
from isolarm.engine.pipeline import Pipeline, create_detection
from isolarm.engine.settings import SourceSpec
from isolarm.engine.signals import Signals
from isolarm.offline.drop_counts import describe_drops
from isolarm.offline.evaluation import BudgetTrials
from isolarm.state import State
from isolarm.store.incidents import IncidentStore
from isolarm.store.windows_file import WindowsFile
from isolarm.util.durations import format_duration
from isolarm.util.formatting import format_count

ProgressCallback = Callable[[str, float | None], None]


class TimedOutput(NamedTuple):
    time: float
    output: Alert | Signals


_get_time = attrgetter("time")


class SourceReplay:
    """Replays one source. As its pipeline's `IncidentHandler`, it buffers alerts for merging."""

    def __init__(
        self,
        name: str,
        spec: SourceSpec,
        config: Config,
        manager: AlertManager,
        windows_file: WindowsFile | None,
        try_budgets: bool,
    ) -> None:
        self.spec, self._windows_file = spec, windows_file
        self.silencer, self._events = manager.silencer, manager.correlator.events
        self.window_count = 0
        self.error: str | None = None
        self._alerts: list[TimedOutput] = []
        self._signals: list[TimedOutput] = []
        self.pipeline = Pipeline(
            name,
            config.resolve_source_settings(spec),
            config.registry,
            State(keep=False),
            self,
            sort_tables=True,
            create_scorer=BudgetTrials if try_budgets else create_detection,
            on_windows=self._record_windows,
            on_signals=self._record_signals,
        )

    def handle_alerts(self, alerts: Iterable[Alert], *, announce: bool) -> None:
        self._alerts += [TimedOutput(get_event_time(alert), alert) for alert in alerts]

    def iter_outputs(self, show_progress: ProgressCallback) -> Iterator[TimedOutput]:
        """Read the source, yielding its output. An `InputError` ends reading and sets `error`."""
        pipeline, now = self.pipeline, time.time()
        try:
            for batch in self.spec.create().history():
                pipeline.ingest(batch, now)
                show_progress("Reading", batch.progress)
                yield from self._pop_outputs()
        except InputError as error:
            self.error = str(error)
        for fraction in pipeline.finish(now):
            show_progress("Scoring", fraction)
            yield from self._pop_outputs()
        yield from self._pop_outputs()
        self.error = self.error or next(iter(pipeline.ingestor.errors.values()), None)
        if not self.window_count and not self.error:
            drops = describe_drops(pipeline.ingestor.skipped)
            self.error = "; ".join([f"{pipeline.name}: nothing to measure", *drops])

    def summarize(self, alerts: list[Alert]) -> str:
        """Describe what was read and found. `alerts` has the latest alert of each incident."""
        ingestor, streams = self.pipeline.ingestor, self.pipeline.list_streams()
        received = ingestor.received
        units = [unit for unit in ("row", "record", "sample") if received[f"{unit}s"]]
        read = "Read " + " and ".join(format_count(received[f"{unit}s"], unit) for unit in units)
        if ingestor.parsers.formats:
            read += " as " + " and ".join(sorted(ingestor.parsers.formats))
        if received["unparsed"]:
            read += f", {received['unparsed']:,} not in that format"
        windows, step = (
            format_count(self.window_count, "window"),
            format_duration(ingestor.step or 0),
        )
        sentences = [
            "; ".join([read, *(describe_drops(ingestor.skipped) or ["skipped none"])]),
            f"{windows} of {step} in {format_count(len(streams), 'stream')}",
        ]
        if not ingestor.has_timestamps:
            sentences.append("No time was found in any record, so all fall in one window")
        if (warm_up := max((stream.warm_up for stream in streams), default=1.0)) < 1:
            advice = "more history would reveal smaller anomalies"
            sentences.append(f"Warm-up reached only {warm_up:.0%}: {advice}")
        sentences.append(format_count(len(alerts), "incident"))
        if open_count := sum(alert.status == "firing" for alert in alerts):
            sentences[-1] += f", {open_count} still open at the end"
        return ". ".join(sentences) + "."

    def _record_windows(self, source: str, table: WindowTable) -> None:
        self.window_count += len(table.starts)
        if self._windows_file:
            self._windows_file.write(source, table)

    def _record_signals(self, source: str, signals: Signals, announce: bool) -> None:
        self._signals += [TimedOutput(item.end, Signals([item])) for item in signals.windows]
        for event in signals.events:  # These are looked up by time, so they need no merging.
            self._events.add(event)

    def _pop_outputs(self) -> Iterator[TimedOutput]:
        alerts, signals, self._alerts, self._signals = self._alerts, self._signals, [], []
        return heapq.merge(sorted(signals, key=_get_time), alerts, key=_get_time)


class Replay:
    """Feeds an `AlertManager` in event time. As its `AlertRouter`, it is the only sink."""

    def __init__(
        self,
        config: Config,
        specs: Mapping[str, SourceSpec],
        on_alert: Callable[[Alert], None],
        windows_file: WindowsFile | None = None,
        *,
        try_budgets: bool = False,
    ) -> None:
        self._on_alert = on_alert
        self.incidents: dict[str, Alert] = {}
        """The latest alert of each incident that was not suppressed."""
        settings = config.model_copy(update={"remind_every": None})
        store = IncidentStore.create_in_memory()
        self._manager = AlertManager(settings, {}, config.timezone, State(keep=False), store, self)
        self.sources = {
            name: SourceReplay(name, spec, config, self._manager, windows_file, try_budgets)
            for name, spec in specs.items()
        }

    def select_sinks(self, alert: Alert) -> list[str]:
        return ["replay"]

    def enqueue(self, sink: str, alert: Alert, now: float) -> None:
        self.incidents[alert.id] = alert
        self._on_alert(alert)

    def run(self, show_progress: ProgressCallback) -> None:
        manager, sources = self._manager, self.sources.values()
        streams = [source.iter_outputs(show_progress) for source in sources]
        self.process_outputs(heapq.merge(*streams, key=_get_time))
        last_windows = [
            item.last_window for source in sources for item in source.pipeline.list_streams()
        ]
        if last_windows:
            end = max(last_windows) + max(source.pipeline.ingestor.step or 0 for source in sources)
            manager.process_alerts(end)
            if self._needs_ticks:
                manager.tick(end + manager.settings.group_wait)

    def process_outputs(self, outputs: Iterable[TimedOutput]) -> None:
        """Correlate and route `outputs`, which are in the order of their times."""
        manager = self._manager
        for now, items in itertools.groupby(outputs, key=_get_time):
            if self._needs_ticks:
                manager.tick(now)
            for _, output in items:
                if isinstance(output, Signals):
                    manager.handle_signals(output, announce=True)
                else:
                    manager.handle_alerts([output], announce=True)
            manager.process_alerts(now)

    @property
    def _needs_ticks(self) -> bool:
        """Only suppressed incidents need ticks, which cost time in proportion to the open ones."""
        return bool(self._manager.settings.maintenance or self._manager.settings.inhibit)
