"""Summaries to draw: a simulated sweep, a recorded trace, and one whose every name is markup of some kind."""

import shutil
import sqlite3
from contextlib import closing
from typing import NamedTuple

import pytest

from harness.analysis.evidence.inputs import find_inputs
from harness.analysis.evidence.options import Options
from harness.analysis.evidence.reading import read_evidence
from harness.analysis.pipeline import analyze_evidence
from harness.analysis.timeline.thinning import timelines
from tests.analysis.report.names import AWKWARD
from tests.conftest import RECORDED
from tests.loads import write_serve_load
from tests.runs import write_run


class Analyzed(NamedTuple):
    summary: dict
    timeline: list


def analyzed(source, **options):
    evidence = read_evidence(find_inputs([source], Options(**options)), None)
    result = analyze_evidence(evidence)
    return Analyzed(result.summary, timelines(evidence, result.serving))


@pytest.fixture(scope="session")
def sweep(tmp_path_factory):
    folder = write_run(
        tmp_path_factory.mktemp("sweep"),
        scenarios=[("prefill640_decode1", 640, 1), ("prefill640_decode32", 640, 32)],
        batch_sizes=(1, 4, 16, 32),
        repeats=3,
        engine="vllm",
        trace="windows",
        failed={("prefill640_decode32", 32): "out_of_memory"},
    )
    return analyzed(folder)


@pytest.fixture(scope="session")
def served(tmp_path_factory):
    slo = {"ttft_ms": 200, "tpot_ms": 20, "e2e_ms": None, "share": 0.99}
    return analyzed(write_serve_load(tmp_path_factory.mktemp("served"), slo=slo, gpu_hour_price=2.5))


@pytest.fixture(scope="session")
def eager(trace):
    return analyzed(trace("qwen2_eager"), power=RECORDED / "qwen2_eager_power_log.csv")


@pytest.fixture(scope="session")
def bare(trace):
    """A trace with no power log and no model."""
    return analyzed(trace("late"))


@pytest.fixture(scope="session")
def untraced(tmp_path_factory):
    return analyzed(write_run(tmp_path_factory.mktemp("untraced"), batch_sizes=[1], repeats=2, power=False))


@pytest.fixture(scope="session")
def rangeless(tmp_path_factory, trace):
    """Kernels and ranges, none of which names a phase."""
    path = shutil.copy(trace("late"), tmp_path_factory.mktemp("rangeless") / "trace.sqlite")
    with closing(sqlite3.connect(path)) as db, db:
        db.execute("UPDATE NVTX_EVENTS SET text = 'my_forward', textId = NULL")
    return analyzed(path)


@pytest.fixture(scope="session")
def awkward(tmp_path_factory):
    scenarios = [(AWKWARD, 64, 8), ("_hidden", 128, 8)]
    folder = tmp_path_factory.mktemp("awkward")
    write_run(folder, scenarios=scenarios, batch_sizes=(1, 2), repeats=2, trace="all", label=AWKWARD)
    with closing(sqlite3.connect(folder / "trace.sqlite")) as db, db:
        db.execute("UPDATE StringIds SET value = ? WHERE value LIKE 'nvjet%'", [f"k {AWKWARD}\x1b[31m"])
    result = analyzed(folder)
    result.summary["warnings"].append({"code": "test", "message": f"w {AWKWARD}\x1b[2J"})
    result.summary["warnings"].append({"code": "test", "message": "Run `harness <i>`."})
    result.summary["findings"]["headlines"].append(f"h {AWKWARD}\x1b[2J")
    return result
