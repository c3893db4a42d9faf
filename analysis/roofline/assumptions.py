"""What the count of a model rests on, in sentences."""

from collections import Counter

from harness.analysis.base import numbers
from harness.analysis.roofline.layout import DraftModel, Layout
from harness.analysis.roofline.model import ModelSpec

_BASES = {
    "loaded": "The weights are counted from the tensors that the engine loaded.",
    "checkpoint": "The weights are counted from the checkpoint's tensors.",
    "config": "The weights are counted from its config.",
}


def model_assumptions(model: ModelSpec, speculates: bool = False) -> list[str]:
    sampled = "each request's last token" + (" and its drafted ones" if speculates else " only")
    layout = model.layout
    kind = "model" if layout.state_bytes_per_request else "transformer"
    cache = f"{numbers.size(layout.cache_bytes_per_token).text} of KV cache per token"
    stated = [
        f"{model.name} is taken as a decoder-only {kind} of {len(layout.layers)} layers and "
        f"{layout.parameters / 1e6:,.1f} million parameters, with {layout.weight_bits:g}-bit weights, a "
        f"{round(layout.head.bits, 2):g}-bit LM head and {cache if layout.caches else 'no KV cache'}.",
        _BASES[model.basis],
        doubt(model),
        _other_widths(layout),
        _draft(layout.draft) if layout.draft else "",
        f"FLOPs are 2 per weight and token, plus causal attention, with the LM head on {sampled}.",
        "Bytes are the least that a step must move: the weights and the KV cache once, and the inputs and outputs of "
        "attention and the matrix products. Unfused kernels and copies move more.",
    ]
    if experts := next((matrix for matrix in layout.matrices if matrix.copies > 1), None):
        stated.append(
            f"Each token goes to {experts.active} of {experts.copies} experts, chosen evenly at random, and through "
            f"{layout.active_parameters / 1e6:,.0f} million parameters."
        )
    attentions = [layer.attention for layer in layout.layers if layer.attention]
    for (window, chunked), count in Counter((a.window_tokens, a.chunked) for a in attentions).items():
        if window:
            reach = f"within chunks of {window:,} tokens" if chunked else f"to the last {window:,} tokens"
            stated.append(f"{count} layers attend {reach} only.")
    if sparse := [attention for attention in attentions if attention.top_tokens]:
        stated.append(
            f"{len(sparse)} layers attend to {sparse[0].top_tokens:,} tokens at most. In "
            f"{sum(attention.indexer is not None for attention in sparse)} of them an indexer picks these, by scoring "
            "the whole context against an FP8 cache of its own."
        )
    if recurrent := sum(layer.state is not None for layer in layout.layers):
        size = numbers.size(layout.state_bytes_per_request).text
        stated.append(f"{recurrent} layers keep a state of {size} per request in all, which a step reads and writes.")
    return [sentence for sentence in stated if sentence]


def doubt(model: ModelSpec) -> str:
    """Why the count may be wrong, or nothing."""
    if model.checked:
        return ""
    unchecked = f"Its architecture ({model.family or 'no model_type'}) is not one that we have checked"
    if model.basis == "config":
        return f"{unchecked}: compare this count with the model's stated size, or give --model its checkpoint."
    return f"{unchecked}, so its attention and KV cache may differ from what is assumed."


def _draft(draft: DraftModel) -> str:
    if not (model := draft.model):
        return ""
    source = "estimated from the target's shape" if draft.estimated else "counted as the engine loaded it"
    layers = "one layer" if len(model.layers) == 1 else f"{len(model.layers)} layers"
    return (
        f"The draft model is {source}: {layers} and an LM head of {model.head.rows:,} rows. Each of a step's "
        f"passes ({draft.passes}) takes a token through {model.active_parameters / 1e6:,.0f} million parameters."
    )


def _other_widths(layout: Layout) -> str:
    usual = layout.weight_bits
    others = [matrix for matrix in layout.matrices if abs(matrix.bits - usual) > 1 and matrix.operator != "router"]
    if not others:
        return ""
    widths = " or ".join(f"{bits:g}" for bits in sorted({round(matrix.bits, 1) for matrix in others}))
    operators = ", ".join(dict.fromkeys(matrix.operator for matrix in others))
    return f"{sum(matrix.weights for matrix in others) / 1e6:,.1f} million weights in {operators} have {widths} bits."
