"""Prints when our engine ends a one-step generation, and when the first of vLLM's loggers hears of that step."""

import json
import time

from harness.analysis.runfolder.profile import Profile, Scenario, Vllm
from harness.config.jobs import Job
from harness.engines.vllm.engine import VllmEngine

if __name__ == "__main__":
    scenario = Scenario(name="a", prompt_tokens=4, output_tokens=1)
    engine = VllmEngine(Profile(name="a", engine="vllm", scenarios=[scenario], vllm=Vllm(max_model_len=64)), False)
    loggers = engine._llm.llm_engine.logger_manager.stat_loggers
    first = next(logger for logger in loggers if type(logger).__module__.startswith("vllm."))
    record, logged_ns = first.record, []

    def noting(scheduler_stats, iteration_stats, **options):
        if iteration_stats and iteration_stats.finished_requests:
            logged_ns.append(time.time_ns())
        record(scheduler_stats, iteration_stats, **options)

    first.record = noting
    generation = engine.generate(Job(scenario, 1, 1))
    engine.close()
    (request,), repeat = generation.requests, generation.repeat
    first_token_ns = repeat.start_ns + round(request.ttft_ms * 1e6)
    print("result:", json.dumps([first_token_ns, repeat.end_ns, *logged_ns]))
