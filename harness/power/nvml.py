"""The one place that talks to NVML. A reading that fails is None."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import pynvml

from harness.analysis.base.errors import HarnessError
from harness.analysis.runfolder.manifest import GpuInfo

# The member of NVML's value union for each nvmlValueType_t.
_UNION_MEMBERS = ("dVal", "uiVal", "ulVal", "ullVal", "sllVal", "siVal", "usVal")
_POWER_SAMPLES, _POWER_INSTANT = 0, 186  # NVML_TOTAL_POWER_SAMPLES, NVML_FI_DEV_POWER_INSTANT
_CLOCK_SM, _CLOCK_MEMORY, _TEMPERATURE_GPU = 1, 2, 0
_MAX_POWER_MW = 10_000_000  # a sensor with nothing to say may give 0, or all ones


@dataclass(frozen=True)
class GpuMemory:
    used_bytes: int
    free_bytes: int
    total_bytes: int


@dataclass(frozen=True)
class GpuStatus:
    """The readings of a GPU that change more slowly than its power."""

    counter_j: float | None = None
    gpu_clock_mhz: int | None = None
    mem_clock_mhz: int | None = None
    util_gpu_pct: int | None = None
    util_mem_pct: int | None = None
    temperature_c: int | None = None
    memory_used_bytes: int | None = None
    throttle_reasons: int | None = None


@dataclass(frozen=True)
class Device:
    """One whole board."""

    index: int
    uuid: str
    name: str | None
    handle: Any

    def buffered_w(self, after_us: int) -> list[tuple[int, float]] | None:
        """The driver's own power samples since then, as (Unix µs, watts) in order of time."""
        try:
            value_type, samples = pynvml.nvmlDeviceGetSamples(self.handle, _POWER_SAMPLES, after_us)
        except (pynvml.NVMLError, AttributeError) as error:
            return [] if getattr(error, "value", None) == pynvml.NVML_ERROR_NOT_FOUND else None  # nothing new yet
        found = {sample.timeStamp: _watts(_unpack(sample.sampleValue, value_type)) for sample in samples}
        return sorted((stamp, watts) for stamp, watts in found.items() if stamp > after_us and watts is not None)

    def instant_w(self) -> float | None:
        fields = _call("nvmlDeviceGetFieldValues", self.handle, [_POWER_INSTANT])
        if fields is None or fields[0].nvmlReturn:  # the call succeeds even when its field does not
            return None
        return _watts(_unpack(fields[0].value, fields[0].valueType))

    def average_w(self) -> float | None:
        return _watts(_call("nvmlDeviceGetPowerUsage", self.handle))

    def memory(self) -> GpuMemory | None:
        info = _call("nvmlDeviceGetMemoryInfo", self.handle)
        return None if info is None else GpuMemory(info.used, info.free, info.total)

    def status(self) -> GpuStatus:
        use, memory = _call("nvmlDeviceGetUtilizationRates", self.handle), self.memory()
        reasons = _call("nvmlDeviceGetCurrentClocksEventReasons", self.handle)
        if reasons is None:  # its name before driver 535
            reasons = _call("nvmlDeviceGetCurrentClocksThrottleReasons", self.handle)
        return GpuStatus(
            gpu_clock_mhz=_call("nvmlDeviceGetClockInfo", self.handle, _CLOCK_SM),
            mem_clock_mhz=_call("nvmlDeviceGetClockInfo", self.handle, _CLOCK_MEMORY),
            util_gpu_pct=None if use is None else use.gpu,
            util_mem_pct=None if use is None else use.memory,
            temperature_c=_call("nvmlDeviceGetTemperature", self.handle, _TEMPERATURE_GPU),
            memory_used_bytes=None if memory is None else memory.used_bytes,
            throttle_reasons=reasons,
            # Last, so that it is fresh when the caller notes the time.
            counter_j=_from_milli(_call("nvmlDeviceGetTotalEnergyConsumption", self.handle)),
        )

    def process_ids(self) -> list[int]:
        """Compute processes, as the driver numbers them. In a container those may be the host's numbers."""
        return [process.pid for process in _call("nvmlDeviceGetComputeRunningProcesses", self.handle) or ()]

    def describe(self, power_source: str | None, idle_w: float | None) -> GpuInfo:
        memory, cuda = self.memory(), _call("nvmlSystemGetCudaDriverVersion")
        return GpuInfo(
            index=self.index,
            uuid=self.uuid,
            name=self.name,
            memory_total_bytes=None if memory is None else memory.total_bytes,
            power_limit_w=_watts(_call("nvmlDeviceGetEnforcedPowerLimit", self.handle)),
            sm_clock_mhz=_call("nvmlDeviceGetClockInfo", self.handle, _CLOCK_SM),
            max_sm_clock_mhz=_call("nvmlDeviceGetMaxClockInfo", self.handle, _CLOCK_SM),
            mem_clock_mhz=_call("nvmlDeviceGetClockInfo", self.handle, _CLOCK_MEMORY),
            max_mem_clock_mhz=_call("nvmlDeviceGetMaxClockInfo", self.handle, _CLOCK_MEMORY),
            driver=_call("nvmlSystemGetDriverVersion"),
            cuda_driver=f"{cuda // 1000}.{cuda % 1000 // 10}" if cuda else None,
            power_source=power_source,
            idle_w=idle_w,
        )


def devices() -> list[Device]:
    """Every board that answers, in NVML's order. NVML stays open until the process ends, as torch leaves it."""
    try:
        pynvml.nvmlInit()
        count = pynvml.nvmlDeviceGetCount()
    except (pynvml.NVMLError, OSError) as error:
        raise HarnessError(f"NVML is not available ({error}).", "It comes with the NVIDIA driver.") from error
    found = []
    for index in range(count):
        handle = _call("nvmlDeviceGetHandleByIndex", index)
        if handle is not None and (uuid := _call("nvmlDeviceGetUUID", handle)):
            found.append(Device(index, uuid, _call("nvmlDeviceGetName", handle), handle))
    return found


def board_of_mig(name: str) -> str | None:
    """The UUID of the board that holds a MIG instance, or None if the name is not of one."""
    if old_form := re.fullmatch(r"MIG-(GPU-[^/]+)/\d+/\d+", name):
        return old_form[1]
    # CUDA gives an instance's UUID with no prefix, so it may reach us spelled like a board's.
    instance = _call("nvmlDeviceGetHandleByUUID", "MIG-" + name.removeprefix("MIG-").removeprefix("GPU-"))
    board = None if instance is None else _call("nvmlDeviceGetDeviceHandleFromMigDeviceHandle", instance)
    return None if board is None else _call("nvmlDeviceGetUUID", board)


def _call(name: str, *arguments: object) -> Any:
    """Functions come and go between releases of both the driver and pynvml, so they are looked up by name."""
    function: Callable[..., Any] | None = getattr(pynvml, name, None)
    try:
        result = function(*arguments) if function else None
    except pynvml.NVMLError:
        return None
    return result.decode() if isinstance(result, bytes) else result


def _unpack(value: Any, value_type: int) -> float | None:
    return getattr(value, _UNION_MEMBERS[value_type], None) if value_type < len(_UNION_MEMBERS) else None


def _from_milli(value: float | None) -> float | None:
    return value / 1000 if value else None


def _watts(milliwatts: float | None) -> float | None:
    return _from_milli(milliwatts) if milliwatts and 0 < milliwatts < _MAX_POWER_MW else None
