"""Which of SGLang's settings lifts each of its limits."""

import math
from typing import Any

from harness.analysis.diagnosis.advice.levers import PREFIX_CACHE, Levers, Lift
from harness.analysis.diagnosis.advice.merge.own_form import given_settings, own_command
from harness.analysis.diagnosis.advice.merge.sglang import (
    CHUNK,
    PREFILL_TOKENS,
    SLOTS,
    SLOTS_CAP,
    given_graph_setting,
    sharing_ranks,
)
from harness.analysis.diagnosis.advice.setting import EngineSetting
from harness.analysis.runfolder.sglang_limits import USUAL_BACKENDS

# `mem_fraction_static` leaves out activations and graphs. SGLang's guide to tuning keeps 5 to 8 GB for them.
_RESERVED_BYTES = 8 * 2**30
_FRACTION_FOR_UNKNOWN_MEMORY = 0.85
_LEAST_FRACTION_GAINED = 0.02
_GRAPH_SWITCHES = {
    "decode": ("disable_cuda_graph", "disable_decode_cuda_graph"),
    "prefill": ("disable_cuda_graph", "disable_prefill_cuda_graph", "disable_piecewise_cuda_graph"),
}


class SglangLevers(Levers):
    """SGLang turns many features off by itself where the model or a back end cannot have them. So we advise turning
    one on only where the user turned it off."""

    ENGINE, TITLE, SLOTS = "sglang", "SGLang", SLOTS
    DEFAULT_LARGEST_GRAPH = 8  # requests
    GRAPHS_FOLLOW_MEMORY = True

    def more_slots(self, slots: int, wanted: int) -> Lift | None:
        options = self.context.engine_options
        ranks, most = sharing_ranks(options), options.get(SLOTS) or slots
        if slots < most:
            note = f" {SLOTS_CAP} holds them below the {most:,} of {SLOTS}."
            return Lift(self.setting("slots", SLOTS_CAP, ranks * min(wanted, most)), note)
        is_cut_down = isinstance(asked := self._given(SLOTS), int) and asked // ranks > most
        if is_cut_down or most == (self.context.limits.cache_tokens or 0) // 2:
            setting = self.larger_cache()
            return Lift(setting, " SGLang has no more, since its cache is small.") if setting else None
        return Lift(self.setting("slots", SLOTS, ranks * wanted))

    def more_tokens(self, budget: int, *, speculates: bool) -> Lift:
        options = self.context.engine_options
        if options.get(CHUNK) == budget:
            return Lift(self.setting("token_budget", CHUNK, sharing_ranks(options) * 2 * budget))
        return Lift(self.setting("token_budget", PREFILL_TOKENS, 2 * budget))

    def more_front_ends(self) -> EngineSetting | None:
        """Only a server has them, and one with a key refuses more."""
        if self._given("api_key"):
            return None
        processes = 2 * self.context.limits.front_ends
        return EngineSetting("front_end", processes, "--tokenizer-worker-num", argument="tokenizer_worker_num")

    def larger_cache(self) -> EngineSetting | None:
        options = self.context.engine_options
        if most_tokens := self._binding_token_limit():
            return self.setting("kv_cache", "max_total_tokens", 2 * most_tokens)
        fraction = self._largest_fraction()
        gained = fraction - (options.get("mem_fraction_static") or 1)
        if self.context.device == "cuda" and gained >= _LEAST_FRACTION_GAINED:
            return self.setting("kv_cache", "mem_fraction_static", fraction)
        return None

    def cache_of(self, tokens: int) -> Lift | None:
        if self._binding_token_limit():
            return Lift(self.setting(PREFIX_CACHE, "max_total_tokens", tokens))
        return self._memory_share_for(tokens, "mem_fraction_static", self._largest_fraction())

    def prefix_caching_on(self) -> EngineSetting | None:
        name = "disable_radix_cache"
        return self.setting(PREFIX_CACHE, name, False) if self._given(name) else None

    def _binding_token_limit(self) -> int | None:
        """`max_total_tokens` only ever lowers what the memory allows."""
        limits = self.context.limits
        most_tokens: int | None = self.context.engine_options.get("max_total_tokens")
        if most_tokens and (limits.cache_tokens or most_tokens) + (limits.block_tokens or 1) > most_tokens:
            return most_tokens
        return None

    def _largest_fraction(self) -> float:
        if not (memory_bytes := self.context.gpu_memory_bytes):
            return _FRACTION_FOR_UNKNOWN_MEMORY
        return math.floor(100 * (1 - _RESERVED_BYTES / memory_bytes)) / 100

    def narrow_cache(self) -> EngineSetting | None:
        if not self._has_wide_cache:
            return None
        dtype = "fp8_e4m3" if self.context.has_fp8 else "fp8_e5m2"  # Triton has no e4m3 on older GPUs
        return self.setting("kv_cache_dtype", "kv_cache_dtype", dtype, alters_outputs=True)

    def narrow_weights(self) -> EngineSetting:
        return self.setting("quantization", "quantization", "fp8", alters_outputs=True)

    def overlap(self) -> EngineSetting | None:
        name = "disable_overlap_schedule"
        is_users = self._given(name) and self.context.limits.pipeline_stages == 1
        return self.setting("async_scheduling", name, False) if is_users else None

    def mixed_steps(self) -> EngineSetting | None:
        """It takes chunks, and no speculation."""
        is_chunked = (self.context.engine_options.get(CHUNK) or 0) > 0
        if not is_chunked or self.context.speculates or self._given("enable_mixed_chunk"):
            return None
        return self.setting("mixed_steps", "enable_mixed_chunk", True)

    def graphs_on(self, *, with_prompt: bool) -> Lift | None:
        """A back end that is named overrules the switches, also those in a config file."""
        phase, form = _phase(with_prompt), self.context.limits.graphs(with_prompt=with_prompt).form
        is_at_best = form == "whole" or (form == "pieces" and with_prompt)
        return None if is_at_best else self._undoing_users(phase)

    def graphs_on_unseen(self) -> EngineSetting:
        lift = self._undoing_users("decode")
        return lift.setting if lift else self._usual_backend("decode")

    def _undoing_users(self, phase: str) -> Lift | None:
        backend = given_graph_setting(f"cuda_graph_backend_{phase}", given_settings(self.context))
        if backend and backend not in ("full", USUAL_BACKENDS[phase]):
            return Lift(self._usual_backend(phase), f", since the {phase} graphs' back end is {backend}")
        if backend or not (switches := [name for name in _GRAPH_SWITCHES[phase] if self._given(name)]):
            return None
        why = f", since {switches[0]} is set"
        if len(switches) > 1 or own_command(self.context).file_may_set(switches[0]):
            return Lift(self._usual_backend(phase), why)
        code = "eager" if switches[0] in _GRAPH_SWITCHES["decode"] else "graph_mode"
        return Lift(self.setting(code, switches[0], False), why)

    def _usual_backend(self, phase: str) -> EngineSetting:
        code = "eager" if phase == "decode" else "graph_mode"
        return self.setting(code, f"cuda_graph_backend_{phase}", USUAL_BACKENDS[phase])

    def larger_graphs(self, size: int, *, with_prompt: bool) -> EngineSetting:
        return self.setting("graph_size", f"cuda_graph_max_bs_{_phase(with_prompt)}", size)

    def counts_requests(self, *, with_prompt: bool) -> bool:
        return not with_prompt

    def largest_graph(self, *, with_prompt: bool) -> int | None:
        """Whether prompts have graphs at all depends on the release and the model."""
        graphs = self.context.limits.graphs(with_prompt=with_prompt)
        if graphs.form == "none":
            return None
        if with_prompt:
            return graphs.largest
        return super().largest_graph(with_prompt=False)

    def _given(self, name: str) -> Any:
        return given_settings(self.context).get(name)


def _phase(with_prompt: bool) -> str:
    return "prefill" if with_prompt else "decode"
