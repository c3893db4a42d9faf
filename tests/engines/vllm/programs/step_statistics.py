"""Prints what reaches vLLM's loggers in a generation that overfills the cache, without and with prefix caching."""

import json
from unittest import mock

from harness.analysis.runfolder.profile import Profile, Scenario, Vllm
from harness.config.jobs import Job
from harness.engines.vllm.engine import VllmEngine

SCENARIO = Scenario(name="a", prompt_tokens=126, output_tokens=6)


def logged(prefix_caching):
    three_blocks = {"block_size": 128, "num_gpu_blocks_override": 4}
    settings = Vllm(max_model_len=140, prefix_caching=prefix_caching, args=three_blocks)
    engine = VllmEngine(Profile(name="a", engine="vllm", scenarios=[SCENARIO], vllm=settings), False)
    logger = mock.Mock()
    engine._llm.llm_engine.logger_manager.stat_loggers.append(logger)
    generation = engine.generate(Job(SCENARIO, 2, 1))
    engine.close()
    steps = [call.args for call in logger.record.call_args_list if call.args[1] and call.args[1].num_generation_tokens]
    return {
        "tokens": sum(requests.num_generation_tokens for _, requests in steps),
        "with_gauges": [gauges is not None for gauges, _ in steps],
        "ends_a_request": [bool(requests.finished_requests) for _, requests in steps],
        "preemptions": generation.repeat.preemptions,
        "engine_tpot_ms": generation.repeat.engine_tpot_ms,
        "tpot_ms": [request.tpot_ms for request in generation.requests],
    }


if __name__ == "__main__":
    print("result:", json.dumps([logged(False), logged(True)]))
