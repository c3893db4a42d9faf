"""What the scheduler's next step costs the GPU and the host, in a form that is quick for one step at a time."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from harness.analysis.predict.model import ServerModel
from harness.analysis.predict.scheduler import Scheduler
from harness.analysis.predict.settings import EngineSettings
from harness.analysis.steptime.gputime import GpuTime
from harness.analysis.steptime.hosttime import HostTime

_LONGEST_RUN = 128  # steps. Contexts grow during a run, and all of its steps get their mean time


@dataclass(slots=True)
class StepCost:
    """Of each of `steps` like steps."""

    steps: int
    gpu_s: float
    host_s: float  # to launch it
    first_launch_s: float  # the part of that before the GPU can begin
    gap_s: float  # before the host begins the next
    prefill_tokens: int
    requests: int
    context_tokens: int  # after the first
    attention_pairs: float


@dataclass(frozen=True)
class _BySize:
    """For a step of each number of tokens, the times that depend on nothing else."""

    gpu_s: list[float]
    launch_s: list[float]
    first_launch: list[float]

    @classmethod
    def of(cls, gpu: GpuTime, host: HostTime, settings: EngineSettings, most_tokens: int, *, with_prompt: bool) -> Self:
        tokens = np.arange(min(most_tokens, settings.cache_tokens) + 1)
        kinds = settings.graph_kinds(tokens, with_prompt)
        return cls(
            gpu.of_size(settings.padded_tokens(tokens, kinds), kinds).tolist(),
            np.take(host.launch_s, kinds).tolist(),
            np.take(gpu.first_launch, kinds).tolist(),
        )


def decode_growth(model: ServerModel, settings: EngineSettings) -> float:
    """The tokens by which a step lengthens a decode, in the mean."""
    if not (model.drafting and settings.drafts):
        return 1
    return 1 + model.drafting.acceptance.cut_to(settings.drafts.tokens).accepted_tokens


class StepCosts:
    def __init__(self, model: ServerModel, settings: EngineSettings) -> None:
        self._gpu, self._host = times = model.times_with(settings)
        self._draft_tokens = settings.num_speculative_tokens
        self._growth = decode_growth(model, settings)
        decode_positions = settings.max_num_seqs * (1 + self._draft_tokens)
        self._of_decodes = _BySize.of(*times, settings, decode_positions, with_prompt=False)
        self._of_prompts = _BySize.of(*times, settings, settings.most_step_tokens, with_prompt=True)

    def of(self, scheduler: Scheduler, host_factor: float) -> StepCost:
        """Of the step that is scheduled. Its time on the host is `host_factor` times the mean."""
        gpu, host, decodes = self._gpu, self._host, scheduler.decodes
        positions = decodes + scheduler.drafted_tokens
        context_tokens, prefill_tokens, pairs = scheduler.decode_context_tokens + positions, 0, 0.0
        for request in scheduler.prefilling:
            prefill_tokens += request.chunk_tokens
            context_tokens += request.computed_tokens + request.chunk_tokens
            pairs += request.chunk_tokens * (request.computed_tokens + request.chunk_tokens / 2)
        if prefill_tokens:
            steps, by_size = 1, self._of_prompts
            attention_s = gpu.attention_pair_s * pairs + gpu.mixed_context_token_s * context_tokens
        else:
            is_even = scheduler.drafted_tokens == decodes * self._draft_tokens
            steps, by_size = scheduler.like_steps(_LONGEST_RUN), self._of_decodes if is_even else self._of_prompts
            attention_s = gpu.context_token_s * decodes * self._growth * (steps - 1) / 2
        tokens, requests = positions + prefill_tokens, decodes + len(scheduler.prefilling)
        gpu_s = by_size.gpu_s[tokens] + gpu.request_s * requests + gpu.context_token_s * context_tokens + attention_s
        host_s = by_size.launch_s[tokens] + host.request_s * requests + host.prefill_token_s * prefill_tokens
        host_s *= host_factor
        first_launch_s, gap_s = by_size.first_launch[tokens] * host_s, host.gap_s + host.gap_request_s * requests
        return StepCost(steps, gpu_s, host_s, first_launch_s, gap_s, prefill_tokens, requests, context_tokens, pairs)
