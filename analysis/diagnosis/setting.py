"""What holds for the whole run: its engine, its model and its GPU's peaks, with the assumptions behind them."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from harness.analysis.base import numbers
from harness.analysis.roofline.architecture import Architecture, UnknownArchitecture, read_architecture, text_config
from harness.analysis.roofline.configfile import read_config
from harness.analysis.roofline.peaks import find_peaks
from harness.analysis.roofline.precision import Precision, read_precision
from harness.analysis.runfolder.manifest import EngineInfo
from harness.analysis.schema.diagnosis import Peaks
from harness.analysis.schema.options import DiagnosisOptions
from harness.analysis.schema.summary import Summary

# Engines that a foreign trace gives away by a kernel's name. SGLang also ships vLLM's kernels, so it goes first.
_ENGINE_MARKS = (("create_flashinfer_kv_indices", "sglang"), ("vllm::", "vllm"), ("mul_mat_", "ollama"))
_SIZE_TOLERANCE = 0.1
NO_MODEL = "The model is unknown, so memory cannot be told from compute."


@dataclass(frozen=True)
class Model:
    name: str
    architecture: Architecture
    precision: Precision


@dataclass(frozen=True)
class Setting:
    engine: str | None
    profile: Mapping[str, Any]  # the run's settings; empty for a trace of someone else's program
    device: str | None
    gpu_names: list[str]
    model: Model | None
    no_model: str  # why the model is None, as a sentence
    peaks: Peaks | None
    shared_gpu: bool  # another process used the GPU during the run

    def option(self, section: str, key: str) -> Any:
        return self.profile.get(section, {}).get(key)

    def uses_cache(self, scenario: str | None) -> bool:
        return all(s.get("use_cache", True) for s in self.profile.get("scenarios", []) if s["name"] == scenario)


def read_setting(summary: Summary, options: DiagnosisOptions) -> Setting:
    run = summary["run"]
    engine = run["engine"] if run else None
    profile = (run["settings"] if run else None) or {}
    traced = [gpu["name"] for trace in summary["traces"] for gpu in trace["gpus"] if gpu["used"] and gpu["name"]]
    local = run and not (engine and engine["device"] in ("cpu", "remote"))
    gpu_names = traced or [gpu["name"] for gpu in (run["gpus"] if run and local else []) if gpu["name"]]
    try:
        model = _model(engine, profile, options)
        no_model = "" if model else NO_MODEL
    except UnknownArchitecture as error:
        model, no_model = None, f"The model's work cannot be counted: {error}."
    return Setting(
        engine=engine["name"] if engine else _guess_engine(summary),
        profile=profile,
        device=engine["device"] if engine else None,
        gpu_names=gpu_names,
        model=model,
        no_model=no_model,
        peaks=find_peaks(gpu_names, model.precision.arithmetic if model else "half", options),
        shared_gpu=any(notice["code"] == "other_gpu_process" for notice in summary["warnings"]),
    )


def _guess_engine(summary: Summary) -> str | None:
    names = {kernel["name"] for row in summary["phases"] for kernel in row["top_kernels"]}
    return next((engine for mark, engine in _ENGINE_MARKS if any(mark in name for name in names)), None)


def _model(engine: EngineInfo | None, profile: Mapping[str, Any], options: DiagnosisOptions) -> Model | None:
    loaded = engine["model"] if engine else None
    if options.model is not None:
        name, config = options.model, read_config(options.model)
    elif loaded and loaded["config"]:
        name, config = loaded["name"], loaded["config"]
    else:
        return None
    architecture = read_architecture(config)
    precision = read_precision(
        text_config(config),
        dtype=loaded["dtype"] if loaded else None,
        quantization=loaded["quantization"] if loaded else None,
        cache_dtype=profile.get("vllm", {}).get("args", {}).get("kv_cache_dtype"),
        weight_bits=options.weight_bits,
    )
    # Packed weights and vision towers make the loaded count differ for good reason.
    plain = text_config(config) is config and precision.expert_bits >= 16 and options.model is None
    if (
        plain
        and loaded
        and (real := loaded["parameters"])
        and abs(architecture.parameters / real - 1) > _SIZE_TOLERANCE
    ):
        raise UnknownArchitecture(f"the formulas give {architecture.parameters:,} parameters, and it has {real:,}")
    return Model(name, architecture, precision)


def assumptions(setting: Setting) -> list[str]:
    if setting.model is None:
        return ["FLOP/s and bytes/s are unknown. " + setting.no_model]
    shape, precision = setting.model.architecture, setting.model.precision
    cache_bytes = shape.layers * shape.cache_values * precision.cache_bits / 8
    stated = [
        f"{setting.model.name} is taken as a decoder-only transformer of {shape.layers} layers and "
        f"{shape.parameters / 1e6:,.1f} million parameters, with {precision.expert_bits:g}-bit weights, a "
        f"{precision.head_bits:g}-bit LM head and {numbers.size(cache_bytes).text} of KV cache per token.",
        "FLOPs are 2 per weight and token, plus causal attention, with the LM head on each request's last token only.",
        "Bytes are the least that a step must move: the weights and the KV cache once, and the inputs and outputs of "
        "the matrix products. Unfused kernels and copies move more.",
    ]
    if experts := shape.experts:
        stated.append(f"Each token goes to {experts.per_token} of {experts.count} experts, chosen evenly at random.")
    if shape.windowed_layers:
        stated.append(f"{shape.windowed_layers} layers attend to the last {shape.window_tokens:,} tokens only.")
    if peaks := setting.peaks:
        rates = numbers.prefixed(peaks["flops_per_s"], "FLOP/s"), numbers.prefixed(peaks["bytes_per_s"], "B/s")
        stated.append(f"The peaks of {peaks['gpu']} are {rates[0].text} and {rates[1].text}, from {peaks['source']}.")
    return stated
