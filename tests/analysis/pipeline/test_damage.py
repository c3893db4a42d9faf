"""A damaged run folder gives a result or one clear error."""

import json
import random

import pytest

from harness.analysis.base.errors import HarnessError
from harness.analysis.pipeline import summarize
from harness.analysis.report.formats import markdown, spreadsheet
from harness.analysis.runfolder.manifest import profile_of
from harness.analysis.schema.summary import as_json
from tests.runs import edit_manifest, write_run

ODD_VALUES = [None, True, -1, 0, 1.5, 10**400, float("nan"), "", "text", "\ud800\0", [], [1], {}, {"a": None}]
ODD_CELLS = ["", "0", "-1", "nan", "inf", "1e308", "9" * 18, "9" * 400, "x", '"', "other", "mixed", "traced", "\0"]


@pytest.fixture
def small(tmp_path):
    return write_run(tmp_path, scenarios=[("s", 64, 4)], batch_sizes=[2], repeats=2, trace="windows")


def is_refused(path):
    try:
        summary = summarize([path])
    except HarnessError as error:
        assert error.remedy
        return True
    assert all(render(summary) for render in (as_json, markdown.render, spreadsheet.render))
    return False


def places(value):
    for key, item in value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ():
        yield value, key
        yield from places(item)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda run: run["cells"][0].update(batch_size="2"), "cells[0].batch_size must be a whole number, not '2'"),
        (lambda run: run["engine"]["model"].pop("random_weights"), "engine.model.random_weights is missing"),
        (lambda run: run.update(status="fine"), "status must be 'running', 'complete'"),
        (lambda run: run["settings"].update(scenarios={}), "settings.scenarios must be a list"),
        (lambda run: run["gpus"][0].update(idle_w=float("nan")), "gpus[0].idle_w must be a finite number"),
        (lambda run: run["cells"].append(run["cells"][0]), "twice"),
        (lambda run: run.update(kind="load"), "load is missing"),
        (lambda run: run["settings"].update(repeats=None), "settings.repeats must be a whole number"),
        (lambda run: run["settings"].update(vllm={"args": None}), "settings.vllm.args must be a table"),
        (lambda run: run.update(format_version=99), "Upgrade"),
    ],
)
def test_the_damage_in_a_manifest_is_named(small, analyze, change, words):
    edit_manifest(small, change)
    assert words in analyze(small, status=1).stderr


def test_a_manifest_may_have_more_keys_and_lack_unknown_figures(small):
    edit_manifest(small, lambda run: (run["gpus"][0].pop("idle_w"), run.update(note="mine")))
    run = summarize([small])["run"]
    assert (run["gpus"][0]["idle_w"], run["note"]) == (None, "mine")


def test_settings_of_another_release_open_as_a_profile_and_stay_as_recorded(small):
    def change(run):
        del run["settings"]["sampling"], run["settings"]["trace"]["decode_steps"]
        run["settings"] |= {"engine": "later", "novel": 1, "dtype": "***", "vllm": {"hold_batch": False, "novel": 2}}
        run["command_line"].append("not-utf8-\udcff")

    edit_manifest(small, change)
    run = summarize([small])["run"]
    assert json.dumps(run) == (small / "manifest.json").read_text()
    profile = profile_of(run)
    assert (profile.engine, profile.sampling.stop_at_eos, profile.trace.decode_steps) == ("later", False, 8)
    assert (profile.vllm.hold_batch, profile.scenario("s").prompt_tokens) == (False, 64)


def test_an_impossible_measurement_is_named(small, analyze):
    path = small / "steps.csv"
    path.write_text(path.read_text().replace("prefill,128", "prefill,-128"))
    assert "steps.csv is damaged: in s bs=2, timed repeat 1, prefill_tokens is -128" in analyze(small, status=1).stderr


def test_random_damage_to_the_manifest(small):
    chance, whole, refused = random.Random(0), (small / "manifest.json").read_text(), []
    for _ in range(120):
        manifest = json.loads(whole)
        parent, key = chance.choice(list(places(manifest)))
        parent[key] = chance.choice(ODD_VALUES)
        if chance.random() < 0.2:
            del parent[key]
        (small / "manifest.json").write_text(json.dumps(manifest))
        refused.append(is_refused(small))
    assert set(refused) == {True, False}


@pytest.mark.parametrize("name", ["steps.csv", "requests.csv", "repeats.csv"])
def test_random_damage_to_the_measurements(small, name):
    chance, whole, refused = random.Random(0), (small / name).read_text(), []
    for _ in range(30):
        rows = [line.split(",") for line in whole.splitlines()]
        row = chance.choice(rows)
        row[chance.randrange(len(row))] = chance.choice(ODD_CELLS)
        text = "\n".join(map(",".join, rows))
        (small / name).write_text(text[: chance.randrange(len(text))] if chance.random() < 0.2 else text)
        refused.append(is_refused(small))
    assert set(refused) == {True, False}
