"""Runs NVIDIA's AISimulate on the traffic, model shape, GPU and limits that one of our simulations is given."""

import json
import resource
import subprocess
import tempfile
from pathlib import Path

import numpy as np

from harness.analysis.predict.engines import settings_of
from harness.analysis.runfolder.manifest import Manifest
from harness.analysis.serving.slo import Latencies
from harness.analysis.traffic.arrivals import Traffic
from harness.analysis.traffic.conversations import block_pieces

_HARDWARE = {"H100": "h100_sxm", "H200": "h200_sxm"}
_PIECE_TOKENS = 512  # that one of its trace's ids stands for


def cpu_s(command: list[str | Path]) -> float:
    """Of a whole process and its children. Raises CalledProcessError."""
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    subprocess.run(command, check=True, capture_output=True, text=True)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def their_cpu_s(program: Path, run: Manifest, traffic: Traffic) -> float:
    with tempfile.TemporaryDirectory() as folder:
        return cpu_s(_command(program, run, traffic, Path(folder)))


def their_latencies(program: Path, run: Manifest, traffic: Traffic) -> Latencies:
    with tempfile.TemporaryDirectory() as folder:
        cpu_s([*_command(program, run, traffic, Path(folder)), "--capture-per-request"])
        rows = [json.loads(line) for line in Path(folder, "out/requests.jsonl").read_text().splitlines()]
    times_s = ([row[f"{name}_ms"] / 1e3 for row in rows] for name in ("arrival_time", "first_token", "last_token"))
    planned_s, first_s, last_s = times_s
    return Latencies.of(np.ones(len(rows)), planned_s, first_s, last_s, [row["output_length"] for row in rows])


def _command(program: Path, run: Manifest, traffic: Traffic, folder: Path) -> list[str | Path]:
    assert run["engine"]
    settings, gpu_name = settings_of(run), run["gpus"][0]["name"] or ""
    (folder / "config.json").write_text(json.dumps(run["engine"]["model"]["config"]))
    (folder / "trace.jsonl").write_text("".join(_line(traffic, place) for place in range(len(traffic.numbers))))
    worker = {
        "scheduler": {"max_batched_tokens": settings.max_num_batched_tokens, "max_sequences": settings.max_num_seqs},
        "kv_cache": {
            "block_size": settings.block_tokens,
            "prefix_caching": settings.enable_prefix_caching,
            "capacity": {"type": "fixed", "blocks": settings.cache_blocks},
        },
    }
    engine = {
        "mode": "aggregated",
        "model": str(folder),
        "hardware": next((theirs for ours, theirs in _HARDWARE.items() if ours in gpu_name), gpu_name),
        "backend": "vllm",
        "context_length": settings.max_model_len,
        "workers": {"aggregated": worker},
    }
    source = {"type": "trace", "paths": [str(folder / "trace.jsonl")], "block_size": _PIECE_TOKENS}
    load: dict[str, object] = {"type": "trace_timestamps"}
    if traffic.concurrency:
        load = {"type": "concurrency", "concurrency": traffic.concurrency}
    (folder / "asked.yaml").write_text(json.dumps({"engine": engine, "traffic": {"source": source, "load": load}}))
    return [program, "predict", "--config", folder / "asked.yaml", "--output-dir", folder / "out"]


def _line(traffic: Traffic, place: int) -> str:
    """Its ids stand for a whole beginning, and it needs one for every piece of a prompt."""
    shape = traffic.shape(place)
    shared = [piece.name for piece in block_pieces(shape)] if shape.block_tokens == _PIECE_TOKENS else []
    pieces = range(-(-(shape.prompt_tokens or 0) // _PIECE_TOKENS))
    ids = [hash(shared[piece] if piece < len(shared) else (place, piece)) % 2**53 for piece in pieces]
    time_ms = 0 if traffic.concurrency else 1e3 * traffic.times_s[place]
    row = {"timestamp": time_ms, "input_length": shape.prompt_tokens, "output_length": shape.output_tokens}
    return json.dumps(row | {"hash_ids": ids}) + "\n"
