"""Sets vLLM's own scheduler up to run with no model. MODEL is a folder with a config.json."""

import os

import torch
from vllm import EngineArgs, SamplingParams
from vllm.utils.hashing import sha256
from vllm.v1 import kv_cache_interface as caches
from vllm.v1.core.kv_cache_utils import get_request_block_hasher, init_none_hash
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.request import Request
from vllm.v1.structured_output import StructuredOutputManager

init_none_hash(sha256)


def engine_config(**arguments):
    return EngineArgs(os.environ["MODEL"], skip_tokenizer_init=True, **arguments).create_engine_config()


def scheduler_of(config, blocks, block_tokens, *, overlaps, counts=False):
    config.scheduler_config.async_scheduling = overlaps  # the CPU's platform turns it off
    config.cache_config.num_gpu_blocks, config.cache_config.block_size = blocks, block_tokens
    cache = caches.KVCacheConfig(blocks, [], [cache_group(block_tokens)])
    kind = config.scheduler_config.get_scheduler_cls()
    switch = "log_stats" if hasattr(caches, "KVCacheGroupSpec") else "collect_stats"  # 0.26, or later
    return kind(config, cache, StructuredOutputManager(config), block_size=block_tokens, **{switch: counts})


def cache_group(block_tokens):
    shape = {"block_size": block_tokens, "num_kv_heads": 1, "head_size": 8, "dtype": torch.float32}
    if hasattr(caches, "KVCacheGroupSpec"):  # 0.26
        return caches.KVCacheGroupSpec(["layer"], caches.FullAttentionSpec(**shape))
    manager = caches.ManagerConfig(FullAttentionManager, FullAttentionManager.Params())
    return caches.KVCacheGroup.from_layers({"layer": caches.KVCacheLayerConfig(manager, caches.AttentionSpec(**shape))})


def request_of(name, prompt, output_tokens, block_tokens):
    sampling = SamplingParams(max_tokens=output_tokens, ignore_eos=True)
    return Request(name, prompt, sampling, None, block_hasher=get_request_block_hasher(block_tokens, sha256))


def made_up_output(scheduler, scheduled, token_of):
    """A request gets a token once all of its known ones are computed."""
    names = list(scheduled.num_scheduled_tokens)
    tokens = [[] if scheduler.requests[name].is_prefill_chunk else [token_of(name)] for name in names]
    if "req_id_to_index" in ModelRunnerOutput.__dataclass_fields__:  # 0.26
        return ModelRunnerOutput(names, {name: at for at, name in enumerate(names)}, tokens)
    return ModelRunnerOutput(names, tokens)
