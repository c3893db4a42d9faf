"""Writes load run folders: the recorded `serve_load`, and small ones whose every time is made up and known."""

import io
import tarfile
from itertools import groupby

import numpy as np
import pandas as pd

from harness.analysis.runfolder.files import SERVER_BATCHES, SERVER_REQUESTS, SERVER_STEPS
from harness.analysis.runfolder.folder import RunFolder
from harness.analysis.runfolder.load import LoadRequest
from harness.analysis.runfolder.load_requests import CHUNK, append_requests
from harness.analysis.runfolder.profile import Profile
from harness.analysis.runfolder.steplog import ChangeRow, RequestRow, StepRow
from tests import runs
from tests.conftest import RECORDED

# What vLLM resolves `--max-num-seqs 128` to on an H100.
VLLM_OPTIONS = {"max_num_seqs": 128, "max_num_batched_tokens": 8192, "max_cudagraph_capture_size": 256}
VLLM_OPTIONS |= {"cudagraph_mode": "FULL_AND_PIECEWISE", "gpu_memory_utilization": 0.9, "cache_dtype": "auto"}
# And what SGLang resolves `--max-running-requests 128` to there.
SGLANG_OPTIONS = {"max_running_requests": 128, "chunked_prefill_size": 8192, "max_prefill_tokens": 16384}
SGLANG_OPTIONS |= {"mem_fraction_static": 0.83, "kv_cache_dtype": "auto", "disable_overlap_schedule": False}
SGLANG_OPTIONS |= {"cuda_graph_backend_decode": "full", "cuda_graph_bs_decode": [1, 2, 4, 8, 16, 32, 64, 128]}
SGLANG_OPTIONS |= {"cuda_graph_backend_prefill": "breakable", "cuda_graph_bs_prefill": [16, 128, 1024, 8192]}
SGLANG_OPTIONS |= {"cuda_graph_max_bs_decode": 256, "enable_mixed_chunk": False}


def at_ms(time_ms):
    return None if time_ms is None else runs.EPOCH_NS + round(time_ms * 1e6)


def request(number, planned, first, last, *, load=0, sent=None, end=None, prompt=100, output=2, **fields):
    """Times are in ms."""
    times = planned, planned if sent is None else sent, first, last, last if end is None else end
    chunks = 0 if first is None else output
    row = LoadRequest(
        *(load, "timed", number, f"r{load}-{number}", *map(at_ms, times), prompt, output, prompt, output),
        *(False, None, chunks, False, "length", None, 200, None),
    )
    return row._replace(**fields)


def entry(load, rate=None, **fields):
    name = f"rate {rate:g}" if rate else f"concurrency {fields.get('concurrency')}"
    unknown = ("concurrency", "speed", "traced", "error", "start_ns", "arrivals_end_ns", "end_ns", "metrics", "client")
    unknown += ("duration_s", "seed")
    return (
        dict.fromkeys(unknown) | {"load": load, "name": name, "rate": rate, "probe": False, "status": "done"} | fields
    )


def write_manifest(path, entries, *, engine="vllm", options=None, cache=None, idle_w=None, power=False, **settings):
    """With `options`, harness started the server."""
    path.mkdir(parents=True, exist_ok=True)
    scenario = {"name": "unused", "prompt_tokens": 1, "output_tokens": 1}
    profile = Profile(name="serve", engine="vllm", model="random:qwen2-1.5b", scenarios=[scenario])
    manifest = runs._manifest(profile, {}, None, None)
    loaded = {"name": engine, "options": options, "cache": cache or {}}
    manifest["engine"] = None if options is None else manifest["engine"] | loaded
    manifest["gpus"] = [manifest["gpus"][0] | {"idle_w": idle_w}] if power else []
    unset = "url command model duration_s requests prompt_file replay slo gpu_hour_price"
    given = dict.fromkeys([*unset.split(), "kwh_price"]) | dict.fromkeys(("find_capacity", "nsys", "counters"), False)
    given |= {"endpoint": "completions", "rates": [], "concurrencies": [], "burstiness": 1.0, "warmup": 0, "seed": 0}
    given |= {"speed": 1.0, "timeout_s": 600.0, "window_s": 2.0} | settings
    load = {"settings": {"prompt_tokens": [], "output_tokens": []} | given, "server": None, "loads": entries}
    manifest |= {"format_version": 2, "kind": "load", "settings": None, "cells": [], "load": load}
    RunFolder(path).write_manifest(manifest | {"command_line": ["harness", "load"]})


