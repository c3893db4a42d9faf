#!/usr/bin/env python3
"""Runs `harness tune` with no --vary on `vllm serve`, and checks that it confirms a change that it found by itself.

Usage: tune.py OUT [--cpu] [--slo LIMITS] [--max-time S]    --cpu tries the script with the tiny model and one slot

It takes eight starts of the server. The tuning stays in --work, so a second call finishes one that ran out of time.
OUT gets what it printed, tune.json, and tune.tar.xz: the whole folder, without the pages that `analyze` can draw again.
"""

import argparse
import json
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

SCRIPTS = Path(__file__).resolve().parents[1]
# The shape, harness's flags and the server's.
GPU = (
    "qwen2-1.5b",
    "--rate 40 --duration 8 --warmup 16 --prompt-tokens 500-1500 --output-tokens 45-135 --goal tpot",
    "--max-num-seqs 128 --max-model-len 8192",
)
CPU = (
    "tiny",
    "--concurrency 4 --requests 24 --prompt-tokens 16 --output-tokens 16",
    "--max-num-seqs 1 --max-model-len 256 --dtype float32 --enforce-eager --kv-cache-memory-bytes 50000000",
)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("--cpu", action="store_true")
    parser.add_argument("--slo", default="ttft=300,tpot=7.5")
    parser.add_argument("--max-time", default="500")
    parser.add_argument("--work", type=Path, default=Path(tempfile.gettempdir(), "harness-tune"))
    given = parser.parse_args()
    shape, flags, serve_flags = CPU if given.cpu else GPU
    model, folder = given.work / shape, given.work / "tuning"
    if not model.exists():
        subprocess.run([sys.executable, SCRIPTS / "serve_model.py", model, shape], check=True)
    tune = [sys.executable, "-m", "harness", "tune", *flags.split(), "--slo", given.slo, "--slo-share", "0.9"]
    tune += ["--max-trials", "2", "--rounds", "3", "--max-time", given.max_time, "-o", str(folder)]
    tune += ["--resume"] if folder.exists() else []
    serve = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", str(model), "--load-format", "dummy"]
    serve += [*serve_flags.split(), "--host", "127.0.0.1", "--port", "{port}"]
    answer = subprocess.run([*tune, "--", *serve], stdout=subprocess.PIPE, text=True, check=False).stdout
    print(answer)
    given.out.mkdir(parents=True, exist_ok=True)
    (given.out / "answer.txt").write_text(answer)
    with tarfile.open(given.out / "tune.tar.xz", "w:xz", preset=1) as archive:
        archive.add(folder, "tuning", filter=lambda file: None if file.name.endswith((".html", ".db")) else file)
    result = (folder / "tune.json").read_text()
    (given.out / "tune.json").write_text(result)
    best = json.loads(result)["best"]
    sys.exit(0 if best and best["confirmed"] else 1)


if __name__ == "__main__":
    main()
