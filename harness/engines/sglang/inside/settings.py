"""A scheduler's settings, its device and its stream."""

import contextlib
import dataclasses
from typing import Any

import torch


def resolved_settings(scheduler: Any) -> dict[str, Any]:
    """By the names of `ServerArgs`. From 1.0 that object keeps only what the user gave."""
    arguments = scheduler.server_args
    if hasattr(arguments, "resolved_dict"):
        return dict(arguments.resolved_dict())
    return {**vars(arguments), "cuda_graph_config": dataclasses.asdict(arguments.cuda_graph_config)}


def device_of(scheduler: Any) -> Any:
    """Without an index, it is the process's current one."""
    return torch.device(scheduler.device)


def steps_stream(scheduler: Any) -> contextlib.AbstractContextManager[Any]:
    """Makes it the current one, in the event loop. With overlap steps move to `forward_stream`; without, they stay."""
    if scheduler.device != "cuda" or resolved_settings(scheduler)["disable_overlap_schedule"]:
        return contextlib.nullcontext()
    on_forward_stream: contextlib.AbstractContextManager[Any] = torch.cuda.stream(scheduler.forward_stream)
    return on_forward_stream
