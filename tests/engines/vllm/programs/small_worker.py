"""vLLM's CPU worker on a device that has no room for three requests."""

import torch
from vllm.v1.worker.cpu_worker import CPUWorker


class SmallWorker(CPUWorker):
    def execute_model(self, scheduler_output):
        if len(scheduler_output.num_scheduled_tokens) == 3:
            raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB.")
        return super().execute_model(scheduler_output)
