"""What a kernel's name says of its part in a forward pass, as one letter, so that a step is a text to search.

    P  matrix product          p  the rest of one, such as a split-K reduction     M  a product that may be split
    A  attention               h  attention's plan for the step                    O  a lone softmax
    X  the experts' product    x  their other kernels                              T  routing
    N  norm      R  rope       W  cache write       G  activation       Q  quantization       C  communication
    e  an embedding that is fused with the first norm                  F  a collective with a norm
    E  gather    S  a token's choice                s  other sampling   ?  unclassified

The rest are general kernels, which do whatever their place calls for:

    i  compiled    c  copy    k  concatenation    +  add    *  multiply    n  negation
    w  power       m  mean    u  sum              r  reciprocal root       t  sine or cosine    .  any other
"""

import re

from harness.analysis.schema.operators import Operator

GENERAL = "ick+*nwmurt."
# These mean the same wherever they stand.
BY_NAME: dict[str, Operator] = {
    "A": "attention",
    "h": "prepare",
    "X": "experts",
    "x": "experts",
    "T": "router",
    "N": "norm",
    "R": "rope",
    "W": "kv_write",
    "G": "activation",
    "Q": "quantize",
    "C": "communication",
    "F": "communication",
    "S": "sampling",
}

_ACTIVATION = r"silu|gelu|swiglu|geglu|relu|act_and_mul|xielu|launch_clamp_scalar"
_GATHER = r"embedding|indexselect|vectorized_gather|get_rows"
_GENERAL = (
    ("G", _ACTIVATION),
    ("E", _GATHER),
    ("W", r"index_copy"),
    ("k", r"catarray"),
    ("r", r"rsqrt"),
    ("w", r"pow_tensor"),
    ("m", r"meanops"),
    ("u", r"sum_functor"),
    ("n", r"neg_kernel"),
    ("t", r"\b(?:cos|sin|polar)_kernel"),
    ("*", r"mulfunctor"),
    ("+", r"functor\w*_add"),
    ("c", r"copy"),
    (".", ""),
)
# For each kernel class, the first pattern that is found in the name gives the letter.
_RULES: dict[str, tuple[tuple[str, str], ...]] = {
    "gemm": (
        ("p", r"split_?k_?reduce|reducesplitk|reduce_1block|postgsu|^cijk_[a-z]{1,2}_|lora_(?:shrink|expand)"),
        ("Q", r"^[^<(]*(?:reconstruct|dequantize|transpose)"),
        ("x", r"finalize_matmul|gemm_starts"),
        ("X", r"^bmm_\w*dynb"),  # TensorRT-LLM's batched products, through FlashInfer
        ("M", r"marlin|gemm_half_q_half"),
        ("P", ""),
    ),
    "attention": (
        ("h", r"^[^<(]*(?:prepare|metadata|plan)"),
        ("O", r"^(?![^<(]*(?:fmha|attn|attention|flash))[^<(]*soft_?max"),
        ("A", ""),
    ),
    "moe": (
        ("T", r"^[^<(]*(?:router|routing|topk|top_k|gating|fused_gate)"),
        (
            "x",
            r"^[^<(]*(?:gemm_starts|align|sort|_sum|permute|reorder|scatter|gather|expand|finalize|activation|strides|quant)",
        ),
        ("X", r"gemm|matmul|marlin|fused_moe|fmoe|_mm\b|mul_mat|groupproblemshape|batched_triton"),
        ("x", ""),
    ),
    "sampling": (("S", r"argmax|multinomial|gumbel|sampling|_sample_"), ("s", "")),
    "kv_and_copies": (
        ("h", r"block_table|slot_mapping|kv_indices|page_indices|zero_kv|req_to_token|blockoffsets"),
        ("W", r"^[^<(]*(?:cache|kv_buffer|store_kv|pagedkv|update_kv|set_rows)"),
        *_GENERAL,
    ),
    "elementwise": _GENERAL,
    "normalization": (("N", ""),),
    "rope": (("R", ""),),
    "quantization": (("G", _ACTIVATION), ("Q", "")),
    "communication": (("F", r"^[^<(]*(?:norm|fusion)"), ("C", "")),
}
# Inductor names a pointwise kernel or a reduction after its neighbours too, products and collectives included.
_COMPILED = re.compile(r"triton_(?:poi|red|per|for)_")
_COMPILED_RULES = (
    ("e", r"embedding.*(?:rsqrt|_norm)"),
    ("N", r"rsqrt|rms_norm|layer_norm"),
    ("G", _ACTIVATION),
    ("E", r"embedding"),
    ("S", r"argmax"),
    ("Q", r"quant|clamp.*reciprocal|abs.*max"),
    ("i", ""),
)


def kind_of(name: str, kernel_class: str) -> str:
    name = name.lower().replace("(anonymous namespace)::", "").replace("<unnamed>::", "")
    rules = _COMPILED_RULES if _COMPILED.search(name) else _RULES.get(kernel_class, ())
    return next((letter for letter, pattern in rules if re.search(pattern, name)), "?")
