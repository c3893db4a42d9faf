"""Prints the steps that vLLM's own scheduler makes of the speculating workloads in the file that WORKLOADS names.

No model runs: each request comes with the positions and the gained tokens of its decode steps.
"""

import copy
import json
import os
from collections import Counter, deque
from pathlib import Path

import vllm
from modelless import engine_config, made_up_output, request_of
from real_scheduler import is_due, make_scheduler, own_token
from vllm.config import SpeculativeConfig
from vllm.v1.outputs import DraftTokenIds


def drafting_scheduler(config, workload):
    config, settings, tokens = copy.deepcopy(config), workload["settings"], workload["draft_tokens"]
    config.speculative_config = SpeculativeConfig(  # only now, as the CPU's platform would refuse it
        method="ngram",
        num_speculative_tokens=tokens,
        target_model_config=config.model_config,
        target_parallel_config=config.parallel_config,
    )
    scheduler = make_scheduler(config, settings)
    scheduler.num_lookahead_tokens = workload["lookahead_tokens"]  # as a draft model would have
    # This only keeps it from padding a prompt of one token to a decode's size, which is not simulated.
    scheduler.dynamic_sd_lookup = [tokens] * (settings["max_num_seqs"] + 1)
    return scheduler


class Answers:
    def __init__(self, scheduler, requests):
        self.scheduler, self.requests = scheduler, requests
        self.decode_steps, self.decoding = Counter(), {}

    def next_of(self, name, column):
        return self.requests[int(name)][column][self.decode_steps[name]]

    def output(self, scheduled):
        output = made_up_output(self.scheduler, scheduled, own_token)
        for (name, positions), tokens in zip(
            scheduled.num_scheduled_tokens.items(), output.sampled_token_ids, strict=True
        ):
            preemptions = self.scheduler.requests[name].num_preemptions
            if self.decoding.get(name) == preemptions:
                tokens *= min(self.next_of(name, "gained_tokens"), positions)
                self.decode_steps[name] += 1
            elif tokens:
                self.decoding[name] = preemptions
        return output

    def drafts(self, scheduled):
        names = list(scheduled.num_scheduled_tokens)
        return DraftTokenIds(names, [[7] * (self.next_of(name, "positions") - 1) for name in names])


def steps_of(config, workload):
    """For each turn of the engine's loop, its requests' numbers with their tokens."""
    settings, arrivals = workload["settings"], deque(enumerate(workload["requests"]))
    scheduler = drafting_scheduler(config, workload)
    answers, steps, under_way = Answers(scheduler, workload["requests"]), [], deque()
    while arrivals or scheduler.has_unfinished_requests():
        while arrivals and is_due(arrivals[0][1], scheduler, len(steps)):
            number, asked = arrivals.popleft()
            request = request_of(str(number), asked["prompt"], asked["output_tokens"], settings["block_tokens"])
            scheduler.add_request(request)
        scheduled = scheduler.schedule()
        steps.append(sorted([int(name), tokens] for name, tokens in scheduled.num_scheduled_tokens.items()))
        under_way.append((scheduled, answers.output(scheduled)))
        if len(under_way) > settings["async_scheduling"]:
            scheduler.update_from_output(*under_way.popleft())
        if not settings["async_scheduling"]:
            scheduler.update_draft_token_ids(answers.drafts(scheduled))
    return steps


if __name__ == "__main__":
    config = engine_config(max_model_len=2048, enforce_eager=True)
    workloads = json.loads(Path(os.environ["WORKLOADS"]).read_text())
    print("result:", json.dumps({"version": vllm.__version__, "steps": [steps_of(config, one) for one in workloads]}))
