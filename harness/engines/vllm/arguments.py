"""Turns a profile into the arguments of `vllm.LLM`. What the profile does not set keeps vLLM's default."""

import importlib.util
import os
import re
from pathlib import Path
from typing import Any

from harness.analysis.base.errors import UsageError
from harness.analysis.base.files import write_atomically
from harness.analysis.base.versions import installed
from harness.analysis.runfolder.profile import Profile
from harness.config.models import ModelSource, resolve_model
from harness.engines.vllm.layout import check_version

_SMALLEST_DEFAULT_MAX_NUM_SEQS = 256
_CPU_CACHE_BYTES = 2**29  # left alone, vLLM takes gpu_memory_utilization of the machine's RAM
_OURS = {
    "model": "Give the model with --model.",
    "worker_extension_cls": "It carries our hook. For your own, trace a script: harness profile --nsys -- COMMAND.",
    "disable_log_stats": "Requests are timed through vLLM's statistics.",
}


def check_settings(profile: Profile) -> None:
    """Importing vLLM takes many seconds, so this does without it."""
    if release := installed("vllm").get("vllm"):
        check_version(release)
    resolve_model(profile.model, on_gpu=False)
    for name, remedy in _OURS.items():
        if name in profile.vllm.args:
            raise UsageError(f"vllm.args.{name} cannot be set.", remedy)
    largest = _largest_batch(profile)
    if (profile.vllm.max_num_seqs or largest) < largest:
        raise UsageError(
            f"vllm.max_num_seqs is {profile.vllm.max_num_seqs}, but the largest batch has {largest} requests.",
            f"Set it to at least {largest}, or leave it out.",
        )
    shortest = min((scenario.prompt_tokens or 1) + scenario.output_tokens for scenario in profile.scenarios)
    if (profile.vllm.max_model_len or shortest) < shortest and "max_model_len" not in profile.vllm.args:
        raise UsageError(
            f"vllm.max_model_len is {profile.vllm.max_model_len}, but every scenario needs {shortest} tokens or more.",
            "Raise it, or leave it out.",
        )
    if unknown := _unknown_arguments(set(profile.vllm.args)):
        raise UsageError(
            f"The installed vLLM has no argument {', '.join(unknown)}.", "Correct vllm.args, or leave that out."
        )


def _unknown_arguments(names: set[str]) -> list[str]:
    """Those that the sources of `LLM` and of its arguments never mention. vLLM judges the others when it starts."""
    spec = importlib.util.find_spec("vllm")
    if not names or not spec or not spec.origin:
        return []
    sources = [Path(spec.origin).parent / name for name in ("entrypoints/llm.py", "engine/arg_utils.py")]
    if not all(source.is_file() for source in sources):
        return []
    return sorted(names.difference(*(re.findall(r"\w+", source.read_text(encoding="utf-8")) for source in sources)))


def llm_arguments(
    profile: Profile, source: ModelSource, *, on_gpu: bool, cache_root: Path, has_bfloat16: bool = True
) -> dict[str, Any]:
    """They configure vLLM without our hook. `cache_root` is vLLM's cache folder."""
    settings, largest = profile.vllm, _largest_batch(profile)
    # Before Ampere, vLLM's own `auto` gives float16, or float32 for the models that overflow in that.
    usual_dtype = "float32" if not on_gpu else "bfloat16" if has_bfloat16 else "auto"
    arguments: dict[str, Any] = {
        "model": source.name,
        "revision": profile.revision,
        "trust_remote_code": profile.trust_remote_code,
        "dtype": usual_dtype if profile.dtype == "auto" else profile.dtype,
        "seed": profile.seed,
        "tensor_parallel_size": settings.tensor_parallel_size,
        "distributed_executor_backend": settings.executor,
        "gpu_memory_utilization": settings.gpu_memory_utilization,
        "max_model_len": settings.max_model_len,
        "max_num_seqs": settings.max_num_seqs or (largest if largest > _SMALLEST_DEFAULT_MAX_NUM_SEQS else None),
        "enforce_eager": settings.enforce_eager or not on_gpu,
        "enable_prefix_caching": settings.prefix_caching,
        "disable_log_stats": False,
    }
    if source.shape:
        folder = _shape_folder(source.shape, cache_root)
        arguments |= {"model": str(folder), "load_format": "dummy", "skip_tokenizer_init": True}
    if not on_gpu and "VLLM_CPU_KVCACHE_SPACE" not in os.environ:
        arguments["kv_cache_memory_bytes"] = _CPU_CACHE_BYTES
    return {name: value for name, value in arguments.items() if value is not None} | settings.args


def _largest_batch(profile: Profile) -> int:
    return max(size for _, size in profile.cells())


def _shape_folder(shape: Path, cache_root: Path) -> Path:
    """The model's path is part of the key of vLLM's compile cache, so it must be the same at every start."""
    folder = cache_root / "harness" / shape.stem
    folder.mkdir(parents=True, exist_ok=True)
    write_atomically(folder / "config.json", shape.read_text(encoding="utf-8"))
    return folder
