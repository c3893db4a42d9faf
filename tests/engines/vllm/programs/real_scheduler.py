"""Prints the steps that vLLM's own scheduler makes of the workloads in the file that WORKLOADS names.

No model runs: every answer is made up. MODEL is a folder with a config.json.
"""

import copy
import json
import os
from collections import deque
from pathlib import Path

import vllm
from modelless import engine_config, made_up_output, request_of, scheduler_of


def make_scheduler(config, settings):
    config = copy.deepcopy(config)
    for name in ("max_num_seqs", "max_num_batched_tokens", "long_prefill_token_threshold", "enable_chunked_prefill"):
        setattr(config.scheduler_config, name, settings[name])
    config.scheduler_config.max_num_scheduled_tokens = settings["max_num_batched_tokens"]
    config.cache_config.enable_prefix_caching = settings["enable_prefix_caching"]
    blocks, block_tokens = settings["cache_blocks"], settings["block_tokens"]
    return scheduler_of(config, blocks, block_tokens, overlaps=settings["async_scheduling"])


def own_token(name):
    """No two requests' answers are alike."""
    return 10**6 + int(name)


def is_due(asked, scheduler, turn):
    return asked["turn"] <= turn and str(asked["after"]) not in scheduler.requests


def steps_of(config, workload):
    """For each turn of the engine's loop, its requests' numbers with their tokens and the lengths that they had."""
    settings, arrivals = workload["settings"], deque(enumerate(workload["requests"]))
    scheduler = make_scheduler(config, settings)
    steps, under_way = [], deque()
    while arrivals or scheduler.has_unfinished_requests():
        while arrivals and is_due(arrivals[0][1], scheduler, len(steps)):
            number, asked = arrivals.popleft()
            request = request_of(str(number), asked["prompt"], asked["output_tokens"], settings["block_tokens"])
            scheduler.add_request(request)
        scheduled = scheduler.schedule()
        counts = scheduled.num_scheduled_tokens.items()
        steps.append(sorted([int(one), n, scheduler.requests[one].num_computed_tokens - n] for one, n in counts))
        under_way.append((scheduled, made_up_output(scheduler, scheduled, own_token)))
        if len(under_way) > settings["async_scheduling"]:
            scheduler.update_from_output(*under_way.popleft())
    return steps


if __name__ == "__main__":
    config = engine_config(max_model_len=2048, enforce_eager=True)
    workloads = json.loads(Path(os.environ["WORKLOADS"]).read_text())
    print("result:", json.dumps({"version": vllm.__version__, "steps": [steps_of(config, one) for one in workloads]}))
