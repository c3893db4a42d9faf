"""A speculating run's tokens where the hook did not record them: a stored run, a URL alone, a profile, a bare trace."""

import json
import threading

import pandas as pd
import pytest

import harness
from harness.analysis.compare import compare
from harness.analysis.diagnosis.headlines.of_speculation import speculation_headline
from harness.analysis.report.sections.payoff import tables as payoff_tables
from harness.analysis.runfolder.load import ServerMetrics
from harness.analysis.runfolder.produced import with_produced_tokens
from harness.analysis.runfolder.records import Generation, Repeat, Request, Step, phase_of
from harness.analysis.runfolder.speculation import speculation_of
from harness.load.address import ServerAddress
from harness.load.metrics import Scraper, parse_metrics
from harness.load.metrics_page import read_page
from harness.load.metrics_spans import PageReading
from tests import conftest
from tests.loads import entry, request, write_load


@pytest.fixture(scope="module")
def eagle_folder(tmp_path_factory):
    return conftest.unpack_run("vllm-eagle", tmp_path_factory.mktemp("runs"))


@pytest.fixture(scope="module")
def eagle(eagle_folder):
    return harness.analyze(eagle_folder).summary


def test_a_stored_runs_decode_tokens_are_those_that_its_clients_got(eagle):
    """vLLM was told to give 2.5 tokens a draft of three, and logged that it accepted 50%."""
    for load in eagle["loads"]:
        steps, speculation = load["steps"], load["speculation"]
        assert steps["decode_tokens"] == load["output_tokens"] - load["completed"]
        assert steps["decode_positions"] == 4 * speculation["request_steps"]
        assert (speculation["method"], speculation["draft_tokens"], speculation["basis"]) == ("eagle", 3, "estimated")
        assert speculation["acceptance"] == pytest.approx(0.5, abs=0.01)
        assert speculation["tokens_per_step"] == pytest.approx(2.5, rel=0.03)


def test_a_tokens_joules_bear_the_rejected_positions(eagle):
    model, steps = eagle["cost_model"], [load["steps"] for load in eagle["loads"]]
    tokens, positions = (sum(own[name] for own in steps) for name in ("decode_tokens", "decode_positions"))
    per_token, per_position = model["j_per_decode_token"]["value"], model["j_per_decode_position"]["value"]
    assert per_token * tokens == pytest.approx(per_position * positions, rel=0.001)
    assert 600 < model["context_tokens"] < 700  # prompts of 300 to 900 tokens, and half of 60 to 140


def test_traced_rows_get_their_tokens_from_the_step_log(eagle):
    row = next(row for row in eagle["phases"] if row["phase"] == "decode" and row["scenario"])
    decoding = round(row["steps"] * row["step_batch_size"])
    assert (row["decode_positions"], row["drafted_tokens"]) == (4 * decoding, 3 * decoding)
    assert row["decode_tokens"] == pytest.approx(2.5 * decoding, rel=0.1)


def test_a_trace_alone_does_not_say_how_many_tokens_were_produced(eagle_folder):
    result = harness.analyze(next(eagle_folder.glob("trace.0.*")))
    row = next(row for row in result.summary["phases"] if row["phase"] == "decode")
    assert (row["decode_tokens"], 4 * row["drafted_tokens"]) == (None, 3 * row["decode_positions"])
    assert result.steps.query("phase == 'decode'").decode_tokens.isna().all()


def test_the_table_is_printed(eagle_folder):
    assert "Speculative decoding" in conftest.harness("analyze", eagle_folder, "--details").stdout


def summary_by(tmp_path, timed_out=0, **counted):
    """Of ten answers of 101 tokens."""
    metrics = dict.fromkeys(ServerMetrics.__annotations__) | {"output_tokens": 1010.0} | counted
    requests = [request(number, 10 * number, 10 * number + 5, 500, output=101) for number in range(10)]
    requests[:timed_out] = [one._replace(failure="timeout", finish_reason=None) for one in requests[:timed_out]]
    return harness.analyze(write_load(tmp_path, requests, [entry(0, 10, metrics=metrics)])).summary


def speculation_by(tmp_path, **counted):
    [load] = summary_by(tmp_path, **counted)["loads"]
    return load["speculation"]


def said(summary):
    [line] = [line for line in summary["findings"]["headlines"] if "peculat" in line]
    return line


def test_an_answer_that_failed_also_had_its_first_token_from_its_prompt(tmp_path):
    found = speculation_by(tmp_path, timed_out=4, drafts=250.0, drafted_tokens=750.0, accepted_tokens=750.0)
    assert (found["request_steps"], found["tokens_per_step"]) == (250, 4)


def test_counters_with_fewer_positions_than_were_drafted_do_not_give_a_drafts_length(tmp_path):
    counted = {"drafts": 500.0, "drafted_tokens": 1500.0, "accepted_tokens": 500.0, "accepted_by_position": [500.0]}
    assert speculation_by(tmp_path, **counted)["draft_tokens"] is None


