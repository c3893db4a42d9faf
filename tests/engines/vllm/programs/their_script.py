"""A user's script, which knows nothing of harness."""

import sys

import nvtx
from vllm import LLM, SamplingParams

if __name__ == "__main__":
    llm = LLM(
        sys.argv[1],
        load_format="dummy",
        skip_tokenizer_init=True,
        dtype="float32",
        enforce_eager=True,
        max_model_len=256,
        kv_cache_memory_bytes=50_000_000,
        worker_cls="slow_worker.SlowWorker",
    )
    five = SamplingParams(max_tokens=5, temperature=0, ignore_eos=True, detokenize=False)
    llm.generate({"prompt_token_ids": [7] * 11}, five)
    with nvtx.annotate("generate [theirs] bs=3"):
        llm.generate([{"prompt_token_ids": [10 + n] * 20} for n in range(3)], five)
