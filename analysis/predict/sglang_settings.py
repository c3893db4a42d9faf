"""The settings of an SGLang server that decide its steps."""

from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from harness.analysis.predict.settings import (
    GRAPH_KIND,
    MEASURE_IT,
    CannotSimulate,
    EngineSettings,
    block_bytes_by_shape,
    given_flags,
    hardware_of,
    next_size,
)
from harness.analysis.runfolder.command import flag_of
from harness.analysis.runfolder.limits import EngineOptions, Graphs
from harness.analysis.runfolder.manifest import Manifest, limits_of
from harness.analysis.runfolder.speculation import speculation_of
from harness.analysis.steptime.shapes import NO_GRAPH, PIECEWISE_GRAPHS

NO_GRAPHS = Graphs("none")
_MOST_PADDING = 2  # times its tokens: a prompt step that would need more runs outside graphs
# The options that change how it schedules, each with the value that is simulated.
_SIMULATED_ONLY: EngineOptions = {
    "schedule_policy": "fcfs",
    "radix_eviction_policy": "lru",
    "enable_dp_attention": False,
    "enable_hierarchical_cache": False,
    "enable_priority_scheduling": False,
    "enable_prefill_delayer": False,
}


@dataclass(frozen=True, kw_only=True)
class SglangSettings(EngineSettings):
    """Of the inherited fields, it has the limits that every engine has. Its own have the names of its flags."""

    engine: ClassVar[str] = "sglang"
    title: ClassVar[str] = "SGLang"
    length_flag: ClassVar[str] = "context-length"
    admits_by_need: ClassVar[bool] = False

    max_prefill_tokens: int
    chunk_tokens: int | None  # None without chunked prefill
    prefill_max_requests: int | None = None
    enable_mixed_chunk: bool = False
    schedule_conservativeness: float = 1.0
    mem_fraction_static: float | None = None
    max_total_tokens: int | None = None
    prompt_graphs: Graphs = NO_GRAPHS
    decode_graphs: Graphs = NO_GRAPHS
    largest_decode_graph: int = 0  # if it had slots enough
    given: frozenset[str] = frozenset()  # the flags of its command. SGLang derives some of the others

    @classmethod
    def of_run(cls, run: Manifest) -> Self:
        engine, given = run["engine"], given_flags(run)
        assert engine
        options, limits = engine["options"], limits_of(engine)
        assert limits.slots
        assert limits.token_budget
        if speculation_of(run):
            raise CannotSimulate("SGLang's speculation cannot be simulated.", MEASURE_IT)
        for name, simulated in _SIMULATED_ONLY.items():
            if (value := options.get(name, given.get(name))) and value != simulated:
                raise CannotSimulate(f"SGLang's {flag_of(name)} is not simulated.", MEASURE_IT)
        return cls(
            max_num_seqs=limits.slots,
            max_num_batched_tokens=limits.token_budget,
            max_model_len=limits.longest_sequence or engine["cache"]["capacity_tokens"],
            enable_prefix_caching=limits.prefix_caching is not False,
            async_scheduling=limits.overlaps is not False,
            block_bytes=block_bytes_by_shape(engine),
            max_prefill_tokens=options.get("max_prefill_tokens") or limits.token_budget,
            chunk_tokens=max(options.get("chunked_prefill_size") or 0, 0) or None,
            prefill_max_requests=options.get("prefill_max_requests"),
            enable_mixed_chunk=bool(limits.mixes_phases),
            schedule_conservativeness=options.get("schedule_conservativeness") or 1.0,
            mem_fraction_static=options.get("mem_fraction_static"),
            max_total_tokens=options.get("max_total_tokens"),
            prompt_graphs=limits.prompt_graphs,
            decode_graphs=limits.decode_graphs,
            largest_decode_graph=options.get("cuda_graph_max_bs_decode") or limits.decode_graphs.largest or 0,
            given=frozenset(name.replace("_", "-") for name in given),
            **hardware_of(run),
        )

    @property
    def mixes_phases(self) -> bool:
        return self.enable_mixed_chunk and self.chunk_tokens is not None

    @cached_property
    def graph_sizes(self) -> tuple[int, ...]:
        return tuple(sorted({*self.prompt_graphs.sizes, *self.decode_graphs.sizes}))

    @property
    def most_step_tokens(self) -> int:
        """The last prompt of a step may pass `max_prefill_tokens`, and a mixed step has every decode."""
        return (self.chunk_tokens or self.max_prefill_tokens + self.max_model_len) + self.max_num_seqs

    @property
    def longest_request_tokens(self) -> int:
        """It is admitted only with room for its whole answer, and for pages that it may leave part full."""
        return min(self.max_model_len - 2, self.cache_tokens - 2 * self.block_tokens - 1)

    def graph_kinds(self, tokens: ArrayLike, with_prompt: ArrayLike) -> NDArray[np.intp]:
        counts = np.asarray(tokens)
        of_prompts, of_decodes = (_kinds(graphs, counts) for graphs in (self.prompt_graphs, self.decode_graphs))
        is_small = next_size(self.prompt_graphs.sizes, counts) > _MOST_PADDING * counts
        return np.where(with_prompt, np.where(is_small, NO_GRAPH, of_prompts), of_decodes)

    def padded_tokens(self, tokens: NDArray[np.integer], kinds: NDArray[np.intp]) -> NDArray[np.integer]:
        """Where both phases have graphs of one kind, a step that fits the decodes' is taken for theirs."""
        is_decode = (kinds != NO_GRAPH) & (kinds == _kinds(self.decode_graphs, tokens))
        of_prompts = np.where(kinds == NO_GRAPH, tokens, next_size(self.prompt_graphs.sizes, tokens))
        return np.where(is_decode, next_size(self.decode_graphs.sizes, tokens), of_prompts)


def _kinds(graphs: Graphs, tokens: NDArray[np.integer]) -> NDArray[np.intp]:
    return np.where(tokens <= max(graphs.sizes, default=-1), GRAPH_KIND.get(graphs.form, PIECEWISE_GRAPHS), NO_GRAPH)
