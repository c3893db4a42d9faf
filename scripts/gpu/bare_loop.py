#!/usr/bin/env python3
"""A prefill and decode loop with no harness in it, as the reference for TTFT and TPOT. Prints JSON.

Usage: bare_loop.py CONFIG.json PROMPT_TOKENS OUTPUT_TOKENS REPEATS BATCH_SIZE...
"""

import json
import sys
import time
from pathlib import Path
from typing import Any

import torch
import transformers

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def now_ms() -> float:
    if DEVICE == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter() * 1000


def generate(model: Any, batch_size: int, prompt_tokens: int, output_tokens: int) -> dict[str, float]:
    prompts = torch.randint(model.config.vocab_size, (batch_size, prompt_tokens))
    unix_s, start = time.time(), now_ms()
    output = model(input_ids=prompts.to(DEVICE), use_cache=True, logits_to_keep=1)
    token = output.logits[:, -1].argmax(-1, keepdim=True)
    first = now_ms()
    cache = "cache" if "cache" in output else "past_key_values"  # renamed between releases
    for _ in range(output_tokens - 1):
        output = model(input_ids=token, use_cache=True, logits_to_keep=1, **{cache: output[cache]})
        token = output.logits[:, -1].argmax(-1, keepdim=True)
    tpot_ms = (now_ms() - first) / (output_tokens - 1)
    return {"ttft_ms": first - start, "tpot_ms": tpot_ms, "start_s": unix_s, "end_s": time.time()}


def main() -> None:
    config = transformers.AutoConfig.for_model(**json.loads(Path(sys.argv[1]).read_bytes()))
    prompt_tokens, output_tokens, repeats, *batch_sizes = map(int, sys.argv[2:])
    with torch.device(DEVICE):
        dtype = torch.bfloat16 if DEVICE == "cuda" else torch.float32
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).eval()
    with torch.inference_mode():
        for _ in range(8):  # as in harness, since Python specializes a function only after that many calls
            generate(model, batch_sizes[0], prompt_tokens, 2)
        runs = {
            size: [generate(model, size, prompt_tokens, output_tokens) for _ in range(1 + repeats)][1:]
            for size in batch_sizes
        }
    print(json.dumps(runs))


if __name__ == "__main__":
    main()
