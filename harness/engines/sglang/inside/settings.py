"""A scheduler's settings, its device and its stream."""

import dataclasses
from typing import Any

import torch

from harness.steplog.clock import DeviceClock, clock_of


def resolved_settings(scheduler: Any) -> dict[str, Any]:
    """By the names of `ServerArgs`. From 1.0 that object keeps only what the user gave."""
    arguments = scheduler.server_args
    if hasattr(arguments, "resolved_dict"):
        return dict(arguments.resolved_dict())
    return vars(arguments) | {"cuda_graph_config": dataclasses.asdict(arguments.cuda_graph_config)}


def device_of(scheduler: Any) -> Any:
    """Without an index, it is the process's current one."""
    return torch.device(scheduler.device)


def steps_clock(scheduler: Any, *, overlaps: bool) -> DeviceClock:
    """Call it as a step begins. With overlap the step moves to `forward_stream`; without, it stays on the current."""
    device = device_of(scheduler)
    if device.type != "cuda" or not overlaps:
        return clock_of(device)
    with torch.cuda.stream(scheduler.forward_stream):
        return clock_of(device)
