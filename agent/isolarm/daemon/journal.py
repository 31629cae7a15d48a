"""Makes each call of a pipeline atomic, by rolling the pipeline back if the call raises.

A rollback loads the pipeline from the last transaction, and repeats the calls since then. Effects
outside the pipeline, such as alerts, are buffered until a call succeeds, and are never repeated.
"""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import ParamSpec

from isolarm.api import Alert
from isolarm.engine.pipeline import Pipeline
from isolarm.engine.protocols import IncidentHandler

Operation = Callable[[Pipeline], object]
_Effect = Callable[[], object]
_Parameters = ParamSpec("_Parameters")


class EffectBuffer:
    def __init__(self) -> None:
        self._effects: list[_Effect] | None = None

    def defer(self, function: Callable[_Parameters, object]) -> Callable[_Parameters, None]:
        """Return a wrapper of `function` whose calls are buffered inside `capture`."""

        def call_or_buffer(*args: _Parameters.args, **kwargs: _Parameters.kwargs) -> None:
            if self._effects is None:
                function(*args, **kwargs)
            else:
                self._effects.append(partial(function, *args, **kwargs))

        return call_or_buffer

    @contextlib.contextmanager
    def capture(self) -> Iterator[list[_Effect]]:
        self._effects = []
        try:
            yield self._effects
        finally:
            self._effects = None


class DeferredHandler:
    """An `IncidentHandler` whose alerts pass through an `EffectBuffer`."""

    def __init__(self, handler: IncidentHandler, effects: EffectBuffer) -> None:
        self.silencer, self._handle_alerts = handler.silencer, effects.defer(handler.handle_alerts)

    def handle_alerts(self, alerts: Iterable[Alert], *, announce: bool) -> None:
        self._handle_alerts(list(alerts), announce=announce)


class Journal:
    """The calls of one source's pipeline since the last transaction."""

    def __init__(
        self,
        effects: EffectBuffer,
        get_pipeline: Callable[[], Pipeline],
        reload_pipeline: Callable[[], None],
    ) -> None:
        """`reload_pipeline` replaces the pipeline with the one of the last transaction."""
        self._effects, self._get_pipeline = effects, get_pipeline
        self._reload_pipeline = reload_pipeline
        self._entries: list[tuple[Operation, bool]] = []
        self.is_applied = True
        """False while repeating the calls fails too. Each later call tries that again first."""

    def apply(self, operation: Operation, *, skip_failures: bool = False) -> None:
        """Call `operation`. If it raises, roll back and propagate the exception."""
        for effect in self._call(operation, skip_failures):
            effect()

    def probe(self, operation: Operation) -> None:
        """Call `operation` without scoring, and roll back whether or not it raises."""
        runtime_state = self._get_pipeline().get_runtime_state()
        self._call(operation, True)
        self._entries.pop()
        self._roll_back()
        self._get_pipeline().set_runtime_state(runtime_state)

    def mark_saved(self) -> None:
        if self.is_applied:
            self._entries.clear()

    def _call(self, operation: Operation, skip_failures: bool) -> list[_Effect]:
        runtime_state = self._get_pipeline().get_runtime_state()
        try:
            if not self.is_applied:
                self._repeat_entries()
                self._get_pipeline().set_runtime_state(runtime_state)
            effects = self._run(operation, skip_failures)
        except Exception:
            self._roll_back()
            self._get_pipeline().set_runtime_state(runtime_state)
            raise
        self._entries.append((operation, skip_failures))
        return effects

    def _run(self, operation: Operation, skip_failures: bool) -> list[_Effect]:
        pipeline = self._get_pipeline()
        pipeline.is_skipping_failures = skip_failures
        with self._effects.capture() as effects:
            operation(pipeline)
        pipeline.is_skipping_failures = False
        return effects

    def _repeat_entries(self) -> None:
        for entry in self._entries:
            self._run(*entry)
        self.is_applied = True

    def _roll_back(self) -> None:
        self.is_applied = False
        self._reload_pipeline()
        try:
            self._repeat_entries()
        except Exception:
            self._reload_pipeline()
