"""The traced windows of a load run, with phases from the client's times for a server that marks none (llama.cpp)."""

from functools import partial
from itertools import pairwise
from pathlib import Path

import numpy as np

from harness.analysis.evidence.inputs import Inputs
from harness.analysis.runfolder.manifest import TraceWindow
from harness.analysis.runfolder.records import Step, phase_of
from harness.analysis.trace.attribution.windows import Window


def traced_windows(inputs: Inputs) -> list[Window]:
    if not (inputs.folder and inputs.manifest):
        return []
    windows = inputs.manifest.get("windows", [])
    return [Window(**window, client_steps=partial(client_steps, inputs.folder, window)) for window in windows]


def client_steps(folder: Path, window: TraceWindow) -> list[Step]:
    """Stretches in which the same requests waited for their first token, and the same ones were being answered.

    A request's tokens are spread evenly over its two stretches.
    """
    from harness.analysis.runfolder.load_requests import read_requests  # a bare trace does not pay for pandas

    rows = read_requests(folder)
    rows = rows[(rows["stage"] == "traced") & rows["first_ns"].notna()]
    rows = rows[(rows["sent_ns"] < window["end_ns"]) & (rows["last_ns"] > window["start_ns"])]
    sent, first, last, prompt, output = (
        rows[name].fillna(0).to_numpy(np.int64)
        for name in ("sent_ns", "first_ns", "last_ns", "prompt_tokens", "output_tokens")
    )
    prompt = prompt - rows["cached_tokens"].fillna(0).to_numpy(np.int64)
    edges = np.unique(np.clip(np.concatenate([sent, first, last]), window["start_ns"], window["end_ns"]))
    steps = []
    for start, end in pairwise(edges.tolist()):
        waiting, running = (sent <= start) & (start < first), (first <= start) & (start < last)
        if not (waiting.any() or running.any()):
            continue
        prefill = float((prompt[waiting] * (end - start) / (first - sent)[waiting]).sum())
        decode = (output[running] - 1) * (end - start) / (last - first)[running]
        phase = phase_of(int(waiting.sum()), int(running.sum()))
        requests = int((waiting | running).sum())
        context = int((prompt + output // 2)[running].sum())
        tokens = round(prefill), round(decode.sum())
        steps.append(Step(phase, *tokens, requests, context, start, end, inferred=True))
    return steps
