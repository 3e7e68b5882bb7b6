"""What the server counts, for Prometheus. Nothing is counted per token."""

from __future__ import annotations

import time
from collections.abc import Iterator, Sequence

from prometheus_client import CollectorRegistry, Counter, Histogram, Metric, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from infer import Usage
from infer_server.protocols import REPLICA_STATES, ModelManager, ModelStatus

_BUCKETS_S = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 150, 600)
_LOAD_METRICS = (
    (GaugeMetricFamily, "running", "Sequences that take part in steps."),
    (GaugeMetricFamily, "waiting", "Sequences in the queue."),
    (CounterMetricFamily, "preemptions", "Sequences put back for lack of memory."),
    (CounterMetricFamily, "draft_tokens", "Tokens guessed by speculation."),
    (CounterMetricFamily, "accepted_tokens", "Guessed tokens that were right."),
    (CounterMetricFamily, "expert_hits", "Chosen experts that were in the device's cache."),
    (CounterMetricFamily, "expert_misses", "Chosen experts that were uploaded."),
)


class Metrics(Collector):
    """The metrics of one server. Requests are counted as they end, and the models' load is read at each scrape."""

    def __init__(self, models: ModelManager) -> None:
        self._models = models
        self._registry = CollectorRegistry()
        self._requests = Counter("infer_requests", "Requests that have ended.", ["route", "status"], registry=None)
        self._tokens = Counter("infer_tokens", "Tokens of finished work.", ["model", "kind"], registry=None)
        self._duration = _histogram("infer_request_seconds", "From a request's start to its end.", "route")
        self._latency = _histogram("infer_first_token_seconds", "Until a stream's first piece.", "model")
        for collector in (self._requests, self._tokens, self._duration, self._latency, self):
            self._registry.register(collector)
        ProcessCollector(registry=self._registry)

    def count_request(self, route: str, status: int, started: float) -> None:
        self._requests.labels(route, status).inc()
        self._duration.labels(route).observe(time.perf_counter() - started)

    def count_first_token(self, model: str, started: float) -> None:
        self._latency.labels(model).observe(time.perf_counter() - started)

    def count_tokens(self, model: str, usage: Usage) -> None:
        for kind in ("prompt", "completion", "cached"):
            self._tokens.labels(model, kind).inc(getattr(usage, f"{kind}_tokens"))

    def collect(self) -> Iterator[Metric]:
        statuses = self._models.statuses()
        for kind, name, description in _LOAD_METRICS:
            family = kind(f"infer_{name}", description, labels=["model"])
            for status in statuses:
                family.add_metric([status.name], getattr(status.load, name))
            yield family
        pools = [status for status in statuses if status.replicas]
        if pools:
            yield from _replica_metrics(pools)

    def text(self) -> bytes:
        return generate_latest(self._registry)


def _replica_metrics(pools: Sequence[ModelStatus]) -> Iterator[Metric]:
    states = GaugeMetricFamily("infer_replicas", "Replicas in each state.", labels=["model", "state"])
    requests = CounterMetricFamily("infer_replica_requests", "Requests sent to a replica.", labels=["model", "replica"])
    restarts = CounterMetricFamily("infer_replica_restarts", "Times that it was lost.", labels=["model", "replica"])
    for pool in pools:
        for state in REPLICA_STATES:
            states.add_metric([pool.name, state], sum(replica.state == state for replica in pool.replicas))
        for replica in pool.replicas:
            requests.add_metric([pool.name, str(replica.id)], replica.requests)
            restarts.add_metric([pool.name, str(replica.id)], replica.restarts)
    yield from (states, requests, restarts)


def _histogram(name: str, description: str, label: str) -> Histogram:
    return Histogram(name, description, [label], buckets=_BUCKETS_S, registry=None)
