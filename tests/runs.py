"""Writes the run folder of a simulated engine on a simulated H100, with a power log and, on request, a trace.

Step costs are of the order of Qwen2-1.5B's. They are made up: never quote a figure that comes from here.
"""

import json
import lzma
import random
import sqlite3
from contextlib import closing
from dataclasses import dataclass, field

import numpy as np

from harness.analysis.roofline.shapes import shape_path
from harness.analysis.runfolder.folder import RunFolder
from harness.analysis.runfolder.profile import Profile
from harness.analysis.runfolder.range_names import scenario_name, step_name
from harness.analysis.runfolder.records import Generation, Key, Repeat, Request, Step, phase_of
from tests.conftest import RECORDED

EPOCH_NS = 1_798_000_000 * 10**9
UUID = "GPU-00000000-0000-0000-0000-000000000000"
WATTS = {"prefill": 600.0, "mixed": 560.0, "decode": 250.0, "idle": 80.0}
WINDOW_STEPS = 8
CHUNK_TOKENS = 2048
_THREAD = (1 << 48) | (689 << 24) | 689


def write_run(
    path,
    *,
    scenarios=(("prefill640_decode64", 640, 64),),  # name, prompt tokens, output tokens
    batch_sizes=(1, 8, 32),
    repeats=5,
    engine="hf",  # "vllm" prefills in chunks, so it has mixed steps and its batches drain
    arriving=(None, None),  # in the timed and the traced pass: requests that arrive per step, after a first one alone
    trace=None,  # None, "windows" or "all"
    slow=1.0,  # multiplies every kernel's time
    host_ms=0.0,  # no step is shorter than this; 30 makes decode host-bound
    tracing_slowdown=1.25,
    noise=0.01,  # relative standard deviation of a repeat, of a kernel and of a power sample
    seed=0,
    power=True,
    failed=None,  # {(scenario, batch size): "out_of_memory", "failed" or "pending"}
    label=None,
):
    """Returns the folder's path."""
    path.mkdir(parents=True, exist_ok=True)
    folder, failed = RunFolder(path), failed or {}
    gpu = _Gpu(random.Random(seed), engine, slow, host_ms, noise)
    cells = [(*scenario, size) for scenario in scenarios for size in batch_sizes]
    done = [cell for cell in cells if (cell[0], cell[3]) not in failed]
    gpu.arriving = arriving[0]
    for name, prompt, output, size in done:
        gpu.generate(size, prompt, output)
        keys = [Key(name, size, "timed", repeat + 1) for repeat in range(repeats)]
        folder.append({key: gpu.generate(size, prompt, output) for key in keys})
    trace_zero_ns = gpu.now_ns = gpu.now_ns + 10**9
    gpu.stretch = tracing_slowdown
    for name, prompt, output, size in done if trace else ():
        for number, (skip, length) in enumerate(_windows(output, trace), 1):
            gpu.arriving = None if skip else arriving[1]
            generation = gpu.generate(size, prompt, length, skip=skip, traced_as=name, stop=trace == "windows")
            folder.append({Key(name, size, "traced", number): generation})

    profile = Profile(
        name="simulated",
        engine=engine,
        model="random:qwen2-1.5b",
        batch_sizes=list(batch_sizes),
        repeats=repeats,
        scenarios=[{"name": n, "prompt_tokens": p, "output_tokens": o} for n, p, o in scenarios],
        trace={"enabled": bool(trace), "all": trace == "all"},
    )
    manifest = _manifest(profile, failed, trace, label)
    folder.write_manifest(manifest)
    if power:
        _write_power_log(folder.power_log(manifest), gpu)
    if trace:
        _write_trace(path / "trace.sqlite", gpu, trace_zero_ns)
    return path


def edit_manifest(path, change):
    """`change` edits the manifest in place."""
    manifest = json.loads((path / "manifest.json").read_text())
    change(manifest)
    (path / "manifest.json").write_text(json.dumps(manifest))


