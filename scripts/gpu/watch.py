#!/usr/bin/env python3
"""Watches `vllm bench serve`'s traffic, by URL alone and with steps, and checks the headroom by a measured capacity.

Usage: watch.py OUT [--cpu]    --cpu tries the script with the tiny model.

It exits 1 unless both watches count that client's requests and tokens, and the headroom is within 10% of the capacity.
The search's probes are short, so the SLO asks for 95% of requests: a share of 99% would turn on a handful of them.
"""

import argparse
import contextlib
import io
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import psutil
from served_models import serve_command
from side_by_side import alone_on_gpu

import harness
from harness.analysis.runfolder.files import WATCHED_METRICS
from harness.load.server import ServerPlan
from harness.watch.started import StartedServer

# With prompts inside graphs, the capacity depends less on the host, whose speed drifts.
FLAGS = "--max-num-seqs 96 --max-num-batched-tokens 1024 --max-cudagraph-capture-size 1024"
FLAGS += " --kv-cache-memory-bytes 6500000000"
SPREAD, TOLERANCE, SEARCH_S = 0.5, 0.1, 150  # lengths lie within that share of their means


class Workload(NamedTuple):
    prompt_tokens: int
    output_tokens: int
    rate: float
    seconds: float
    probe_s: float
    limits_ms: dict[str, float]

    @property
    def slo(self) -> list[str]:
        return ["--slo", ",".join(f"{name}={ms:g}" for name, ms in self.limits_ms.items()), "--slo-share", "0.95"]


ON_GPU = Workload(800, 100, rate=22, seconds=40, probe_s=14, limits_ms={"ttft": 400, "tpot": 11})
ON_CPU = Workload(100, 16, rate=4, seconds=15, probe_s=3, limits_ms={"ttft": 600, "tpot": 60})


def bench_serve(plan: ServerPlan, load: Workload, seconds: float, seed: int) -> dict[str, Any]:
    from vllm.benchmarks import serve
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    model, tokenizer = (plan.command[plan.command.index(word) + 1] for word in ("serve", "--tokenizer"))
    flags = f"--base-url {plan.url} --model {model} --tokenizer {tokenizer} --dataset-name random --seed {seed}"
    flags += f" --random-input-len {load.prompt_tokens} --random-output-len {load.output_tokens}"
    flags += f" --random-range-ratio {SPREAD} --request-rate {load.rate} --num-prompts {round(load.rate * seconds)}"
    flags += " --temperature 0 --ignore-eos --disable-tqdm --percentile-metrics ttft,tpot,e2el --goodput "
    flags += " ".join(f"{name}:{ms:g}" for name, ms in load.limits_ms.items())
    parser = FlexibleArgumentParser()
    serve.add_cli_args(parser)
    with contextlib.redirect_stdout(io.StringIO()):
        return dict(serve.main(parser.parse_args(flags.split())))


def start_harness(*words: object) -> subprocess.Popen[bytes]:
    return subprocess.Popen([sys.executable, "-P", "-m", "harness", *map(str, words)])


def watch_the_client(plan: ServerPlan, load: Workload, out: Path, steps: Path) -> dict[str, Any]:
    """The watchers print their findings, and have been told to stop when this returns."""
    flags: dict[str, list[object]] = {"metrics": [], "steps": ["--steps", steps]}
    watchers = {
        name: start_harness("watch", plan.url, *load.slo, "-o", out / name, *own) for name, own in flags.items()
    }
    try:
        for name, watcher in watchers.items():
            while watcher.poll() is None and not (out / name / WATCHED_METRICS).exists():
                time.sleep(0.1)
        began_s, before_s = time.monotonic(), {name: _cpu_s(watcher) for name, watcher in watchers.items()}
        result = bench_serve(plan, load, load.seconds, seed=1)
        for name, watcher in watchers.items():
            share = (_cpu_s(watcher) - before_s[name]) / (time.monotonic() - began_s)
            print(f"Watching {name} took {share:.2%} of a core")
    finally:
        for watcher in watchers.values():
            watcher.send_signal(signal.SIGINT)
        for watcher in watchers.values():
            watcher.wait()
    return result


def _cpu_s(process: subprocess.Popen[bytes]) -> float:
    return float(sum(psutil.Process(process.pid).cpu_times()[:2]))


