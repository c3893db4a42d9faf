"""What an engine's process can say of the torch model that it has loaded, whichever engine it is."""

import json
import os
import socket
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, TypedDict

import torch

from harness.analysis.runfolder.files import ENGINE_INFO
from harness.analysis.runfolder.manifest import EngineInfo
from harness.analysis.runfolder.tensors import TensorRow, loaded_tensors, tensor_table
from harness.steplog.faults import or_go_on


class LoadedFacts(TypedDict):
    host: str
    gpu_uuid: str | None
    parameters: int
    weight_bytes: int
    tensors: list[TensorRow]
    allocated_bytes: int | None
    reserved_bytes: int | None


class DraftFacts(TypedDict):
    """Its sizes leave out the tensors that it shares with the target."""

    parameters: int
    weight_bytes: int
    tensors: list[TensorRow]
    shared_tensors: list[str]


def loaded_facts(model: Any, device: Any) -> LoadedFacts:
    cuda, weights, tensors = device.type == "cuda", list(model.parameters()), []
    with or_go_on("The model's tensors are not recorded"):  # it is then counted from its config
        tensors = loaded_tensors(model)
    return LoadedFacts(
        host=socket.gethostname(),
        gpu_uuid=f"GPU-{torch.cuda.get_device_properties(device).uuid}" if cuda else None,
        parameters=sum(weight.numel() for weight in weights),
        weight_bytes=_bytes(weights),
        tensors=tensors,
        allocated_bytes=torch.cuda.memory_allocated(device) if cuda else None,
        reserved_bytes=torch.cuda.memory_reserved(device) if cuda else None,
    )


def draft_facts(draft: Any, target: Any) -> DraftFacts:
    # A head that is tied to its embedding is listed too: whether it is the target's says what a draft reads.
    named = list(draft.named_parameters(remove_duplicate=False))
    targets = {weight.data_ptr() for weight in target.parameters()}
    own = [weight for weight in draft.parameters() if weight.data_ptr() not in targets]
    shared = [(name, weight) for name, weight in named if weight.data_ptr() in targets]
    return DraftFacts(
        parameters=sum(weight.numel() for weight in own),
        weight_bytes=_bytes(own),
        tensors=_table(named),
        shared_tensors=[row["name"] for row in _table(shared)],
    )


def set_capture(device: Any, on: bool) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
        (torch.cuda.profiler.start if on else torch.cuda.profiler.stop)()


def plain_config(hf_config: Any) -> dict[str, Any]:
    shape = json.loads(json.dumps(hf_config.to_dict(), default=str))
    return {key: value for key, value in shape.items() if not key.startswith("_")}


def dtype_name(dtype: object) -> str:
    return str(dtype).removeprefix("torch.")


def tell_launcher(folder: Path, engine: EngineInfo, **place: object) -> None:
    """Each worker adds a line, in one write. `harness.capture.hook_reports` reads its `place`, and joins them."""
    add_engine_line(folder, {**place, "pid": os.getpid(), "engine": engine})


def add_engine_line(folder: Path, facts: Mapping[str, object]) -> None:
    line = json.dumps(facts, default=str)
    with (folder / ENGINE_INFO).open("ab", buffering=0) as file:
        file.write(f"{line}\n".encode())


def _bytes(weights: Sequence[Any]) -> int:
    return sum(weight.numel() * weight.element_size() for weight in weights)


def _table(named: list[tuple[str, Any]]) -> list[TensorRow]:
    return tensor_table((name, weight.shape, dtype_name(weight.dtype)) for name, weight in named)