def test_the_steps_give_a_drafts_length_where_the_command_hides_it(tmp_path):
    folder = conftest.unpack_run("vllm-eagle", tmp_path)
    manifest = json.loads((folder / "manifest.json").read_text())
    manifest["load"]["settings"]["command"] = ["./serve.sh"]
    (folder / "manifest.json").write_text(json.dumps(manifest))
    assert {load["speculation"]["draft_tokens"] for load in harness.analyze(folder).summary["loads"]} == {3}


@pytest.mark.parametrize(
    ("accepted", "words"),
    [
        (0.0, "Speculation gains nothing at 10 requests/s: of 1,500 drafted tokens, none was accepted."),
        (500.0, "with 2.00 tokens a step and 33% of drafted tokens accepted. Whether that pays is unknown."),
    ],
)
def test_without_steps_the_findings_say_what_the_counters_tell(tmp_path, accepted, words):
    assert words in said(summary_by(tmp_path, drafts=500.0, drafted_tokens=1500.0, accepted_tokens=accepted))


@pytest.mark.parametrize(("midway", "rise"), [(12, 40), (2, None)])
def test_a_counter_that_fell_during_a_load_is_unknown_even_if_it_ends_higher(monkeypatch, midway, rise):
    drafts = "vllm:spec_decode_num_drafts_total"
    texts = [f"{drafts} 10", f"{drafts} {midway}", None, f"{drafts} 50\nvllm:generation_tokens_total 9"]
    pages = [text and PageReading(read_page(text)) for text in texts]
    all_read = threading.Event()

    def read(_):
        if len(pages) > 1:
            return pages.pop(0)
        all_read.set()
        return pages[0]

    monkeypatch.setattr(Scraper, "_read", read)
    monkeypatch.setattr("harness.load.metrics._EVERY_S", 0.001)
    with Scraper(ServerAddress.parse("http://127.0.0.1:1")) as scraper:
        assert all_read.wait(10)
    assert (scraper.result()["drafts"], scraper.result()["output_tokens"]) == (rise, rise and 9)


@pytest.mark.parametrize(("output_tokens", "shown"), [(1010.0, True), (None, False)])
def test_a_server_whose_counts_are_unknown_is_not_taken_for_a_plain_one(tmp_path, output_tokens, shown):
    summary_by(tmp_path / "a", output_tokens=output_tokens)
    summary_by(tmp_path / "b", drafts=250.0, drafted_tokens=750.0, accepted_tokens=750.0)
    [pair] = compare(tmp_path / "a", tmp_path / "b")["pairs"]
    assert ("tokens_per_step" in {change["metric"] for change in pair["changes"]}) == shown


def test_a_comparisons_screen_names_speculation_first(tmp_path):
    runs = [conftest.unpack_run(name, tmp_path) for name in ("vllm-plain-h200", "vllm-eagle-h200")]
    assert "The set-up differs in speculation.method ((none) to eagle)" in conftest.harness("compare", *runs).stdout


def with_payoff(load, name, **payoff):
    speculation = load["speculation"]
    return load | {"name": name, "speculation": speculation | {"payoff": speculation["payoff"] | payoff}}


@pytest.mark.parametrize(
    ("featured", "other", "ending"),
    [
        (("pays", "too_close"), ("pays", "pays"), "It pays in joules at other."),
        (("pays", "pays"), ("costs", "costs"), "It does not pay in time or in joules at other."),
        (("unknown", "unknown"), ("pays", "costs"), "It pays in time at other. It does not pay in joules at other."),
    ],
)
def test_the_findings_name_the_loads_with_another_verdict(eagle, featured, other, ending):
    loads = [
        with_payoff(eagle["loads"][0], name, time=time, energy=energy, why_unknown="Why.")
        for name, (time, energy) in {"featured": featured, "other": other}.items()
    ]
    assert speculation_headline(loads, loads[0]).endswith(f". {ending}")


def test_where_no_drafted_token_held_the_first_advice_is_to_drop_the_drafts(tmp_path):
    """Each step gave one token, and the server without speculation is known too roughly for a verdict."""
    folder = conftest.unpack_run("vllm-eagle", tmp_path)
    requests = pd.read_csv(folder / "load_requests.csv", dtype=str)
    requests["output_tokens"] = requests["asked_output_tokens"] = requests["chunks"]
    requests.to_csv(folder / "load_requests.csv", index=False)
    for trace in folder.glob("trace.*"):
        trace.unlink()
    manifest = json.loads((folder / "manifest.json").read_text())
    (folder / "manifest.json").write_text(json.dumps(manifest | {"traces": [], "windows": []}))
    summary = harness.analyze(folder).summary
    advice = summary["findings"]["advice"][0]
    assert summary["loads"][-1]["speculation"]["payoff"]["time"] == "too_close"
    assert (advice["code"], advice["reason"]) == ("speculation", "No drafted token was accepted.")


