"""vLLM's own scheduler under our hook, with no model and in simulated time.

CASES names a JSON file of a list: each has a `folder` for the step log, the engine's `arguments`, the cache's `blocks`,
and `requests` as (arrival in ms, shared tokens, prompt tokens, output tokens). For each it prints the resolved options,
each request's first and last token in ms, and for each step whether the scheduler left a request waiting.
"""

import json
import os
import pickle
import time
from collections import deque
from pathlib import Path
from types import SimpleNamespace

from modelless import engine_config, made_up_output, request_of, scheduler_of
from vllm import EngineArgs
from vllm.lora.request import LoRARequest

from harness.engines.vllm import describe
from harness.engines.vllm.inside import admission, arrivals, hook
from harness.engines.vllm.inside.adapter import StepLogAdapter
from harness.steplog.clock import HostClock
from harness.steplog.writer import StepLogWriter, claim_replica

BLOCK_TOKENS = 16
STEP_MS, TOKEN_MS = 5, 0.02


class Server:
    """The engine's loop: it schedules until its queue of steps is full, and then waits for the oldest."""

    def __init__(self, case):
        self.now_ms = self.free_ms = 0.0
        time.time_ns = lambda: case["epoch_ns"] + round(self.now_ms * 1e6)
        config = engine_config(
            max_model_len=8192, enable_prefix_caching=True, block_size=BLOCK_TOKENS, **case["arguments"]
        )
        self.scheduler = scheduler_of(config, case["blocks"], BLOCK_TOKENS, overlaps=True)
        self.stages = self.scheduler.parallel_config.pipeline_parallel_size
        self.coming, self.running = deque(enumerate(case["requests"])), deque()
        self.times_ms, self.left_waiting = {}, []
        folder = Path(case["folder"])
        clock = HostClock()
        clock.mark = lambda _: case["epoch_ns"] + round(self.free_ms * 1e6)
        self.log = StepLogWriter(folder, claim_replica(folder), clock)
        self.worker = SimpleNamespace(execute_model=self.launch, sample_tokens=None)
        step_hook = hook.attach(self.worker)
        step_hook.listener, step_hook.named = StepLogAdapter(self.log), False

    def run(self):
        while self.coming or self.running or self.scheduler.has_requests():
            if not (self.running or self.scheduler.has_requests()):
                self.now_ms = max(self.now_ms, self.coming[0][1][0])
            self.take_arrivals()
            output = self.scheduler.schedule()
            self.worker.execute_model(pickle.loads(pickle.dumps(output)))  # as to a worker in another process
            if output.total_num_scheduled_tokens:
                self.left_waiting.append(self.scheduler.get_request_counts()[1] > 0)
            self.running.append((output, made_up_output(self.scheduler, output, lambda _: 0), self.done_ms(output)))
            while len(self.running) > self.stages or (self.running and not self.scheduler.has_requests()):
                self.finish(*self.running.popleft())
        self.log.write()

    def take_arrivals(self):
        while self.coming and self.coming[0][1][0] <= self.now_ms:
            number, (at_ms, shared, prompt, output) = self.coming.popleft()
            tokens = [1] * shared + [2 + number] * (prompt - shared)
            request = request_of(f"r0-{number}", tokens, output, BLOCK_TOKENS)
            if self.scheduler.lora_config:
                request.lora_request = LoRARequest(f"adapter {number % 3}", 1 + number % 3, "unread")
            arrived_ns = time.time_ns() - round((self.now_ms - at_ms) * 1e6)
            setattr(request, arrivals._ATTRIBUTE, (arrived_ns, arrived_ns))
            self.scheduler.add_request(request)

    def launch(self, output):
        """The first stage's part of a step."""
        if tokens := output.total_num_scheduled_tokens:
            self.free_ms = max(self.free_ms, self.now_ms) + (STEP_MS + TOKEN_MS * tokens) / self.stages
        return "launched"

    def done_ms(self, output):
        if not (tokens := output.total_num_scheduled_tokens):
            return self.now_ms
        return self.free_ms + (STEP_MS + TOKEN_MS * tokens) * (1 - 1 / self.stages)

    def finish(self, output, sampled, done_ms):
        self.now_ms = max(self.now_ms, done_ms)
        for outputs in self.scheduler.update_from_output(output, sampled).values():
            for one in outputs.outputs:
                self.times_ms.setdefault(one.request_id, [self.now_ms, None])[1] = self.now_ms


def result_of(case):
    if not all(hasattr(EngineArgs, name) for name in case["arguments"]):
        return None
    server = Server(case)
    server.run()
    options = describe._options(server.scheduler.vllm_config)
    return {"options": options, "times_ms": server.times_ms, "left_waiting": server.left_waiting}


if __name__ == "__main__":
    arrivals.stamp_arrivals()
    admission.watch_admission()
    print("result:", json.dumps(list(map(result_of, json.loads(Path(os.environ["CASES"]).read_bytes())))))
