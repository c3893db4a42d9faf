"""Which of vLLM's settings lifts each of its limits."""

import math

from harness.analysis.diagnosis.advice.levers import PREFIX_CACHE, Levers, Lift, room_note
from harness.analysis.diagnosis.advice.setting import EngineSetting

_MOST_MEMORY = 0.95  # of the GPU's
_MOST_WITH_WEIGHTS = 0.9  # of the GPU's, for a cache of a fixed size. Activations and graphs take some of the rest
# Either fixes the cache's size, whatever share of the memory vLLM may use. The first overrules the second.
_FIXED_CACHE_SIZES = ("num_gpu_blocks_override", "kv_cache_memory_bytes")
_OTHER_BACKENDS = {  # by the kernel's name in its log, the value of --linear-backend
    "CutlassFp8BlockScaledMMKernel": "triton",
    "DeepGemmFp8BlockScaledMMKernel": "triton",
    "FlashInferFp8DeepGEMMDynamicBlockScaledKernel": "triton",
    "CutlassInt8ScaledMMLinearKernel": "triton",
}


class VllmLevers(Levers):
    ENGINE, TITLE, SLOTS = "vllm", "vLLM", "max_num_seqs"
    DEFAULT_LARGEST_GRAPH = 512
    COMPILES = True

    def more_slots(self, slots: int, wanted: int) -> Lift:
        if slots < (most := self.context.engine_options.get("max_num_seqs") or slots):
            note = f" max_num_active_seqs holds them below the {most:,} of max_num_seqs."
            return Lift(self.setting("slots", "max_num_active_seqs", min(wanted, most)), note)
        return Lift(self.setting("slots", "max_num_seqs", wanted))

    def more_tokens(self, budget: int, *, speculates: bool) -> Lift:
        batched = self.context.engine_options.get("max_num_batched_tokens") or budget
        if budget < (most := self._most_scheduled_tokens(batched, speculates)):
            note = f" max_num_scheduled_tokens holds them below the {batched:,} of max_num_batched_tokens."
            return Lift(self.setting("token_budget", "max_num_scheduled_tokens", min(2 * budget, most)), note)
        return Lift(self.setting("token_budget", "max_num_batched_tokens", 2 * batched))

    def _most_scheduled_tokens(self, batched: int, speculates: bool) -> int:
        """vLLM 0.26 lowers the budget by a drafter's share of every slot, and refuses to start with one above that."""
        options = self.context.engine_options
        if "draft_slots" in options:
            draft_tokens: int = (options["draft_slots"] or 0) * (options.get("max_num_seqs") or 0)
            return batched - draft_tokens
        return 0 if speculates else batched

    def more_lora_slots(self) -> EngineSetting | None:
        slots = self.context.engine_options.get("max_loras")
        return self.setting("lora_slots", "max_loras", 2 * slots) if slots else None

    def more_front_ends(self) -> EngineSetting:
        """Only a server has them."""
        processes = 2 * self.context.limits.front_ends
        return EngineSetting("front_end", processes, "--api-server-count", argument="api_server_count")

    def larger_cache(self) -> EngineSetting | None:
        options = self.context.engine_options
        for name in _FIXED_CACHE_SIZES:
            if size := options.get(name):
                return self.setting("kv_cache", name, 2 * int(size))
        if self.context.device == "cuda" and (options.get("gpu_memory_utilization") or 1) < _MOST_MEMORY:
            return self.setting("kv_cache", "gpu_memory_utilization", _MOST_MEMORY)
        return None

    def cache_of(self, tokens: int) -> Lift | None:
        options, now_tokens = self.context.engine_options, self.context.limits.cache_tokens
        name = next((name for name in _FIXED_CACHE_SIZES if options.get(name)), None)
        if not (name and now_tokens):
            return self._memory_share_for(tokens, "gpu_memory_utilization", _MOST_MEMORY)
        fitting_tokens = min(tokens, self._most_cache_tokens())
        if fitting_tokens <= now_tokens:
            return None
        size = math.ceil(int(options[name]) * fitting_tokens / now_tokens)
        unit = 10 ** max(len(str(size)) - 3, 0)
        note = room_note(fitting_tokens) if fitting_tokens < tokens else ""
        return Lift(self.setting(PREFIX_CACHE, name, math.ceil(size / unit) * unit), note)

    def _most_cache_tokens(self) -> float:
        """vLLM does not check a fixed size against the memory."""
        context, model = self.context, self.context.model or self.context.target
        if not (context.device == "cuda" and context.gpu_memory_bytes and model and self._cache_token_bytes):
            return math.inf
        gpus = context.limits.tensor_parallel * context.limits.pipeline_stages
        weight_bytes = model.layout.parameters * model.layout.weight_bits / 8 / gpus
        return (_MOST_WITH_WEIGHTS * context.gpu_memory_bytes - weight_bytes) / self._cache_token_bytes

    def prefix_caching_on(self) -> EngineSetting:
        return self.setting(PREFIX_CACHE, "enable_prefix_caching", True)

    def narrow_cache(self) -> EngineSetting | None:
        if not self._has_wide_cache:
            return None
        return self.setting("kv_cache_dtype", "kv_cache_dtype", "fp8", alters_outputs=True)

    def narrow_weights(self) -> EngineSetting:
        return self.setting("quantization", "quantization", "fp8", alters_outputs=True)

    def other_backend(self, backend: str) -> EngineSetting | None:
        other = _OTHER_BACKENDS.get(backend)
        return self.setting("linear_backend", "linear_backend", other) if other else None

    def overlap(self) -> EngineSetting:
        return self.setting("async_scheduling", "async_scheduling", True)

    def graphs_on(self, *, with_prompt: bool) -> Lift | None:
        """At best a step with a prompt runs in pieces of graphs, and one without in a single graph."""
        options, form = self.context.engine_options, self.context.limits.graphs(with_prompt=with_prompt).form
        if options.get("enforce_eager"):
            return Lift(self.graphs_on_unseen())
        if form == "none" or (form == "pieces" and not with_prompt):
            setting = self.setting("graph_mode", "compilation_config.cudagraph_mode", "FULL_AND_PIECEWISE")
            return Lift(setting, f", since cudagraph_mode is {options['cudagraph_mode']}")
        return None

    def graphs_on_unseen(self) -> EngineSetting:
        return self.setting("eager", "enforce_eager", False)

    def larger_graphs(self, size: int, *, with_prompt: bool) -> EngineSetting:
        return self.setting("graph_size", "max_cudagraph_capture_size", size)

    def _largest_step(self, *, with_prompt: bool) -> int | None:
        return self.context.engine_options.get("max_num_batched_tokens")
