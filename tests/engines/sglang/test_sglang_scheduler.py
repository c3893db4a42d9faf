"""The simulated scheduler beside SGLang's own, step for step."""

import json
import random

from harness.analysis.predict.sglang_scheduler import SglangScheduler
from harness.analysis.predict.sglang_settings import SglangSettings
from tests.engines.scheduling import conversations, independent_requests, served_in, simulated_steps

WORKLOADS = 30


def workload(seed):
    """Limits so low that each of them binds."""
    draw = random.Random(seed)
    page_tokens = draw.choice([1, 1, 16])
    settings = {
        "max_num_seqs": draw.choice([2, 5, 16, 32]),
        "chunk_tokens": draw.choice([None, 64, 128, 512, 2048]),
        "max_prefill_tokens": draw.choice([300, 16384]),
        "prefill_max_requests": draw.choice([None, None, 2]),
        "enable_mixed_chunk": draw.random() < 0.3,
        "enable_prefix_caching": draw.random() < 0.8,
        "async_scheduling": draw.random() < 0.7,
        "schedule_conservativeness": draw.choice([0.1, 0.3, 1.0]),
        "cache_blocks": draw.choice([1024, 1536, 4096]) // page_tokens,
        "block_tokens": page_tokens,
    }
    return {"settings": settings, "requests": draw.choice([independent_requests, conversations])(draw)}


def scheduler_of(workload):
    return SglangScheduler(SglangSettings(**workload["settings"], max_num_batched_tokens=2048, max_model_len=2048))
