"""What a simulation needs beyond the measured steps, in words."""

from collections.abc import Iterable

from harness.analysis.predict.coverage import Assumption, ModelCoverage, Quantity, UnseenKind

KIND_WORDS: dict[UnseenKind, str] = {
    "full_graph": "decode steps in one CUDA graph",
    "piecewise_graphs": "steps in piecewise CUDA graphs",
    "no_graph": "steps outside CUDA graphs",
    "gpu_bound_prompt": "prompt steps so large that the GPU bounds them",
}
_BEYOND: dict[Quantity, str] = {
    "step_tokens": "steps of over {measured:,} tokens (up to {simulated:,})",
    "gpu_bound_tokens": "the GPU's own time for steps of over {measured:,} tokens (up to {simulated:,})",
    "requests": "steps of over {measured:,} requests (up to {simulated:,})",
    "context_tokens": "steps that read over {measured:,} tokens of context (up to {simulated:,})",
    "attention_pairs": "prompt steps with up to {times:.1f} times as much attention as any measured",
}
_ASSUMED: dict[Assumption, str] = {
    "full_graph": f"a few {KIND_WORDS['full_graph']}",
    "piecewise_graphs": f"a few {KIND_WORDS['piecewise_graphs']}",
    "no_graph": f"a few {KIND_WORDS['no_graph']}",
    "uncompiled": "the other value of enforce-eager, which also changes the kernels",
    "cache_layout": "a full cache with windows or states, whose blocks are estimated",
    "fewer_drafts": "steps with shorter drafts or none, which are the measured ones less the drafts' cost",
}


def beyond_measured(coverages: Iterable[ModelCoverage]) -> list[str]:
    """Each quantity once, at its largest."""
    every = list(coverages)
    extents = sorted((extent for coverage in every for extent in coverage.beyond), key=lambda extent: extent.simulated)
    largest = {extent.quantity: extent for extent in extents}
    beyond = [
        words.format(**vars(extent), times=extent.simulated / max(extent.measured, 1))
        for quantity, words in _BEYOND.items()
        if (extent := largest.get(quantity))
    ]
    return [*beyond, *dict.fromkeys(_ASSUMED[one] for coverage in every for one in coverage.assumed)]
