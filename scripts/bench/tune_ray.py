#!/usr/bin/env python3
"""Time `harness tune` over four trials that mostly wait: one at a time, then on a local Ray cluster of two nodes.

Usage: scripts/bench/tune_ray.py [SECONDS]    how long each trial loads the mock server; 20 by default
The cluster's start is not timed. Exits 1 if two workers take more than 60% of the time of one.
"""

import importlib
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
GOAL = 0.6


def seconds(load_s: str, *flags: str) -> float:
    with tempfile.TemporaryDirectory() as folder:
        tune = [sys.executable, "-P", "-m", "harness", "tune", "--vary", "ms=50,60,70,80", "--rounds", "0", *flags]
        tune += ["--concurrency", "1", "--duration", load_s, "--output-tokens", "4", "-o", folder]
        server = [sys.executable, str(ROOT / "tests/mock_server.py"), "--port", "{port}", "--token-ms", "{ms}"]
        began_s = time.monotonic()
        subprocess.run([*tune, "--", *server], stdout=subprocess.DEVNULL, check=True)
        return time.monotonic() - began_s


def main() -> None:
    load_s = sys.argv[1] if sys.argv[1:] else "20"
    sys.path.insert(0, str(ROOT))
    alone_s = seconds(load_s)
    with importlib.import_module("tests.ray_cluster").two_nodes() as cluster:
        both_s = seconds(load_s, "--ray", cluster.address)
    print(f"One at a time: {alone_s:.1f} s. Two workers: {both_s:.1f} s, or {both_s / alone_s:.0%} (goal: {GOAL:.0%}).")
    sys.exit(both_s > GOAL * alone_s)


if __name__ == "__main__":
    main()
