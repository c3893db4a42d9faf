"""The power log that we write, and its strict reader. The sampler takes its columns from here."""

from collections import defaultdict
from pathlib import Path
from typing import BinaryIO, cast, get_args

import numpy as np
from numpy.typing import NDArray

from harness.analysis.base.errors import Notice
from harness.analysis.powerlog.joules import as_counter, draw_notices, gap_notices, with_row_energy
from harness.analysis.powerlog.model import DRAW_W, MAX_LOG_BYTES, GpuLog, PowerLog, Source, skipped_notice

# Existing scripts read the first ten, in this order. Add new columns only at the end.
COLUMNS = (
    "timestamp",
    "time_offset",
    "power_w",
    "gpu_clock_mhz",
    "mem_clock_mhz",
    "util_gpu_pct",
    "util_mem_pct",
    "util_pct",
    "time_interval",
    "energy_j",
    "gpu",
    "uuid",
    "source",
    "counter_j",
    "temperature_c",
    "memory_used_mib",
    "throttle_reasons",
)

# NVML's reasons that mean power or heat: power cap, slowdown, software and hardware thermal slowdown, power brake.
THROTTLE_MASK = 0x04 | 0x08 | 0x20 | 0x40 | 0x80

_CHUNK_BYTES = 2**20
_TEXT_TYPES = {"gpu": "i8", "uuid": "S64", "source": "S16", "throttle_reasons": "S20"}
_ROW_TYPE = np.dtype([(name, _TEXT_TYPES.get(name, "f8")) for name in COLUMNS])
_STATUS = ("counter_j", "gpu_clock_mhz", "mem_clock_mhz", "memory_used_mib")
# One GPU's columns. A buffer grows in place, where joining an array for each chunk would double the memory.
_Buffers = dict[str, bytearray]


def read_own_log(path: Path) -> PowerLog | None:
    """None unless the file is as the sampler wrote it, but for a last line that a kill cut short."""
    try:
        if not path.is_file() or path.stat().st_size > MAX_LOG_BYTES:  # a pipe can be read only once
            return None
        with path.open("rb") as file:
            return _read(path, file) if file.readline(_CHUNK_BYTES) == f"{','.join(COLUMNS)}\n".encode() else None
    except (OSError, ValueError):
        return None


def _read(path: Path, file: BinaryIO) -> PowerLog:
    buffers: dict[tuple[int, bytes, bytes], _Buffers] = defaultdict(lambda: defaultdict(bytearray))
    line_number, cut = 1, False
    while text := (file.read(_CHUNK_BYTES) + file.readline(_CHUNK_BYTES)).rstrip(b"\0"):  # NULs: a loss of power
        _require(text.endswith(b"\n") or not file.read(1))
        lines = text.replace(b",,", b",nan,").replace(b",,", b",nan,").splitlines()
        line_number += len(lines)
        if cut := not text.endswith(b"\n") and lines[-1].count(b",") < len(COLUMNS) - 1:
            lines.pop()
        _require(all(lines) and b"E+" not in text)  # a spreadsheet rounds a large number to 2.69E+11
        if lines:
            rows = np.loadtxt(lines, _ROW_TYPE, delimiter=",", comments=None, ndmin=1)
            for gpu in np.unique(rows["gpu"]).tolist():
                own = rows[rows["gpu"] == gpu]
                _keep(own, buffers[gpu, own["uuid"][0], own["source"][0]])
    _require(not file.read(1) and 0 < len(buffers) == len({gpu for gpu, _, _ in buffers}))
    warnings: list[Notice] = []
    gpus = [_gpu_log(*key, buffers.pop(key), warnings) for key in sorted(buffers)]
    return PowerLog(path, gpus, "unix", warnings + ([skipped_notice([line_number])] if cut else []))


def _keep(rows: NDArray[np.void], buffers: _Buffers) -> None:
    """Copy the columns that we use out of one GPU's rows, which take three times the memory."""
    _require(all((rows[name] == rows[name][0]).all() for name in ("uuid", "source")))
    _require(all((np.abs(rows[name]) < 1e10).all() for name in ("timestamp", "time_offset", "energy_j")))
    _require(not any((np.abs(rows[name]) > 1e30).any() for name in ("time_interval", *_STATUS)))
    _require(np.ptp(rows["timestamp"] - rows["time_offset"]) < 1e-5 and rows["timestamp"][0] > 1e9)
    for name in ("timestamp", "power_w", "time_interval", "energy_j", *_STATUS):
        buffers[name] += rows[name].tobytes()
    masks, which = np.unique(rows["throttle_reasons"], return_inverse=True)
    throttled = [int(mask, 16) & THROTTLE_MASK if mask else np.nan for mask in masks]
    buffers["throttled"] += np.array(throttled, np.float16)[which].tobytes()


def _gpu_log(index: int, uuid: bytes, source: bytes, buffers: _Buffers, warnings: list[Notice]) -> GpuLog:
    columns = {name: np.frombuffer(data, "f2" if name == "throttled" else "f8") for name, data in buffers.items()}
    known = {name: values for name, values in columns.items() if np.isfinite(values).any()}
    time_s, power_w = columns["timestamp"], columns["power_w"]
    _require((np.diff(time_s) > 0).all() and source.decode() in get_args(Source))
    _require(power_w.min() >= 0 and DRAW_W[0] <= power_w.max() <= DRAW_W[1])
    label = f"GPU {index}'s energy counter 'counter_j'"
    counter_j, doubts = as_counter(columns["counter_j"], 1.0, certain=True, time_s=time_s, power_w=power_w, label=label)
    gpu = GpuLog(
        str(index),
        uuid.decode() if uuid.startswith(b"GPU-") else None,
        cast(Source, source.decode()),
        time_s,
        power_w,
        counter_j,
        gpu_clock_mhz=known.get("gpu_clock_mhz"),
        mem_clock_mhz=known.get("mem_clock_mhz"),
        memory_used_bytes=known["memory_used_mib"] * 2**20 if "memory_used_mib" in known else None,
        throttled=known["throttled"] > 0 if "throttled" in known else None,
        throttle_reasons=np.nan_to_num(known["throttled"]).astype(np.uint8) if "throttled" in known else None,
        time_column="timestamp",
        power_column="power_w",
        energy_column=None if counter_j is None else "counter_j",
    )
    gpu = with_row_energy(gpu, columns["energy_j"], columns["time_interval"], "energy_j")
    warnings += doubts + gap_notices(gpu) + draw_notices(gpu)
    return gpu


def _require(as_written: bool | np.bool_) -> None:
    if not as_written:
        raise ValueError("The sampler does not write this.")
