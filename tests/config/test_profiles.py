"""Profiles and prompt files as people write them, and the plan that follows from them."""

import contextlib
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from harness.analysis.base.errors import UsageError
from harness.config import plan, prompts
from harness.config.profilefile import Overrides, built_in, load_profile

SCENARIO = "[[scenarios]]\nprompt_tokens = 8\noutput_tokens = 4\n"


def load(tmp_path, text, **overrides):
    path = tmp_path / "mine.toml"
    path.write_bytes(text if isinstance(text, bytes) else text.encode())
    return load_profile(str(path), Overrides(**overrides))


def test_batch_sweep_has_three_scenarios_at_nine_batch_sizes():
    cells = [(cell.scenario.name, cell.batch_size) for cell in plan.cells(load_profile("batch-sweep"))]
    names = ("prefill640_decode1", "prefill1_decode512", "prefill640_decode512")
    assert cells == [(name, 2**power) for name in names for power in range(9)]


@pytest.mark.parametrize("name", built_in())
def test_every_built_in_profile_is_valid(name):
    assert load_profile(name).description


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("repeat = 3\n" + SCENARIO, r"repeat: unknown key \(did you mean repeats\?\). Allowed: name, "),
        ("engine = 'trt'\n" + SCENARIO, "engine: should be 'hf', 'vllm', 'sglang' or 'ollama'; got 'trt'"),
        ("batch_sizes = [1, 0]\n" + SCENARIO, "batch_sizes.1: should be greater than or equal to 1"),
        ("repeats = true\n" + SCENARIO, "repeats: should be a valid integer"),
        ("cooldown_s = nan\n" + SCENARIO, "cooldown_s: should be a finite number"),
        (SCENARIO + "[sampling]\ntop_k = 1", "sampling.top_k: unknown key.*Allowed: temperature, top_p, stop_at_eos"),
        (SCENARIO + "max_tokens = 1", r"did you mean output_tokens\?"),
        (SCENARIO + "max_new_token = 1", r"did you mean output_tokens\?"),
        (SCENARIO + "input-len = 1", r"did you mean prompt_tokens\?"),
        (SCENARIO + "temperature = 1", r"did you mean sampling.temperature\?"),
        (SCENARIO + "repeats = 1", r"did you mean repeats at the top"),
        (SCENARIO + "[sampling]\nmax_tokens = 1", r"did you mean scenarios.N.output_tokens\?"),
        (SCENARIO + "colour = 1", "scenarios.0.colour: unknown key"),
        (SCENARIO + SCENARIO, "'prefill8_decode4' is used twice"),
        ("[[scenarios]]\noutput_tokens = 1", "scenarios.0: needs prompt_tokens"),
        ("scenarios = [1]", "scenarios.0: should be a table"),
        ("", "scenarios: is required"),
        ("model = gpt2", r"not valid TOML: .*line 1"),
        (SCENARIO + "[hf.args]\ntoken = 'x'", "hf.args: must not hold a token"),
        ("engine = 'vllm'\n" + SCENARIO + "[hf]\nquantize = 'nf4'", "needs engine hf"),
        ("name = '../up'\n" + SCENARIO, "name: "),
        (b"description = '\xe9'", r"not UTF-8 text \(line 1\)"),
    ],
)
def test_a_mistake_is_named(tmp_path, text, message):
    with pytest.raises(UsageError, match=message):
        load(tmp_path, text)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_profile_saved_on_windows(tmp_path, encoding):
    text = (SCENARIO + "name = '短い'\n").replace("\n", "\r\n")
    assert load(tmp_path, text.encode(encoding)).scenarios[0].name == "短い"


def test_set_takes_toml_or_bare_text():
    assignments = ["sampling.top_p=0.5", "model=a/b", "hf.args.low_cpu_mem_usage=True", "batch_sizes=[2, 4]"]
    profile = load_profile("quick", Overrides(assignments=assignments))
    assert (profile.sampling.top_p, profile.model, profile.batch_sizes) == (0.5, "a/b", [2, 4])
    assert profile.hf.args == {"low_cpu_mem_usage": True}


@pytest.mark.parametrize("assignment", ["repeats", "scenarios.7.name=x", "batch_sizes.x=1", "scenarios=3", "=1"])
def test_a_wrong_set_is_refused(assignment):
    with pytest.raises(UsageError):
        load_profile("quick", Overrides(assignments=[assignment]))


