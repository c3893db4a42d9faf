"""Times the reading of an hour's power log."""

import tempfile
import time
from pathlib import Path

from harness.analysis.powerlog import read_power_log
from harness.analysis.powerlog.format import COLUMNS

_HOUR_ROWS = 180_000


def _cpu_s(path: Path) -> float:
    started = time.process_time()
    read_power_log(path)
    return time.process_time() - started


def _reading(path: Path) -> None:
    with path.open("w", encoding="utf-8") as file:
        print(*COLUMNS, sep=",", file=file)
        for row in range(_HOUR_ROWS):
            offset_s, power_w = row * 0.02, 200 + row % 977 / 7
            file.write(
                f"{1.8e9 + offset_s:.6f},{offset_s:.6f},{power_w:.3f},1980,2619,60,20,60,0.020000,{power_w * 0.02:.6f},"
                f"0,GPU-00000000-aaaa-bbbb-cccc-dddddddddddd,buffered,{row // 5 * 27.0},45,2048,0x0\n"
            )
    best_s = min(_cpu_s(path) for _ in range(3))
    print(f"Reading {_HOUR_ROWS:,} rows ({path.stat().st_size / 1e6:.0f} MB): {best_s:.2f} s of CPU time, best of 3")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        _reading(Path(folder, "hour.csv"))
