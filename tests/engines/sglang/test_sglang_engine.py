"""`harness profile --engine sglang`."""

import json

import pandas as pd
import pytest

from harness.config.profilefile import Overrides, load_profile
from harness.engines.sglang.arguments import check_settings
from tests.conftest import harness
from tests.engines.sglang.conftest import BACKENDS, ON_CPU
from tests.engines.vllm.conftest import counts

PROFILE = """
engine = "sglang"
batch_sizes = [1, 3]
repeats = 2
scenarios = [
    {name = "plain", prompt_tokens = 40, output_tokens = 40},
    {name = "long", prompt_tokens = 300, output_tokens = 2, batch_sizes = [1]},
    {name = "crowded", prompt_words = 5, output_tokens = 4, batch_sizes = [6]},
]
sglang = {context_length = 256, args = {chunked_prefill_size = 64, max_running_requests = 4}}
"""


def profile(python, home, *flags):
    (home / "profile.toml").write_text(PROFILE)
    backends = [f"--set=sglang.args.{name}={value}" for name, value in BACKENDS.items()]
    arguments = ("profile", home / "profile.toml", *backends, *flags, "-o", home / "run")
    return harness(*arguments, env=ON_CPU, python=python, status=1)


@pytest.fixture(scope="module")
def run(tmp_path_factory, sglang_python, nsys):
    home = tmp_path_factory.mktemp("profile")
    done = profile(sglang_python, home, "--single-load")
    return home / "run", json.loads(harness("analyze", home / "run", "--format", "json").stdout), done.stderr


def test_a_generations_steps_have_its_tokens_and_no_decode_too_many(run):
    steps = pd.read_csv(run[0] / "steps.csv").query("scenario == 'plain' and batch_size == 3 and run_pass == 'timed'")
    first = steps[steps["repeat"] == 1]
    assert first["prefill_tokens"].tolist() == [64, 56] + [0] * 39
    assert first["decode_tokens"].tolist() == [0, 0] + [3] * 39
    assert first["context_tokens"].iloc[-1] == 3 * 79


def test_requests_are_timed_within_their_generation(run):
    requests = pd.read_csv(run[0] / "requests.csv").query("scenario == 'plain' and run_pass == 'timed'")
    assert (len(requests), set(requests["output_tokens"]), set(requests["cached_tokens"])) == (8, {40}, {0})
    last_token_ms = requests["ttft_ms"] + 39 * requests["tpot_ms"]
    assert (requests["ttft_ms"].between(0, last_token_ms) & (last_token_ms <= requests["e2e_ms"] + 0.01)).all()


def test_the_trace_has_a_whole_prefill_and_three_windows_of_decode(run):
    assert counts(run[1], "plain", 3) == {"prefill": (2, 120, 0), "decode": (24, 0, 72)}


def test_a_cell_that_is_too_long_fails_alone_and_one_that_waits_is_named(run):
    assert "long needs 302 tokens a request, and SGLang allows 254" in run[2]
    assert [cell["timed"] for cell in run[1]["run"]["cells"]] == ["done", "done", "failed", "done"]
    (warning,) = (notice["message"] for notice in run[1]["warnings"] if notice["code"] == "partial_batch")
    assert "max_running_requests is 4: raise it to 6" in warning


def test_a_scheduler_that_cannot_start_gives_its_cause_and_a_remedy(sglang_python, tmp_path):
    said = profile(sglang_python, tmp_path, "--gpu-memory-utilization", 1e-9).stderr
    assert "SGLang cannot load random:tiny: " in said
    assert "change sglang.mem_fraction_static" in said


@pytest.mark.parametrize(
    ("assignment", "said"),
    [
        ("sglang.args.dp_size=2", "harness load -- sglang serve"),
        ("sglang.args.model_path=x", "--model"),
        ("sglang.max_running_requests=2", "at least 8"),
    ],
)
def test_settings_are_refused_before_sglang_is_imported(assignment, said):
    with pytest.raises(Exception, match=said) as refusal:
        check_settings(load_profile("quick", Overrides({"engine": "sglang", "batch_sizes": [8]}, [assignment])))
    assert refusal.value.exit_status == 2


def test_the_flags_with_vllms_names_set_sglangs_keys():
    given = load_profile("quick", Overrides({"engine": "sglang", "vllm.tensor_parallel_size": 2}))
    assert (given.sglang.tp_size, given.vllm.tensor_parallel_size) == (2, 1)
