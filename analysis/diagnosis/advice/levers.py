"""Which of an engine's settings lifts each of its limits, whether a batch, a traced step or a load met it."""

import math
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from harness.analysis.diagnosis.advice.setting import EngineSetting, profile_key
from harness.analysis.diagnosis.context import RunContext
from harness.analysis.runfolder.command import flag_of
from harness.analysis.schema.diagnosis import SettingValue

# An engine captures a graph for every few tokens up to the largest, and each takes memory and time at the start.
_LARGEST_FIRST_GRAPH = 2048
PREFIX_CACHE = "prefix_cache"  # the code of advice for more hits


class Lift(NamedTuple):
    setting: EngineSetting
    note: str = ""  # a sentence that follows the reason, with a space before it


def room_note(tokens: float) -> str:
    return f" The GPU has room for only about {round(tokens, -2):,.0f}."


@dataclass(frozen=True)
class Levers:
    """Each engine overrides those that it has. None is no setting to be had, as for an engine that we do not know."""

    context: RunContext

    ENGINE: ClassVar[str] = ""  # its section in a profile
    TITLE: ClassVar[str] = "The engine"
    SLOTS: ClassVar[str] = "the engine's slots"  # the setting's name, in sentences
    DEFAULT_LARGEST_GRAPH: ClassVar[int | None] = None  # no default of the engine's is below it
    GRAPHS_FOLLOW_MEMORY: ClassVar[bool] = False  # its default is larger on a larger GPU
    COMPILES: ClassVar[bool] = False  # without graphs it also fuses no kernels

    @classmethod
    def setting(cls, code: str, argument: str, value: SettingValue, *, alters_outputs: bool = False) -> EngineSetting:
        """A key under a profile's `args` overrules its own key of that name."""
        key = profile_key(cls.ENGINE, argument)
        return EngineSetting(code, value, flag_of(argument), key, alters_outputs, argument)

    def more_slots(self, slots: int, wanted: int) -> Lift | None:
        """`slots` were all taken."""
        return None

    def more_tokens(self, budget: int, *, speculates: bool) -> Lift | None:
        """`budget` was all taken."""
        return None

    def more_lora_slots(self) -> EngineSetting | None:
        """For the adapters that one step may use."""
        return None

    def more_front_ends(self) -> EngineSetting | None:
        return None

    def larger_cache(self) -> EngineSetting | None:
        return None

    def cache_of(self, tokens: int) -> Lift | None:
        """A larger one, of this size if the GPU has room. If it has not, the note says so."""
        return None

    def prefix_caching_on(self) -> EngineSetting | None:
        return None

    def narrow_cache(self) -> EngineSetting | None:
        """Only where the cache is known to hold wide values."""
        return None

    def narrow_weights(self) -> EngineSetting | None:
        return None

    def other_backend(self, backend: str) -> EngineSetting | None:
        """Whose kernels take the same weights on the same GPUs."""
        return None

    def overlap(self) -> EngineSetting | None:
        """For an engine that schedules a step only once the one before has ended."""
        return None

    def mixed_steps(self) -> EngineSetting | None:
        """For an engine whose decodes sit out the steps that hold a prompt."""
        return None

    def graphs_on(self, *, with_prompt: bool) -> Lift | None:
        """For steps that its settings keep out of whole graphs, whatever their size. The note is a clause: why."""
        return None

    def graphs_on_unseen(self) -> EngineSetting | None:
        """For an engine whose settings are unknown, and whose trace has no graph at all."""
        return None

    def larger_graphs(self, size: int, *, with_prompt: bool) -> EngineSetting | None:
        return None

    def counts_requests(self, *, with_prompt: bool) -> bool:
        """Whether the size of these steps' graphs is in requests. Else it is in tokens."""
        return False

    def for_full_cache(self) -> list[EngineSetting]:
        """More room, then smaller entries, as far as each is to be had."""
        return [setting for setting in (self.larger_cache(), self.narrow_cache()) if setting]

    def largest_graph(self, *, with_prompt: bool) -> int | None:
        return self.context.limits.graphs(with_prompt=with_prompt).largest or self.DEFAULT_LARGEST_GRAPH

    def graph_size(self, size: int, *, with_prompt: bool) -> int:
        """The largest graph to ask for, so that steps of this size fit one. It may fall short of them."""
        fitting = 1 << (size - 1).bit_length()
        affordable = max(_LARGEST_FIRST_GRAPH, 2 * (self.largest_graph(with_prompt=with_prompt) or 0))
        return min(fitting, affordable, self._largest_step(with_prompt=with_prompt) or fitting)

    def _memory_share_for(self, tokens: int, argument: str, most: float) -> Lift | None:
        """For a cache that gets what is left of this setting's share of the GPU's memory."""
        context, limits = self.context, self.context.limits
        share, memory_bytes = context.engine_options.get(argument), context.gpu_memory_bytes
        if not (
            context.device == "cuda" and share and memory_bytes and limits.cache_tokens and self._cache_token_bytes
        ):
            return None
        token_share = self._cache_token_bytes / memory_bytes
        wanted = math.ceil(100 * (share + (tokens - limits.cache_tokens) * token_share)) / 100
        if min(wanted, most) <= share:
            return None
        note = room_note(limits.cache_tokens + (most - share) / token_share) if wanted > most else ""
        return Lift(self.setting(PREFIX_CACHE, argument, min(wanted, most)), note)

    @property
    def _cache_token_bytes(self) -> float:
        """On each GPU; 0 if the model is unknown."""
        limits, model = self.context.limits, self.context.model or self.context.target
        of_rank = model.layout.cache_bytes_on_rank(limits.tensor_parallel) if model else 0
        return of_rank / limits.pipeline_stages

    def _largest_step(self, *, with_prompt: bool) -> int | None:
        limits = self.context.limits
        return limits.slots if self.counts_requests(with_prompt=with_prompt) else limits.token_budget

    @property
    def _has_wide_cache(self) -> bool:
        context = self.context
        return context.device == "cuda" and context.limits.cache_dtype == "auto" and context.wide_cache
