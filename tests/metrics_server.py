"""A server's page of metrics with known counts, and an HTTP server that gives such pages with any fault."""

import contextlib
import itertools
import threading
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from harness.capture.runs import RunOptions
from harness.load.metrics_page import read_page
from harness.load.metrics_spans import PageReading
from harness.watch.loop import WatchLoop
from harness.watch.run import capture_watch
from harness.watch.settings import WatchSettings

SECONDS = (0.001, 0.005, 0.01, 0.02, 0.04, 0.06, 0.08, 0.1, 0.25, 0.5, 0.75, 1, 2.5, 5, 7.5, 10, 20, 40, 80, 160, 640)
TOKENS = (1, 2, 5, 10, 20, 50, 100, 200, 500, 1000, 2000, 5000, 10_000, 20_000)
HISTOGRAMS = {
    "time_to_first_token_seconds": SECONDS,
    "request_time_per_output_token_seconds": SECONDS,
    "inter_token_latency_seconds": SECONDS,
    "e2e_request_latency_seconds": SECONDS,
    "request_queue_time_seconds": SECONDS,
    "request_prefill_time_seconds": SECONDS,
    "request_decode_time_seconds": SECONDS,
    "request_prompt_tokens": TOKENS,
    "request_generation_tokens": TOKENS,
}
START_NS = 1_800_000_000 * 10**9


class Engine:
    """It counts as one of vLLM's does."""

    def __init__(self, number=0, model="m"):
        self.labels = f'engine="{number}",model_name="{model}"'
        names = ("prompt_tokens", "generation_tokens", "prefix_cache_queries", "prefix_cache_hits", "num_preemptions")
        self.counts = Counter(dict.fromkeys(names, 0))
        self.ended = Counter(stop=0, error=0, abort=0)
        self.gauges = {"num_requests_running": 0, "num_requests_waiting": 0, "kv_cache_usage_perc": 0}
        self.sums, self.buckets = Counter(), Counter()

    def serve(self, n=1, queue=0.01, prefill=0.02, tpot=0.015, prompt=100, output=11, cached=0):
        ttft, decode = queue + prefill, tpot * (output - 1)
        values = (ttft, tpot * (output > 1), tpot, ttft + decode, queue, prefill, decode, prompt, output)
        for (name, bounds), value in zip(HISTOGRAMS.items(), values, strict=True):
            self.sums[name] += n * value
            self.buckets[name, next((bound for bound in bounds if value <= bound), "+Inf")] += n
        self.counts.update(prompt_tokens=n * prompt, generation_tokens=n * output)
        self.counts.update(prefix_cache_queries=n * prompt, prefix_cache_hits=n * cached)
        self.ended["stop"] += n
        return self

    def hold(self, running, waiting=0, cache=0.1):
        self.gauges = dict(zip(self.gauges, (running, waiting, cache), strict=True))
        return self

    def page(self):
        own = self.labels
        lines = [f"vllm:{name}_total{{{own}}} {count}" for name, count in self.counts.items()]
        lines += [f'vllm:request_success_total{{{own},finished_reason="{why}"}} {n}' for why, n in self.ended.items()]
        lines += [f"vllm:{name}{{{own}}} {value}" for name, value in self.gauges.items()]
        for name, bounds in HISTOGRAMS.items():
            up_to = list(itertools.accumulate(self.buckets[name, bound] for bound in (*bounds, "+Inf")))
            lines += [
                f'vllm:{name}_bucket{{{own},le="{le}"}} {n}' for le, n in zip((*bounds, "+Inf"), up_to, strict=True)
            ]
            lines += [f"vllm:{name}_count{{{own}}} {up_to[-1]}", f"vllm:{name}_sum{{{own}}} {self.sums[name]}"]
        lines.append('vllm:cache_config_info{block_size="16",num_gpu_blocks="100",gpu_memory_utilization="0.8"} 1.0')
        return "\n".join(lines) + "\n"


@contextlib.contextmanager
def serving(routes):
    """Each route gives a text, or a status and headers. Yields the URL, and the list of requests that it got."""
    seen = []

    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"

        def parse_request(self):
            is_request = super().parse_request()
            seen.append((self.command, self.path, self.headers.get("Authorization")))
            return is_request

        def do_GET(self):
            answer = routes.get(self.path, lambda: (404, {}))()
            (status, headers), body = ((200, {}), answer.encode()) if isinstance(answer, str) else (answer, b"")
            self.send_response(status)
            for name, value in {**headers, "Content-Length": len(body)}.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", seen
        finally:
            server.shutdown()


def write_watch(folder, pages, routes=(), each_time=lambda span: None, **settings):
    """A watch that read these pages, one a second, in no time. None is a reading that was missed."""
    pages, stop = iter(pages), threading.Event()
    first = next(pages)
    stop.set()
    with serving({"/metrics": lambda: first, **dict(routes)}) as (url, _):
        capture_watch(WatchSettings(url, **settings), folder, RunOptions(), stop)
    (folder / "metrics.jsonl").unlink()
    now_s = 0

    def reading(text):
        return text and PageReading(read_page(text, settings.get("model")), START_NS + now_s * 10**9, now_s)

    loop = WatchLoop(folder, reading(first), lambda: reading(text), each_time)
    for now_s, text in enumerate(pages, 1):  # noqa: B007 - `reading` uses them
        loop.take_reading()
    loop.finish(START_NS + now_s * 10**9)
    return folder
