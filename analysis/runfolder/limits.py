"""An engine's limits and options in words that fit every engine. `manifest.limits_of` reads them from a run."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

EngineOptions = Mapping[str, Any]  # an engine's settings, by its own names for them
GraphForm = Literal["none", "pieces", "whole"]  # between pieces, the host launches the attention


@dataclass(frozen=True)
class Graphs:
    """The CUDA graphs for one kind of step. A step is padded to the next size, and above the largest it has none."""

    form: GraphForm | None = None
    largest: int | None = None
    sizes: tuple[int, ...] = ()
    counts_requests: bool = False  # the sizes do, and not the positions that a step computes


@dataclass(frozen=True, kw_only=True)
class EngineLimits:
    """Of one replica. None is unknown."""

    slots: int | None = None  # the most requests that may run at once
    token_budget: int | None = None  # the most that one step may compute
    slots_may_be_fewer: bool = False  # the run does not record a second setting that can lower them
    budget_may_be_lower: bool = False
    longest_sequence: int | None = None
    cache_tokens: int | None = None
    block_tokens: int | None = None
    cache_dtype: str | None = None  # as it was asked for; `auto` is the model's own
    prefix_caching: bool | None = None
    overlaps: bool | None = None  # its scheduler decides on a step before it knows what came of the one before
    mixes_phases: bool | None = None  # requests go on decoding in a step that holds another's prompt
    tensor_parallel: int = 1
    pipeline_stages: int = 1
    replicas: int = 1  # of the server, each on GPUs of its own
    front_ends: int = 1  # the processes that take requests and tokenize them
    prompt_graphs: Graphs = Graphs()  # for steps that hold a prompt
    decode_graphs: Graphs = Graphs()

    def graphs(self, *, with_prompt: bool) -> Graphs:
        return self.prompt_graphs if with_prompt else self.decode_graphs

    @property
    def gpus(self) -> int:
        """Of the whole server."""
        return self.tensor_parallel * self.pipeline_stages * self.replicas

    @property
    def has_no_graphs(self) -> bool:
        return self.prompt_graphs.form == self.decode_graphs.form == "none"


def size_of(options: EngineOptions, name: str) -> int:
    """Of a kind of parallelism. In a command it may be a placeholder or a shell's variable."""
    size = str(options.get(name))
    return max(int(size), 1) if size.isdecimal() else 1


def sizes_of(options: EngineOptions, name: str) -> tuple[int, ...]:
    """Of graphs, in rising order."""
    sizes = options.get(name)
    return tuple(sorted(size for size in sizes if isinstance(size, int))) if isinstance(sizes, list) else ()


def no_limits(options: EngineOptions) -> EngineLimits:
    """For an engine with no scheduler that we know."""
    return EngineLimits()
