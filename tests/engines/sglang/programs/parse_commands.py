"""Takes the commands in $COMMANDS through SGLang's parser, and lets it resolve and check them as on a GPU."""

import argparse
import dataclasses
import json
import os
from pathlib import Path

from sglang.srt.server_args import ServerArgs, prepare_server_args

NAMES = (
    *("max_running_requests", "max_running_requests_cap", "chunked_prefill_size", "max_prefill_tokens"),
    *("max_total_tokens", "mem_fraction_static", "kv_cache_dtype", "quantization", "tokenizer_worker_num"),
    *("enable_mixed_chunk", "disable_overlap_schedule", "disable_radix_cache", "speculative_algorithm"),
)


def resolved(words):
    arguments = prepare_server_args(words)
    is_lazy = hasattr(arguments, "resolve_once")  # from 1.0 on
    if is_lazy:
        arguments.resolve_once()
    arguments.check_server_args()
    return arguments.resolved_dict() if is_lazy else dataclasses.asdict(arguments)


def settled(words):
    arguments = resolved(words)
    found = {name: arguments.get(name) for name in NAMES}
    for phase, graphs in arguments["cuda_graph_config"].items():
        found[f"{phase}_graphs"] = {"disabled": "none", "full": "whole"}.get(graphs["backend"], "pieces")
        found[f"{phase}_largest"] = max(graphs["bs"] or [0])
    return found


def outcome(words):
    try:
        return settled(words)
    except (Exception, SystemExit) as error:
        return {"refused": repr(error)}


parser = argparse.ArgumentParser()
ServerArgs.add_cli_args(parser)
flags = {flag: action.dest for flag, action in parser._option_string_actions.items()}
print("result:", json.dumps([*map(outcome, json.loads(Path(os.environ["COMMANDS"]).read_text())), flags]))
