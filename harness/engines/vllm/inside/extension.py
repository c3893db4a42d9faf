"""Our methods on vLLM's workers. The engine calls them by name through `collective_rpc`, with plain data."""

import socket
from typing import Any, TypedDict

import torch

from harness import ranges
from harness.analysis.base.errors import HarnessError
from harness.analysis.runfolder.tensors import TensorRow, loaded_tensors, tensor_table
from harness.engines.vllm.inside import hook
from harness.engines.vllm.inside.generation import StepRecorder, WorkerOrders, WorkerStep
from harness.steplog.clock import clock_of
from harness.steplog.faults import complain, or_go_on


class DraftFacts(TypedDict):
    """Its sizes leave out the tensors that it shares with the target."""

    parameters: int
    weight_bytes: int
    tensors: list[TensorRow]
    shared_tensors: list[str]


class WorkerFacts(TypedDict):
    host: str
    gpu_uuid: str | None
    runner: str
    parameters: int
    weight_bytes: int
    tensors: list[TensorRow]
    allocated_bytes: int | None
    reserved_bytes: int | None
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
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)
            (torch.cuda.profiler.start if on else torch.cuda.profiler.stop)()


def worker_facts(worker: Any) -> WorkerFacts:
    cuda = worker.device.type == "cuda"
    weights = list(worker.model_runner.get_model().parameters())
    groups = worker.model_runner.kv_cache_config.kv_cache_groups
    return WorkerFacts(
        host=socket.gethostname(),
        gpu_uuid=f"GPU-{torch.cuda.get_device_properties(worker.device).uuid}" if cuda else None,
        runner=type(worker.model_runner).__module__,
        parameters=sum(weight.numel() for weight in weights),
        weight_bytes=sum(weight.numel() * weight.element_size() for weight in weights),
        tensors=_tensors(worker.model_runner.get_model()),
        allocated_bytes=torch.cuda.memory_allocated(worker.device) if cuda else None,
        reserved_bytes=torch.cuda.memory_reserved(worker.device) if cuda else None,
        cache_kinds=sorted(set(map(cache_kind, groups))),
        cache_layers=sum(len(group.layer_names) for group in groups),
        draft=_draft(worker, weights),
    )


def _draft(worker: Any, target_weights: list[Any]) -> DraftFacts | None:
    with or_go_on("The draft model is not recorded"):
        if not worker.vllm_config.speculative_config or (model := worker.model_runner.get_draft_model()) is None:
            return None
        # A head that is tied to its embedding is listed too: whether it is the target's says what a draft reads.
        named = list(model.named_parameters(remove_duplicate=False))
        targets = {weight.data_ptr() for weight in target_weights}
        own = [weight for weight in model.parameters() if weight.data_ptr() not in targets]
        shared = [(name, weight) for name, weight in named if weight.data_ptr() in targets]
        return DraftFacts(
            parameters=sum(weight.numel() for weight in own),
            weight_bytes=sum(weight.numel() * weight.element_size() for weight in own),
            tensors=_table(named),
            shared_tensors=[row["name"] for row in _table(shared)],
        )
    return None


def _table(named: list[tuple[str, Any]]) -> list[TensorRow]:
    return tensor_table((name, weight.shape, str(weight.dtype).removeprefix("torch.")) for name, weight in named)


def _tensors(model: Any) -> list[TensorRow]:
    """Without them, the model is counted from its config."""
    try:
        return loaded_tensors(model)
    except Exception as error:
        complain(f"The model's tensors are not recorded: {error!r}.")
        return []


def cache_kind(group: Any) -> str:
    """FullAttention, SlidingWindow, Mamba and so on. Newer releases name it by its manager, older ones by its spec."""
    kind = getattr(group, "manager_cls", None) or type(getattr(group, "kv_cache_spec", group))
    return kind.__name__.removesuffix("Manager").removesuffix("Spec")
