"""Our methods on vLLM's workers. The engine calls them by name through `collective_rpc`, with plain data."""

import socket
from typing import Any, TypedDict

import torch

from harness import ranges
from harness.analysis.base.errors import HarnessError
from harness.analysis.runfolder.tensors import TensorRow, loaded_tensors
from harness.engines.vllm.inside import hook
from harness.engines.vllm.inside.generation import StepRecorder, WorkerOrders, WorkerStep
from harness.steplog.clock import clock_of
from harness.steplog.faults import complain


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
        cache_kinds=sorted(set(map(_cache_kind, groups))),
        cache_layers=sum(len(group.layer_names) for group in groups),
    )


def _tensors(model: Any) -> list[TensorRow]:
    """Without them, the model is counted from its config."""
    try:
        return loaded_tensors(model)
    except Exception as error:
        complain(f"The model's tensors are not recorded: {error!r}.")
        return []


def _cache_kind(group: Any) -> str:
    """FullAttention, SlidingWindow, Mamba and so on. Newer releases name it by its manager, older ones by its spec."""
    kind = getattr(group, "manager_cls", None) or type(getattr(group, "kv_cache_spec", group))
    return kind.__name__.removesuffix("Manager").removesuffix("Spec")
