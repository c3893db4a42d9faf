"""Causes and advice for SGLang, which runs prompts in steps of their own. The steps' times are made up and known."""

import pytest

import harness
from harness.analysis.runfolder.engines import read_command
from harness.analysis.runfolder.sglang_command import SglangCommand
from harness.analysis.schema.serving import TIME_CAUSES
from tests.loads import SGLANG_OPTIONS, preempting, request, write_load

A, B, C = "r0-0", "r0-1", "r0-2"
DECODE = (0, 1)
LAUNCH = ["python3", "-m", "sglang.launch_server", "--model-path", "model"]
# B's prompt stops A's stream twice, and C waits for a slot. The host pauses before each of B's chunks and after them.
STEPS = [
    (0, 20, {A: (100, 0)}),
    (20, 30, {A: DECODE}),
    (32, 60, {B: (512, 0)}),
    (62, 90, {B: (512, 0)}),
    (92, 100, {A: DECODE, B: DECODE}),
    (100, 110, {A: DECODE, B: DECODE}),
    (110, 130, {C: (100, 0)}),
]
REQUESTS = [
    request(0, 0, 20, 110, output=4),
    request(1, 25, 90, 110, prompt=1024, output=3),
    request(2, 26, 130, 130, output=1),
]


def analyzed(path, own="", *, load=(REQUESTS, STEPS), cache=None, slo=None, **options):
    given = {"engine": "sglang", "options": SGLANG_OPTIONS | options, "command": [*LAUNCH, *own.split()]}
    return harness.analyze(write_load(path, load[0], steps=load[1], cache=cache, **given), slo=slo)


def parts(result, number):
    [row] = result.load_requests.query(f"request == {number}").to_dict("records")
    return {cause: round(row[f"{cause}_ms"], 6) for cause in TIME_CAUSES if round(row[f"{cause}_ms"], 6)}


def advice(result):
    return {each["flag"]: each["value"] for each in result.summary["findings"]["advice"]}


def test_a_stream_that_stops_for_a_prompt_loses_that_time_to_it_and_does_not_wait(tmp_path):
    result = analyzed(tmp_path, slo="tpot=20")
    assert parts(result, 0) == {"own_prefill": 20, "decode": 30, "others_prefill": 60}
    assert parts(result, 1) == {"waiting": 5, "own_prefill": 60, "decode": 20}
    assert parts(result, 2) == {"waiting": 84, "own_prefill": 20}
    (load,) = result.summary["loads"]
    assert load["misses"]["cause"] == "others_prefill"
    assert load["slowest"][0]["explanation"] == "lost 60.0 ms to request 1's 1,024-token prompt"
    # Mixed into both chunks, A would have been spared two decode steps, of the streams' 110 ms.
    assert load["steps"]["prompts_alone"]["tpot_share"] == pytest.approx(20 / 110)
    assert advice(result) == {"--enable-mixed-chunk": True}


NO_PROMPT_GRAPHS = {"cuda_graph_backend_prefill": "disabled", "cuda_graph_bs_prefill": []}
NO_DECODE_GRAPHS = {"cuda_graph_backend_decode": "disabled", "cuda_graph_bs_decode": []}


@pytest.mark.parametrize(
    ("own", "options", "expected"),
    [
        ("", {}, {}),
        ("--max-running-requests 2", {"max_running_requests": 2}, {"--max-running-requests": 4}),
        ("--max-running-requests-cap 2", {"max_running_requests_cap": 2}, {"--max-running-requests-cap": 4}),
        ("--chunked-prefill 512", {"chunked_prefill_size": 512}, {"--chunked-prefill": 1024}),
        (
            "--dp 2 --enable-dp-attention",
            {"chunked_prefill_size": 512, "dp_size": 2, "enable_dp_attention": True},
            {"--chunked-prefill-size": 2048},
        ),
        ("", {"cuda_graph_bs_decode": [1]}, {"--cuda-graph-max-bs-decode": 2}),
        ("--cuda-graph-bs 1", {"cuda_graph_bs_decode": [1]}, {"--cuda-graph-bs": [1, 2]}),
        ("", {"cuda_graph_bs_prefill": [128]}, {"--cuda-graph-max-bs-prefill": 512}),
        ("--cuda-graph-backend-prefill disabled", NO_PROMPT_GRAPHS, {"--cuda-graph-backend-prefill": "breakable"}),
        ("--disable-decode-cuda-graph", NO_DECODE_GRAPHS, {"--disable-decode-cuda-graph": False}),
        ("--disable-cuda-graph", NO_DECODE_GRAPHS | NO_PROMPT_GRAPHS, {"--disable-cuda-graph": False}),
        pytest.param("", NO_DECODE_GRAPHS | NO_PROMPT_GRAPHS, {}, id="graphs that SGLang turned off itself"),
    ],
)
def test_advice_names_the_limit_in_the_users_own_flags(tmp_path, own, options, expected):
    assert advice(analyzed(tmp_path, own, **options)) == {"--enable-mixed-chunk": True} | expected


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"max_total_tokens": 104}, {"--max-total-tokens": 208}),
        ({"max_total_tokens": 5000, "mem_fraction_static": 0.5}, {"--mem-fraction-static": 0.85}),
        ({"mem_fraction_static": 0.9}, {}),
    ],
)
def test_a_full_cache_gets_the_setting_that_bounds_it(tmp_path, options, expected):
    options |= {"kv_cache_dtype": "fp8_e4m3", "enable_mixed_chunk": True}
    assert advice(analyzed(tmp_path, load=preempting(), cache={"capacity_tokens": 104}, **options)) == expected


@pytest.mark.parametrize(
    ("command", "is_sglang"),
    [
        ("/opt/vllm/bin/python -m sglang.launch_server --model m", True),
        ("docker run --name vllm lmsysorg/sglang:latest sglang serve m", True),
        ("./serve.sh --max-running-requests 8", True),
        ("/opt/sglang/bin/vllm serve sglang/draft --served-model-name sglang", False),
        ("./serve.sh --max-num-seqs 8", False),
    ],
)
def test_a_command_is_read_by_the_rules_of_the_engine_that_it_starts(command, is_sglang):
    assert isinstance(read_command(command.split()), SglangCommand) == is_sglang
