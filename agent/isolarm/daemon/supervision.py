"""Isolates the engine from third-party parsers and detectors.

Each plugin runs on its own thread while the engine waits, so that a hung call can be abandoned.
The engine sees only proxies that satisfy the contract. Built-in plugins are called directly.
"""

import contextlib
import time
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Self, TypeVar

import numpy as np
import structlog
from numpy.typing import ArrayLike

from isolarm.api import Detector, Floats, InputError, Lines, Parser, ParserContext
from isolarm.daemon import validation
from isolarm.daemon.systemd import notify_watchdog
from isolarm.daemon.validation import ContractError, copy_via_codec, describe_error
from isolarm.engine.ingest.parser_pool import Parsed
from isolarm.engine.settings import SourceSettings
from isolarm.registry import OptionsT, PluginKind, PluginSpec, PluginT, Registry, is_built_in
from isolarm.util.backoff import compute_backoff
from isolarm.util.durations import format_duration
from isolarm.util.threads import PluginThread

Result = TypeVar("Result")

MAX_CALL_TIMEOUT = 20.0
IMMEDIATE_RESTARTS = 2
"""This many consecutive failures cause no backoff, because one bad line is the likeliest cause."""
HANG_BACKOFF_FACTOR = 4
"""The backoff after the first timeout, as a multiple of the timeout."""
MAX_HANG_BACKOFF = 3600.0
_WRAPPER_DETECTORS = {"ensemble", "estimator"}
"""Built-in detectors that can call third-party code."""


class PluginError(InputError):
    """A plugin raised an exception, timed out or broke its contract."""


class _Runner:
    """Runs all of one source's instances of one plugin on one thread."""

    def __init__(self, source: str, description: str, timeout: float) -> None:
        self._description, self._timeout = description, timeout
        self._log = structlog.get_logger().bind(source=source)
        self._thread = PluginThread(description)
        weakref.finalize(self, self._thread.close)
        self.error: str | None = None
        """The error of the last call to any instance, or None if it succeeded."""
        self._timeout_count = 0
        self._retry_at = 0.0
        self._timeout_message = f"{description} timed out after {format_duration(timeout)}"

    def get_backoff(self) -> float:
        """Return the seconds until the plugin is called again after a timeout."""
        return max(self._retry_at - time.monotonic(), 0.0)

    def run(self, action: Callable[[], Result]) -> Result:
        def capture_result() -> tuple[Any, Exception | None]:
            try:
                return action(), None
            except Exception as error:  # A TimeoutError that the plugin raises is not a hang.
                return None, error

        if self.get_backoff():
            raise PluginError(self._timeout_message)
        try:
            result, error = self._thread.call_sync(capture_result, self._timeout)
        except TimeoutError as timeout_error:
            initial = HANG_BACKOFF_FACTOR * self._timeout
            delay = compute_backoff(self._timeout_count, initial=initial, maximum=MAX_HANG_BACKOFF)
            self._retry_at = time.monotonic() + delay
            self._timeout_count += 1
            message = f"{self._timeout_message}. {timeout_error}".strip()
            self._log.error("plugin timed out", error=message, retry_in=delay)
            # Reset the systemd watchdog: consecutive plugin timeouts could exceed it.
            notify_watchdog()
            raise PluginError(self._timeout_message) from None
        except RuntimeError as exit_error:
            result, error = None, exit_error
        if isinstance(error, InputError):
            raise InputError(f"{self._description}: {describe_error(error)}")
        if error:
            message = f"{self._description} failed: {describe_error(error)}"
            self._log.error("plugin failed", error=message, exc_info=error)
            raise PluginError(message)
        return result  # type: ignore[no-any-return]


class _Supervisor:
    """Owns one plugin instance, and replaces it after a failure, with exponential backoff."""

    def __init__(self, runner: _Runner, create: Callable[[], Any]) -> None:
        self._runner, self._create = runner, create
        self._instance: Any = None
        self._failure_count = 0
        self._retry_at = 0.0
        self.error: str | None = None

    def call(self, action: Callable[[Any], Result]) -> Result:
        """Return `action(instance)`. Raise `InputError` on a failure, and during the backoff."""
        if time.monotonic() < self._retry_at:
            raise PluginError(self.error)
        try:
            if self._instance is None:
                self._instance = self._runner.run(self._create)
            result = self._runner.run(partial(action, self._instance))
        except InputError as error:
            self.error = self._runner.error = str(error)
            if isinstance(error, PluginError):
                if (retry_index := self._failure_count - IMMEDIATE_RESTARTS) >= 0:
                    self._retry_at = time.monotonic() + compute_backoff(retry_index)
                self._instance, self._failure_count = None, self._failure_count + 1
            raise
        self._failure_count, self.error, self._runner.error = 0, None, None
        return result


