#!/usr/bin/env python3
"""Times `LLM.generate` in a process with no harness in it, as the reference for latency.

Usage: bare_vllm.py ARGUMENTS    the JSON of `vllm.LLM`'s arguments

Each line of input is `BATCH_SIZE PROMPT_TOKENS OUTPUT_TOKENS REPEATS`, and gets a line of JSON with their times.
"""

import json
import os
import random
import sys
import time
from typing import Any, TextIO


def take_stdout() -> TextIO:
    """vLLM logs to stdout, so that goes to stderr from here on."""
    out = os.fdopen(os.dup(1), "w", buffering=1, encoding="utf-8")
    os.dup2(2, 1)
    return out


def time_cells(llm: Any, out: TextIO) -> None:
    from vllm import SamplingParams

    vocabulary = range(llm.model_config.get_vocab_size())

    def generate(size: int, prompt: int, output: int) -> dict[str, float]:
        parameters = SamplingParams(temperature=0, max_tokens=output, ignore_eos=True, detokenize=False)
        batch = [{"prompt_token_ids": random.choices(vocabulary, k=prompt)} for _ in range(size)]
        start = time.perf_counter()
        llm.generate(batch, parameters, use_tqdm=False)
        return {"wall_ms": 1e3 * (time.perf_counter() - start)}

    for line in sys.stdin:
        size, prompt, output, repeats = map(int, line.split())
        print(json.dumps([generate(size, prompt, output) for _ in range(repeats)]), file=out)


if __name__ == "__main__":
    results = take_stdout()
    from vllm import LLM

    arguments = json.loads(sys.argv[1])
    time_cells(LLM(**arguments), results)
