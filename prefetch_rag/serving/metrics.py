"""The gateway counts these Prometheus metrics, over all replicas together."""

from prometheus_client import CollectorRegistry, Counter, Histogram, generate_latest

from prefetch_rag.serving.protocol import Ending

SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60)


class Metrics:
    def __init__(self) -> None:
        self._registry = registry = CollectorRegistry()

        def counter(name: str, about: str, *labels: str) -> Counter:
            return Counter(name, about, labels, "prefetch_rag", registry=registry)

        def histogram(name: str, about: str) -> Histogram:
            return Histogram(name, about, (), "prefetch_rag", registry=registry, buckets=SECONDS)

        self.requests = counter("requests", "Chat requests, by how they ended.", "status")
        self.retries = counter("retries", "Requests sent again because their replica died.")
        self.first_token = histogram("first_token_seconds", "From a request to its first text.")
        self._hits = counter("chunk_hits", "Chunks that came from stored KV.")
        self._misses = counter("chunk_misses", "Chunks that had to be computed.")
        self._prompt = counter("prompt_tokens", "Tokens in prompts.")
        self._reused = counter("reused_tokens", "Prompt tokens that were not computed.")
        self._output = counter("output_tokens", "Tokens in answers.")
        self._wait = histogram("retrieval_wait_seconds", "An answer's waits for retrieval.")

    def count(self, ending: Ending) -> None:
        report = ending.report
        self._hits.inc(hits := sum(chunk.hit for chunk in report.chunks))
        self._misses.inc(len(report.chunks) - hits)
        self._prompt.inc(report.prompt_tokens)
        self._reused.inc(report.reused_tokens)
        self._output.inc(report.output_tokens)
        self._wait.observe(ending.retrieval_s + report.retrieval_wait_s)

    def as_text(self) -> bytes:
        return generate_latest(self._registry)