class _ParserProxy:
    """After a failure, the next instance is restored to the state before the failed call."""

    def __init__(self, runner: _Runner, create: Callable[[], Parser]) -> None:
        self._create = create
        self._saved: Any = None
        self._supervisor = _Supervisor(runner, self._create_restored)

    def parse(self, lines: Lines) -> Parsed | tuple[()]:
        try:
            parsed = self._call(lambda parser: parser.parse(lines))
        except PluginError as error:
            # An `InputError` would count the lines as unreadable, but they must be retried.
            raise ContractError(str(error)) from None
        return () if parsed is None else parsed

    def flush(self) -> Parsed | None:
        # A new instance without state has nothing to flush, and success would clear the error.
        if self._supervisor.error and self._saved is None:
            return None
        return self._call(lambda parser: parser.flush())

    def save(self) -> Any:
        return self._saved

    def restore(self, saved: Any) -> None:
        self._saved = saved

    def _create_restored(self) -> Parser:
        parser = self._create()
        # If `restore` raises, perhaps on an older version's state, that state is discarded.
        saved, self._saved = self._saved, None
        if saved is not None:
            parser.restore(copy_via_codec(saved, "its state"))
        self._saved = saved
        return parser

    def _call(self, action: Callable[[Parser], object]) -> Parsed | None:
        def call_and_save(parser: Parser) -> tuple[Parsed | None, Any]:
            parsed = validation.validate_columns(action(parser))
            return parsed, copy_via_codec(parser.save(), "its state")

        parsed, self._saved = self._supervisor.call(call_and_save)
        return parsed


class _DetectorProxy:
    """Scores NaN while the detector fails, so that the other ensemble members decide."""

    def __init__(self, runner: _Runner, create: Callable[[], Detector]) -> None:
        self._runner, self._create = runner, create
        self.supervisor: _Supervisor | None = None

    def fit(self, rows: ArrayLike) -> Self:
        create, training_rows = self._create, np.array(rows)

        def create_fitted() -> Detector:
            detector = create()
            detector.fit(training_rows.copy())
            return detector

        self.supervisor = _Supervisor(self._runner, create_fitted)
        return self

    def score(self, rows: Floats) -> Floats:
        def score_rows(detector: Detector) -> Floats:
            scores = np.array(detector.score(rows.copy()), np.float64)
            if scores.shape != (len(rows),) or not np.isfinite(scores).all():
                raise ContractError("score must return one finite number per row")
            return scores

        assert self.supervisor is not None
        with contextlib.suppress(InputError):
            return self.supervisor.call(score_rows)
        return np.full(len(rows), np.nan)


@dataclass(frozen=True)
class _SupervisedSpec(PluginSpec[PluginT, OptionsT]):
    create_proxy: Callable[[Callable[[], Any]], Any] = field(compare=False)

    def create(self, *arguments: Any, **overrides: Any) -> Any:
        return self.create_proxy(partial(super().create, *arguments, **overrides))


class SupervisedRegistry(Registry):
    """One source's view of the registry, whose third-party specs create proxies."""

    def __init__(self, source: str, settings: SourceSettings, registry: Registry) -> None:
        vars(self).update(vars(registry))
        self._source, self._timeout = source, min(settings.hang_after, MAX_CALL_TIMEOUT)
        self._runners: dict[tuple[PluginKind, str], _Runner] = {}
        self._detectors: weakref.WeakSet[_DetectorProxy] = weakref.WeakSet()
        members = [self._wrap_spec("detector", spec) for spec in settings.detect.detectors or ()]
        detect = settings.detect.model_copy(update={"detectors": members or None})
        parser = settings.format and self._wrap_spec("parser", settings.format)
        self.settings = settings.model_copy(update={"format": parser, "detect": detect})
        """`settings` with supervised specs, for the source's pipeline."""

    def get_detector_error(self) -> str | None:
        """Return the error of a detector that is failing in any stream, or None."""
        errors = [proxy.supervisor.error for proxy in self._detectors if proxy.supervisor]
        # Between a refit and the next window a stream has no proxies, so check the runners too.
        errors += [runner.error for (kind, _), runner in self._runners.items() if kind != "parser"]
        return next(filter(None, errors), None)

    def get_parser_backoff(self) -> float:
        """Return the seconds until every parser whose `parse` timed out is called again."""
        runners = [runner for (kind, _), runner in list(self._runners.items()) if kind == "parser"]
        return max((runner.get_backoff() for runner in runners if runner.error), default=0.0)

    def create_spec(self, kind: PluginKind, *args: Any, **kwargs: Any) -> PluginSpec[Any, Any]:
        return self._wrap_spec(kind, super().create_spec(kind, *args, **kwargs))

    def sniff(self, name: str, lines: Lines, context: ParserContext | None = None) -> float:
        sniff = partial(super().sniff, name, lines, context)
        is_trusted = is_built_in(self.load("parser", name))
        return sniff() if is_trusted else self._get_runner("parser", name).run(sniff)

    def _wrap_spec(
        self, kind: PluginKind, spec: PluginSpec[PluginT, OptionsT]
    ) -> PluginSpec[PluginT, OptionsT]:
        if is_built_in(spec.plugin) and spec.name not in _WRAPPER_DETECTORS:
            return spec
        factory = _ParserProxy if kind == "parser" else self._create_detector
        create_proxy = partial(factory, self._get_runner(kind, spec.name))
        return _SupervisedSpec(spec.name, spec.plugin, spec.options, create_proxy)

    def _create_detector(self, runner: _Runner, create: Callable[[], Detector]) -> _DetectorProxy:
        proxy = _DetectorProxy(runner, create)
        self._detectors.add(proxy)
        return proxy

    def _get_runner(self, kind: PluginKind, name: str) -> _Runner:
        if (kind, name) not in self._runners:
            self._runners[kind, name] = _Runner(self._source, f"the {kind} {name}", self._timeout)
        return self._runners[kind, name]
