"""The daemon's state, and every change to it. Only the engine's thread may use it."""

import hashlib
import math
import sqlite3
import time
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path

import structlog

from isolarm.alerting.manager import AlertManager
from isolarm.api import Alert, Batch, InputError
from isolarm.config.loading import Config
from isolarm.daemon.bad_records import estimate_size
from isolarm.daemon.crash_notice import CrashNotice
from isolarm.daemon.health import HEALTH_CHECKS, SourceHealth
from isolarm.daemon.journal import DeferredHandler, EffectBuffer, Journal, Operation
from isolarm.daemon.retired_sources import RetiredSources
from isolarm.daemon.supervision import SupervisedRegistry
from isolarm.daemon.validation import describe_error
from isolarm.engine.events import WindowTable
from isolarm.engine.pipeline import Pipeline, create_detection
from isolarm.engine.protocols import ScorerContext, WindowScorer
from isolarm.engine.settings import SourceSettings, SourceSpec
from isolarm.engine.signals import Signals
from isolarm.state import Record, State
from isolarm.state.scopes import Changes
from isolarm.store.database import Database
from isolarm.store.windows_file import WindowsFile
from isolarm.util.backoff import compute_backoff

HEARTBEAT_SECONDS = 10.0
"""How often an idle daemon stores the time, from which the next start computes its downtime."""
MAX_RETRY_FRACTION = 0.1
"""The largest fraction of time spent on failing transactions, which grow with each failure."""
DATABASE_ALERT_SECONDS = 3600.0
MAX_JOURNAL_BYTES = 64 << 20
"""The input that is kept for rollbacks. Beyond it, a transaction is written early."""
RETRIES_BEFORE_SKIPPING = 3
"""After this many failed retries, a call is made with `Pipeline.is_skipping_failures`."""

log = structlog.get_logger()


