"""Every advised setting, merged into many forms of a user's command, through vLLM's own parser and config checks."""

import json
import re
import shlex
import shutil
from dataclasses import replace
from typing import NamedTuple

import pytest

from harness.analysis.base.secrets import mask_command
from harness.analysis.diagnosis import DiagnosisOptions
from harness.analysis.diagnosis.advice.merge.own_form import in_own_form
from harness.analysis.diagnosis.advice.setting import EngineSetting
from harness.analysis.diagnosis.advice.vllm import VllmLevers
from harness.analysis.diagnosis.advice.words import as_typed
from harness.analysis.diagnosis.context import read_context
from harness.analysis.pipeline import summarize
from harness.analysis.roofline.shapes import shape_path
from harness.analysis.runfolder.vllm_command import KNOWN_NAMES, name_of
from harness.config.server_config import with_config_file
from harness.tune import commands
from tests.conftest import RUNS
from tests.engines.vllm.conftest import result_of
from tests.tune.conftest import server

NEWER_FROM = (0, 35)
OWN = "cudagraph_specialize_lora"  # stands for whatever else the user's compilation config holds
FILES = {
    "eager.yaml": "enforce-eager: true\nasync-scheduling: false\n",
    "mode.yaml": f"compilation_config:\n  cudagraph_mode: PIECEWISE\n  {OWN}: false\n",
    "dotted.yaml": f"compilation-config.cudagraph_mode: NONE\ncompilation-config.{OWN}: 'false'\n",
    "sizes.yaml": "cudagraph-capture-sizes: [1, 8, 64]\nmax-num-seqs: 64\nmax-num-batched-tokens: 2048\n",
    "largest.yaml": f"""compilation-config: '{{"max_cudagraph_capture_size": 64, "{OWN}": false}}'\n""",
    "scheduled-budget.yaml": "max-num-batched-tokens: 1024\nmax-num-scheduled-tokens: 256\n",
    "active.yaml": "max-num-seqs: 64\nmax_num_active_seqs: 16\n",
    "front.yaml": "api-server-count: 2\n",
    "budget.yaml": "max_num_seqs: 256\nmax_num_batched_tokens: 256\n",
}


class Case(NamedTuple):
    own: str
    setting: EngineSetting
    expected: dict


def cases(setting, expected, *forms):
    return [Case(form, setting, expected | ({OWN: False} if OWN in form else {})) for form in forms]


def setting_of(name, value):
    return VllmLevers.setting("any", name, value)


