"""The page that Prometheus reads: the router's own stats, and what each shard last reported."""

from collections.abc import Iterator
from itertools import accumulate

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector

from shoal_router.fleet import Fleet
from shoal_router.stats import LATENCY_BOUNDS_S, METRICS, MetricSpec, Stats

# Fields of ShardLoad, exported as shoal_shard_FIELD.
_LOAD = {
    "running_requests": (GaugeMetricFamily, "Requests in the batch"),
    "queued_requests": (GaugeMetricFamily, "Requests waiting for a place in the batch"),
    "total_pages": (GaugeMetricFamily, "The size of the KV pool"),
    "free_pages": (GaugeMetricFamily, "Pages that hold nothing"),
    "cached_pages": (GaugeMetricFamily, "Pages that only the prefix cache holds"),
    "preemptions": (CounterMetricFamily, "Times that a request gave its pages back"),
    "graph_steps": (CounterMetricFamily, "Steps replayed from a captured graph"),
    "eager_steps": (CounterMetricFamily, "Steps run kernel by kernel"),
    "accepted_drafts": (CounterMetricFamily, "Draft tokens that became output"),
    "rejected_drafts": (CounterMetricFamily, "Draft tokens that did not"),
}
# Fields of RankStatus, exported as shoal_FIELD.
_GPU = {
    "gpu_memory_used_bytes": "Memory in use on a rank's GPU, by all processes",
    "gpu_memory_total_bytes": "All the memory of a rank's GPU",
    "gpu_utilization": "The share of recent time in which a rank's GPU ran a kernel",
}


class Metrics(Collector):
    def __init__(self, stats: Stats, fleet: Fleet) -> None:
        self._stats, self._fleet = stats, fleet

    def collect(self) -> Iterator[Metric]:
        yield from map(self._of_router, METRICS)
        links = self._fleet.links.values()
        up = GaugeMetricFamily("shoal_shard_up", "Whether the router sends requests to a shard", labels=["shard"])
        for link in links:
            up.add_metric([link.address], link.problem is None)
        yield up
        shards = [link.last_status for link in links if link.last_status.state]
        for name, (family_type, text) in _LOAD.items():
            family = family_type(f"shoal_shard_{name}", text, labels=["shard"])
            for shard in shards:
                family.add_metric([shard.address], getattr(shard.load, name))
            yield family
        # The shards of a pod may each list all of its ranks.
        gpus = {(rank.host, rank.device): rank for shard in shards for rank in shard.ranks}
        for name, text in _GPU.items():
            gauge = GaugeMetricFamily(f"shoal_{name}", text, labels=["host", "device"])
            for labels, rank in gpus.items():
                if rank.gpu_memory_total_bytes:
                    gauge.add_metric(labels, getattr(rank, name))
            yield gauge

    def _of_router(self, spec: MetricSpec) -> Metric:
        cells = self._stats.totals(spec)
        if spec.kind == "histogram":
            bounds = *(str(float(bound)) for bound in LATENCY_BOUNDS_S), "+Inf"
            buckets = list(zip(bounds, accumulate(cells[:-1]), strict=True))
            return HistogramMetricFamily(spec.name, spec.help, buckets=buckets, sum_value=cells[-1])
        if spec.kind == "gauge":
            return GaugeMetricFamily(spec.name, spec.help, value=cells[0])
        if not spec.outcomes:
            return CounterMetricFamily(spec.name, spec.help, value=cells[0])
        family = CounterMetricFamily(spec.name, spec.help, labels=["outcome"])
        for outcome, count in zip(spec.outcomes, cells, strict=True):
            family.add_metric([outcome], count)
        return family
