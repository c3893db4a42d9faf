"""The settings of a server that decide its steps. They are vLLM's, and another engine overrides what differs."""

import re
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from harness.analysis.base.errors import HarnessError
from harness.analysis.predict.drafts import DraftSettings
from harness.analysis.roofline.layout import UnknownArchitecture
from harness.analysis.roofline.model import read_model
from harness.analysis.runfolder.command import Settings
from harness.analysis.runfolder.engines import read_command
from harness.analysis.runfolder.limits import GraphForm
from harness.analysis.runfolder.manifest import EngineInfo, Manifest, limits_of
from harness.analysis.runfolder.speculation import speculation_of
from harness.analysis.runfolder.vllm_command import count_of
from harness.analysis.runfolder.vllm_limits import GRAPH_FORMS
from harness.analysis.schema.options import DiagnosisOptions
from harness.analysis.steptime.shapes import FULL_GRAPH, NO_GRAPH, PIECEWISE_GRAPHS

MEASURE_IT = "Measure it with `harness load`."
RECORD_STEPS = "Record a run with steps: `harness load --calibrate -- vllm serve MODEL --port {port}`."
GRAPH_KIND: dict[GraphForm | None, int] = {"whole": FULL_GRAPH, "pieces": PIECEWISE_GRAPHS, "none": NO_GRAPH}
_LARGEST_DEFAULT_GRAPH = 512
_USUAL_GRAPH_MODE = "FULL_AND_PIECEWISE"
_USUAL_FORMS = GRAPH_FORMS[_USUAL_GRAPH_MODE]
_PLAIN_CACHES = ("paged (FullAttention)", "paged (MLAAttention)")
_LAST_RELEASE_THAT_CUTS_LONE_PROMPTS = (0, 26)


class CannotSimulate(HarnessError):
    """The run, or a setting, is of a kind that the simulation does not cover. It can still be measured."""


