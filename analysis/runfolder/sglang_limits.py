"""SGLang's limits, from the settings that it resolved. They have the names of its `ServerArgs`."""

from harness.analysis.runfolder.limits import EngineLimits, EngineOptions, GraphForm, Graphs, size_of, sizes_of

USUAL_BACKENDS = {"decode": "full", "prefill": "breakable"}  # of its CUDA graphs
_GRAPH_FORMS: dict[str | None, GraphForm] = {
    "disabled": "none",
    "breakable": "pieces",
    "tc_piecewise": "pieces",
    "full": "whole",
}


def read_limits(options: EngineOptions) -> EngineLimits:
    return EngineLimits(
        slots=_lowest(options, "max_running_requests", "max_running_requests_cap"),
        token_budget=_lowest(options, "chunked_prefill_size", "max_prefill_tokens"),
        longest_sequence=options.get("context_length"),
        cache_dtype=options.get("kv_cache_dtype"),
        prefix_caching=_is_left_on(options, "disable_radix_cache"),
        overlaps=_is_left_on(options, "disable_overlap_schedule"),
        mixes_phases=bool(options.get("enable_mixed_chunk")),
        tensor_parallel=size_of(options, "tp_size"),
        pipeline_stages=size_of(options, "pp_size"),
        replicas=1 if options.get("enable_dp_attention") else size_of(options, "dp_size"),
        front_ends=options.get("tokenizer_worker_num") or 1,
        prompt_graphs=_graphs(options, "prefill"),
        decode_graphs=_graphs(options, "decode"),
    )


def _lowest(options: EngineOptions, *names: str) -> int | None:
    """-1 turns a limit off."""
    return min(
        (options[name] for name in names if isinstance(options.get(name), int) and options[name] > 0), default=None
    )


def _is_left_on(options: EngineOptions, disabling: str) -> bool | None:
    return None if options.get(disabling) is None else not options[disabling]


def _graphs(options: EngineOptions, phase: str) -> Graphs:
    sizes = sizes_of(options, f"cuda_graph_bs_{phase}")
    form = _GRAPH_FORMS.get(options.get(f"cuda_graph_backend_{phase}"))
    largest = max(sizes, default=options.get(f"cuda_graph_max_bs_{phase}"))
    return Graphs(form, largest, sizes, counts_requests=phase == "decode")
