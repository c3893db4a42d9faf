"""What holds for the whole run: its engine, its model and its GPU's peaks, with the assumptions behind them."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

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

# Engines that a foreign trace gives away by a kernel's name. SGLang also ships vLLM's kernels, so it goes first.
_ENGINE_MARKS = (("create_flashinfer_kv_indices", "sglang"), ("vllm::", "vllm"), ("mul_mat_", "ollama"))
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
        viewer=viewer_of(summary["traces"]),
        shared_gpu=any(notice["code"] == "other_gpu_process" for notice in summary["warnings"]),
    )


def _guess_engine(summary: Summary) -> str | None:
    names = {kernel["name"] for row in summary["phases"] for kernel in row["top_kernels"]}
    return next((engine for mark, engine in _ENGINE_MARKS if any(mark in name for name in names)), None)


def assumptions(context: RunContext) -> list[str]:
    if context.model is None:
        return ["FLOP/s and bytes/s are unknown. " + context.no_model]
    stated = model_assumptions(context.model)
    if peaks := context.peaks:
        rates = numbers.prefixed(peaks["flops_per_s"], "FLOP/s"), numbers.prefixed(peaks["bytes_per_s"], "B/s")
        stated.append(f"The peaks of {peaks['gpu']} are {rates[0].text} and {rates[1].text}, from {peaks['source']}.")
    return stated