@dataclass(frozen=True, kw_only=True)
class EngineSettings:
    """Fields that are a flag of vLLM's have its name. `changes.with_changes` gives other settings."""

    engine: ClassVar[str] = "vllm"  # its row in `engines.SIMULATED`
    title: ClassVar[str] = "vLLM"
    length_flag: ClassVar[str] = "max-model-len"
    admits_by_need: ClassVar[bool] = True  # so that a limit which no step came near changes nothing

    max_num_seqs: int
    max_num_batched_tokens: int
    max_model_len: int
    cache_blocks: int
    slots_given: bool = True  # else vLLM chose them, and keeps them within the budget
    block_tokens: int = 16
    long_prefill_token_threshold: int = 0  # 0 is none
    cuts_lone_prompts: bool = True  # the threshold also holds for a request that has the engine to itself
    enable_chunked_prefill: bool = True
    enable_prefix_caching: bool = True
    async_scheduling: bool = True
    enforce_eager: bool = False
    max_cudagraph_capture_size: int | None = None  # None where vLLM derives it
    cudagraph_capture_sizes: tuple[int, ...] | None = None  # None unless the server was given its own
    cudagraph_mode: str = _USUAL_GRAPH_MODE
    gpu_memory_utilization: float | None = None
    kv_cache_memory_bytes: int | None = None  # where it is set, the utilization does not size the cache
    block_bytes: int | None = None  # on each GPU
    gpu_memory_bytes: int | None = None
    weight_bytes: int = 0  # on each GPU
    plain_cache: bool = True  # every layer keeps every token, so that blocks follow from lengths
    on_gpu: bool = True
    gpus: int = 1  # of one replica
    drafts: DraftSettings | None = None  # None unless it speculates

    @classmethod
    def of_run(cls, run: Manifest) -> Self:
        """Of a run that `engines.settings_of` has checked. Raises CannotSimulate."""
        engine = run["engine"]
        assert engine
        options, cache = engine["options"], engine["cache"]
        given = given_flags(run)
        slots, budget = options["max_num_seqs"], options["max_num_batched_tokens"]
        eager = bool(options.get("enforce_eager"))
        largest = options.get("max_cudagraph_capture_size") or None
        sizes = tuple(options.get("cudagraph_capture_sizes") or ())
        drafts = _drafts_of(run, given, sizes)
        is_derived = (largest,) == _graph_sizes(_default_largest_graph(slots, drafts), budget, drafts)[-1:]
        is_usual_list = not sizes or sizes in _usual_lists(sizes[-1], budget, drafts)
        # The manifest has the size that vLLM settled on, which the budget may have cut down.
        largest = count_of(given.get("max_cudagraph_capture_size")) or (None if is_derived else largest)
        threshold = options.get("long_prefill_token_threshold") or count_of(given.get("long_prefill_token_threshold"))
        return cls(
            max_num_seqs=slots,
            slots_given="max_num_seqs" in given,
            max_num_batched_tokens=budget,
            max_model_len=options.get("max_model_len") or cache["capacity_tokens"],
            long_prefill_token_threshold=threshold or 0,
            cuts_lone_prompts=cuts_lone_prompts(engine["versions"].get("vllm", "")),
            enable_chunked_prefill=options.get("enable_chunked_prefill") is not False,
            enable_prefix_caching=options.get("enable_prefix_caching") is not False,
            async_scheduling=options.get("async_scheduling") is not False,
            enforce_eager=eager,
            max_cudagraph_capture_size=largest,
            cudagraph_capture_sizes=None if is_usual_list else sizes,
            cudagraph_mode=_USUAL_GRAPH_MODE if eager else options.get("cudagraph_mode") or _USUAL_GRAPH_MODE,
            gpu_memory_utilization=options.get("gpu_memory_utilization"),
            kv_cache_memory_bytes=options.get("kv_cache_memory_bytes"),
            block_bytes=_block_bytes(engine, drafts),
            drafts=drafts,
            **hardware_of(run),
        )

    @cached_property
    def graph_sizes(self) -> tuple[int, ...]:
        """The tokens of each CUDA graph, in rising order."""
        if self.enforce_eager or self.cudagraph_mode == "NONE" or not self.on_gpu:
            return ()
        if self.cudagraph_capture_sizes:
            return tuple(size for size in self.cudagraph_capture_sizes if size <= self.max_num_batched_tokens)
        largest = self.max_cudagraph_capture_size or _default_largest_graph(self.max_num_seqs, self.drafts)
        return _graph_sizes(largest, self.max_num_batched_tokens, self.drafts)

    @cached_property
    def _decode_graph_sizes(self) -> tuple[int, ...]:
        return _in_whole_decodes(self.graph_sizes, self.num_speculative_tokens)

    @property
    def num_speculative_tokens(self) -> int:
        return self.drafts.tokens if self.drafts else 0

    @property
    def token_budget(self) -> int:
        """What the drafter leaves of it."""
        return self.max_num_batched_tokens - (self.drafts.budget_tokens * self.max_num_seqs if self.drafts else 0)

    @property
    def most_step_tokens(self) -> int:
        return self.max_num_batched_tokens

    @property
    def cache_tokens(self) -> int:
        return self.cache_blocks * self.block_tokens

    @property
    def longest_request_tokens(self) -> int:
        """Less the cache's reserved block, and with room for a last token that is never computed."""
        room_tokens = self.cache_tokens - self.block_tokens + 1
        if drafts := self.drafts:  # those of two steps may be under way
            room_tokens -= 2 * (1 + drafts.tokens) + drafts.lookahead_tokens
        return min(self.max_model_len, room_tokens)

    @property
    def overlaps(self) -> bool:
        """Whether the host prepares a step while the one before it runs."""
        return self.async_scheduling and self.on_gpu

    def graph_kinds(self, tokens: ArrayLike, with_prompt: ArrayLike) -> NDArray[np.intp]:
        """Of steps with this many tokens, as places in GRAPH_KINDS. `with_prompt` also stands for uneven drafts."""
        of_prompts, of_decodes = (GRAPH_KIND[form] for form in GRAPH_FORMS.get(self.cudagraph_mode, _USUAL_FORMS))
        fits = np.asarray(tokens) <= max(self.graph_sizes, default=-1)
        is_uneven = np.asarray(with_prompt) | (np.asarray(tokens) > max(self._decode_graph_sizes, default=-1))
        return np.where(fits, np.where(is_uneven, of_prompts, of_decodes), NO_GRAPH)

    def kinds_of(self, prefill_tokens: ArrayLike, decode_positions: ArrayLike, requests: ArrayLike) -> NDArray[np.intp]:
        """A step runs in a graph for decodes only if every request has a whole draft."""
        is_uneven = np.asarray(prefill_tokens) > 0
        if self.drafts:
            is_uneven = is_uneven | (decode_positions != np.multiply(requests, 1 + self.drafts.tokens))
        return self.graph_kinds(np.add(prefill_tokens, decode_positions), is_uneven)

    def padded_tokens(self, tokens: NDArray[np.integer], kinds: NDArray[np.intp]) -> NDArray[np.integer]:
        """A step in a graph computes as many tokens as the graph has."""
        padded = np.where(kinds == NO_GRAPH, tokens, next_size(self.graph_sizes, tokens))
        if not self.drafts or self.cudagraph_mode == "FULL":
            return padded
        return np.where(kinds == FULL_GRAPH, next_size(self._decode_graph_sizes, tokens), padded)


