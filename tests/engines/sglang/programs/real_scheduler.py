"""Prints the steps that SGLang's own scheduler makes of the workloads in the file that WORKLOADS names.

Its event loop, admission, cache and results are real. No model runs: every answer is made up. MODEL is a folder with a
config.json.
"""

import json
import os
from array import array
from collections import deque
from pathlib import Path
from types import SimpleNamespace

import torch
from sglang.srt.layers.logits_processor import LogitsProcessorOutput
from sglang.srt.managers.schedule_batch import Req
from sglang.srt.managers.scheduler import Scheduler
from sglang.srt.managers.utils import GenerationBatchResult
from sglang.srt.mem_cache.allocator import PagedTokenToKVPoolAllocator, TokenToKVPoolAllocator, paged
from sglang.srt.mem_cache.cache_init_params import CacheInitParams
from sglang.srt.mem_cache.chunk_cache import ChunkCache
from sglang.srt.mem_cache.memory_pool import ReqToTokenPool
from sglang.srt.mem_cache.radix_cache import RadixCache
from sglang.srt.sampling.sampling_params import SamplingParams
from sglang.srt.server_args import PortArgs, ServerArgs

CONTEXT_TOKENS = 2048


class Kernel:
    """Stands in for one of Triton's, which only number the places of new tokens."""

    def __init__(self, function):
        self.function = function

    def __getitem__(self, grid):
        return self.function


def number_extend(before, after, last, free_pages, out, _, page):
    paged.alloc_extend_naive(before, after, last, free_pages, out, page, "cpu")


def number_decode(after, last, free_pages, out, _, page):
    opens = (after - 1) % page == 0
    out[:] = last + 1
    out[opens] = free_pages[: int(opens.sum())] * page


def make_scheduler():
    paged.alloc_extend_kernel, paged.alloc_decode_kernel = Kernel(number_extend), Kernel(number_decode)
    arguments = ServerArgs(
        model_path=os.environ["MODEL"],
        load_format="dummy",
        skip_tokenizer_init=True,
        device="cpu",
        attention_backend="torch_native",
        sampling_backend="pytorch",
        grammar_backend="none",
        max_total_tokens=4096,
        max_running_requests=32,
        context_length=CONTEXT_TOKENS,
        log_level="error",
    )
    return Scheduler(arguments, PortArgs.init_new(arguments), 0, 0, 0, 0, 0, 0, None)


def set_up(scheduler, settings):
    page, slots, no_tree = settings["block_tokens"], settings["max_num_seqs"], not settings["enable_prefix_caching"]
    scheduler.server_args.override(
        "test",
        page_size=page,
        pp_max_micro_batch_size=slots,
        chunked_prefill_size=settings["chunk_tokens"] or -1,
        enable_mixed_chunk=settings["enable_mixed_chunk"],
        prefill_max_requests=settings["prefill_max_requests"],
        schedule_conservativeness=settings["schedule_conservativeness"],
    )
    scheduler.page_size, scheduler.max_running_requests = page, slots
    scheduler.enable_overlap = settings["async_scheduling"]
    scheduler.max_prefill_tokens = settings["max_prefill_tokens"]
    tokens = scheduler.max_total_num_tokens = settings["cache_blocks"] * page
    rest = torch.float32, "cpu", scheduler.token_to_kv_pool_allocator.get_kvcache(), False
    pages = PagedTokenToKVPoolAllocator(tokens, page, *rest) if page > 1 else TokenToKVPoolAllocator(tokens, *rest)
    pool = ReqToTokenPool(slots, CONTEXT_TOKENS, "cpu", False)
    scheduler.req_to_token_pool, scheduler.token_to_kv_pool_allocator = pool, pages
    kind = ChunkCache if no_tree and settings["chunk_tokens"] else RadixCache
    scheduler.tree_cache = kind(CacheInitParams(no_tree, pool, pages, page))
    scheduler.output_streamer = SimpleNamespace(stream_output=lambda *_: None)
    for part in ("running_status", "chunked_prefill", "schedule_policy", "pool_stats_observer", "invariant_checker"):
        getattr(scheduler, f"init_{part}")()
    scheduler.init_batch_result_processor()


def request_of(number, asked):
    sampling = SamplingParams(max_new_tokens=asked["output_tokens"], ignore_eos=True, temperature=0)
    sampling.normalize(None)
    return Req(str(number), "", array("q", asked["prompt"]), sampling, vocab_size=10**7)


def steps_of(scheduler, workload):
    """For each turn of its loop, its requests' numbers with their tokens and the lengths that they had."""
    set_up(scheduler, workload["settings"])
    arrivals, requests, steps = deque(workload["requests"]), [], []

    def is_due(asked):
        return asked["turn"] <= len(steps) and (asked["after"] is None or requests[asked["after"]].finished())

    def receive():
        while arrivals and is_due(arrivals[0]):
            requests.append(request_of(len(requests), arrivals.popleft()))
            scheduler.waiting_queue.append(requests[-1])
        scheduler.gracefully_exit = not arrivals and all(request.finished() for request in requests)
        steps.append([])
        return []

    def run_batch(batch):
        numbers = [int(request.rid) for request in batch.reqs]
        tokens = batch.extend_lens if batch.forward_mode.is_extend() else [1] * len(numbers)
        lengths = batch.seq_lens_cpu.tolist()
        steps[-1] = sorted([one, new, length - new] for one, new, length in zip(numbers, tokens, lengths, strict=True))
        batch.input_ids = None
        answers = torch.tensor(numbers) + 10**6  # no two requests' are alike
        return GenerationBatchResult(LogitsProcessorOutput(None), next_token_ids=answers)

    scheduler.request_receiver, scheduler.run_batch = SimpleNamespace(recv_requests=receive), run_batch
    scheduler.run_event_loop()
    return steps[:-1]


if __name__ == "__main__":
    real = make_scheduler()
    workloads = json.loads(Path(os.environ["WORKLOADS"]).read_text())
    print("result:", json.dumps([steps_of(real, one) for one in workloads]))
