"""Writes down how many experts each step touched, for as long as nsys records.

Between two steps, and so in neither's range, one kernel joins the layers' choices and one copy takes them to the host.
Nothing waits for the two. A thread counts what has arrived.
"""

import threading
import time
from collections import deque
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from harness.analysis.base.files import append_whole
from harness.analysis.runfolder.files import NSYS_OUTPUT, ROUTING
from harness.analysis.runfolder.routing import RoutingRow
from harness.analysis.runfolder.steplog import WRITE_EVERY_S
from harness.steplog.choices import ExpertChoices
from harness.steplog.faults import complain

_RING_BYTES = 64 * 2**20  # half of it holds 16,384 tokens' choices of 8 experts in 64 layers
_ALIGNMENT = 8


class _Copy(NamedTuple):
    began_ns: int
    tokens: int
    rows: list[int]  # of each layer
    ids: torch.Tensor  # in the ring
    size_bytes: int
    arrival: Any  # a CUDA event; None on a CPU


class RoutingLog:
    """A fault of its own ends the log, and nothing else."""

    def __init__(self, folder: Path, choices: ExpertChoices, experts: int, device: torch.device) -> None:
        self._folder, self._choices, self._experts, self._device = folder, choices, experts, device
        self._on_gpu = device.type == "cuda"
        # Pinning memory takes milliseconds, so it is done once, before any step.
        self._ring = torch.empty(_RING_BYTES, dtype=torch.uint8, device="cpu", pin_memory=self._on_gpu)
        self._ring_at = self._copied_bytes = self._counted_bytes = 0
        self._copies: deque[_Copy] = deque()
        self._began_ns = self._tokens = 0
        self._is_traced = self._stopped = False

    def start(self) -> None:
        threading.Thread(target=self._keep_writing, name="harness-routing", daemon=True).start()

    def next_step(self, tokens: int) -> None:
        """Call it in the thread that launches the steps, before each, and with 0 tokens when none follows."""
        if self._choices.wanted:
            try:
                self._copy_to_host(self._choices.take())
            except Exception as error:
                self._stop(error)
        self._choices.wanted = self._is_traced and not self._stopped
        self._began_ns, self._tokens = time.time_ns(), tokens

    def write(self) -> None:
        """The folder that receives nsys's report is there from before a trace starts until after it has stopped."""
        self._is_traced = (self._folder / NSYS_OUTPUT).is_dir()
        steps = []
        while self._copies and (self._copies[0].arrival is None or self._copies[0].arrival.query()):
            copy = self._copies.popleft()
            steps.append(_counted(copy, self._experts))
            self._counted_bytes += copy.size_bytes
        if steps:
            self._append(steps)

    def _copy_to_host(self, layers: list[torch.Tensor]) -> None:
        if not (layers and self._tokens):
            return
        joined = torch.cat(layers)
        size_bytes = joined.numel() * joined.element_size()
        unread_bytes = self._copied_bytes - self._counted_bytes
        if not size_bytes or unread_bytes + size_bytes > _RING_BYTES // 2:  # the rest is for what a wrap skips
            return
        ids = self._next_in_ring(size_bytes).view(joined.dtype).view(joined.shape)
        ids.copy_(joined, non_blocking=True)
        arrival = torch.cuda.current_stream(self._device).record_event() if self._on_gpu else None
        self._copied_bytes += size_bytes
        rows = [layer.shape[0] for layer in layers]
        self._copies.append(_Copy(self._began_ns, self._tokens, rows, ids, size_bytes, arrival))

    def _next_in_ring(self, size_bytes: int) -> torch.Tensor:
        start = self._ring_at if self._ring_at + size_bytes <= _RING_BYTES else 0
        self._ring_at = start + size_bytes + -size_bytes % _ALIGNMENT
        return self._ring[start : start + size_bytes]

    def _append(self, steps: list[RoutingRow]) -> None:
        path = self._folder / ROUTING
        path.touch(0o644)  # `nsys launch` clears the umask
        rows = steps if path.stat().st_size else [RoutingRow._fields, *steps]
        append_whole(path, "".join(f"{','.join(map(str, row))}\n" for row in rows))

    def _keep_writing(self) -> None:
        try:
            if self._on_gpu:
                torch.cuda.set_device(self._device)  # else this thread would start a context on the first GPU
            while not self._stopped:
                self.write()
                time.sleep(WRITE_EVERY_S)
        except Exception as error:
            self._stop(error)

    def _stop(self, error: Exception) -> None:
        self._stopped = True
        complain(f"The experts' routing is no longer recorded: {error!r}.")


def _counted(copy: _Copy, experts: int) -> RoutingRow:
    """An id that is no expert's marks a row that the kernels skip."""
    ids, layers = copy.ids.numpy().astype(np.int64), len(copy.rows)
    layer = np.repeat(np.arange(layers), copy.rows)
    is_token = np.concatenate([np.arange(rows) for rows in copy.rows]) < copy.tokens
    is_expert = (ids >= 0) & (ids < experts)
    slots = ids + layer[:, None] * experts
    of_tokens, of_padding = (
        np.bincount(slots[is_expert & rows[:, None]], minlength=layers * experts).reshape(layers, experts)
        for rows in (is_token, ~is_token)
    )
    return RoutingRow(
        began_ns=copy.began_ns,
        tokens=copy.tokens,
        layers=layers,
        touched=int(np.count_nonzero(of_tokens + of_padding)),
        chosen=int(np.count_nonzero(of_tokens)),
        choices=int(of_tokens.sum()),
        busiest=int(of_tokens.max(axis=1).sum()),
    )
