"""What a loaded SGLang says about itself, for the manifest. Each rank's scheduler describes its own part."""

from typing import Any, NamedTuple

import torch

from harness.analysis.base.versions import installed
from harness.analysis.runfolder.manifest import CacheInfo, EngineInfo, ModelInfo, SpeculationInfo
from harness.engines.loaded import DraftFacts, LoadedFacts, draft_facts, dtype_name, loaded_facts, plain_config
from harness.engines.sglang.inside.settings import device_of, resolved_settings
from harness.steplog.faults import or_go_on

# The settings that change a measurement, by the names of `ServerArgs`.
_OPTIONS = """
max_running_requests_cap chunked_prefill_size prefill_max_requests mem_fraction_static max_total_tokens kv_cache_dtype
schedule_policy schedule_conservativeness enable_mixed_chunk disable_radix_cache disable_overlap_schedule tp_size
pp_size dp_size attn_dp_size enable_dp_attention tokenizer_worker_num attention_backend sampling_backend
enable_torch_compile
""".split()  # noqa: SIM905
_CAPTURED_SIZES = {"decode": "capture_bs", "prefill": "capture_num_tokens"}


class RankPlace(NamedTuple):
    rank: int
    ranks: int  # of its replica
    engine_id: str  # the same for all of those


def place_of(scheduler: Any) -> RankPlace:
    """With data-parallel attention, the ranks of one group are several replicas."""
    from sglang.srt.runtime_context import get_parallel

    at = get_parallel()
    rank = (at.pp_rank * at.attn_cp_size + at.attn_cp_rank) * at.attn_tp_size + at.attn_tp_rank
    return RankPlace(rank, at.pp_size * at.attn_cp_size * at.attn_tp_size, f"{scheduler.nccl_port}-{at.attn_dp_rank}")


def describe(scheduler: Any) -> EngineInfo:
    settings, runner = resolved_settings(scheduler), scheduler.tp_worker.model_runner
    facts = loaded_facts(runner.model, device_of(scheduler))
    versions = installed("sglang", "torch", "transformers")
    return EngineInfo(
        name="sglang",
        device="cuda" if facts["gpu_uuid"] else "cpu",
        gpu_uuids=[facts["gpu_uuid"]] if facts["gpu_uuid"] else [],
        versions=versions | ({"cuda": torch.version.cuda} if torch.version.cuda else {}),
        model=_model(runner, facts, settings),
        load_s=None,
        allocated_bytes=facts["allocated_bytes"],
        reserved_bytes=facts["reserved_bytes"],
        cache=_cache(scheduler, runner),
        options=_options(scheduler, settings) | _graphs(runner, settings),
        speculation=_speculation(scheduler, settings),
    )


def _model(runner: Any, facts: LoadedFacts | DraftFacts, settings: dict[str, Any]) -> ModelInfo:
    """A rank of several holds only shards, and quantized weights are packed."""
    config, is_whole = runner.model_config, settings["tp_size"] * settings["pp_size"] == 1
    return ModelInfo(
        name=config.model_path,
        revision=getattr(config.hf_config, "_commit_hash", None) or config.revision,
        random_weights=runner.load_config.load_format == "dummy",
        dtype=dtype_name(config.dtype),
        quantization=config.quantization,
        parameters=facts["parameters"] if is_whole and config.quantization is None else None,
        weight_bytes=facts["weight_bytes"],
        config=plain_config(config.hf_config),
        tensors=facts["tensors"] if is_whole else [],
    )


def _cache(scheduler: Any, runner: Any) -> CacheInfo:
    kinds = ["MLAAttention" if runner.use_mla_backend else "FullAttention"]
    kinds += ["SlidingWindow"] * bool(scheduler.is_hybrid_swa) + ["Mamba"] * bool(scheduler.is_hybrid_ssm)
    return CacheInfo(
        kind=f"paged ({', '.join(sorted(kinds))})",
        layers=runner.model_config.num_hidden_layers,
        dtype=dtype_name(runner.kv_cache_dtype),
        blocks=scheduler.max_total_num_tokens // scheduler.page_size,
        block_tokens=scheduler.page_size,
        capacity_tokens=scheduler.max_total_num_tokens,
    )


def _options(scheduler: Any, settings: dict[str, Any]) -> dict[str, Any]:
    return {name: settings.get(name) for name in _OPTIONS} | {
        "max_running_requests": scheduler.max_running_requests,
        "max_prefill_tokens": scheduler.max_prefill_tokens,
        "chunked_prefill_size": scheduler.chunked_prefill_size or -1,
        "context_length": scheduler.model_config.context_len,
        "page_size": scheduler.page_size,
    }


def _graphs(runner: Any, settings: dict[str, Any]) -> dict[str, Any]:
    """Those that were captured: SGLang leaves out some of the sizes that it is given, and at times all."""
    options = {}
    for phase, sizes_name in _CAPTURED_SIZES.items():
        sizes = sorted(getattr(getattr(runner, f"{phase}_cuda_graph_runner"), sizes_name, None) or ())
        asked = settings["cuda_graph_config"][phase]
        options[f"cuda_graph_backend_{phase}"] = asked["backend"] if sizes else "disabled"
        options[f"cuda_graph_max_bs_{phase}"] = asked["max_bs"]
        options[f"cuda_graph_bs_{phase}"] = sizes
    return options


def _speculation(scheduler: Any, settings: dict[str, Any]) -> SpeculationInfo | None:
    if scheduler.spec_algorithm.is_none():
        return None
    info = SpeculationInfo(
        method=settings["speculative_algorithm"].lower(),
        draft_tokens=settings["speculative_num_draft_tokens"] - 1,  # SGLang counts the token before the drafts too
        draft_name=None,
        draft=None,
        shared_tensors=[],
    )
    with or_go_on("The draft model is not recorded"):
        if drafter := scheduler.draft_worker.draft_worker:
            runner = drafter.draft_runners[0] if hasattr(drafter, "draft_runners") else drafter.model_runner
            facts = draft_facts(runner.model, scheduler.tp_worker.model_runner.model)
            info["draft"], info["shared_tensors"] = _model(runner, facts, settings), facts["shared_tensors"]
            info["draft_name"] = runner.model_config.model_path
    return info