def _windows(output, scope):
    """Tokens to skip and tokens to generate, for each traced generation."""
    if scope == "all" or output <= 3 * WINDOW_STEPS + 1:
        return [(0, output)]
    return [(0, output), (output // 2, output - output // 2), (output - WINDOW_STEPS - 1, WINDOW_STEPS + 1)]


@dataclass
class _Gpu:
    random: random.Random
    engine: str
    slow: float
    host_ms: float
    noise: float
    stretch: float = 1.0
    arriving: int | None = None
    now_ns: int = EPOCH_NS + 2 * 10**9
    steps: list = field(default_factory=list)
    ranges: list = field(default_factory=list)  # name, start, end
    kernels: list = field(default_factory=list)  # name, start, end

    def generate(self, size, prompt, output, *, skip=0, traced_as=None, stop=False):
        began = self.now_ns = self.now_ns + 20_000_000
        drift = self.random.gauss(1, self.noise)
        self.now_ns += 50_000
        steps, tokens, decodes = [], [[] for _ in range(size)], 0
        for prefill, decode, served, context, answered in self._schedule(size, prompt + skip, output):
            start = self.now_ns
            kernels = self._run(prefill, decode, context, drift)
            phase, setup = phase_of(prefill, decode), bool(skip and prefill)
            steps.append(Step(phase, prefill, decode, served, context, start, kernels[-1][2], setup=setup))
            for request in answered:
                tokens[request].append(kernels[-1][2])
            if traced_as is not None:
                if setup:
                    self.ranges.append((scenario_name(traced_as, size, warmup=True), start - 3000, self.now_ns - 4000))
                self.ranges.append((step_name(phase, prefill, decode), start - 2000, self.now_ns - 5000))
                self.kernels += kernels
            decodes += phase == "decode"
            if stop and decodes >= WINDOW_STEPS and (skip or output > 3 * WINDOW_STEPS + 1):
                break
        if traced_as is not None:
            self.ranges.append((scenario_name(traced_as, size, warmup=False), began, self.now_ns))
            self.kernels.append(("at::native::vectorized_elementwise_kernel<FillFunctor>", began + 2000, began + 6000))
        self.steps += steps
        memory = 3_100_000_000 + size * (prompt + output) * 28_672
        repeat = Repeat(
            began, self.now_ns, memory, memory + 2**28, memory + 2**30, 79 * 2**30 - memory, 80 * 2**30, 2**31
        )
        return Generation(repeat, tuple(_request(prompt + skip, times, began) for times in tokens), tuple(steps))

    def _schedule(self, size, prompt, output):
        """Each step's prefill tokens, decode tokens, requests and context, and the requests that get a token."""
        computed, arrived = [0] * size, 1 if self.arriving else size
        while live := [request for request in range(arrived) if computed[request] < prompt + output - 1]:
            arrived = min(size, arrived + (self.arriving or 0))
            budget = CHUNK_TOKENS if self.engine == "vllm" else size * prompt
            prefill, decode, served = 0, 0, []
            for request in live:
                if computed[request] >= prompt:
                    taken, decode = 1, decode + 1
                else:
                    taken = min(prompt - computed[request], budget - prefill - decode)
                    prefill += taken
                computed[request] += taken
                served += [request] * bool(taken)
            answered = [request for request in served if computed[request] >= prompt]
            yield prefill, decode, len(served), sum(computed[request] for request in served), answered

    def _run(self, prefill, decode, context, drift):
        tokens = prefill + decode
        costs_ms = {
            "triton_red_fused_fused_add_rms_norm_2": 0.1 + tokens * 0.0004,
            "nvjet_sm90_tst_256x8_64x6_4x1_v_bz_TNT": 1.3 + tokens * 0.0055,
            "void cutlass::device_kernel<flash::FlashAttnFwdSm90>": 0.3 + prefill * 0.0006 + context * 0.00002,
            "triton_poi_fused_mul_silu_slice_1": 0.1 + tokens * 0.0005,
        }
        costs = {name: ms * 1e6 * self.slow * drift * self.random.gauss(1, self.noise) for name, ms in costs_ms.items()}
        work = sum(costs.values())
        gap = (max(work * 1.03, self.host_ms * 1e6 * drift) * self.stretch - work) / (len(costs) - 1)
        kernels, at = [], self.now_ns
        for name, cost in costs.items():
            kernels.append((name, at, at + int(cost)))
            at += int(cost + gap)
        self.now_ns = kernels[-1][2] + 10_000
        return kernels


def _request(prompt, times, began):
    tpot_ms = (times[-1] - times[0]) / 1e6 / (len(times) - 1) if len(times) > 1 else None
    return Request(prompt, len(times), (times[0] - began) / 1e6, tpot_ms, (times[-1] - began) / 1e6, "length")


def _write_power_log(path, gpu):
    """A 20 ms sensor whose sample is the mean over the time before its stamp."""
    edges_s = np.array([EPOCH_NS, *(t for s in gpu.steps for t in (s.start_ns, s.end_ns)), gpu.now_ns + 10**9])
    edges_s = (edges_s - EPOCH_NS) / 1e9
    watts = [*(w for step in gpu.steps for w in (WATTS["idle"], WATTS[step.phase])), WATTS["idle"]]
    stamps_s = np.arange(0, edges_s[-1], 0.02)
    joules = np.diff(np.interp(stamps_s, edges_s, [0, *np.cumsum(np.diff(edges_s) * watts)]))
    lines = [
        "timestamp,time_offset,power_w,gpu_clock_mhz,mem_clock_mhz,util_gpu_pct,util_mem_pct,util_pct,time_interval,"
        "energy_j,gpu,uuid,source,counter_j"
    ]
    for stamp_s, true_j, counter_j in zip(stamps_s[1:], joules, np.cumsum(joules), strict=True):
        power_w = true_j / 0.02 * gpu.random.gauss(1, gpu.noise)
        lines.append(
            f"{EPOCH_NS / 1e9 + stamp_s:.6f},{stamp_s:.3f},{power_w:.3f},{1755 if power_w > 500 else 1980},2619,"
            f"90,40,90,0.02,{power_w * 0.02:.4f},0,{UUID},buffered,{counter_j:.3f}"
        )
    path.write_text("\n".join(lines) + "\n")


def _write_trace(path, gpu, zero_ns):
    """A recorded export gives the schema, the GPU and the columns that are of no interest."""
    path.write_bytes(lzma.decompress((RECORDED / "late.sqlite.xz").read_bytes()))
    names = dict.fromkeys(["cudaLaunchKernel_v7000", *(name for name, _, _ in gpu.kernels)])
    ids = {name: 1000 + number for number, name in enumerate(names)}
    numbered = [(number, ids[name], a - zero_ns, b - zero_ns) for number, (name, a, b) in enumerate(gpu.kernels, 1)]
    rows = {
        "NVTX_EVENTS": [
            {"start": a - zero_ns, "end": b - zero_ns, "text": name, "textId": None, "globalTid": _THREAD}
            for name, a, b in gpu.ranges
        ],
        "CUPTI_ACTIVITY_KIND_RUNTIME": [
            {"start": a - 1000, "end": a - 500, "correlationId": number, "nameId": 1000, "globalTid": _THREAD}
            for number, _, a, _ in numbered
        ],
        "CUPTI_ACTIVITY_KIND_KERNEL": [
            {"start": a, "end": b, "correlationId": number, "demangledName": name, "shortName": name}
            | {"globalPid": _THREAD >> 24 << 24}
            for number, name, a, b in numbered
        ],
    }
    with closing(sqlite3.connect(path)) as db, db:
        db.row_factory = sqlite3.Row
        db.executemany("INSERT INTO StringIds VALUES (?, ?)", [(number, name) for name, number in ids.items()])
        db.execute("UPDATE TARGET_INFO_SESSION_START_TIME SET utcEpochNs = ?", [zero_ns])
        for table, changes in rows.items():
            template = dict(db.execute(f"SELECT * FROM {table}").fetchone())
            db.execute(f"DELETE FROM {table}")
            values = ", ".join(f":{column}" for column in template)
            db.executemany(f"INSERT INTO {table} VALUES ({values})", [template | change for change in changes])


def _manifest(profile, failed, trace, label):
    def entry(name, size):
        status = failed.get((name, size), "done")
        error = None if status in ("done", "pending") else f"The simulated engine reports: {status}."
        return {"scenario": name, "batch_size": size, "timed": status, "traced": trace and status, "error": error}

    config = json.loads(shape_path(profile.model).read_text())
    model = {"name": profile.model, "revision": None, "random_weights": True, "dtype": "bfloat16", "config": config}
    model |= {"quantization": None, "parameters": 1_543_714_304, "weight_bytes": 3_087_428_608}
    engine = {"name": profile.engine, "device": "cuda", "gpu_uuids": [UUID], "versions": {"torch": "2.11.0"}}
    engine |= {"model": model, "load_s": 4.2, "allocated_bytes": 3_100_000_000, "reserved_bytes": 3_300_000_000}
    engine |= {"cache": {}, "options": {}}
    gpu = {"index": 0, "uuid": UUID, "name": "NVIDIA H100 80GB HBM3", "memory_total_bytes": 80 * 2**30}
    gpu |= {"power_limit_w": 700.0, "sm_clock_mhz": 1980, "max_sm_clock_mhz": 1980, "mem_clock_mhz": 2619}
    gpu |= {"max_mem_clock_mhz": 2619, "driver": "580.65", "cuda_driver": "13.0"}
    gpu |= {"power_source": "buffered", "idle_w": WATTS["idle"]}
    machine = {"os": "Linux", "cpu": "simulated", "cpu_count": 16, "memory_total_bytes": 2**37}
    return {
        "format_version": 1,
        "kind": "sweep",
        "name": profile.name,
        "label": label,
        "status": "interrupted" if "pending" in failed.values() else "complete",
        "error": None,
        "started": "2026-12-23T04:26:40+00:00",
        "ended": "2026-12-23T04:28:00+00:00",
        "command_line": ["harness", "profile", "simulated.toml"],
        "settings": profile.model_dump(mode="json"),
        "versions": {"harness": "0.1.0", "python": "3.12.3"},
        "machine": machine | {"cuda_visible_devices": None},
        "gpus": [gpu],
        "engine": engine,
        "cells": [entry(scenario.name, size) for scenario, size in profile.cells()],
        "nsys_command": ["nsys", "profile"] if trace else None,
        "trace_scope": trace,
        "traces": ["trace.sqlite"] if trace else [],
        "warnings": [],
    }
