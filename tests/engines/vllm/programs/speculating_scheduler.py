"""vLLM's own scheduler, speculating under our hook, with no model. Drafts and their acceptance are drawn at random.

CASES is as for `hooked_scheduler`, and each also says if the scheduler `overlaps` its steps. For each it prints what
vLLM counted, and each request's chunks as their time in ms and their tokens.
"""

import json
import os
import pickle
import random
import time
from collections import Counter, deque
from pathlib import Path
from types import SimpleNamespace

from modelless import engine_config, made_up_output, request_of, scheduler_of
from vllm import EngineArgs
from vllm.v1.outputs import DraftTokenIds

from harness.engines.vllm.inside import arrivals, hook, outcomes
from harness.engines.vllm.inside.adapter import SpeculatingLogAdapter
from harness.engines.vllm.inside.drafter import on_draft
from harness.steplog.clock import HostClock
from harness.steplog.speculating import SpeculatingLogWriter
from harness.steplog.writer import claim_replica

BLOCK_TOKENS, DRAFT_TOKENS = 16, 3
VERIFY_MS, DRAFT_MS = 3, 1
NGRAM = {"method": "ngram", "num_speculative_tokens": DRAFT_TOKENS, "prompt_lookup_max": 3}


class Server:
    def __init__(self, case):
        self.now_ms, self.rng, self.overlaps = 0.0, random.Random(0), case["overlaps"]
        time.time_ns = lambda: case["epoch_ns"] + round(self.now_ms * 1e6)
        arguments = {"max_model_len": 8192, "enable_prefix_caching": True, "block_size": BLOCK_TOKENS}
        config = engine_config(**arguments | case["arguments"])
        targets = {"target_model_config": config.model_config, "target_parallel_config": config.parallel_config}
        settings = EngineArgs(speculative_config=dict(NGRAM))
        config.speculative_config = settings.create_speculative_config(**targets)  # the CPU's runner would refuse it
        self.scheduler = scheduler_of(config, case["blocks"], BLOCK_TOKENS, overlaps=self.overlaps, counts=True)
        self.coming, self.running = deque(enumerate(case["requests"])), deque()
        self.counted, self.chunks = Counter(), {}
        folder = Path(case["folder"])
        self.log = SpeculatingLogWriter(folder, claim_replica(folder), HostClock())
        self.runner = SimpleNamespace(speculator=SimpleNamespace(propose=self.propose))
        on_draft(self.runner, self.log.draft_began)
        self.worker = SimpleNamespace(execute_model=self.launch, sample_tokens=None)
        step_hook = hook.attach(self.worker)
        step_hook.listener, step_hook.named = SpeculatingLogAdapter(self.log), False

    def run(self):
        """As the engine does, it schedules only while there are requests."""
        while self.coming or self.running or self.scheduler.has_requests():
            if not (self.running or self.scheduler.has_requests()):
                self.now_ms = max(self.now_ms, self.coming[0][1][0])
            self.take_arrivals()
            if self.scheduler.has_requests():
                output = self.scheduler.schedule()
                self.worker.execute_model(pickle.loads(pickle.dumps(output)))
                self.running.append((output, self.sample(output)))
            while len(self.running) > self.overlaps or (self.running and not self.scheduler.has_requests()):
                self.finish(*self.running.popleft())
        self.log.write()

    def take_arrivals(self):
        while self.coming and self.coming[0][1][0] <= self.now_ms:
            number, (_, shared, prompt, output) = self.coming.popleft()
            tokens = [1] * shared + [2 + number] * (prompt - shared)
            request = request_of(f"r0-{number}", tokens, output, BLOCK_TOKENS)
            setattr(request, arrivals._ATTRIBUTE, (time.time_ns(), time.time_ns()))
            self.scheduler.add_request(request)

    def launch(self, output):
        if output.total_num_scheduled_tokens:
            self.now_ms += VERIFY_MS
            self.runner.speculator.propose()
        return "launched"

    def propose(self):
        self.now_ms += DRAFT_MS

    def sample(self, output):
        sampled = made_up_output(self.scheduler, output, lambda name: 1000 + int(name[3:]))
        for name, tokens in zip(sampled.req_ids, sampled.sampled_token_ids, strict=True):
            drafts = len(output.scheduled_spec_decode_tokens.get(name, ()))
            is_padding = any(request.req_id == name for request in output.scheduled_new_reqs)
            while tokens and len(tokens) <= drafts and not is_padding and self.rng.random() < 0.7:
                tokens.append(tokens[0])
        return sampled

    def finish(self, output, sampled):
        for outputs in self.scheduler.update_from_output(output, sampled).values():
            for one in outputs.outputs:
                self.chunks.setdefault(one.request_id, []).append((self.now_ms, len(one.new_token_ids)))
            if stats := outputs.scheduler_stats and outputs.scheduler_stats.spec_decoding_stats:
                self.counted.update(drafts=stats.num_drafts, drafted_tokens=stats.num_draft_tokens)
                self.counted.update(accepted_tokens=stats.num_accepted_tokens)
        if not self.overlaps:  # the proposer's own drafts, of any length
            names = [name for name in sampled.req_ids if name in self.scheduler.requests]
            drafts = [[7] * self.rng.randint(0, DRAFT_TOKENS) for _ in names]
            self.scheduler.update_draft_token_ids(DraftTokenIds(names, drafts))


def result_of(case):
    server = Server(case)
    server.run()
    return {"counted": server.counted, "chunks": server.chunks}


if __name__ == "__main__":
    arrivals.stamp_arrivals()
    outcomes.watch_outcomes()
    print("result:", json.dumps(list(map(result_of, json.loads(Path(os.environ["CASES"]).read_bytes())))))
