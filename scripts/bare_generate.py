#!/usr/bin/env python3
"""Times `LLM.generate` in a process with no harness in it, as the reference for a vLLM run's latency.

Usage: bare_generate.py ARGUMENTS

ARGUMENTS is the JSON of `vllm.LLM`'s arguments. Each line of input is BATCH_SIZE PROMPT_TOKENS OUTPUT_TOKENS CALLS, and
is answered by a line of JSON with the milliseconds of those calls.
"""

import json
import os
import random
import sys
import time


def main() -> None:
    out = os.fdopen(os.dup(1), "w", buffering=1, encoding="utf-8")
    os.dup2(2, 1)  # vLLM logs to stdout
    import vllm

    llm = vllm.LLM(**json.loads(sys.argv[1]))
    vocabulary = range(llm.model_config.get_vocab_size())

    def generate_ms(size: int, prompt: int, output: int) -> float:
        parameters = vllm.SamplingParams(temperature=0, max_tokens=output, ignore_eos=True, detokenize=False)
        batch = [{"prompt_token_ids": random.choices(vocabulary, k=prompt)} for _ in range(size)]
        start = time.perf_counter()
        llm.generate(batch, parameters, use_tqdm=False)
        return 1e3 * (time.perf_counter() - start)

    for line in sys.stdin:
        size, prompt, output, calls = map(int, line.split())
        print(json.dumps([generate_ms(size, prompt, output) for _ in range(calls)]), file=out)


if __name__ == "__main__":
    main()
