"""What the model takes for a prefill token. Simulated steps need not show it, as when nearly all of them are hits."""

import numpy as np

from harness.analysis.predict.model import ServerModel
from harness.analysis.schema.cache import PrefillPrice
from harness.analysis.steptime.shapes import NO_GRAPH, StepShapes

_ROUND_TOKENS = 16


def prefill_price(model: ServerModel) -> PrefillPrice | None:
    """From half of the largest prompt step that the GPU bounded, to all of it. None if there was no such step."""
    half_tokens = int(model.seen_on_gpu.most_tokens[1].max()) // (2 * _ROUND_TOKENS) * _ROUND_TOKENS
    if not half_tokens:
        return None
    tokens, pairs, ones = np.array([1, 2, 1]) * half_tokens, np.array([0.0, 0, 1]), np.ones(3, np.intp)
    work = StepShapes(NO_GRAPH * ones, tokens, tokens, ones, 0 * ones, pairs)
    gpu_s = model.gpu.of_steps(work)
    token_s, pair_s = ((gpu_s[1:] - gpu_s[0]) / [half_tokens, 1]).tolist()
    token_j = pair_j = None
    if model.power:
        steps_j = model.power.above_idle_j(work, gpu_s)
        token_j, pair_j = ((steps_j[1:] - steps_j[0]) / [half_tokens, 1]).tolist()
    return PrefillPrice(token_s=token_s, pair_s=pair_s, token_j=token_j, pair_j=pair_j)
