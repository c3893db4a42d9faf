#!/usr/bin/env python3
"""A transformers loop of prefill and decode with no harness in it, as the reference for latency.

Usage: bare_hf.py CONFIG.json

Each line of input is `BATCH_SIZE PROMPT_TOKENS OUTPUT_TOKENS REPEATS`, and gets a line of JSON with their times.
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
    end = now_ms()
    return {"wall_ms": end - start, "decode_ms": end - first, "start_s": unix_s, "end_s": time.time()}


def main() -> None:
    config = transformers.AutoConfig.for_model(**json.loads(Path(sys.argv[1]).read_bytes()))
    with torch.device(DEVICE):
        dtype = torch.bfloat16 if DEVICE == "cuda" else torch.float32
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).eval()
    with torch.inference_mode():
        for line in sys.stdin:
            size, prompt, output, repeats = map(int, line.split())
            print(json.dumps([generate(model, size, prompt, output) for _ in range(repeats)]), flush=True)


if __name__ == "__main__":
    main()
