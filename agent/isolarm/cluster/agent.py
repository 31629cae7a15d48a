"""The daemon with a `cluster` section: it publishes its windows for workers to score."""

import asyncio
import contextlib
from collections.abc import Callable, Mapping
from functools import partial

import structlog
from nats.aio.msg import Msg

from isolarm.api import Alert
from isolarm.cluster.broker import BROKER_ERRORS, Broker, DisconnectedError, Subjects, race_tasks
from isolarm.cluster.messages import AgentReport, RemoveFeed
from isolarm.cluster.publisher import Publisher
from isolarm.cluster.spool import Spool, drain_spool
from isolarm.cluster.wire import decode_message, encode_message
from isolarm.config.cluster import ClusterSettings
from isolarm.daemon.executor import EngineExecutor
from isolarm.daemon.health import LIMIT_EXPIRY_SECONDS
from isolarm.daemon.journal import EffectBuffer
from isolarm.daemon.source_view import LocalSourceView
from isolarm.daemon.state import DaemonState
from isolarm.engine.pipeline import Pipeline
from isolarm.engine.protocols import ScorerContext
from isolarm.engine.signals import Signals
from isolarm.state import Record, State
from isolarm.util.durations import format_duration

REPORT_INTERVAL = 5.0
MAX_STALL_SECONDS = 60.0
"""A health alert opens when the spool has published nothing for this long."""

log = structlog.get_logger()


class _DeferredSpool(Spool):
    """Adds a pipeline's messages only once its call has succeeded."""

    def __init__(self, state: State, limit: float, effects: EffectBuffer) -> None:
        super().__init__(state, limit)
        self._add_deferred = effects.defer(super().add)

    def add(self, subject: str, message: object) -> None:
        self._add_deferred(subject, message)


class Agent(DaemonState):
    @property
    def _cluster(self) -> ClusterSettings:
        assert self.config.cluster is not None
        return self.config.cluster

    def _load_role_state(self) -> None:
        state = self._state.get_child("cluster")
        self.spool = _DeferredSpool(
            state.get_child("spool"), self._cluster.spool_mb * 1e6, self._effects
        )
        self._published_feeds = Record(state, "feeds", set[str], set())
        self._wake_publisher: Callable[[], object] = lambda: None
        self._broker: Broker | None = None
        self._published_count, self._published_at = -1, 0.0
        self._dropped_count, self._dropped_at = self.spool.dropped.total(), 0.0
        for alert in self.alerts.list_health_alerts():
            if alert.labels.get("agent") != self._cluster.agent:  # the agent was renamed
                self.alerts.report_health(alert.labels, None, self._now)
        self.alerts.health_labels = {"agent": self._cluster.agent}

    def _create_scorer(self, context: ScorerContext) -> Publisher:
        return Publisher(context, self._cluster, self.spool)

    def _handle_signals(self, source: str, signals: Signals, announce: bool) -> None:
        """Publish the events. Movements are found where the windows are scored."""
        publisher = self.pipelines[source].scorer
        assert isinstance(publisher, Publisher)
        publisher.record_events(signals.events)

    def tick(self, now: float, delivered_until: Mapping[str, float]) -> None:
        super().tick(now, delivered_until)
        self._check_spool(now)

    def commit(self) -> bool:
        feeds = set(self._get_feed_pipelines())
        if feeds != self._published_feeds.value:
            for feed in self._published_feeds.value - feeds:
                for subject in Subjects(self._cluster).partitions:
                    self.spool.add(subject, RemoveFeed(feed))
            self._published_feeds.save(feeds)
        durable = super().commit()
        # If the disk is unwritable, windows are published unsaved, so that detection continues.
        self.spool.release()
        if len(self.spool):
            self._wake_publisher()
        return durable

    async def run_connection(self, executor: EngineExecutor) -> None:
        """Publish the spool and status reports, and explain alerts. Reconnect until cancelled."""
        has_messages = asyncio.Event()
        loop = asyncio.get_running_loop()
        self._wake_publisher = partial(loop.call_soon_threadsafe, has_messages.set)

        async def explain_alerts(request: Msg) -> None:
            feed, alerts = decode_message(request.data, tuple[str, list[Alert]])
            explained = await executor.call(partial(self._explain_alerts, feed, alerts))
            await request.respond(encode_message(explained))

        async def publish_spool(broker: Broker) -> None:
            while True:
                has_messages.clear()
                await drain_spool(self.spool, broker, executor.call)
                await has_messages.wait()

        async def publish_reports(broker: Broker) -> None:
            while True:
                report = await executor.call(self._build_report)
                with contextlib.suppress(*BROKER_ERRORS):
                    await broker.client.publish(broker.subjects.reports, encode_message(report))
                await asyncio.sleep(REPORT_INTERVAL)

        while True:
            self._broker = broker = Broker(self._cluster)
            try:
                async with contextlib.aclosing(broker):
                    await broker.connect("agent")
                    log.info("connected", cluster=self._cluster.name, agent=self._cluster.agent)
                    subject = broker.subjects.get_explain_subject(self.spool.sender)
                    await race_tasks(
                        broker.handle_messages(subject, explain_alerts),
                        publish_spool(broker),
                        publish_reports(broker),
                        broker.watch_connection(),
                    )
            except (DisconnectedError, *BROKER_ERRORS) as error:
                log.warning("disconnected", error=str(error))
                await asyncio.sleep(1)

    def _get_feed_pipelines(self) -> dict[str, Pipeline]:
        pipelines = self.pipelines.values()
        return {item.scorer.feed: item for item in pipelines if isinstance(item.scorer, Publisher)}

    def _explain_alerts(self, feed: str, alerts: list[Alert]) -> list[Alert]:
        pipeline = self._get_feed_pipelines().get(feed)
        return [pipeline.explain_alert(alert) for alert in alerts] if pipeline else alerts

    def _build_report(self) -> AgentReport:
        sources = LocalSourceView(self).list_source_reports(self._now)
        problems = [] if self.config.sinks else self.alerts.list_health_alerts()
        return AgentReport(self._cluster.agent, sources, problems)

    def _check_spool(self, now: float) -> None:
        spool, name = self.spool, self._cluster.agent
        if self._published_count != spool.published or not len(spool):
            self._published_count, self._published_at = spool.published, now
        problem = None
        if now - self._published_at >= MAX_STALL_SECONDS:
            error = self._broker.last_error if self._broker else "not connected"
            duration = format_duration(MAX_STALL_SECONDS)
            problem = (
                f"{name} has published no windows for over {duration}, and holds them: {error}"
            )
        self.alerts.report_health({"part": "cluster"}, problem, now, "critical")

        if spool.dropped.total() > self._dropped_count:
            self._dropped_count, self._dropped_at = spool.dropped.total(), now
        problem = None
        if now - self._dropped_at < LIMIT_EXPIRY_SECONDS:
            counts = ", ".join(f"{reason}: {count:,}" for reason, count in spool.dropped.items())
            problem = f"{name} is dropping messages of windows ({counts})"
        self.alerts.report_health({"part": "spool"}, problem, now)
