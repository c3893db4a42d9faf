"""What the host was doing while the GPU waited."""

import pytest

from harness.analysis.trace.attribution import idle
from harness.analysis.trace.attribution.run import attribute
from harness.analysis.trace.classes import load_classifier
from tests.analysis.trace.synthetic import Synthetic, analyze
from tests.conftest import RECORDED


def causes(row):
    return {one["cause"]: one["idle_ns"] for one in row["idle_causes"]}


def decode(made, tmp_path):
    (row,) = analyze(made.write(tmp_path / "t.sqlite"), classify=load_classifier()).phases
    return causes(row)


def test_a_gap_is_divided_by_where_the_launching_thread_was(tmp_path):
    made = Synthetic().range("decode", 0, 100).range("decode", 1000, 9000)
    made.work(made.call(10, ns=90), 100, 200, name="sgemm")
    made.work(made.call(1500, ns=100), 1600, 1700, name="gather_inputs")
    made.call(1800, "cudaStreamSynchronize_v3020", ns=50)
    made.call(1000, "cudaEventSynchronize_v3020", tid=2, ns=8000)  # another thread's wait holds nothing up
    graph = made.call(2000, "cudaGraphLaunch_v10000", ns=400)
    made.work(graph, 2400, 2500, name="sgemm").work(graph, 2507, 2600)
    made.work(made.call(3000, ns=30), 3035, 3100)
    assert decode(made, tmp_path) == {
        "between_steps": 800,
        "prepare": 600 + 250,
        "sync": 50,
        "graph_launch": 400,
        "dispatch": 435,
        "unknown": 7,
    }


def test_the_host_is_not_blamed_for_work_that_was_queued(tmp_path):
    made = Synthetic().range("decode", 0, 10).range("decode", 20, 30)
    made.kernel(1, 1000, 2000).kernel(21, 5000, 6000)
    assert decode(made, tmp_path) == {"unknown": 3000}


def test_work_that_starts_long_after_its_launch_was_waiting_for_something_else(tmp_path):
    made = Synthetic().range("decode", 0, 10**7).kernel(1, 10, 100).kernel(199, 10**6, 10**6 + 1)
    assert decode(made, tmp_path) == {"dispatch": 100 + 50_000, "unknown": 10**6 - 200 - 50_000}


@pytest.mark.parametrize(
    ("name", "main"),
    [
        ("qwen2_eager", "dispatch"),
        ("vllm_0_26", "prepare"),
        ("vllm_serve_torch", "prepare"),
        ("hf_generate_torch", "dispatch"),
        ("late", "unknown"),
        ("threads", None),
        ("processes", None),
    ],
)
def test_recorded_causes_add_up_to_the_idle_time(trace, name, main):
    path = RECORDED / f"{name}.json.xz" if name.endswith("torch") else trace(name)
    rows = attribute([path], classify=load_classifier(), infer_phases=True).phases
    for row in rows:
        assert sum(causes(row).values()) == (row["idle_ns"] or 0) + (row["waits"]["between_steps_ns"] or 0)
        assert all(time_ns > 0 for time_ns in causes(row).values())
    first = next(row for row in rows if row["phase"] == "decode" and not row["warmup"])
    assert main in (None, next(iter(causes(first)), None))


def test_the_size_of_a_chunk_changes_nothing(trace, monkeypatch):
    whole = analyze(trace("vllm_0_26")).phases
    monkeypatch.setattr(idle, "CHUNK_ROWS", 97)
    assert list(map(causes, analyze(trace("vllm_0_26")).phases)) == list(map(causes, whole))