GRAPHS = {"cudagraph_mode": "FULL_AND_PIECEWISE"}
LARGE, KEPT = {"max_cudagraph_capture_size": 1024}, {OWN: False}
CASES = [
    *cases(
        setting_of("compilation_config.cudagraph_mode", "FULL_AND_PIECEWISE"),
        GRAPHS,
        f"""--compilation-config '{{"cudagraph_mode": "PIECEWISE", "{OWN}": false, "pass_config": {{}}}}'""",
        f"""--compilation_config='{{"cudagraph_mode": "NONE", "{OWN}": false}}'""",
        f"""-cc '{{"cudagraph_mode": "FULL_DECODE_ONLY", "mode": 0, "{OWN}": false}}'""",
        f"-cc.cudagraph_mode=PIECEWISE -cc.{OWN}=false",
        f"--compilation_config.{OWN} false --compilation-config.cudagraph_mode NONE",
        f"--compilation-config.cudagraph_mode NONE -cc.cudagraph_mode PIECEWISE -cc.{OWN} false",
        f"""--compilation-conf '{{"cudagraph_mode": "PIECEWISE", "{OWN}": false}}'""",
        f"--compilation-conf.cudagraph_mode NONE --compilation_conf.{OWN} false",
        "--optimization 0",
        *("-O0", "-O 1", f"-O=0 -cc.{OWN} false", "--optimization-level 0", "-cc.mode NONE -cc.cudagraph_mode NONE"),
    ),
    *cases(
        setting_of("compilation_config.cudagraph_mode", "FULL_AND_PIECEWISE"),
        GRAPHS | KEPT,
        "--config mode.yaml",
        "--config dotted.yaml",
    ),
    *cases(
        setting_of("max_cudagraph_capture_size", 1024),
        LARGE,
        "",
        "--max_cudagraph_capture_size=64",
        "--cudagraph-capture-sizes 1 8 64 --max-num-seqs 64",
        "--cudagraph-capture-sizes 1 8 64 --max-cudagraph-capture-size 64",
        f"""-cc '{{"cudagraph_capture_sizes": [1, 8, 64], "max_cudagraph_capture_size": 64, "{OWN}": false}}'""",
        f"-cc.max_cudagraph_capture_size 64 -cc.{OWN} false",
        f"--compilation-config.cudagraph_capture_sizes '[1,8]' --compilation-config.{OWN}=false",
        "-cc.cudagraph_capture_sizes+ 1,8 -cc.cudagraph_capture_sizes+ 64 --max-cudagraph-capture-size 64",
        f"""-cc '{{"{OWN}": false}}'""",
        "--config sizes.yaml",
        "--cudagraph-capture 1 8 64 --max-cudagraph 64",
    ),
    *cases(setting_of("max_cudagraph_capture_size", 1024), LARGE | KEPT, "--config largest.yaml"),
    *cases(
        setting_of("enforce_eager", False),
        GRAPHS | {"enforce_eager": False},
        *("--enforce-eager", "--enforce_eager -O2", "--config eager.yaml", "--config eager.yaml --enforce-eager"),
        "--enforce-e",
    ),
    *cases(
        setting_of("async_scheduling", True), {"async_scheduling": True}, "--no-async-scheduling", "--config eager.yaml"
    ),
    *cases(
        setting_of("max_num_seqs", 512),
        {"max_num_seqs": 512},
        *("--max_num_seqs=256", "--max-num-seqs 256 --max-num-batched-tokens 0.3k", "--config budget.yaml"),
        "--max-num-seq 256 --max-num-batched 256",
    ),
    *cases(setting_of("max_num_seqs", 4096), {"max_num_seqs": 4096}, "--max-num-seqs 2048"),
    *cases(setting_of("max_num_batched_tokens", 4096), {"max_num_batched_tokens": 4096}, "--max-num-batched-tokens=2K"),
    *cases(
        setting_of("max_num_batched_tokens", 1024),
        {"max_num_batched_tokens": 1024, "max_num_scheduled_tokens": 1024},
        "--max-num-batched-tokens 512 --max-num-scheduled-tokens 512",
    ),
    *cases(
        setting_of("max_num_scheduled_tokens", 512),
        {"max_num_batched_tokens": 1024, "max_num_scheduled_tokens": 512},
        "--max-num-batched-tokens 1024 --max-num-scheduled-tokens 256",
        "--max_num_scheduled_tokens=256 --max-num-batched-tokens 1K",
        "--config scheduled-budget.yaml",
    ),
    *cases(
        setting_of("api_server_count", 4),
        {"api_server_count": 4},
        *("", "--api-server-count 2", "--api_server_count=2", "-asc 2", "--config front.yaml"),
    ),
    *cases(setting_of("quantization", "fp8"), {"quantization": "fp8"}, ""),
    *cases(setting_of("kv_cache_dtype", "fp8"), {"cache_dtype": "fp8"}, "--kv_cache_dtype auto"),
    *(
        Case(f"--{name}={own}", setting_of(name, value), {name: value})
        for name, own, value in (
            ("gpu_memory_utilization", 0.5, 0.95),
            ("kv_cache_memory_bytes", "1G", 2**31),
            ("num_gpu_blocks_override", 100, 200),
        )
    ),
]
NEWER_CASES = cases(
    setting_of("max_cudagraph_capture_size", 1024),
    LARGE,
    "-cc.max_decode_cudagraph_capture_requests 16",
    f"""-cc '{{"prefill_cudagraph_capture_token_sizes": [8, 64], "{OWN}": false}}'""",
    "-cc.prefill_cudagraph_capture_token_sizes '[8]' -cc.max_prefill_cudagraph_capture_tokens 64",
)
NEWER_CASES += cases(
    setting_of("max_num_seqs", 128),
    {"max_num_seqs": 128, "max_num_active_seqs": 128},
    "--max-num-seqs 64 --max-num-active-seqs 64",
)
NEWER_CASES += cases(
    setting_of("max_num_active_seqs", 32),
    {"max_num_seqs": 64, "max_num_active_seqs": 32},
    *(
        "--max-num-seqs 64 --max-num-active-seqs 16",
        "--max_num_active_seqs=16 --max-num-seqs=64",
        "--config active.yaml",
    ),
)
VARIED = [
    (f"""-cc '{{"{OWN}": false}}' -cc.cudagraph_mode {{x}}""", "PIECEWISE", {"cudagraph_mode": "PIECEWISE"} | KEPT),
    (f"-cc.{OWN} false --compilation-config.cudagraph_mode={{x}}", "NONE", {"cudagraph_mode": "NONE"} | KEPT),
    ("--config mode.yaml -cc {x}", '{"cudagraph_mode":"NONE"}', {"cudagraph_mode": "NONE"} | KEPT),
    ("--max-cudagraph-capture-size {x} --cudagraph-capture-sizes 1 8 64", "1024", LARGE),
    ("--max-cudagraph-capture-size {x} --config sizes.yaml", "32", {"cudagraph_capture_sizes": [1, 8, 12, 16, 24, 32]}),
    ("--config largest.yaml --max-cudagraph-capture-size {x}", "1024", LARGE | KEPT),
    ("--config largest.yaml --cudagraph-capture-sizes 1 {x}", "1024", LARGE | KEPT),
    ("--max-num-seqs {x} --max-num-batched-tokens 256", "512", {"max_num_seqs": 512}),
    ("--config budget.yaml --max-num-batched-tokens {x}", "128", {"max_num_batched_tokens": 128}),
]


