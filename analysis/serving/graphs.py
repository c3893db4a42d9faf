"""Which steps each of vLLM's graph modes does not replay as well as it could."""

from collections.abc import Mapping
from typing import Any

# At best a step with a prompt runs in pieces of graphs, and one without in a single graph.
_NO_GRAPH_FOR_PROMPTS = ("NONE", "FULL_DECODE_ONLY")
_NO_WHOLE_GRAPH_FOR_DECODES = ("NONE", "PIECEWISE")


def mode_leaves_out(options: Mapping[str, Any], *, with_prompt: bool) -> bool:
    modes = _NO_GRAPH_FOR_PROMPTS if with_prompt else _NO_WHOLE_GRAPH_FOR_DECODES
    return options.get("cudagraph_mode") in modes


def has_no_graphs(options: Mapping[str, Any]) -> bool:
    return bool(options.get("enforce_eager")) or options.get("cudagraph_mode") == "NONE"


def decodes_in_pieces(options: Mapping[str, Any]) -> bool:
    """Whether a step without a prompt runs in graphs, but with its attention launched between them."""
    return mode_leaves_out(options, with_prompt=False) and not has_no_graphs(options)
