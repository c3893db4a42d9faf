"""vLLM's limits, from the settings that it resolved."""

from harness.analysis.runfolder.limits import EngineLimits, EngineOptions, GraphForm, Graphs, size_of, sizes_of

# Under each `cudagraph_mode`: the graphs of a step with a prompt, and those of a step without.
GRAPH_FORMS: dict[str | None, tuple[GraphForm, GraphForm]] = {
    "NONE": ("none", "none"),
    "PIECEWISE": ("pieces", "pieces"),
    "FULL": ("whole", "whole"),
    "FULL_DECODE_ONLY": ("none", "whole"),
    "FULL_AND_PIECEWISE": ("pieces", "whole"),
}


def read_limits(options: EngineOptions) -> EngineLimits:
    mode = "NONE" if options.get("enforce_eager") else options.get("cudagraph_mode")
    of_prompts, of_decodes = GRAPH_FORMS.get(mode, (None, None))
    largest = options.get("max_cudagraph_capture_size") or None
    sizes = sizes_of(options, "cudagraph_capture_sizes")
    return EngineLimits(
        slots=options.get("max_num_active_seqs") or options.get("max_num_seqs"),
        token_budget=options.get("max_num_scheduled_tokens") or options.get("max_num_batched_tokens"),
        slots_may_be_fewer="max_num_active_seqs" not in options,
        budget_may_be_lower="max_num_scheduled_tokens" not in options,
        longest_sequence=options.get("max_model_len"),
        cache_dtype=options.get("cache_dtype"),
        prefix_caching=options.get("enable_prefix_caching"),
        overlaps=options.get("async_scheduling"),
        mixes_phases=True,
        tensor_parallel=size_of(options, "tensor_parallel_size"),
        pipeline_stages=size_of(options, "pipeline_parallel_size"),
        replicas=size_of(options, "data_parallel_size"),
        front_ends=options.get("api_server_count") or 1,
        prompt_graphs=Graphs(of_prompts, largest, sizes),
        decode_graphs=Graphs(of_decodes, largest, sizes),
    )
