"""Every advised setting, merged into many forms of a user's command, through SGLang's own parser and checks."""

import json
import os
import shlex
import shutil
import subprocess
from dataclasses import replace
from pathlib import Path

import pytest

from harness.analysis.diagnosis import DiagnosisOptions
from harness.analysis.diagnosis.advice.engines import levers_of
from harness.analysis.diagnosis.advice.merge.own_form import in_own_form
from harness.analysis.diagnosis.advice.words import as_typed
from harness.analysis.diagnosis.context import read_context
from harness.analysis.pipeline import summarize
from harness.analysis.roofline.shapes import shape_path
from harness.analysis.runfolder.sglang_command import SglangCommand, name_of
from harness.config.server_config import with_config_file
from harness.tune import commands
from tests.conftest import RUNS
from tests.loads import SGLANG_OPTIONS

FILES = {
    "eager.yaml": "disable-decode-cuda-graph: true\ndisable-prefill-cuda-graph: true\nenable-mixed-chunk: false\n",
    "sizes.yaml": "cuda-graph-config: {decode: {bs: [1, 8, 32]}}\nmax-running-requests: 32\nmax-total-tokens: 4Ki\n",
    "graphs.yaml": "cuda-graph-config:\n  decode: {max_bs: 16}\n  prefill: {backend: disabled}\n",
}
NO_GRAPHS = {"cuda_graph_backend_decode": "disabled", "cuda_graph_backend_prefill": "disabled"}


def graphs_on(with_prompt):
    return lambda levers: levers.graphs_on(with_prompt=with_prompt).setting


def larger_graphs(size, with_prompt):
    return lambda levers: levers.larger_graphs(size, with_prompt=with_prompt)


def slots(levers):
    return levers.more_slots(32, 64).setting


def budget(levers):
    return levers.more_tokens(levers.context.limits.token_budget, speculates=False).setting


# The lever, what the server had resolved, what it must then resolve, and the forms of the user's own flags.
CASES = [
    (
        graphs_on(False),
        NO_GRAPHS,
        {"decode_graphs": "whole"},
        "--disable-decode-cuda-graph",
        "--disable-decode-cuda --disable-prefill-cuda-graph",
        "--cuda-graph-backend-decode=disabled --disable-decode-cuda-graph",
        """--cuda-graph-config '{"decode": {"backend": "disabled"}}' --cuda-graph-backend-decode full""",
        "--config eager.yaml",
    ),
    (
        graphs_on(True),
        NO_GRAPHS,
        {"prefill_graphs": "pieces"},
        *("--cuda-graph-backend-prefill disabled", "--config eager.yaml"),
    ),
    (graphs_on(True), NO_GRAPHS, {"prefill_graphs": "pieces", "decode_largest": 16}, "--config graphs.yaml"),
    (
        larger_graphs(64, False),
        {},
        {"decode_largest": 64},
        *("", "--cuda-graph-max-bs-decode 8", "--cuda-graph-max-bs-dec=8", "--config sizes.yaml"),
        "--cuda-graph-bs-decode 1 2 4 8 --cuda-graph-max-bs-decode 8",
        """--cuda-graph-config='{"decode":{"bs":[1,8]}}' --cuda-graph-bs-decode 1 2""",
    ),
    (larger_graphs(64, False), {}, {"decode_largest": 64, "prefill_graphs": "none"}, "--config graphs.yaml"),
    (
        larger_graphs(1024, True),
        {},
        {"prefill_largest": 1024},
        *("--cuda-graph-max-bs-prefill 256", "--cuda-graph-bs-prefill 64 256"),
    ),
    (
        slots,
        {"max_running_requests": 32, "cuda_graph_bs_decode": [1, 8, 32], "cuda_graph_max_bs_decode": 32},
        {"max_running_requests": 64, "decode_largest": 64},
        *("--max-running-requests=32 --cuda-graph-bs-decode 1 8 32", "--config sizes.yaml"),
    ),
    (budget, {"chunked_prefill_size": 512}, {"chunked_prefill_size": 1024}, "--chunked-prefill 512"),
    (
        budget,
        {"chunked_prefill_size": 16384},
        {"chunked_prefill_size": 32768, "max_prefill_tokens": 32768},
        "--chunked-prefill-size 16384",
    ),
    (
        budget,
        {"chunked_prefill_size": -1, "max_prefill_tokens": 2000},
        {"chunked_prefill_size": -1, "max_prefill_tokens": 4000},
        "--chunked-prefill-size -1 --max-prefill-tokens 2k",
    ),
    (
        lambda levers: levers.larger_cache(),
        {"max_total_tokens": 4096},
        {"max_total_tokens": 8192},
        "--config sizes.yaml",
    ),
    (lambda levers: levers.larger_cache(), {"mem_fraction_static": 0.5}, {"mem_fraction_static": 0.89}, "--mem-fr 0.5"),
    (lambda levers: levers.narrow_cache(), {}, {"kv_cache_dtype": "fp8_e4m3"}, "", "--kv-cache-dtype auto"),
    (lambda levers: levers.narrow_weights(), {}, {"quantization": "fp8"}, ""),
    (lambda levers: levers.more_front_ends(), {}, {"tokenizer_worker_num": 2}, "", "--tokenizer-worker-num=1"),
    (lambda levers: levers.mixed_steps(), {}, {"enable_mixed_chunk": True}, "", "--config eager.yaml"),
    (lambda levers: levers.overlap(), {}, {"disable_overlap_schedule": False}, "--disable-overlap-schedule"),
]
# Each is for the releases that still have, or already have, its first flag.
CASES_OF_SOME_RELEASES = {
    "--cuda-graph-max-bs": (
        larger_graphs(64, False), {}, {"decode_largest": 64}, "--cuda-graph-max-bs 8", "--cuda-graph-bs 1 2 4"
    ),
    "--disable-piecewise-cuda-graph": (
        graphs_on(False), NO_GRAPHS, {"decode_graphs": "whole"}, "--disable-cuda-graph"
    ),
    "--max-running-requests-cap": (
        slots,
        {"max_running_requests": 128, "max_running_requests_cap": 32},
        {"max_running_requests": 128, "max_running_requests_cap": 64},
        "--max-running-requests 128 --max-running-requests-cap 32",
    ),
}  # fmt: skip
VARIED = [
    ("--cuda-graph-max-bs-decode {x} --cuda-graph-bs-decode 1 8 32", "64", {"decode_largest": 64}),
    ("--config graphs.yaml --cuda-graph-max-bs-decode={x}", "32", {"decode_largest": 32, "prefill_graphs": "none"}),
    ("--config sizes.yaml --max-running-requests {x}", "8", {"max_running_requests": 8, "decode_largest": 32}),
]


