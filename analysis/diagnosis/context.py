"""What holds for the whole run: its engine, its model and its GPU's peaks, with the assumptions behind them."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from harness.analysis.base import numbers
from harness.analysis.base.errors import Notice
from harness.analysis.roofline.assumptions import doubt, model_assumptions
from harness.analysis.roofline.layout import UnknownArchitecture
from harness.analysis.roofline.model import ModelSpec, read_model
from harness.analysis.roofline.peaks import find_peaks, multiplies_in, with_memory
from harness.analysis.roofline.work import is_whole
from harness.analysis.runfolder.engines import ENGINES, EngineKind, read_limits, started_engine
from harness.analysis.runfolder.limits import EngineLimits
from harness.analysis.runfolder.manifest import (
    OFF_GPU_DEVICES,
    CacheInfo,
    EngineInfo,
    Manifest,
    limits_of,
    profile_of,
    run_kind,
)
from harness.analysis.runfolder.speculation import speculation_of
from harness.analysis.schema.diagnosis import Advice, Peaks, SettingValue
from harness.analysis.schema.options import DiagnosisOptions
from harness.analysis.schema.serving import Holdup, LoadSteps
from harness.analysis.schema.summary import Summary
from harness.analysis.schema.trace import used_gpus, viewer_of
from harness.analysis.trace.results import Attribution

if TYPE_CHECKING:
    from harness.analysis.runfolder.profile import Profile
    from harness.analysis.serving.results import ServingAnalysis

# Engines that a foreign trace gives away by a kernel's or a range's name. SGLang also ships vLLM's kernels.
_ENGINE_MARKS = {
    "sglang": ("create_flashinfer_kv_indices", "step[DECODE", "step[EXTEND"),
    "vllm": ("vllm::", "execute_context_", "execute_new_"),
    "llama.cpp": ("mul_mat_",),
}
_SOFTWARE_NAMES = {"llamacpp": "llama.cpp"}  # where a server's word for itself is not ours
WithEffect = Callable[[Advice, str, Mapping[str, SettingValue]], Advice]  # as `EffectPredictor.with_effect`


@dataclass(frozen=True)
class RunContext:
    given: DiagnosisOptions
    engine: str | None
    engine_version: str | None
    command: Sequence[str]  # that the user gave to start it; empty if there was none
    config_words: Sequence[str] | None  # the arguments in that command's --config file, if the run recorded them
    engine_options: Mapping[str, Any]  # its settings, if it reported them
    cache: CacheInfo
    profile: "Profile | None"  # None for a trace of someone else's program
    device: str | None
    gpu_names: list[str]
    gpu_memory_bytes: int | None  # of the smallest
    shared_gpu: bool  # another process used the GPU during the run
    has_fp8: bool  # the GPU multiplies in FP8
    peaks: Peaks | None
    model: ModelSpec | None
    model_fault: str | None  # why the work of a model that is known cannot be counted
    quantized: bool  # by the engine's own word
    has_graphs: bool  # some kernel of the trace was replayed from a CUDA graph
    pipelined: bool  # its GPUs take each step one after the other
    viewer: str  # the program that shows the trace
    under_load: bool  # the steps are those of a server under load
    load_steps: Mapping[str | None, LoadSteps]  # these two are by the load's name
    piecewise_decodes: Mapping[str, Holdup]
    with_effect: WithEffect | None = None
    speculates: bool = False  # some steps verify drafted tokens
    target: ModelSpec | None = None  # in place of `model`, where only the operators of its own can be counted

    @property
    def off_gpu(self) -> bool:
        """The model ran on a CPU, or on another machine."""
        return self.device in OFF_GPU_DEVICES

    @property
    def kind(self) -> EngineKind | None:
        return ENGINES.get(self.engine or "")

    @property
    def limits(self) -> EngineLimits:
        return read_limits(self.engine, self.engine_options, self.cache)

    @property
    def narrow_weights(self) -> bool:
        return self.quantized or bool(self.model and self.model.layout.weight_bits < 16)

    @property
    def wide_cache(self) -> bool:
        return not self.model or all(cache.cache_bits >= 16 for cache in self.model.layout.caches)

    @property
    def why_no_model(self) -> str:
        if self.model_fault:
            return f"The model's work cannot be counted: {self.model_fault}."
        return "The model is unknown, so memory cannot be told from compute."


def read_context(
    summary: Summary, given: DiagnosisOptions, attribution: Attribution | None, serving: "ServingAnalysis | None"
) -> RunContext:
    """It may read a checkpoint or ask a model hub, so an analysis calls it once."""
    run = summary["run"]
    engine = run["engine"] if run else None
    profile = profile_of(run)
    memory_bytes = {gpu["name"]: gpu["memory_total_bytes"] for gpu in run["gpus"]} if run else {}
    gpu_names = [with_memory(name, memory_bytes.get(name)) for name in _traced_gpus(summary) or _local_gpus(run)]
    model, model_fault = _model(run, profile, given)
    return RunContext(
        given=given,
        engine=engine["name"] if engine else _guess_engine(summary) or _named_engine(run),
        engine_version=engine["versions"].get(engine["name"]) if engine else None,
        command=_command(run),
        config_words=run["load"]["config_words"] if run and run_kind(run) == "load" else None,
        engine_options=_engine_options(engine, profile),
        cache=engine["cache"] if engine else {},
        profile=profile,
        device=engine["device"] if engine else None,
        gpu_names=gpu_names,
        gpu_memory_bytes=min(filter(None, memory_bytes.values()), default=None),
        shared_gpu=_shares_gpu(run),
        has_fp8=multiplies_in(gpu_names, "fp8"),
        peaks=find_peaks(gpu_names, model.layout.arithmetic if model else "half", given),
        model=model,
        model_fault=model_fault,
        quantized=_is_quantized(engine),
        has_graphs=any(row["waits"]["graph_kernel_ns"] for row in summary["phases"]),
        pipelined=bool(attribution and attribution.pipelined),
        viewer=viewer_of(summary["traces"]),
        under_load=run_kind(run) == "load",
        load_steps={load["name"]: load["steps"] for load in summary["loads"] if load["steps"]},
        piecewise_decodes=serving.piecewise_decodes if serving else {},
        speculates=speculation_of(run) is not None or any(row["drafted_tokens"] for row in summary["phases"]),
    )


def for_whole_steps(context: RunContext, traced_draft: bool) -> RunContext:
    """Without a model if a draft of unknown shape takes part in the steps, since their rates would be too low.

    `traced_draft` says that the trace has kernels of a draft model.
    """
    if not context.model:
        return context
    layout = context.model.layout
    if is_whole(layout) and (layout.draft or not traced_draft):
        return context
    fault = "its steps also run a draft model, whose shape is not recorded"
    return replace(context, model=None, model_fault=fault, target=context.model, quantized=context.narrow_weights)


def _command(run: Manifest | None) -> list[str]:
    if run and run_kind(run) == "load":
        return run["load"]["settings"]["command"] or []
    typed = run["command_line"] if run and run_kind(run) == "command" else []
    return typed[typed.index("--") + 1 :] if "--" in typed else []


def _traced_gpus(summary: Summary) -> list[str]:
    return [gpu["name"] for gpu in used_gpus(summary["traces"]) if gpu["name"]]


def _local_gpus(run: Manifest | None) -> list[str]:
    if not run:
        return []
    if run["engine"] and run["engine"]["device"] in OFF_GPU_DEVICES:
        return []
    return [gpu["name"] for gpu in run["gpus"] if gpu["name"]]


def _shares_gpu(run: Manifest | None) -> bool:
    return run is not None and any(notice["code"] == "other_gpu_process" for notice in run["warnings"])


def _is_quantized(engine: EngineInfo | None) -> bool:
    return bool(engine and engine["model"] and engine["model"]["quantization"])


def _model(
    run: Manifest | None, profile: "Profile | None", given: DiagnosisOptions
) -> tuple[ModelSpec | None, str | None]:
    """The model, or why its work cannot be counted. Neither if it is unknown."""
    engine = run["engine"] if run else None
    cache_dtype = profile.engine_arguments.get("kv_cache_dtype") if profile else None
    cache_dtype = cache_dtype or limits_of(engine).cache_dtype
    loaded, cached_layers = (engine["model"], engine["cache"].get("layers")) if engine else (None, None)
    try:
        return read_model(loaded, cache_dtype, given, speculation_of(run), cached_layers), None
    except UnknownArchitecture as error:
        return None, str(error)


def _engine_options(engine: EngineInfo | None, profile: "Profile | None") -> Mapping[str, Any]:
    """What the engine reported, over what its profile asked for: a stored run may report fewer settings."""
    if not engine:
        return {}
    return (profile.engine_settings if profile else {}) | engine["options"]


def _named_engine(run: Manifest | None) -> str | None:
    """By a server's own word, or by the command that started it."""
    server = run["load"]["server"] if run and run_kind(run) == "load" else None
    if server and (software := server["software"]):
        return _SOFTWARE_NAMES.get(software, software)
    return started_engine(_command(run))


