"""Test only: run the official (CUDA) vLLM wheel on a CPU, with plain PyTorch for its missing C++ CPU kernels.

Engine, scheduler, executor, CPUWorker, model runner, model code and metrics are vLLM's own.
Greedy sampling and plain causal attention only. Call install() in every process (see the entry point).
"""

import torch
import torch.nn.functional as F


def _cache(key, value, key_cache, value_cache, slot_mapping, *a, **k):
    keep = (slot_mapping >= 0).nonzero()[:, 0]
    s, bs = slot_mapping[keep], key_cache.shape[2]
    key_cache[s // bs, :, s % bs] = key[keep]
    value_cache[s // bs, :, s % bs] = value[keep]


def _attention(query, key_cache, value_cache, output, query_start_loc, seq_lens, scale, block_table, **_):
    qsl, bs = query_start_loc.tolist(), key_cache.shape[2]
    for i, n in enumerate(seq_lens.tolist()):
        a, b = qsl[i], qsl[i + 1]
        if a == b:
            continue
        blocks = block_table[i, : -(-n // bs)].long()
        k, v = (c[blocks].transpose(0, 1).flatten(1, 2)[None, :, :n] for c in (key_cache, value_cache))
        mask = torch.ones(b - a, n, dtype=torch.bool).tril(n - (b - a))
        output[a:b] = F.scaled_dot_product_attention(
            query[a:b].transpose(0, 1)[None], k, v, mask, scale=scale, enable_gqa=True
        )[0].transpose(0, 1)


def _spans(idx, qsl):
    q = qsl.tolist()
    return [(i, r, q[i], q[i + 1]) for i, r in enumerate(idx.tolist())]


def _slots_v1(qsl, positions, table, slots, bs):
    for _, r, a, b in _spans(torch.arange(len(qsl) - 1), qsl):
        slots[a:b] = table[r, positions[a:b] // bs] * bs + positions[a:b] % bs


class V2:  # input bookkeeping of the V2 runner (vllm._cpu_ops in 0.35)
    def gather_block_table_cpu(table, out, idx, num_blocks, num_rows):
        for i, r in enumerate(idx.tolist()):
            out[i, : num_blocks[r]] = table[r, : num_blocks[r]]

    def compute_slot_mapping_cpu(table, slots, idx, qsl, positions, bs, enabled, pad):
        slots.fill_(pad)
        for _, r, a, b in _spans(idx, qsl):
            slots[a:b] = table[r, positions[a:b] // bs] * bs + positions[a:b] % bs

    def prepare_prefill_inputs_cpu(ids, next_tokens, idx, qsl, all_ids, prefill_len, computed):
        for _, r, a, b in _spans(idx, qsl):
            if computed[r] < prefill_len[r]:
                ids[a:b] = all_ids[r, computed[r] : computed[r] + b - a]

    def prepare_pos_seq_lens_cpu(idx, qsl, computed, pos, seq_lens):
        seq_lens.zero_()
        for i, r, a, b in _spans(idx, qsl):
            pos[a:b] = computed[r] + torch.arange(b - a)
            seq_lens[i] = computed[r] + b - a

    def combine_sampled_and_draft_tokens_cpu(ids, idx, last, qsl, seq_lens, prefill_len, *_):
        for i, r, _, b in _spans(idx, qsl):
            if seq_lens[i] > prefill_len[r]:
                ids[b - 1] = last[r].item()
        return qsl[1 : len(idx) + 1].long() - 1

    def post_update_cpu(idx, computed, last, counts, sampled, n_sampled, n_rejected, qsl, all_ids, total_len):
        for i, r, a, b in _spans(idx, qsl):
            computed[r] += b - a
            if n_sampled[i]:
                last[r] = all_ids[r, total_len[r]] = sampled[i, 0]
                total_len[r] += 1

    def gumbel_sample_cpu(logits, *_):
        return logits.argmax(-1)


def platform():
    """vllm.platform_plugins entry point."""
    return "vllm_cpu_shim_platform.ShimPlatform"


def install():
    """vllm.general_plugins entry point."""
    try:
        from vllm import _cpu_ops as ops
    except ImportError:
        from vllm import _custom_ops as ops
    torch.ops._C.init_cpu_memory_env = lambda *a: None
    torch.ops._C.silu_and_mul = None  # looked up by 0.26, never called with custom_ops=["none"]
    torch.ops._C.compute_slot_mapping_kernel_impl = _slots_v1
    ops.cpu_attn_get_scheduler_metadata = lambda **k: None
    ops.cpu_attn_reshape_and_cache, ops.cpu_attention_with_kv_cache = _cache, _attention
    for name, f in vars(V2).items():
        if name.endswith("_cpu"):
            setattr(ops, name, f)
