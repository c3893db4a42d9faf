"""What holds for the whole run: its engine, its model and its GPU's peaks, with the assumptions behind them."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from harness.analysis.base import numbers
from harness.analysis.roofline.assumptions import model_assumptions
from harness.analysis.roofline.layout import UnknownArchitecture
from harness.analysis.roofline.model import ModelSpec, read_model
from harness.analysis.roofline.peaks import find_peaks
from harness.analysis.runfolder.manifest import profile_of
from harness.analysis.schema.diagnosis import Peaks
from harness.analysis.schema.options import DiagnosisOptions
from harness.analysis.schema.summary import Summary
from harness.analysis.schema.trace import viewer_of

if TYPE_CHECKING:
    from harness.analysis.runfolder.profile import Profile

# Engines that a foreign trace gives away by a kernel's or a range's name. SGLang also ships vLLM's kernels.
_ENGINE_MARKS = (
    *((mark, "sglang") for mark in ("create_flashinfer_kv_indices", "step[DECODE", "step[EXTEND")),
    *((mark, "vllm") for mark in ("vllm::", "execute_context_", "execute_new_")),
    ("mul_mat_", "ollama"),
)
NO_MODEL = "The model is unknown, so memory cannot be told from compute."


@dataclass(frozen=True)
class RunContext:
    engine: str | None
    profile: "Profile | None"  # None for a trace of someone else's program
    device: str | None
    gpu_names: list[str]
    model: ModelSpec | None
    no_model: str  # why the model is None, as a sentence
    peaks: Peaks | None
    shared_gpu: bool  # another process used the GPU during the run
    traced_work_ns: int = 0  # all kernels and copies
    viewer: str = "Nsight"  # the program that shows the trace
    options: Mapping[str, Any] = field(default_factory=dict)  # the engine's settings, if it reported them
    served: bool = False  # the steps are those of a server under load
    # By load, from all of its timed steps: three in four of those outside CUDA graphs held at most this many tokens.
    outside_graphs_tokens: Mapping[str | None, int | None] = field(default_factory=dict)
    pipelined: bool = False  # its GPUs take each step one after the other
    has_graphs: bool = False  # some kernel of the trace was replayed from a CUDA graph
    has_fp8: bool = False  # the GPU multiplies in FP8
    quantized: bool = False  # by the engine's own word

    @property
    def slots(self) -> int | None:
        """The most requests that a step may hold."""
        return self.options.get("max_num_seqs")

    @property
    def narrow_weights(self) -> bool:
        return self.quantized or bool(self.model and self.model.layout.weight_bits < 16)

    @property
    def wide_cache(self) -> bool:
        return not self.model or all(cache.cache_bits >= 16 for cache in self.model.layout.caches)


def read_context(summary: Summary, options: DiagnosisOptions) -> RunContext:
    run = summary["run"]
    engine = run["engine"] if run else None
    profile = profile_of(run)
    traced = [gpu["name"] for trace in summary["traces"] for gpu in trace["gpus"] if gpu["used"] and gpu["name"]]
    local = run and not (engine and engine["device"] in ("cpu", "remote"))
    gpu_names = traced or [gpu["name"] for gpu in (run["gpus"] if run and local else []) if gpu["name"]]
    try:
        cache_dtype = profile.vllm.args.get("kv_cache_dtype") if profile else None
        cache_dtype = cache_dtype or (engine["options"].get("cache_dtype") if engine else None)
        model = read_model(engine["model"] if engine else None, cache_dtype, options)
        no_model = "" if model else NO_MODEL
    except UnknownArchitecture as error:
        model, no_model = None, f"The model's work cannot be counted: {error}."
    return RunContext(
        engine=engine["name"] if engine else _guess_engine(summary),
        profile=profile,
        device=engine["device"] if engine else None,
        gpu_names=gpu_names,
        model=model,
        no_model=no_model,
        peaks=find_peaks(gpu_names, model.layout.arithmetic if model else "half", options),
        traced_work_ns=total["kernel_ns"] + total["copy_ns"] if (total := summary["total"]) else 0,
        options=_options(engine["options"], profile) if engine else {},
        served=bool(summary["loads"]),
        outside_graphs_tokens={
            load["name"]: steps["outside_graphs_tokens"] for load in summary["loads"] if (steps := load["steps"])
        },
        has_graphs=any(row["waits"]["graph_kernel_ns"] for row in summary["phases"]),
        has_fp8=bool((fp8 := find_peaks(gpu_names, "fp8", DiagnosisOptions())) and "fp8" in fp8["source"]),
        quantized=bool(engine and engine["model"] and engine["model"]["quantization"]),
        pipelined=any(notice["code"] == "pipeline_stages" for notice in summary["warnings"]),
        viewer=viewer_of(summary["traces"]),
        shared_gpu=any(notice["code"] == "other_gpu_process" for notice in summary["warnings"]),
    )


def _options(reported: Mapping[str, Any], profile: "Profile | None") -> Mapping[str, Any]:
    return {"enforce_eager": True, **reported} if profile and profile.vllm.enforce_eager else reported


def _guess_engine(summary: Summary) -> str | None:
    names = {kernel["name"] for row in summary["phases"] for kernel in row["top_kernels"]}
    names |= {row["name"] for row in summary["ranges"]}
    return next((engine for mark, engine in _ENGINE_MARKS if any(mark in name for name in names)), None)


def assumptions(context: RunContext) -> list[str]:
    if context.model is None:
        return ["FLOP/s and bytes/s are unknown. " + context.no_model]
    stated = model_assumptions(context.model)
    if peaks := context.peaks:
        rates = numbers.prefixed(peaks["flops_per_s"], "FLOP/s"), numbers.prefixed(peaks["bytes_per_s"], "B/s")
        stated.append(f"The peaks of {peaks['gpu']} are {rates[0].text} and {rates[1].text}, from {peaks['source']}.")
    return stated
