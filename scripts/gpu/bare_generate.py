#!/usr/bin/env python3
"""Times `LLM.generate` in a process with no harness in it, as the reference for a vLLM run's latency.

Usage: bare_generate.py ARGUMENTS [CELL...]

ARGUMENTS is the JSON of `vllm.LLM`'s arguments, and a CELL is BATCH_SIZE,PROMPT_TOKENS,OUTPUT_TOKENS,REPEATS. For each
cell, a line of JSON gives the milliseconds of its repeats, which follow one warm-up. As in harness, eight short
generations come before the first. With no CELL, they are read from the input, one a line, and nothing is warmed up.

`LLM` is made at the top level, as in vLLM's own examples. The depth of that call changes how long a prefill takes.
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

    def generate_ms(size: int, prompt: int, output: int) -> float:
        parameters = SamplingParams(temperature=0, max_tokens=output, ignore_eos=True, detokenize=False)
        batch = [{"prompt_token_ids": random.choices(vocabulary, k=prompt)} for _ in range(size)]
        start = time.perf_counter()
        llm.generate(batch, parameters, use_tqdm=False)
        return 1e3 * (time.perf_counter() - start)

    warmups = 1 if sys.argv[2:] else 0
    for number, cell in enumerate(sys.argv[2:] or sys.stdin):
        size, prompt, output, repeats = map(int, cell.split(","))
        for _ in range(8 if warmups and not number else 0):
            generate_ms(size, prompt, min(output, 2))
        print(json.dumps([generate_ms(size, prompt, output) for _ in range(warmups + repeats)][warmups:]), file=out)


if __name__ == "__main__":
    results = take_stdout()
    from vllm import LLM

    arguments = json.loads(sys.argv[1])
    time_cells(LLM(**arguments), results)