def test_a_break_even_out_of_reach_is_not_called_unknown(eagle):
    never = {"tokens_per_step": None, "tokens_per_step_low": 1.7, "tokens_per_step_high": None, "accepted_share": None}
    load = with_payoff(eagle["loads"][0], "rate 4", energy_break_even=never)
    assert "in joules, probably never (1.70 at best)." in speculation_headline([load], load)
    shown = repr(payoff_tables(eagle | {"loads": [load]})[-1])
    assert "over 100%" in shown
    assert "unknown" not in shown


def test_decodes_whose_drafts_outgrow_the_graphs_are_not_called_prompts(eagle_folder):
    traffic = {"concurrency": [60], "prompt_tokens": 8, "output_tokens": 60, "duration_s": 1}
    summary = harness.predict(eagle_folder, **traffic, settings={"max-cudagraph-capture-size": 128}).summary
    [advice] = [each for each in summary["findings"]["advice"] if each["code"] == "graph_size"]
    assert advice["reason"].startswith("Large steps run outside")


def test_a_url_alone_has_the_servers_counters(tmp_path):
    """Of its 700 steps, 500 had no draft."""
    counted = {"drafts": 200.0, "drafted_tokens": 400.0, "accepted_tokens": 300.0}
    found = speculation_by(tmp_path, **counted, accepted_by_position=[180.0, 120.0])
    wanted = {"basis": "metrics", "draft_tokens": 2, "acceptance": 0.75, "acceptance_by_position": [0.9, 0.6]}
    wanted |= {"tokens_per_draft": 2.5, "request_steps": 700, "tokens_per_step": 1000 / 700, "draft_ms": None}
    assert (counted | wanted).items() <= found.items()


@pytest.mark.parametrize("counted", [{"drafts": 400.0}, {"tokens_per_draft_mean": 2.5}])
def test_a_server_that_does_not_count_drafted_tokens_still_gives_tokens_a_step(tmp_path, counted):
    found = speculation_by(tmp_path, **counted)
    assert (found["tokens_per_step"], found["drafted_tokens"], found["acceptance"]) == (2.5, None, None)


def test_counters_that_stay_at_zero_are_no_speculation(tmp_path):
    assert speculation_by(tmp_path, drafts=0.0, drafted_tokens=0.0, accepted_tokens=0.0) is None


@pytest.mark.parametrize("prefix", ["vllm", "llamacpp"])
def test_engines_counters_add_up_by_position(prefix):
    series = [("drafts", "", 4), ("draft_tokens", "", 8), ("accepted_tokens", "", 5)]
    series += [("accepted_tokens_per_pos", f',position="{at}"', count) for at, count in enumerate((3, 2))]
    page = "".join(
        f'{prefix}:spec_decode_num_{name}_total{{engine="{engine}"{labels}}} {count}\n'
        for name, labels, count in series
        for engine in range(2)
    )
    counts = {"drafts": 8, "drafted_tokens": 16, "accepted_tokens": 10, "accepted at 0": 6, "accepted at 1": 4}
    assert parse_metrics(page) == counts


@pytest.mark.parametrize(
    ("words", "wanted"),
    [
        (["-sc", json.dumps({"model": "ngram", "num_speculative_tokens": 4})], ("ngram", 4, None)),
        (["-sc.model", "small", "-sc.num_speculative_tokens=2"], (None, 2, "small")),
        (["-sc.method=eagle", "-sc.num-speculative-tokens", "3"], ("eagle", 3, None)),
        (["-sc", json.dumps({"method": "mtp", "num-speculative-tokens": 2})], ("mtp", 2, None)),
        (["--spec-method", "mtp", "--spec-tokens", "1"], ("mtp", 1, None)),
        (["--max-num-seqs", "4"], None),
    ],
)
def test_a_stored_runs_settings_come_from_its_command(words, wanted):
    found = speculation_of({"engine": None, "load": {"settings": {"command": ["vllm", *words]}, "config_words": None}})
    assert (found and (found["method"], found["draft_tokens"], found["draft_name"])) == wanted


@pytest.mark.parametrize("says_drafts", [True, False])
def test_a_generations_steps_produce_its_answers(says_drafts):
    """Two prompts of 10 tokens, each with three drafts a step."""
    given = [(10, 0, 1, 10), (10, 4, 2, 24), (0, 8, 2, 31), (0, 8, 2, 36), (0, 4, 1, 19)]
    steps = [
        Step(phase_of(p, d), p, d, requests, context, at, at + 1, drafted_tokens=says_drafts * 3 * d // 4)
        for at, (p, d, requests, context) in enumerate(given)
    ]
    answers = (Request(10, 8, None, None, 1), Request(10, 9, None, None, 1))
    settled = with_produced_tokens(Generation(Repeat(0, 5), answers, tuple(steps)), overlaps=False)
    assert sum(step.decode_tokens for step in settled.steps) == 15
    assert [(step.decode_positions, step.drafted_tokens) for step in settled.steps[:3]] == [(0, 0), (4, 3), (8, 6)]
    assert settled.steps[1].context_tokens == 20 + settled.steps[1].decode_tokens
    assert with_produced_tokens(settled, overlaps=False) == settled
