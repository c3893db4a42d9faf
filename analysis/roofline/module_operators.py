"""Which operator a module belongs to, by its path. A module's range and its tensors so get the same one."""

import functools
import re

from harness.analysis.schema.operators import Operator

# In the order in which they run.
MATRIX_OPERATORS: tuple[Operator, ...] = (
    "qkv_proj", "o_proj", "router", "gate_up_proj", "down_proj", "experts", "other",
)  # fmt: skip
_IN_ATTENTION = r"(?:attn|attention)\."
# The first pattern that is found wins. Every part of the path ends with a dot. A pattern without `$` also takes what
# lies inside its module, such as an adapter, or a tensor.
_RULES: tuple[tuple[Operator, str], ...] = (
    # vLLM's module of experts may also hold their router and the shared expert.
    ("experts", r"^(?!.*(?:shared_expert|[._]gate\.)).*(?:experts|moe\.(?:input|output)_linear)\."),
    ("norm", r"(?:norm|\bln)\w*\.$"),
    ("lm_head", r"\b(?:lm_head|embed_out)\."),
    ("other", r"\bper_layer_|latent_proj"),
    # Attention's own gate is made from the layer's input, as the queries are.
    ("qkv_proj", rf"{_IN_ATTENTION}(?!o_proj)(?:\w+\.)*(?:\w+_)?gate(?:_proj)?\."),
    # A shared expert's gate weighs an expert for each token, as the router does.
    ("router", r"router|\.(?:_?gate|(?:shared_)?expert_gate)\."),
    ("o_proj", rf"[._](?:o_proj|out_proj)|{_IN_ATTENTION}(?:c_proj|dense|wo)\."),
    ("qkv_proj", r"[qkv](?:_[ab])?_proj|\.(?:in_proj\w*|x_proj|dt_proj|c_attn|query_key_value|[Ww]qkv)\."),
    # These run before the indexer's own kernels, among the products that make attention's inputs.
    ("qkv_proj", r"\.indexer\.(?:wq_b|wk|(?:wk_)?weights_proj)\."),
    ("down_proj", r"[._](?:down_proj|c_proj|fc2|fc_out|4h_to_h|output_linear)|\.w2\."),
    ("gate_up_proj", r"[._](?:gate_proj|up_proj|c_fc|fc1|fc_in|h_to_4h|input_linear)|\.w(?:1|3|13)\."),
    ("activation", r"\.(?:act|act_fn|activation_fn)\.$"),
    ("rope", r"\.rotary_emb\w*\.$"),
    ("embedding", r"\b(?:embed_tokens|embed_in|embed_positions|word_embeddings|wte|wpe)\.$"),
)
_MIXER = re.compile(r"attn|attention|mamba|mixer|conv\.")


@functools.lru_cache(maxsize=4096)
def module_operator(path: str) -> Operator | None:
    """None for a module that holds several operators, as `self_attn` does, and for a name that is not known."""
    for operator, pattern in _RULES:
        if re.search(pattern, f"{path}."):
            return operator
    return None


def matrix_operator(name: str) -> Operator:
    """For a tensor within a layer. Its work must count somewhere, even if its module's name is not known."""
    operator = module_operator(name)
    if operator is not None and operator in MATRIX_OPERATORS:
        return operator
    if _MIXER.search(name):
        return "qkv_proj"
    return "other"
