"""Turns a profile into the arguments of `sglang.Engine`. What the profile does not set keeps SGLang's default."""

import shutil
from pathlib import Path
from typing import Any

from harness.analysis.base.errors import UsageError
from harness.analysis.base.versions import installed
from harness.analysis.runfolder.profile import Profile
from harness.config.models import ModelSource, resolve_model
from harness.engines.sglang.layout import SGLANG

_CPU_CACHE_TOKENS = 2**15  # left alone, SGLang takes most of the machine's RAM
_OURS = {"model_path": "Give the model with --model.", "custom_sigquit_handler": "It tells us of SGLang's faults."}
_OUR_NAMES = ("prefix_caching", "enforce_eager")
_ONLY_ONE = ("dp_size", "attn_dp_size", "pp_size", "nnodes")


def check_settings(profile: Profile) -> None:
    """Importing SGLang takes many seconds, so this does without it."""
    if release := installed("sglang").get("sglang"):
        SGLANG.check_version(release)
    resolve_model(profile.model, on_gpu=False)
    settings = profile.engine_settings
    for name, remedy in _OURS.items():
        if name in settings:
            raise UsageError(f"sglang.args.{name} cannot be set.", remedy)
    for name in _ONLY_ONE:
        if settings.get(name, 1) != 1:
            raise UsageError(
                f"sglang.args.{name} must be 1, since a fixed batch is timed as one replica's steps on one machine.",
                "Measure such a server with `harness load -- sglang serve ...`.",
            )
    largest = max(size for _, size in profile.cells())
    if (profile.sglang.max_running_requests or largest) < largest:
        raise UsageError(
            f"sglang.max_running_requests is {profile.sglang.max_running_requests}, "
            f"but the largest batch has {largest} requests.",
            f"Set it to at least {largest}, or leave it out.",
        )


def engine_arguments(profile: Profile, source: ModelSource, scratch: Path, *, on_gpu: bool) -> dict[str, Any]:
    """A shape gets its folder under `scratch`."""
    usual_dtype = "bfloat16" if on_gpu else "float32"
    arguments: dict[str, Any] = {
        "model_path": source.name,
        "revision": profile.revision,
        "trust_remote_code": profile.trust_remote_code,
        "dtype": usual_dtype if profile.dtype == "auto" else profile.dtype,
        "random_seed": profile.seed,
        "disable_radix_cache": not profile.sglang.prefix_caching,
        "log_level": "info",  # for workload.log
    }
    if source.shape:
        (folder := scratch / source.shape.stem).mkdir()
        shutil.copy(source.shape, folder / "config.json")
        arguments |= {"model_path": str(folder), "load_format": "dummy", "skip_tokenizer_init": True}
    if not on_gpu:
        arguments |= {"device": "cpu", "max_total_tokens": _CPU_CACHE_TOKENS}
    if profile.sglang.enforce_eager:
        arguments |= {"cuda_graph_backend_decode": "disabled", "cuda_graph_backend_prefill": "disabled"}
    return arguments | {name: value for name, value in profile.engine_settings.items() if name not in _OUR_NAMES}
