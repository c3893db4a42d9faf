"""vLLM's CPU worker with a stand-in for the experts' C++ kernel, which notes the choices that it is given."""

import json
import os
import time
from pathlib import Path

from vllm.model_executor.layers.fused_moe.experts import cpu_moe
from vllm.v1.worker.cpu_worker import CPUWorker


def _experts(output, hidden_states, w1, w2, w1_bias, w2_bias, topk_weights, topk_ids, *_):
    output.copy_(hidden_states)
    with Path(os.environ["GIVEN_CHOICES"]).open("a") as file:
        print(json.dumps([time.time_ns(), topk_ids.tolist()]), file=file)


cpu_moe.cpu_fused_moe, cpu_moe.cpu_prepack_moe_weight = _experts, lambda weight, isa: weight


class ExpertWorker(CPUWorker):
    pass