def given_flags(run: Manifest) -> Settings:
    words = run["load"]["settings"]["command"] or ()
    return read_command(words, run["load"]["config_words"], run["engine"] and run["engine"]["name"]).settings


def hardware_of(run: Manifest) -> dict[str, Any]:
    """The fields of EngineSettings that are read alike for every engine."""
    engine = run["engine"]
    assert engine
    cache, gpus = engine["cache"], limits_of(engine).tensor_parallel
    return {
        "cache_blocks": cache["capacity_tokens"] // cache["block_tokens"],
        "block_tokens": cache["block_tokens"],
        "gpu_memory_bytes": run["gpus"][0]["memory_total_bytes"] if run["gpus"] else None,
        "weight_bytes": (engine["model"]["weight_bytes"] or 0) // gpus,
        "plain_cache": cache.get("kind", _PLAIN_CACHES[0]) in _PLAIN_CACHES,
        "on_gpu": engine["device"] != "cpu",
        "gpus": gpus,
    }


def cuts_lone_prompts(vllm_version: str) -> bool:
    return tuple(map(int, re.findall(r"\d+", vllm_version)[:2])) <= _LAST_RELEASE_THAT_CUTS_LONE_PROMPTS


def _drafts_of(run: Manifest, given: Settings, graph_sizes: tuple[int, ...]) -> DraftSettings | None:
    if not (info := speculation_of(run)):
        return None
    if not (tokens := info["draft_tokens"]):
        raise CannotSimulate("The run does not record how many tokens its server drafts.", RECORD_STEPS)
    if given.get("speculative_config.num_speculative_tokens_per_batch_size"):
        raise CannotSimulate("Drafts whose length follows the batch's size cannot be simulated.", MEASURE_IT)
    assert run["engine"]
    drafts = DraftSettings.of(info, tokens, run["engine"], given)
    is_rounded = bool(graph_sizes) and graph_sizes == _in_whole_decodes(graph_sizes, tokens)
    return replace(drafts, rounds_all_graphs=is_rounded)


def next_size(sizes: tuple[int, ...], tokens: NDArray[np.integer]) -> NDArray[np.integer]:
    return np.array([*sizes, 0])[np.searchsorted(sizes, tokens)]


def _in_whole_decodes(sizes: tuple[int, ...], draft_tokens: int) -> tuple[int, ...]:
    rounded = {size + -size % (1 + draft_tokens) for size in sizes}
    return tuple(sorted(size for size in rounded if size <= sizes[-1]))


def _usual_lists(last: int, budget: int, drafts: DraftSettings | None) -> list[tuple[int, ...]]:
    """Rounding to whole decodes may have cut the largest size down."""
    largest = range(last, last + 1 + (16 if drafts else 0))
    return [_graph_sizes(size, budget, drafts) for size in largest]


def _default_largest_graph(slots: int, drafts: DraftSettings | None) -> int:
    return min(2 * slots * (1 + (drafts.tokens if drafts else 0)), _LARGEST_DEFAULT_GRAPH)


def _graph_sizes(largest: int, budget: int, drafts: DraftSettings | None) -> tuple[int, ...]:
    largest = min(largest, budget)
    sizes = {1, 2, 4, *range(8, 256, 8), *range(256, largest + 1, 16), budget}
    usual = tuple(sorted(size for size in sizes if size <= largest))
    return _in_whole_decodes(usual, drafts.tokens) if drafts and drafts.rounds_all_graphs else usual


def _block_bytes(engine: EngineInfo, drafts: DraftSettings | None) -> int | None:
    """From the bytes that the server was given, or else from the model's shape."""
    options, cache = engine["options"], engine["cache"]
    block_tokens = cache["block_tokens"]
    if (given_bytes := options.get("kv_cache_memory_bytes")) and not options.get("num_gpu_blocks_override"):
        entries = block_tokens * (cache.get("layers") or 1)  # each takes whole bytes, and the rest was left unused
        return int(given_bytes // (cache["capacity_tokens"] // block_tokens * entries) * entries) or None
    return block_bytes_by_shape(engine, drafts.cache_share if drafts else 0)


def block_bytes_by_shape(engine: EngineInfo, draft_share: float = 0) -> int | None:
    """On each GPU, where a draft model has that share of a block."""
    try:
        model = read_model(engine["model"], engine["cache"].get("dtype"), DiagnosisOptions())
    except UnknownArchitecture:
        return None
    if not model:
        return None
    token_bytes = model.layout.cache_bytes_on_rank(limits_of(engine).tensor_parallel)
    return round(token_bytes * engine["cache"]["block_tokens"] / (1 - draft_share)) or None