def write_load(path, requests, entries=None, *, steps=None, **manifest):
    """A request's chunks are evenly spaced. `steps` are as `write_steps` takes them."""
    ends_ns = {row.load: row.end_ns for row in sorted(requests, key=lambda row: row.end_ns) if row.stage == "timed"}
    write_manifest(path, [one | {"end_ns": ends_ns.get(one["load"])} for one in entries or [entry(0, 10)]], **manifest)
    chunks = [np.zeros(row.chunks, CHUNK) for row in requests]
    for row, own in zip(requests, chunks, strict=True):
        own["tokens"][:1] = 1
        if row.chunks > 1:
            own["gap_us"][1:] = (row.last_ns - row.first_ns) / 1e3 / (row.chunks - 1)
            own["tokens"][1:] = np.diff(np.linspace(1, row.output_tokens, row.chunks).round())
    append_requests(path, requests, b"".join(own.tobytes() for own in chunks))
    if steps:
        write_steps(path, steps)
    return path


def write_steps(path, steps):
    """Each step is (start ms, end ms, {id: (prefill tokens, decode tokens)}, ids that were preempted before it...)."""
    rows, changes, numbers, before, lengths = [], [], {}, {}, {}
    for step, (start_ms, end_ms, batch, *preempted) in enumerate(steps):
        for name in before | batch:
            if before.get(name) != batch.get(name):
                number = numbers.setdefault(name, len(numbers))
                tokens = batch.get(name, (0, 0))
                changes.append(ChangeRow(step, number, *tokens, lengths.get(name, 0), int(name in preempted)))
        before = batch
        lengths |= dict.fromkeys(preempted, 0) | {name: lengths.get(name, 0) + sum(batch[name]) for name in batch}
        prefill, decode = map(sum, zip(*batch.values(), strict=True))
        times = map(at_ms, (start_ms, end_ms, start_ms, end_ms))
        rows.append(StepRow(*times, prefill, decode, len(batch), sum(lengths[name] for name in batch)))
    requests = [RequestRow(name, 0, 0, 0, 0) for name in numbers]
    for name, table in ((SERVER_STEPS, rows), (SERVER_REQUESTS, requests), (SERVER_BATCHES, changes)):
        pd.DataFrame(table).to_csv(path / name, index=False)


def preempting():
    """The requests and steps of a load in which the second of two requests is preempted once."""
    first, second, decode = "r0-0", "r0-1", (0, 1)
    steps = [
        (0, 20, {first: (50, 0), second: (50, 0)}),
        (20, 30, {first: decode, second: decode}),
        (30, 40, {first: decode}, second),
        (40, 50, {first: decode}),
        (50, 80, {second: (52, 0)}),
        (80, 90, {second: decode}),
    ]
    return [request(0, 0, 20, 50, prompt=50, output=4), request(1, 0, 20, 90, prompt=50, output=4)], steps


def write_serve_load(path, *, hook=True, idle_w=127.0, **settings):
    """`vllm serve` on an H100 at 5, 40 and 80 requests/s.

    The recording holds when the host began each step, so a step ends where the next begins, or after 5 ms where the
    engine then idled. Its chunks' times are lost.
    """
    with tarfile.open(RECORDED / "serve_load.tar.xz") as archive:
        files = {file.name.split("/")[-1]: archive.extractfile(file).read() for file in archive if file.isfile()}
    sent, scheduled = (pd.read_csv(io.BytesIO(files[name])) for name in ("requests.csv", "scheduled.csv"))
    rates = sorted(set(sent["rate"].tolist()))

    def ms(time_s):
        return (time_s - runs.EPOCH_NS / 1e9) * 1e3

    requests = [
        request(
            *(int(r.request.split("-")[1]), ms(r.planned_s), ms(r.first_s), ms(r.last_s)),
            **{"load": rates.index(r.rate), "sent": ms(r.sent_s), "prompt": r.prompt_tokens, "output": r.output_tokens},
            **{"id": r.request, "chunks": r.chunks, "chunks_spread": True},
        )
        for r in sent.itertuples()
    ]
    prompt_left, began = dict(zip(sent["request"], sent["prompt_tokens"], strict=True)), []
    for (_, start_s), rows in groupby(scheduled.itertuples(index=False), lambda row: row[:2]):
        batch = {}
        for row in rows:
            batch[row.request] = (row.tokens, 0) if prompt_left[row.request] > 0 else (0, row.tokens)
            prompt_left[row.request] -= row.tokens
        began.append((ms(start_s), batch))
    steps = [
        (start, until if batch.keys() & following.keys() else min(until, start + 5), batch)
        for (start, batch), (until, following) in zip(began, [*began[1:], (np.inf, {})], strict=True)
    ]
    entries = [entry(number, rate) for number, rate in enumerate(rates)]
    hooked = {"steps": steps, "options": VLLM_OPTIONS} if hook else {}
    write_load(path, requests, entries, power=True, idle_w=idle_w, **hooked, **settings)
    (path / "serve_power_log.csv").write_bytes(files["serve_power_log.csv"])
    return path
