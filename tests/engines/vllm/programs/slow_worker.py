"""vLLM's CPU worker on a busy machine, where its teardown outlasts the 5 s, and 4 s more, that vLLM would give it."""

import time

import nvtx
from vllm.v1.worker.cpu_worker import CPUWorker


class SlowWorker(CPUWorker):
    def shutdown(self):
        time.sleep(10)
        with nvtx.annotate("generate [teardown] bs=1"), nvtx.annotate("decode p=0 d=1"):
            super().shutdown()