@pytest.fixture
def serve(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(shape_path("tiny"), tmp_path / "config.json")
    for name, text in FILES.items():
        (tmp_path / name).write_text(text)
    start = ["sglang", "serve", "--model-path", str(tmp_path), "--device", "cuda", "--attention-backend", "triton"]
    return lambda own: [*start, "--sampling-backend", "pytorch", *shlex.split(own)]


def ways_to_follow(advice, command):
    """As a reader of the words would, and as `harness tune` does."""
    typed = as_typed(advice, in_profile=False)
    by_words = [*command, *shlex.split(typed)]
    if typed.startswith("without "):
        by_words = [word for word in command if word != typed.removeprefix("without ")]
    return by_words, commands.with_flags(command, commands.advised_flags(advice))


def followed(case, serve, context):
    """Each command that follows the advice, with what SGLang must make of it."""
    lever, options, outcome, *forms = case
    for command in map(serve, forms):
        run = replace(
            context,
            command=command,
            config_words=with_config_file(command).file_words,
            engine_options=SGLANG_OPTIONS | options,
        )
        advice = in_own_form(lever(levers_of(run)).advised("Why.", ["tpot"], 0.5), run)
        assert advice["merge_into"] is None
        yield from (((*words,), outcome) for words in ways_to_follow(advice, command))


def misread_spellings(flags):
    """Of all that argparse takes for one of `flags`, those of a known setting that we miss, or take for one wrongly."""
    taken = dict(flags)
    for start in {flag[:length] for flag in flags if flag.startswith("--") for length in range(3, len(flag))}:
        if start not in flags and len(matches := [flag for flag in flags if flag.startswith(start)]) == 1:
            taken[start] = flags[matches[0]]
    # These are switches that stand for a back end of the prefill's graphs. We know the first as a switch.
    apart = ("--disable-pi", "--enable-br", "--enforce-p")
    return {
        spelling: name
        for spelling, dest in taken.items()
        if (name := name_of(spelling)) != dest
        and {name, dest} & {*SglangCommand.KNOWN_NAMES}
        and not spelling.startswith(apart)
    }


def test_sglang_takes_each_merged_setting_and_keeps_the_users_own(sglang_python, serve, tmp_path):
    context = read_context(summarize([RUNS / "quick-h100"]), DiagnosisOptions(), None, None)
    context = replace(context, engine="sglang", engine_version=None, profile=None, cache={"capacity_tokens": 4096})
    expected = dict(pair for case in CASES for pair in followed(case, serve, context))
    expected |= {(*commands.with_values(serve(own), {"x": value}),): outcome for own, value, outcome in VARIED}
    if_known = {flag: dict(followed(case, serve, context)) for flag, case in CASES_OF_SOME_RELEASES.items()}
    clash = (*serve("--chunked-prefill-size 100 --page-size 64"),)  # shows that the checks are in force
    asked = [*expected, *(words for some in if_known.values() for words in some), clash]
    (tmp_path / "commands.json").write_text(json.dumps([words[2:] for words in asked]))

    program = Path(__file__).with_name("programs") / "parse_commands.py"
    env = os.environ | {"COMMANDS": "commands.json", "HF_HUB_OFFLINE": "1"}
    done = subprocess.run([sglang_python, program], env=env, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    *outcomes, flags = json.loads(done.stdout.rpartition("result:")[2])
    settled = dict(zip(asked, outcomes, strict=True))

    assert misread_spellings(flags) == {}
    assert "page_size" in settled[clash]["refused"]
    expected |= {words: outcome for flag in if_known.keys() & flags for words, outcome in if_known[flag].items()}
    wrong = {
        shlex.join(words[10:]): settled[words].get("refused") or {name: settled[words][name] for name in outcome}
        for words, outcome in expected.items()
        if not outcome.items() <= settled[words].items()
    }
    assert wrong == {}