@pytest.fixture(scope="module")
def release(vllm_python):
    (found,) = vllm_python.parent.parent.glob("lib/*/site-packages/vllm-[0-9]*.dist-info")
    return found.name.removeprefix("vllm-").removesuffix(".dist-info")


@pytest.fixture
def serve(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(shape_path("tiny"), tmp_path / "config.json")
    for name, text in FILES.items():
        (tmp_path / name).write_text(text)
    return lambda own: ["vllm", "serve", str(tmp_path), *shlex.split(own)]


def ways_to_follow(advice, command):
    """As a reader of the words would, as a program that reads the JSON would, and as `harness tune` does."""
    typed = as_typed(advice, in_profile=False)
    by_words = [*command, *shlex.split(typed)]
    if typed.startswith("without "):
        by_words = [word for word in command if word != typed.removeprefix("without ")]
    return by_words, [*command, *advice["arguments"]], commands.with_flags(command, commands.advised_flags(advice))


def misread_spellings(flags):
    """Of all that argparse takes for one of `flags`, those of a known setting that we miss, or take for one wrongly."""
    taken = dict(flags)
    for start in {flag[:length] for flag in flags if flag.startswith("--") for length in range(3, len(flag))}:
        matches = [flag for flag in flags if flag.startswith(start)]
        if len(matches) == 1:
            taken[start] = flags[matches[0]]
    apart = ("--no-long-prefill-token-threshold",)  # short for the negation of --long-prefill-token-threshold-adaptive
    read = {spelling: name_of(spelling) for spelling in taken if spelling not in apart}
    return {
        spelling: name
        for spelling, name in read.items()
        if name != taken[spelling] and {name, taken[spelling]} & {*KNOWN_NAMES}
    }


def test_vllm_takes_each_merged_setting_and_keeps_the_users_own(vllm_python, release, serve, tmp_path):
    context = read_context(summarize([RUNS / "quick-h100"]), DiagnosisOptions(), None, None)
    is_newer = tuple(map(int, re.findall(r"\d+", release)[:2])) >= NEWER_FROM
    expected = {}
    for own, setting, outcome in CASES + NEWER_CASES * is_newer:
        command = serve(own)
        file_words = with_config_file(command).file_words
        run = replace(
            context,
            engine="vllm",
            profile=None,
            engine_version=release,
            command=mask_command(command),
            config_words=file_words and mask_command(file_words),
            engine_options={} if "batched" in own or "budget" in own else {"max_num_batched_tokens": 2048},
        )
        advice = in_own_form(setting.advised("Why.", ["tpot"], 0.5), run)
        expected |= {(*words,): outcome for words in ways_to_follow(advice, command)}
        if file_words:  # tuning reads a file that the run did not record
            blind = in_own_form(setting.advised("Why.", ["tpot"], 0.5), replace(run, config_words=None))
            if blind["merge_into"]:
                subject = server(command=tuple(command))
                expected[*subject.command(subject.change_for(blind))] = outcome
    expected |= {(*commands.with_values(serve(own), {"x": value}),): outcome for own, value, outcome in VARIED}
    # These show that the checks are in force.
    clash, erasing = "--max-num-seqs 512 --max-num-batched-tokens 256", "--config mode.yaml -cc.cudagraph_mode NONE"
    expected |= {(*serve(erasing),): {OWN: True}}
    (tmp_path / "commands.json").write_text(json.dumps([words[1:] for words in (*expected, serve(clash))]))

    told = result_of(vllm_python, "parse_commands.py", COMMANDS="commands.json", HF_HUB_OFFLINE="1")
    *settled, refused, flags = told

    assert misread_spellings(flags) == {}
    assert "max_num_batched_tokens" in refused["refused"]
    wrong = {
        shlex.join(words[3:]): found.get("refused") or {name: found[name] for name in outcome}
        for (words, outcome), found in zip(expected.items(), settled, strict=True)
        if not outcome.items() <= found.items()
    }
    assert wrong == {}
