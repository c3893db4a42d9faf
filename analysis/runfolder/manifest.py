"""The shape of `manifest.json`: what was asked for, on what it ran, and how far it got."""

import copy
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, Literal, NotRequired, TypedDict, cast

from harness.analysis.base.errors import Notice
from harness.analysis.base.secrets import mask_settings, redact
from harness.analysis.runfolder.engines import read_limits
from harness.analysis.runfolder.limits import EngineLimits
from harness.analysis.runfolder.load import LoadRun
from harness.analysis.runfolder.tensors import TensorRow
from harness.analysis.runfolder.watch_record import WatchRecord

if TYPE_CHECKING:
    from harness.analysis.runfolder.profile import Profile

FORMAT_VERSION = 1
LOAD_FORMAT_VERSION = 2  # of a load run alone, so that older releases refuse it and still open the others
# Keys that an older manifest lacks, with the values that describe what its release did. A path that meets a list goes
# on into each entry: "load.loads.client" is every load's client.
LATER_SETTINGS: dict[str, dict[str, Any]] = {
    "settings": {
        "sglang": dict.fromkeys(("mem_fraction_static", "context_length", "max_running_requests"))
        | {"tp_size": 1, "enforce_eager": False, "prefix_caching": False, "args": {}}
    },
    "settings.trace": {"single_load": False, "counters": False},
    "settings.vllm": {"hold_batch": True},
    "load.loads": {"duration_s": None, "seed": None},
    "load.loads.metrics": dict.fromkeys(
        ("drafts", "drafted_tokens", "accepted_tokens", "accepted_by_position", "tokens_per_draft_mean")
    )
    | dict.fromkeys(("cache_tokens", "cache_block_tokens", "prefix_caching")),
    "load.settings": {
        "time_unit": None,
        "prompt_fields": [],
        "prompt_digest": None,
        "replay_digest": None,
        "outputs_from_file": False,
        "calibrate": False,
        "scale_prompts": 1.0,
        "scale_outputs": 1.0,
        **dict.fromkeys(("conversations", "turns", "think_s", "shared_prefix", "prefixes")),
    },
    "load": {"config_words": None},
}
# Keys whose values are our own words or the names of files, which masking could only break.
_NEVER_MASKED = ("kind", "name", "status", "started", "ended", "gpus", "cells", "trace_scope", "traces")
OFF_GPU_DEVICES = ("cpu", "remote")  # an engine on one of these uses none of this machine's GPUs

RunKind = Literal["sweep", "command", "load"]
RunStatus = Literal["running", "complete", "interrupted", "failed"]
CellStatus = Literal["pending", "done", "out_of_memory", "failed"]


class GpuInfo(TypedDict):
    """One GPU in use, as NVML describes it."""

    index: int
    uuid: str
    name: str | None
    memory_total_bytes: int | None
    power_limit_w: float | None
    sm_clock_mhz: int | None
    max_sm_clock_mhz: int | None
    mem_clock_mhz: int | None
    max_mem_clock_mhz: int | None
    driver: str | None
    cuda_driver: str | None
    power_source: str | None  # buffered, instant or average
    idle_w: float | None  # with the model loaded, before the first cell


class ModelInfo(TypedDict):
    name: str
    revision: str | None
    random_weights: bool
    dtype: str | None
    quantization: str | None
    parameters: int | None
    weight_bytes: int | None
    config: dict[str, Any] | None  # in the form of transformers' config.json
    tensors: NotRequired[list[TensorRow]]  # as loaded, where one process holds them all


class CacheInfo(TypedDict, total=False):
    """The KV cache. An engine fills in what it knows."""

    kind: str
    layers: int
    tensor_shape: list[int]  # of one layer's keys, for a batch of one and `tensor_tokens` tokens
    tensor_tokens: int
    dtype: str
    blocks: int
    block_tokens: int
    capacity_tokens: int


class SpeculationInfo(TypedDict):
    """The settings of speculative decoding. Read them with `speculation.speculation_of`."""

    method: str | None  # the engine's word, such as ngram, eagle, eagle3, mtp or draft_model
    draft_tokens: int | None  # the most that one request drafts for a step
    draft_name: str | None  # None where no model drafts
    draft: ModelInfo | None  # as loaded. Its tensors include the shared ones, and its two sizes leave those out
    shared_tensors: list[str]  # the names of those of its tensors that are the target's, such as its LM head


class EngineInfo(TypedDict):
    """What an engine reports once its model is loaded."""

    name: str
    device: str  # cuda, cpu, remote, or unknown
    gpu_uuids: list[str] | None  # in NVML's spelling; None if it may use any visible GPU
    versions: dict[str, str]
    model: ModelInfo
    load_s: float | None
    allocated_bytes: int | None  # torch's, after loading
    reserved_bytes: int | None
    cache: CacheInfo
    options: dict[str, Any]  # what the engine resolved its settings to
    speculation: NotRequired[SpeculationInfo | None]