def figures_of_client(result: dict[str, Any]) -> dict[str, Any]:
    figures = {"completed": result["completed"], "prompt_tokens": result["total_input_tokens"]}
    figures |= {"output_tokens": result["total_output_tokens"], "requests_per_s": result["request_throughput"]}
    for ours, theirs in (("ttft", "ttft"), ("tpot", "tpot"), ("e2e", "e2el")):
        figures |= {f"{name} {ours}_ms": result[f"{name}_{theirs}_ms"] for name in ("mean", "median", "p99")}
    return figures | {"slo_share": result["request_goodput"] / result["request_throughput"]}


def figures_of_watch(summary: Any) -> dict[str, Any]:
    """The rate is of the periods that the traffic fills, since the client first spends a while making its prompts."""
    [row], busy = summary["loads"], [period for period in summary["periods"] if period["completed"]][1:-1]
    figures = {name: row[name] for name in ("completed", "prompt_tokens", "output_tokens")}
    figures["requests_per_s"] = fmean(period["requests_per_s"] for period in busy) if busy else None
    for latency in ("ttft_ms", "tpot_ms", "e2e_ms"):
        stats = row[latency] or {}
        figures[f"mean {latency}"] = stats.get("mean")
        for name in ("median", "p99"):
            bucket = f"{stats.get(f'{name}_low')} to {stats.get(f'{name}_high')}"
            figures[f"{name} {latency}"] = stats.get(name) if row["basis"] == "steps" else bucket
    share = row["slo_share"] or f"{row['slo_share_low'] or 0:.3f} to {row['slo_share_high'] or 0:.3f}"
    return figures | {"slo_share": share, **{name: row[name] for name in ("basis", "mean_w", "j_per_request")}}


def print_columns(columns: dict[str, dict[str, Any]]) -> None:
    print(f"{'':18}", *(f"{name:>20}" for name in columns))
    for figure in columns["steps"]:
        values = (column.get(figure) for column in columns.values())
        print(f"{figure:18}", *(f"{one:20.3f}" if isinstance(one, float) else f"{one!s:>20}" for one in values))


def measure_capacity(url: str, load: Workload, near: float, folder: Path) -> Any:
    """What the search has found by its time limit stands."""
    lengths = [f"{round(mean * (1 - SPREAD))}-{round(mean * (1 + SPREAD))}" for mean in load[:2]]
    flags = ["--prompt-tokens", lengths[0], "--output-tokens", lengths[1], "--duration", load.probe_s, *load.slo]
    rates = f"{0.88 * near:.3g},{1.12 * near:.3g}"
    with start_harness("load", url, "--find-capacity", "--rate", rates, *flags, "-o", folder) as search:
        with contextlib.suppress(subprocess.TimeoutExpired):
            search.wait(SEARCH_S)
        search.send_signal(signal.SIGINT)
    return harness.analyze(folder).summary["capacity"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("--cpu", action="store_true")
    given, home = parser.parse_args(), Path(tempfile.mkdtemp())
    out, load = given.out, ON_CPU if given.cpu else ON_GPU
    out.mkdir(parents=True, exist_ok=True)
    os.environ["VLLM_CACHE_ROOT"] = str(home / "cache")  # vLLM does not lock it
    plan = ServerPlan.of(serve_command(home, "tiny", "") if given.cpu else serve_command(home, "llama3-3b", FLAGS))
    server = StartedServer(plan, out / "server.log", home / "steps")
    try:
        import vllm.benchmarks.serve  # noqa: F401 - it takes 20 s, which the server's start hides

        server.wait_until_ready()
        with alone_on_gpu():
            bench_serve(plan, load, seconds=3, seed=0)
            columns = {"vllm bench serve": figures_of_client(watch_the_client(plan, load, out, home / "steps"))}
            summaries = {name: harness.analyze(out / name).summary for name in ("metrics", "steps")}
            columns |= {name: figures_of_watch(summary) for name, summary in summaries.items()}
            print_columns(columns)
            print(f"Headroom: {(headroom := summaries['steps']['headroom'])}", flush=True)
            predicted = headroom and headroom["capacity_per_s"]
            capacity = measure_capacity(plan.url, load, predicted or 2 * load.rate, out / "capacity")
    finally:
        server.stop()
    counts = {tuple(own[name] for name in ("completed", "prompt_tokens", "output_tokens")) for own in columns.values()}
    error = predicted / capacity["rate"] - 1 if predicted and capacity and capacity["rate"] else None
    print(f"Capacity: predicted {predicted} requests/s, measured {capacity}; error {error and f'{error:+.1%}'}")
    sys.exit(0 if len(counts) == 1 and error is not None and abs(error) <= TOLERANCE else 1)


if __name__ == "__main__":
    main()
