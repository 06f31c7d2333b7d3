"""What /metrics reports."""

import dataclasses
from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from jaxllm.engine.scheduling.scheduler import Counters
from jaxllm.llm import LLM

_SECONDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 50, 100, 250)
_COUNTERS = {"programs_compiled", *(field.name for field in dataclasses.fields(Counters))}


class Metrics(Collector):
    """The engine's figures are read when they are asked for, so that a token costs nothing here."""

    def __init__(self, llm: LLM) -> None:
        self._llm = llm
        self.registry = registry = CollectorRegistry()
        registry.register(self)
        self.requests = Counter(
            "jaxllm_requests", "Requests with a body, by outcome.", ["status"], registry=registry
        )
        self.queued = Gauge("jaxllm_queued", "Sequences accepted and not yet answered.", registry=registry)
        self.memory = Gauge("jaxllm_request_memory_bytes", "Held by requests under way.", registry=registry)
        self.first_token_seconds, self.request_seconds = (
            Histogram(f"jaxllm_{name}_seconds", text, buckets=_SECONDS, registry=registry)
            for name, text in [
                ("first_token", "From a streamed request's arrival to its first token."),
                ("request", "From a successful request's arrival to its end."),
            ]
        )

    def collect(self) -> Iterator[Metric]:
        for name, value in vars(self._llm.stats).items():
            family = CounterMetricFamily if name in _COUNTERS else GaugeMetricFamily
            yield family(f"jaxllm_{name}", f"LLM.stats.{name}", value=value)