class ReplicaInfo(TypedDict):
    """What one of a server's several engines has of its own. Read it with `replicas.replicas_at`."""

    replica: int  # the number of its step log
    since_ns: int  # when its server was started
    gpu_uuids: list[str] | None
    pids: list[int]  # of its workers, by which a trace knows them
    cache: CacheInfo
    options: dict[str, Any]


class MachineInfo(TypedDict):
    os: str
    cpu: str | None
    cpu_count: int | None
    memory_total_bytes: int
    cuda_visible_devices: str | None


class CellEntry(TypedDict):
    """One scenario at one batch size. Rows of a `pending` pass may be cut off, and do not count."""

    scenario: str
    batch_size: int
    timed: CellStatus
    traced: CellStatus | None  # None without --nsys
    error: str | None


class TraceWindow(TypedDict):
    """A trace of a server under one load, and the Unix times between which nsys was surely collecting."""

    trace: str  # its name without the suffix
    scenario: str  # the load's name, and that of its rows among the phases
    start_ns: int
    end_ns: int


class RecordedPrices(TypedDict):
    gpu_hour_price: float | None
    kwh_price: float | None


class Manifest(TypedDict):
    format_version: int
    kind: RunKind
    name: str  # the profile's name, and the prefix of the power and io logs
    label: str | None
    status: RunStatus
    error: str | None  # what ended a run that is not complete
    started: str  # ISO 8601, with the zone
    ended: str | None
    command_line: list[str]
    settings: dict[str, Any] | None  # the resolved profile; None for a traced command
    versions: dict[str, str]
    machine: MachineInfo
    gpus: list[GpuInfo]
    engine: EngineInfo | None
    cells: list[CellEntry]  # in the order in which they run
    nsys_command: list[str] | None
    trace_scope: Literal["windows", "all"] | None
    traces: list[str]  # exports, relative to the folder; one per rank or node
    warnings: list[Notice]
    windows: NotRequired[list[TraceWindow]]
    replicas: NotRequired[list[ReplicaInfo]]  # only of a server that has several
    prices: NotRequired[RecordedPrices]  # if a sweep was given any; a load run has them in its settings
    load: NotRequired[LoadRun]  # only in a load run, which has no settings and no cells
    watch: NotRequired[WatchRecord]  # only in a load run that sent nothing, and watched others' traffic
    predicted_from: NotRequired[str]  # only in a prediction: the run that its model was fitted to


def add_later_settings(manifest: object) -> None:
    """Fill in LATER_SETTINGS, in a manifest or in as much of one as is given.

    Without them an older run would pass for a damaged one, or on --resume and compare for one with other settings.
    """
    for path, later in LATER_SETTINGS.items():
        for section in _sections_at(manifest, path.split(".")):
            for key, value in later.items():
                section.setdefault(key, copy.deepcopy(value))


def _sections_at(value: object, path: Sequence[str]) -> Iterator[dict[str, Any]]:
    """A section that is null stays so, and one that is damaged is left for validation to name."""
    for entry in value if isinstance(value, list) else [value]:
        if not isinstance(entry, dict):
            continue
        if path:
            yield from _sections_at(entry.get(path[0]), path[1:])
        else:
            yield entry


def run_kind(run: Manifest | None) -> RunKind | Literal["trace"]:
    """What was measured: fixed batches, a traced command or a server's loads. A bare trace has no manifest."""
    return run["kind"] if run else "trace"


def limits_of(engine: EngineInfo | None) -> EngineLimits:
    """The one way to read an engine's limits, whatever it calls them."""
    return read_limits(engine["name"], engine["options"], engine["cache"]) if engine else EngineLimits()


def overlaps_steps(engine: EngineInfo | None) -> bool:
    """Whether its scheduler decides on a step before it knows what came of the one before."""
    return bool(limits_of(engine).overlaps)


def is_watched(run: Manifest | None) -> bool:
    return run is not None and "watch" in run


def is_predicted(run: Manifest | None) -> bool:
    return run is not None and "predicted_from" in run


def ended_as_asked(manifest: Manifest) -> bool:
    """A server has no end of its own, so a traced command that was stopped and left its trace lacks nothing."""
    return run_kind(manifest) == "command" and manifest["status"] == "interrupted" and bool(manifest["traces"])


def without_secrets(manifest: Manifest) -> Manifest:
    """A copy to store or report. Scenarios stay as they are, since their names and prompts are the measurement."""
    masked = {**manifest, **mask_settings({key: value for key, value in manifest.items() if key not in _NEVER_MASKED})}
    if manifest["settings"] and "scenarios" in manifest["settings"]:
        masked["settings"]["scenarios"] = manifest["settings"]["scenarios"]
    masked["cells"] = [
        {**cell, "error": redact(error)} if (error := cell.get("error")) else cell for cell in manifest["cells"]
    ]
    return cast(Manifest, masked)


def profile_of(manifest: Manifest | None) -> "Profile | None":
    """The profile that a run was given. A bare trace and a traced command have none."""
    if not manifest or not manifest["settings"]:
        return None
    from harness.analysis.runfolder.profile import Profile  # a bare trace does not pay for pydantic

    return Profile.as_recorded({"name": manifest["name"], **manifest["settings"]})
