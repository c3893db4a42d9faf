"""From `--vary` to commands, profiles and folders."""

import shlex

import pytest
from click.testing import CliRunner
from hypothesis import given
from hypothesis import strategies as st

from harness.analysis.diagnosis.advice.merge.own_form import MERGE_RULES
from harness.analysis.predict.changes import SETTING_NAMES
from harness.analysis.predict.engines import SIMULATED
from harness.analysis.runfolder.engines import SERVERS
from harness.cli import main
from harness.config.profilefile import Overrides
from harness.tune.flags import PREFIX_CACHING, SplitCommand
from harness.tune.space import folder_name, parse_vary
from harness.tune.subjects import BatchSubject, from_recorded
from tests.tune.conftest import server


def test_commas_within_lists_and_json_stay_in_their_value():
    axes = parse_vary([" a = 1, 2 ", 'b={"x":[1,2],"y":"},"},[3,4]', "c=,--eager"])
    assert axes == {"a": ["1", "2"], "b": ['{"x":[1,2],"y":"},"}', "[3,4]"], "c": ["", "--eager"]}


@given(st.text())
def test_any_value_gives_one_new_harmless_folder(value):
    name = folder_name({"x": value}, [])
    assert name.isascii() and len(name) <= 80 and "/" not in name and ".." not in name and name[0] != "."
    assert folder_name({"x": value}, [name.upper()]).lower() != name.lower()


def test_a_value_stays_one_argument():
    subject = server("x=,a b; $(id) {y}", "y=1", command=("s", "{x}", "--y={y}", '{"k":1}'))
    assert subject.work({"x": "a b; $(id) {y}", "y": "1"}).command == ("s", "a b; $(id) {y}", "--y=1", '{"k":1}')
    assert subject.work({"x": "", "y": "1"}).command == ("s", "--y=1", '{"k":1}')


@pytest.mark.parametrize("command", [("s", "--api-key", "{x}"), ("s", "--api-key={x}")])
def test_a_varied_secret_is_masked(command):
    subject = server("x=abc,hunter2-hunter2", command=command)
    assert subject.recorded()["vary"] == {"x": ["***", "***"]}
    assert "hunter2" not in subject.command_line({"x": "hunter2-hunter2"})


def test_a_trial_holds_the_gpus_of_its_parallel_sizes():
    subject = server("x=1,4", command=("s", "-tp", "{x}", "--pipeline_parallel_size=2"))
    assert (subject.gpus({"x": "4"}), server("x=1").gpus({"x": "1"})) == (8, 1)


def test_a_profiles_keys_are_varied_and_its_command_gives_the_same_profile():
    axes = parse_vary(["batch_sizes=8,16", "prompt_tokens=5,6", "vllm.max_num_seqs=2,4"])
    subject = BatchSubject("quick", Overrides({"engine": "vllm"}, ["repeats=2"], {"output_tokens": 3}), axes)
    setting = {"batch_sizes": "16", "prompt_tokens": "6", "vllm.max_num_seqs": "4"}
    subject.check(here=True)  # though max_num_seqs is below the batch size
    profile = subject.work(setting)
    assert {(one.prompt_tokens, one.output_tokens, size) for one, size in profile.cells()} == {(6, 3, 16)}
    assert (profile.vllm.args, profile.repeats) == ({"max_num_seqs": 4}, 2)
    assignments = shlex.split(subject.command_line(setting))[4::2]
    assert BatchSubject("quick", Overrides(assignments=assignments)).work({}) == profile
    assert from_recorded(subject.recorded()).work(setting) == profile


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        ("--vary x -- true {x}", "has no KEY=A,B"),
        ("--vary x=1,2, -- true {x}", "empty value"),
        ("--vary x=1 --vary x=2 -- true {x}", "twice"),
        ("--vary x=1,2 -- true {y}", "has no {x}"),
        ("-- true --y {y}", "{y} has no values"),
        ("--vary 'x=1,2;id' -- sh -c 'true {x}'", "the shell would interpret"),
        ("--vary x=1,2 -- no-such-server {x}", "no such program"),
        ("--vary x=1,2 --goal goodput -- true {x}", "needs --slo"),
        ("--vary x=1,2 --rounds 1 -- true {x}", "--rounds cannot be 1"),
        ("--vary x=1,2 --ray auto -- true {x}", "cannot share a port"),
        ("--vary dtype=float32,float7", "dtype"),
        ("--vary repeets=1,2", "did you mean repeats"),
        ("--rate 5", "--rate"),
        ("http://127.0.0.1:1", "command after `--`"),
        (" ".join(f"--vary k{n}=1,2" for n in range(64)), "1,000 are allowed"),
        ("--resume", "no tuning to resume"),
    ],
)
def test_wrong_usage_is_refused_before_anything_runs(tmp_path, arguments, said):
    result = CliRunner().invoke(main, ["tune", "-o", str(tmp_path / "out"), *shlex.split(arguments)])
    assert (result.exit_code, said in result.output, (tmp_path / "out").exists()) == (2, True, False), result.output


def test_a_dry_run_lists_the_trials(tmp_path):
    arguments = "--dry-run --vary x=1,2,3 --max-trials 2 -- true --port {port} --x={x}"
    output = CliRunner().invoke(main, ["tune", "-o", str(tmp_path / "out"), *arguments.split()]).output
    assert "trials/x-2: true --port 8000 --x=2\nLeft out by --max-trials: 1 more" in output
    assert not (tmp_path / "out").exists()


def test_a_shortened_flag_is_the_setting_that_vllm_takes_it_for():
    words = ("s", "--max-num-seq", "8", "--kv-cache-memory=1G", "--no-enable-prefix", "--max-num", "1", "--tensor", "2")
    split = SplitCommand.of(words)
    assert split.flags == {"max-num-seqs": "8", "kv-cache-memory-bytes": "1G", "enable-prefix-caching": False}
    assert (split.family, server(command=words).gpus({})) == (("s", "--max-num", "1", "--tensor", "2"), 2)
    assert SplitCommand.of(("s", "--disable-prefix-caching", "--device", "0", "--device-memory", "0.5")).flags == {
        "enable-prefix-caching": False,
        "gpu-memory-utilization": "0.5",
    }
    for engine, rules in SERVERS.items():
        simulated = {name.replace("-", "_") for name in SIMULATED[engine].readers if name in SETTING_NAMES}
        assert simulated | MERGE_RULES[engine].entangled <= {*rules.KNOWN_NAMES}


def test_an_sglang_command_is_split_by_its_own_flags():
    own = "--max-running-requests=8 --enable-mixed-chunk --cuda-graph-bs 1 8 --disable-radix --page-size 16"
    split = SplitCommand.of(["sglang", "serve", "m", *own.split()], PREFIX_CACHING)
    assert split.flags == {"max-running-requests": "8", "enable-mixed-chunk": True, "cuda-graph-bs-decode": "1,8"}
    assert split.family == ("sglang", "serve", "m", "--disable-radix", "--page-size", "16")
