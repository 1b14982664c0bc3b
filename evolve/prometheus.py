"""Serve a run's figures to Prometheus."""

import contextlib
from collections.abc import Callable, Iterator

from prometheus_client import CollectorRegistry, start_http_server
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from archive.summary import Summary
from device_agents.records import InputError


class _Figures(Collector):
    """It runs on the server's threads, so it reads a finished summary and never the archive."""

    def __init__(self) -> None:
        self.summary: Summary | None = None

    def collect(self) -> Iterator[Metric]:
        if (s := self.summary) is None:
            return
        yield CounterMetricFamily("kernelfarm_evaluations", "Judged candidates.", s.evaluations)
        yield CounterMetricFamily("kernelfarm_llm_calls", "Replies from models.", s.llm_calls)
        yield CounterMetricFamily("kernelfarm_llm_tokens", "Tokens, in and out.", s.tokens)
        if s.cost_usd is not None:
            yield CounterMetricFamily("kernelfarm_llm_cost_dollars", "Of the calls with a known price.", s.cost_usd)
        yield CounterMetricFamily("kernelfarm_device_seconds", "Time for which devices had work.", s.device_seconds)
        yield _by("outcomes", "Judged candidates, by their last verdict.", "reason", s.outcomes)
        yield _by("unjudged", "The other proposals.", "state", s.unjudged)
        speedups = GaugeMetricFamily("kernelfarm_best_speedup", "The best's.", labels=["task", "device", "over"])
        cells = GaugeMetricFamily("kernelfarm_cells", "Cells with an elite.", labels=["task", "device", "language"])
        for result in s.results:
            for baseline, ratio in result.best.speedup.items() if result.best else ():
                speedups.add_metric([result.task, result.device, baseline], ratio)
            for language, count in result.elites.items():
                cells.add_metric([result.task, result.device, language], count)
        yield from (speedups, cells)


def _by(name: str, text: str, label: str, counts: dict[str, int]) -> Metric:
    family = GaugeMetricFamily(f"kernelfarm_{name}", text, labels=[label])
    for key, count in counts.items():
        family.add_metric([str(key)], count)
    return family


@contextlib.contextmanager
def serving(address: str) -> Iterator[Callable[[Summary], None]]:
    """Yields a function that takes each new summary. Raises InputError if `address` cannot be listened on."""
    host, _, port = address.rpartition(":")
    if not (host and port.isascii() and port.isdigit() and 0 < int(port) < 65536):
        raise InputError(f'--metrics is HOST:PORT, such as 127.0.0.1:9464, not "{address}"')
    figures, registry = _Figures(), CollectorRegistry()
    registry.register(figures)
    try:
        server, thread = start_http_server(int(port), host.strip("[]"), registry)
    except (OSError, UnicodeError) as error:
        raise InputError(f"cannot serve metrics on {address}: {getattr(error, 'strerror', None) or error}") from None
    try:
        yield lambda summary: setattr(figures, "summary", summary)
    finally:
        server.shutdown()
        server.server_close()
        thread.join()
