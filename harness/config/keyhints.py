"""Which key of a profile someone meant by one that it does not have."""

import difflib
from collections.abc import Sequence

from harness.analysis.runfolder.profile import Profile, Scenario, Section

_SCENARIO = "scenarios.N"
# What OpenAI's API, transformers, vLLM, SGLang, Ollama, llama.cpp and their benchmarks call our keys.
_OTHER_NAMES = {
    "output_tokens": "max_tokens max_new_tokens max_completion_tokens max_output_tokens new_tokens num_predict "
    "n_predict n_gen output_len output_length random_output_len osl gen_len decode_tokens completion_tokens",
    "prompt_tokens": "input_tokens input_len input_length random_input_len isl prompt_len prompt_length n_prompt "
    "prefill_tokens max_input_tokens seq_len",
    "prompt_file": "dataset dataset_path input_file prompts prompts_file messages",
    "batch_sizes": "batch batch_size bs concurrency max_concurrency",
    "repeats": "iterations iters num_iters runs num_runs repetitions trials",
    "warmups": "warmup warmup_runs warmup_steps warmup_iters num_warmups num_iters_warmup",
    "model": "model_name model_id model_path model_name_or_path",
    "engine": "backend framework",
    "dtype": "torch_dtype precision",
    "stop_at_eos": "ignore_eos",
    "temperature": "temp do_sample",
    "tensor_parallel_size": "tp tp_size",
    "executor": "distributed_executor_backend",
    "prefix_caching": "enable_prefix_caching",
    "attention": "attn_implementation",
    "quantize": "quantization load_in_4bit load_in_8bit",
}
_OUR_NAME = {other: ours for ours, others in _OTHER_NAMES.items() for other in others.split()}


def meant_key(key: str, beside: Sequence[str]) -> str | None:
    """`beside` are the keys of the table that `key` is in. A key of another table comes with its path."""
    name = key.lower().replace("-", "_")
    ours = _OUR_NAME.get(name, name)
    if ours in beside:
        return ours
    if path := _path(ours):
        return path
    others = [other for other, own in _OUR_NAME.items() if own in beside]
    close = difflib.get_close_matches(name, others, n=1, cutoff=0.9) or difflib.get_close_matches(name, beside, n=1)
    return _OUR_NAME.get(close[0], close[0]) if close else None


def _path(key: str) -> str | None:
    if key in Profile.model_fields:
        return f"{key} at the top of the profile"
    tables = {name: type(field.default) for name, field in Profile.model_fields.items()} | {_SCENARIO: Scenario}
    homes = [name for name, table in tables.items() if issubclass(table, Section) and key in table.model_fields]
    return " or ".join(f"{home}.{key}" for home in homes) or None
