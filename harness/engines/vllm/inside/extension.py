"""Our methods on vLLM's workers. The engine calls them by name through `collective_rpc`, with plain data."""

from typing import Any, TypedDict

import torch

from harness import ranges
from harness.analysis.base.errors import HarnessError
from harness.engines.loaded import DraftFacts, LoadedFacts, draft_facts, loaded_facts, set_capture
from harness.engines.vllm.inside import hook
from harness.engines.vllm.inside.generation import StepRecorder
from harness.steplog.clock import clock_of
from harness.steplog.faults import or_go_on
from harness.steplog.generation import WorkerOrders, WorkerStep


class WorkerFacts(LoadedFacts):
    runner: str
    cache_kinds: list[str]
    cache_layers: int
    draft: DraftFacts | None  # None unless this worker has a model that drafts


class WorkerResult(TypedDict):
    steps: list[WorkerStep]  # they arrive as plain lists
    peak_blocks: int
    peak_allocated_bytes: int | None
    peak_reserved_bytes: int | None
    error: tuple[str, str] | None  # cause and remedy


class WorkerExtension:
    """vLLM makes this a base of its worker class, and refuses any name that the worker already has."""

    device: Any
    model_runner: Any

    def harness_attach(self) -> WorkerFacts:
        hook.attach(self)
        self._harness_clock = clock_of(self.device)
        return worker_facts(self)

    def harness_begin(self, orders: WorkerOrders) -> None:
        if self.device.type == "cuda":
            torch.cuda.reset_peak_memory_stats(self.device)
        step_hook = hook.attach(self)
        step_hook.named = ranges.have_listener()
        self._harness_recorder = step_hook.listener = StepRecorder(self._harness_clock, orders)

    def harness_finish(self) -> WorkerResult:
        step_hook, cuda = hook.attach(self), self.device.type == "cuda"
        step_hook.listener = None
        error: HarnessError | None = step_hook.error
        return WorkerResult(
            steps=self._harness_recorder.finish(),
            peak_blocks=self._harness_recorder.blocks.peak,
            peak_allocated_bytes=torch.cuda.max_memory_allocated(self.device) if cuda else None,
            peak_reserved_bytes=torch.cuda.max_memory_reserved(self.device) if cuda else None,
            error=(error.cause, error.remedy) if error else None,
        )

    def harness_capture(self, on: bool) -> None:
        set_capture(self.device, on)


def worker_facts(worker: Any) -> WorkerFacts:
    groups = worker.model_runner.kv_cache_config.kv_cache_groups
    return WorkerFacts(
        **loaded_facts(worker.model_runner.get_model(), worker.device),
        runner=type(worker.model_runner).__module__,
        cache_kinds=sorted(set(map(cache_kind, groups))),
        cache_layers=sum(len(group.layer_names) for group in groups),
        draft=_draft(worker),
    )


def _draft(worker: Any) -> DraftFacts | None:
    with or_go_on("The draft model is not recorded"):
        if worker.vllm_config.speculative_config and (model := worker.model_runner.get_draft_model()) is not None:
            return draft_facts(model, worker.model_runner.get_model())
    return None


def cache_kind(group: Any) -> str:
    """FullAttention, SlidingWindow, Mamba and so on. Newer releases name it by its manager, older ones by its spec."""
    kind = getattr(group, "manager_cls", None) or type(getattr(group, "kv_cache_spec", group))
    return kind.__name__.removesuffix("Manager").removesuffix("Spec")
