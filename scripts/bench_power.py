"""Times the reading of an hour's power log and, where there is a GPU, what the sampler costs a host-bound loop."""

import contextlib
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from harness.analysis.powerlog import read_power_log
from harness.analysis.powerlog.format import COLUMNS
from harness.power.sampler import Sampler

_HOUR_ROWS = 180_000
_ROUNDS = 10
_LAUNCHES = 150_000
_SAMPLE_UNTIL_STDIN_ENDS = """
import pathlib, sys
from harness.power.sampler import Sampler
sampler = Sampler(pathlib.Path(sys.argv[1]), None)
sampler.start()
print(flush=True)
sys.stdin.read()
"""


def _seconds(work: Callable[[], object], clock: Callable[[], float] = time.perf_counter) -> float:
    started = clock()
    work()
    return clock() - started


def _reading(path: Path) -> None:
    with path.open("w", encoding="utf-8") as file:
        print(*COLUMNS, sep=",", file=file)
        for row in range(_HOUR_ROWS):
            offset_s, power_w = row * 0.02, 200 + row % 977 / 7
            file.write(
                f"{1.8e9 + offset_s:.6f},{offset_s:.6f},{power_w:.3f},1980,2619,60,20,60,0.020000,{power_w * 0.02:.6f},"
                f"0,GPU-00000000-aaaa-bbbb-cccc-dddddddddddd,buffered,{row // 5 * 27.0},45,2048,0x0\n"
            )
    best_s = min(_seconds(lambda: read_power_log(path), time.process_time) for _ in range(3))
    print(f"Reading {_HOUR_ROWS:,} rows ({path.stat().st_size / 1e6:.0f} MB): {best_s:.2f} s of CPU time, best of 3")


@contextlib.contextmanager
def _in_this_process(path: Path) -> Iterator[None]:
    sampler = Sampler(path, None)
    sampler.start()
    yield
    sampler.stop()


@contextlib.contextmanager
def _in_another_process(path: Path) -> Iterator[None]:
    command = [sys.executable, "-P", "-c", _SAMPLE_UNTIL_STDIN_ENDS, str(path)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        assert process.stdout
        process.stdout.readline()
        yield


def _overhead(path: Path) -> None:
    import torch

    value = torch.zeros(8, device="cuda" if torch.cuda.is_available() else "cpu")

    def loop() -> None:
        """Kernels so small that launching them is all the work, as in eager decoding."""
        for _ in range(_LAUNCHES):
            value.add_(1)
        value.sum().item()

    loop()
    for name, sampling in (("harness profile", _in_another_process), ("PowerMonitor", _in_this_process)):
        slowdowns = []
        for _ in range(_ROUNDS):
            before_s = _seconds(loop)
            with sampling(path):
                sampled_s = _seconds(loop)
            slowdowns.append(2 * sampled_s / (before_s + _seconds(loop)) - 1)
        error = statistics.stdev(slowdowns) / _ROUNDS**0.5
        print(f"Sampling as {name} does, on {value.device}: {statistics.mean(slowdowns):+.2%} ± {error:.2%} (1 s.e.)")


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        _reading(Path(folder, "hour.csv"))
        if any(gpu["power_source"] for gpu in Sampler(None, None).describe()):
            _overhead(Path(folder, "live.csv"))
        else:
            print("No GPU gives a power reading, so the sampler's cost was not measured.")


if __name__ == "__main__":
    main()
