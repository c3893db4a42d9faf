"""The flags of `harness profile` that stand for a key of the profile."""

import shlex
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from harness.analysis.runfolder.engines import ENGINES

_DTYPES = click.Choice(["auto", "bfloat16", "float16", "float32"])
_COUNT = click.IntRange(min=1)


def batch_size_list(text: str) -> list[int]:
    try:
        return [int(part) for part in text.replace(",", " ").split()]
    except ValueError:
        raise click.BadParameter(f"{text!r} is not a list of whole numbers, such as 1,8,64") from None


# Flag, key, click's arguments, help. A key under `*.` is set in every scenario.
FLAGS: tuple[tuple[str, str, dict[str, Any], str], ...] = (
    ("--nsys", "trace.enabled", {"is_flag": True}, "Add a pass under Nsight Systems, for kernel time."),
    ("--trace-all", "trace.all", {"is_flag": True}, "Trace every step and the loading, not windows. Implies --nsys."),
    ("--module-ranges", "trace.modules", {"is_flag": True}, "Put ranges on the model's modules. Implies --nsys."),
    ("--counters", "trace.counters", {"is_flag": True}, "Sample the GPU's counters while tracing. Implies --nsys."),
    ("--single-load", "trace.single_load", {"is_flag": True}, "Load the model once, for both passes. Implies --nsys."),
    ("--engine", "engine", {"type": click.Choice(list(ENGINES))}, "What runs the model."),
    ("--model", "model", {}, "A hub name, a folder, or a shape with random weights (see --list)."),
    ("--revision", "revision", {}, "The model's branch, tag or commit on the hub."),
    ("--trust-remote-code", "trust_remote_code", {"is_flag": True}, "Let the model's own code run."),
    ("--dtype", "dtype", {"type": _DTYPES}, "The weights' type; auto is bfloat16 on a GPU."),
    ("--batch-sizes", "batch_sizes", {"type": batch_size_list, "metavar": "1,8"}, "The batch sizes to run."),
    ("--prompt-tokens", "*.prompt_tokens", {"type": _COUNT, "metavar": "N"}, "Tokens in each prompt."),
    ("--output-tokens", "*.output_tokens", {"type": _COUNT, "metavar": "N"}, "Tokens to generate for each prompt."),
    ("--prompt", "*.prompt", {}, "The text of every scenario's prompt."),
    ("--prompt-file", "*.prompt_file", {"metavar": "FILE"}, "Prompts from a text, JSON, JSONL or CSV file."),
    ("--repeats", "repeats", {"type": _COUNT, "metavar": "N"}, "Timed generations per cell."),
    ("--seed", "seed", {"type": int}, "Seeds prompts, sampling and random weights."),
    ("--shuffle", "shuffle", {"is_flag": True}, "Run the cells in random order."),
    ("--cooldown", "cooldown_s", {"type": float, "metavar": "SECONDS"}, "Rest between timed cells."),
    ("--temperature", "sampling.temperature", {"type": float}, "Sample instead of choosing greedily."),
    ("--top-p", "sampling.top_p", {"type": float}, "Sample from this much of the probability."),
    ("--stop-at-eos", "sampling.stop_at_eos", {"is_flag": True}, "End an answer at the end-of-text token."),
    (
        "--target-interval",
        "power.target_interval_pct",
        {"type": float, "metavar": "PERCENT"},
        "Repeat a cell until each phase's energy interval is within ± this.",
    ),
    ("--attention", "hf.attention", {"metavar": "NAME"}, "hf: sdpa, eager, flash_attention_2 and so on."),
    ("--compile", "hf.compile", {"is_flag": True}, "hf: run decode steps through torch.compile."),
    ("--quantize", "hf.quantize", {"type": click.Choice(["nf4", "int8"])}, "hf: load through bitsandbytes."),
    ("--compute-dtype", "hf.compute_dtype", {"type": _DTYPES}, "hf: the type that nf4 computes in."),
    ("--tensor-parallel-size", "vllm.tensor_parallel_size", {"type": _COUNT, "metavar": "N"}, "vllm, sglang: GPUs."),
    ("--gpu-memory-utilization", "vllm.gpu_memory_utilization", {"type": float}, "vllm, sglang: share of memory."),
    ("--max-model-len", "vllm.max_model_len", {"type": _COUNT, "metavar": "N"}, "vllm, sglang: longest sequence."),
    ("--max-num-seqs", "vllm.max_num_seqs", {"type": _COUNT, "metavar": "N"}, "vllm, sglang: sequences a step."),
    ("--enforce-eager", "vllm.enforce_eager", {"is_flag": True}, "vllm, sglang: no CUDA graphs or compilation."),
    (
        "--no-hold-batch",
        "vllm.hold_batch",
        {"is_flag": True, "flag_value": False},
        "vllm: start on requests as they arrive, as LLM.generate does.",
    ),
    ("--ollama-host", "ollama.host", {"metavar": "URL"}, "ollama: the server, instead of OLLAMA_HOST."),
)


def profile_options(function: Callable[..., None]) -> Callable[..., None]:
    for flag, key, arguments, text in reversed(FLAGS):
        function = click.option(flag, _parameter(key), default=None, help=text, **arguments)(function)
    return function


def keys_given(values: dict[str, Any], nsys_args: tuple[str, ...]) -> tuple[dict[str, Any], dict[str, Any]]:
    """From click's values: the profile's keys that flags set, and those for every scenario."""
    given = {key: values[_parameter(key)] for _, key, _, _ in FLAGS if values[_parameter(key)] is not None}
    if given.get("*.prompt_file"):
        given["*.prompt_file"] = str(Path(given["*.prompt_file"]).expanduser().absolute())
    if nsys_args:
        try:
            given["trace.nsys_args"] = [word for argument in nsys_args for word in shlex.split(argument)]
        except ValueError as error:
            raise click.BadParameter(str(error), param_hint="--nsys-arg") from error
    if any(key.startswith("trace.") for key in given):
        given["trace.enabled"] = True
    every_scenario = {key[2:]: given.pop(key) for key in list(given) if key.startswith("*.")}
    return given, every_scenario


def _parameter(key: str) -> str:
    return "key_" + key.replace("*", "each").replace(".", "_")