class DaemonState:
    def __init__(self, config: Config, windows_path: Path | None, now: float) -> None:
        load_started = time.monotonic()
        self.config = config
        self.database = Database(config.state_dir)
        self.pipelines: dict[str, Pipeline] = {}
        self.health: dict[str, SourceHealth] = {}
        self._registries: dict[str, SupervisedRegistry] = {}
        self._effects = EffectBuffer()
        self._journals: dict[str, Journal] = {}
        self._journal_bytes = 0
        self._unsaved_changes = Changes([], {})
        """The changes that precede the journals, and that the database does not have."""
        self._unsaved_sources: frozenset[str] = frozenset()
        self._tick_retries: dict[str, tuple[int, float]] = {}
        """For each source whose tick is failing: the failure count, and the last failure's time."""
        self.write_error: str | None = None
        self._retry_at = 0.0
        self.started_at = self._now = now
        self._state = state = State(self.database.read_rows_lazily())
        self._alive_at = Record(state, "alive", float, now)
        self._windows_file = None
        if windows_path:
            self._windows_file = WindowsFile(windows_path, state.get_child("windows file"))
        self.alerts = AlertManager(
            config,
            config.sinks,
            config.timezone,
            state.get_child("delivery"),
            self.database.incidents,
        )
        self._retired = RetiredSources(state.get_child("retired sources"), self.database)
        self.crash_notice = CrashNotice(state.get_child("run"), self.alerts, self._alive_at.value)
        self._load_role_state()
        self.alerts.report_health({"part": "config"}, None, now)
        self._sync_pipelines()
        # These scopes are loaded only with `--windows`, and only by an agent.
        for name in ("windows file", "cluster"):
            state.get_child(name).allows_unloaded = True
        state.check_all_loaded()
        if not now - 0.001 <= self._alive_at.value <= now + 2:
            # The time taken to load the state is downtime too.
            self.record_downtime(self._alive_at.value, now + time.monotonic() - load_started)
        if path := self.database.quarantine_path:
            problem = f"the state was corrupt, and learning starts again; the file is now {path}"
            log.error("corrupt database quarantined", path=str(path))
            self.alerts.report_health({"part": "database"}, problem, now, "critical")

    def reconfigure(self, config: Config) -> None:
        if not self.commit():
            raise InputError(f"the state cannot be written: {self.write_error}")
        self.config = config
        self.alerts.reconfigure(config, config.sinks, config.timezone)
        self._sync_pipelines()

    def ingest(
        self, name: str, batch: Batch, now: float, *, skip_failures: bool = False
    ) -> float | None:
        """Ingest all of `batch` and return the `latest_event_time`, or nothing and return None."""
        self._now = now
        previous_formats = self.pipelines[name].ingestor.parsers.formats
        if not self._apply(name, lambda pipeline: pipeline.ingest(batch, now), skip_failures):
            return None
        ingestor = self.pipelines[name].ingestor
        # The error of an origin that has ended is reported once, as it can never clear.
        errors = [batch.error, *(ingestor.errors.pop(origin, None) for origin in batch.ended)]
        for message in filter(None, errors):
            self.record_source_error(name, message, now)
        for parser_name in ingestor.parsers.formats - previous_formats:
            log.info("reading", source=name, format=parser_name)
        self._process_alerts()
        self._journal_bytes += estimate_size(batch.data)
        if self._journal_bytes > MAX_JOURNAL_BYTES:
            self.commit()
        return self.pipelines[name].latest_event_time

    def probe_batch(self, name: str, batch: Batch, now: float) -> bool:
        """Return whether `batch` can be added to windows. Nothing changes."""
        try:
            self._journals[name].probe(lambda pipeline: pipeline.ingest(batch, now))
        except Exception:
            return False
        return True

    def get_parser_backoff(self, name: str) -> float:
        """Any thread may call this."""
        return self._registries[name].get_parser_backoff()

    def is_saved(self, name: str) -> bool:
        """Return whether the last transaction had all of the source's batches. For any thread."""
        return name not in self._unsaved_sources

    def record_stall(self, name: str, start: float, end: float) -> None:
        self._apply(name, lambda pipeline: pipeline.record_stall(start, end))

    def record_source_error(self, name: str, error: str, now: float) -> None:
        if self.health[name].record_error(error, now):
            log.warning("source error", source=name, error=error)

    def tick(self, now: float, delivered_until: Mapping[str, float]) -> None:
        """`delivered_until` is the time up to which each running source's data was ingested."""
        self._now = now
        for name in self.pipelines:
            if name in delivered_until:
                self._tick_pipeline(name, delivered_until[name], now)
            self._check_health(self.pipelines[name], now)
        if now - self.started_at > DATABASE_ALERT_SECONDS:
            self.alerts.report_health({"part": "database"}, None, now)
        self.crash_notice.tick(now)
        self._process_alerts()
        self.alerts.tick(now)
        self._retired.expire(self.alerts.retention_clock.time)

    def get_engine_problem(self) -> str | None:
        """Return why the engine is unhealthy, or None."""
        if self.write_error:
            return "the state cannot be written"
        return next(
            (
                f"the windows of {name} cannot be closed"
                for name in self._tick_retries
                if name in self.pipelines
            ),
            None,
        )

    def record_downtime(self, start: float, end: float, source: str | None = None) -> None:
        """Record an interval in which `source`, or by default every source, was not read."""
        for name in self.pipelines:
            if source in (None, name):
                self._apply(name, lambda pipeline: pipeline.record_downtime(start, end))
        self._process_alerts()

    def commit(self) -> bool:
        """Write all changes in one transaction, and return whether it succeeded."""
        if self._windows_file:
            self._windows_file.flush()
            self.alerts.report_health({"part": "windows file"}, self._windows_file.error, self._now)
        if (started := time.monotonic()) < self._retry_at:
            return False
        self._save_pipelines()
        has_changes = self._state.has_changes() or self.database.incidents.unwritten
        if not has_changes and abs(self._now - self._alive_at.value) < HEARTBEAT_SECONDS:
            return True
        self._alive_at.save(self._now)
        changes = self._state.get_changes()
        try:
            self.database.commit(changes)
        except (sqlite3.Error, OSError) as error:
            self._unsaved_changes = self.database.prune_changes(changes)
            self._state.retain_changes(self._unsaved_changes)
            self._retry_at = started + (time.monotonic() - started) / MAX_RETRY_FRACTION
            self._report_write_error(error)
            return False
        self._state.mark_committed()
        self._unsaved_changes = Changes([], {})
        if self.write_error:
            log.info("the state can be written again")
        self.write_error = None
        self.alerts.report_health({"part": "disk"}, None, self._now)
        # That resolution may have queued an alert, which must be saved before it is sent.
        return self.commit() if self._state.has_changes() else True

    def close(self, now: float) -> None:
        self._now, self._alive_at.value, self._retry_at = now, 0.0, 0.0
        self.commit()
        self.database.close()
        if self._windows_file:
            self._windows_file.close()

    def _load_role_state(self) -> None:
        """Load what `_create_scorer` needs. Only a cluster's agent has such state."""

    def _create_scorer(self, context: ScorerContext) -> WindowScorer:
        return create_detection(context)

    def _handle_signals(self, source: str, signals: Signals, announce: bool) -> None:
        self.alerts.handle_signals(signals, announce=announce)

    def _apply(self, name: str, operation: Operation, skip_failures: bool = False) -> bool:
        """Call `operation` on a source's pipeline atomically, and return whether it succeeded."""
        try:
            self._journals[name].apply(operation, skip_failures=skip_failures)
        except Exception as error:
            self._record_exception(name, error)
            return False
        return True

    def _tick_pipeline(self, name: str, delivered_until: float, now: float) -> None:
        failure_count, failed_at = self._tick_retries.get(name, (0, -math.inf))
        if failure_count and 0 <= now - failed_at < compute_backoff(failure_count - 1):
            self.health[name].extend_failure(now)
            return
        skip_failures = failure_count > RETRIES_BEFORE_SKIPPING
        if self._apply(name, lambda pipeline: pipeline.tick(delivered_until), skip_failures):
            self._tick_retries.pop(name, None)
        else:
            self._tick_retries[name] = failure_count + 1, now

    def _save_pipelines(self) -> None:
        """Add the pipelines to the state, and start new journals. The changes must be kept next."""
        for name, pipeline in self.pipelines.items():
            pipeline.save()
            self._journals[name].mark_saved()
        journals, self._journal_bytes = self._journals.items(), 0
        self._unsaved_sources = frozenset(name for name, item in journals if not item.is_applied)

    def _process_alerts(self) -> None:
        log_alerts(self.alerts.process_alerts(self._now))

    def _check_health(self, pipeline: Pipeline, now: float) -> None:
        name, health = pipeline.name, self.health[pipeline.name]
        if parse_error := next(iter(pipeline.ingestor.errors.values()), None):
            self.record_source_error(name, parse_error, now)
        problems = health.check_problems(pipeline.ingestor.skipped, now)
        problems |= health.detectors.check_detectors(
            self._registries[name].get_detector_error(), now
        )
        problems |= health.check_late(pipeline.ingestor.skipped["late"], pipeline.in_history, now)
        problems |= health.check_lag(pipeline.compute_lag(now), pipeline.in_history, now)
        for check, problem in problems.items():
            summary = problem and f"the source {name} {problem}"
            self.alerts.report_health({"source": name, "part": check}, summary, now)

    def _report_write_error(self, error: Exception) -> None:
        if self.write_error is None:
            log.error("cannot write the state", error=str(error))
        self.write_error = str(error)
        problem = f"cannot write {self.database.path} ({error}); detection goes on in memory"
        if type(error) is sqlite3.DatabaseError:
            problem += ", and a restart will set the file aside if it is corrupt"
        self.alerts.report_health({"part": "disk"}, problem, self._now, "critical")

    def _record_exception(self, name: str, error: Exception) -> None:
        self.health[name].engine_error = describe_error(error)
        if self.health[name].record_error(describe_error(error), self._now):
            log.error("processing failed", source=name, exc_info=error)

    def _sync_pipelines(self) -> None:
        """Create, replace and remove pipelines to match the config."""
        for name in set(self._state.get_child("sources").list_children()) - set(
            self.config.sources
        ):
            state = self._state.get_child("sources", name)
            state.load_rows(self.database.read_rows(state.scope))
            self._remove_source(name, _load_signature(state), "its source was removed")
            for check in HEALTH_CHECKS:
                self.alerts.report_health({"source": name, "part": check}, None, self._now)
        for name, spec in self.config.sources.items():
            settings = self.config.resolve_source_settings(spec)
            registry = SupervisedRegistry(name, settings, self.config.registry)
            if name not in self.pipelines or self.pipelines[name].settings != registry.settings:
                self._create_pipeline(name, spec, registry)
        self._save_pipelines()
        self._unsaved_changes = self._state.get_changes()
        self._process_alerts()

    def _create_pipeline(self, name: str, spec: SourceSpec, registry: SupervisedRegistry) -> None:
        state = self._state.get_child("sources", name)
        if name in self.pipelines:
            self.health[name].reset_counts(self._now)
            state.load_rows(self.database.read_rows(state.scope))
        signature = compute_source_signature(spec, registry.settings)
        if cluster := self.config.cluster:  # learned state does not move between clusters
            signature += f" {cluster.name} {cluster.partitions}"
        stored_signature = _load_signature(state)
        if stored_signature not in (None, signature):
            log.info("state reset: type, format, step, by or cluster changed", source=name)
            self._remove_source(name, stored_signature, "its source was reconfigured")
            state = self._state.get_child("sources", name)
        stopped_at = None
        if stored_signature != signature:
            stopped_at = self._retired.restore(name, signature, state)
        Record(state, "signature", str, signature).mark_changed()
        self._registries[name] = registry
        self._load_pipeline(name)
        self.health.setdefault(name, SourceHealth(self._now))
        get_pipeline = partial(self.pipelines.__getitem__, name)
        journal = Journal(self._effects, get_pipeline, partial(self._reload_pipeline, name))
        self._journals.setdefault(name, journal)
        if stopped_at is not None:
            log.info("state restored", source=name)
            self.pipelines[name].record_downtime(stopped_at, self._now)
            self.pipelines[name].announce_open_incidents()

    def _load_pipeline(self, name: str) -> None:
        registry = self._registries[name]
        self.pipelines[name] = Pipeline(
            name,
            registry.settings,
            registry,
            self._state.get_child("sources", name),
            DeferredHandler(self.alerts, self._effects),
            rereadable=self.config.sources[name].plugin.rereadable,
            create_scorer=self._create_scorer,
            on_signals=self._effects.defer(self._handle_signals),
            on_windows=self._write_windows if self._windows_file else None,
        )

    def _write_windows(self, source: str, table: WindowTable) -> None:
        """Defer the write of a copy, because the pipeline masks `table.values` in place next."""
        assert self._windows_file is not None
        self._effects.defer(self._windows_file.write)(
            source, replace(table, values=table.values.copy())
        )

    def _reload_pipeline(self, name: str) -> None:
        state = self._state.get_child("sources", name)
        state.roll_back(self.database.read_rows(state.scope), self._unsaved_changes)
        self._load_pipeline(name)

    def _remove_source(self, name: str, signature: str | None, resolution: str) -> None:
        self.alerts.resolve_source(name, resolution, self._now)
        if signature is not None:
            scope = self._state.get_child("sources", name).scope
            self._retired.add(name, signature, scope, self._alive_at.value, self._now)
        for table in (self.pipelines, self.health, self._registries, self._journals):
            table.pop(name, None)
        self._state.get_child("sources").delete_child(name)


def _load_signature(state: State) -> str | None:
    return Record(state, "signature", str | None, None).value


def log_alerts(alerts: list[Alert]) -> None:
    for alert in alerts:
        log.info(f"incident {alert.event}", id=alert.id, source=alert.source, why=alert.summary)


def compute_source_signature(spec: SourceSpec, settings: SourceSettings) -> str:
    """Hash the settings on which the meaning of a source's saved state depends."""
    parser = settings.format
    parser_key = parser and (parser.name, parser.options.model_dump(exclude_defaults=True))
    key = spec.name, parser_key, settings.step, settings.by
    return hashlib.sha256(repr(key).encode()).hexdigest()