def _guess_engine(summary: Summary) -> str | None:
    names = {kernel["name"] for row in summary["phases"] for kernel in row["top_kernels"]}
    names |= {row["name"] for row in summary["ranges"]}
    for engine, marks in _ENGINE_MARKS.items():
        if any(mark in name for mark in marks for name in names):
            return engine
    return None


def assumptions(context: RunContext) -> list[str]:
    model = context.model or context.target
    stated = [] if context.model else [f"FLOP/s and bytes/s are unknown. {context.why_no_model}"]
    if not model:
        return stated
    stated += model_assumptions(model, context.speculates)
    if peaks := context.peaks:
        flops = numbers.prefixed(peaks["flops_per_s"], "FLOP/s").text
        bandwidth = numbers.prefixed(peaks["bytes_per_s"], "B/s").text
        stated.append(f"The peaks of {peaks['gpu']} are {flops} and {bandwidth}, from {peaks['source']}.")
    return stated


def context_notices(context: RunContext) -> Iterator[Notice]:
    model = context.model or context.target
    if context.given.model is not None and model is None:
        yield Notice(code="unknown_architecture", message=f"--model {context.given.model}: {context.why_no_model}")
    if model and (why := doubt(model)):
        yield Notice(code="unchecked_architecture", message=f"{model.name}: {why}")