def test_a_name_that_states_lengths_follows_them():
    profile = load_profile("batch-sweep", Overrides(every_scenario={"output_tokens": 4}))
    assert [scenario.name for scenario in profile.scenarios] == ["prefill640_decode4", "prefill1_decode4"]


def test_a_prompt_file_is_found_beside_its_profile(tmp_path):
    (tmp_path / "p.jsonl").write_text('{"prompt": "one"}\r\n\r\n{"text": "二"}\n"three"', encoding="utf-8-sig")
    profile = load(tmp_path, "batch_sizes = [2]\n[[scenarios]]\nprompt_file = 'p.jsonl'\noutput_tokens = 1")
    jobs = [plan.timed_job(profile, plan.cells(profile)[0], n) for n in (0, 1)]
    assert [prompts.texts(job, 0) for job in jobs] == [["one", "二"], ["three", "one"]]


def test_damaged_profiles_load_or_get_a_message(tmp_path):
    rng, outcomes = random.Random(0), 0
    for path in built_in().values():
        for _ in range(150):
            data = bytearray(path.read_bytes())
            for _ in range(rng.randint(1, 3)):
                at = rng.randrange(len(data))
                data[at : at + rng.choice([0, 1, 1, 30])] = rng.choice(
                    [b"", b"[", b"0", b"-", b"\n", b'"', b"\xff", b"."]
                )
            with contextlib.suppress(UsageError):
                outcomes += bool(plan.cells(load(tmp_path, bytes(data))))
    assert 0 < outcomes < 150 * len(built_in())


@pytest.mark.parametrize("length", [1, 7])
def test_prompts_have_their_length_and_differ_between_requests_and_repeats(length):
    profile = load_profile("quick", Overrides({"batch_sizes": [64]}, every_scenario={"prompt_tokens": length}))
    jobs = [plan.timed_job(profile, plan.cells(profile)[0], n) for n in range(-1, 5)]
    made = [tuple(ids) for job in jobs for ids in prompts.token_ids(job, 1234, 2048, None)]
    assert len(set(made)) == 6 * 64
    assert {len(ids) for ids in made} == {length}
    assert made[:64] == [tuple(ids) for ids in prompts.token_ids(jobs[0], 1234, 2048, None)]


@pytest.mark.parametrize(("output_tokens", "decode_steps"), [(1, None), (2, 1), (512, 1)])
def test_priming_is_short_and_leaves_no_measured_prompt_in_a_cache(output_tokens, decode_steps):
    profile = load_profile("quick", Overrides({}, every_scenario={"output_tokens": output_tokens}))
    cell = plan.cells(profile)[0]
    priming = plan.priming_jobs(profile, cell)
    assert {(job.warmup, job.decode_steps) for job in priming} == {(True, decode_steps)}
    others = [plan.timed_job(profile, cell, n) for n in range(-1, 5)]
    others += [job for warmup in (True, False) for job in plan.traced_jobs(profile, cell, output_tokens, warmup=warmup)]
    assert len({job.draw for job in priming} - {job.draw for job in others}) == 8


@pytest.mark.parametrize(("name", "keys"), [("quick", {"warmups": 0}), ("length-scan", {"engine": "ollama"})])
def test_a_cold_run_and_a_server_are_not_primed(name, keys):
    profile = load_profile(name, Overrides(keys))
    assert plan.priming_jobs(profile, plan.cells(profile)[0]) == []


def test_shuffling_is_seeded():
    def order(seed):
        return [
            cell.number for cell in plan.cells(load_profile("batch-sweep", Overrides({"shuffle": True, "seed": seed})))
        ]

    assert order(1) == order(1) != order(2)
    assert sorted(order(1)) == list(range(27))


@given(st.integers(1, 5000))
def test_windows_lie_inside_the_generation_and_reach_both_ends(output_tokens):
    profile = load_profile("quick")
    jobs = plan.traced_jobs(profile, plan.cells(profile)[0], output_tokens, warmup=False)
    if jobs[0].decode_steps is None:
        assert len(jobs) == 1
        assert output_tokens <= 25
    else:
        steps = [job.skip_tokens + n for job in jobs for n in range(1, job.decode_steps + 1)]
        assert (steps[0], steps[-1]) == (1, output_tokens - 1)
        assert steps == sorted(set(steps))


def test_a_toml_error_shows_an_invisible_character(tmp_path):
    (tmp_path / "pasted.toml").write_text("repeats = 3\nseed =\u00a07\n", encoding="utf-8")
    with pytest.raises(UsageError, match=r"line 2.*'seed =\\xa07'"):
        load_profile(str(tmp_path / "pasted.toml"))
