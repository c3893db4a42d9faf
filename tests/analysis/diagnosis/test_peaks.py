"""In every recording nothing stands above its peak, and only `vllm-fp8` has a slow kernel."""

import re

import pytest

from harness.analysis.evidence.options import Options
from harness.analysis.pipeline import summarize
from harness.analysis.report.sections import operators as section
from harness.analysis.schema.options import DiagnosisOptions
from tests.conftest import RECORDED, RUNS, unpack_run

FAULTS = RUNS.parent / "faults"
FOLDERS = sorted(path.name.removesuffix(".tar.xz") for path in RUNS.iterdir())
TRACES = sorted(path.name for path in RECORDED.iterdir() if path.name.endswith((".sqlite.xz", ".json.xz")))


def analyzed(source, **options):
    return summarize([source], Options(diagnosis=DiagnosisOptions(**options)))


def all_phases(summary):
    return [*summary["phases"], *(phase for cell in summary["cells"] for phase in cell["phases"])]


def codes(summary):
    return [notice["code"] for notice in summary["warnings"]]


def check_within_peaks(summary):
    bytes_per_s = (summary["findings"]["peaks"] or {}).get("bytes_per_s")
    said = list(summary["findings"]["headlines"])
    for phase in all_phases(summary):
        said += phase["diagnosis"]["evidence"] if phase["diagnosis"] else []
        if rates := phase["diagnosis"] and phase["diagnosis"]["roofline"]:
            assert max(rates["compute_share"] or 0, rates["bandwidth_share"] or 0) <= 1
        for one in phase["operators"] or []:
            if bytes_per_s:
                assert (one["high_bytes"] or one["bytes"] or 0) <= 1.000001 * bytes_per_s * one["kernel_ns"] / 1e9
            if one["floor_ns"] is not None:
                assert 0 <= one["roofline_share"] <= 1
                assert one["floor_ns"] + one["headroom_ns"] == pytest.approx(one["kernel_ns"])
    assert all(float(share) <= 100 for share in re.findall(r"([\d.]+)% (?:or more )?of peak", " ".join(said)))


@pytest.mark.parametrize("name", FOLDERS)
def test_a_recorded_run(name, tmp_path):
    """An archive may hold several."""
    home = RUNS / name if (RUNS / name).is_dir() else unpack_run(name, tmp_path).parent
    manifests = list(home.rglob("manifest.json"))
    assert manifests
    for summary in map(analyzed, manifests):
        check_within_peaks(summary)
        assert "over_peak" not in codes(summary)
        slow = {phase["phase"] for phase in all_phases(summary) if phase["bound"] == "kernel"}
        assert slow == ({"mixed"} if name == "vllm-fp8" else set())


@pytest.mark.parametrize("name", TRACES)
def test_a_recorded_trace(name):
    """Those of a model are of this one, and for the others any model is wrong."""
    summary = analyzed(RECORDED / name, model="qwen2-1.5b")
    check_within_peaks(summary)
    assert "kernel" not in {phase["bound"] for phase in summary["phases"]}


@pytest.mark.parametrize("wrong", [{"peak_gb_per_s": 1000}, {"peak_tflops": 100}, {"weight_bits": 32}])
def test_a_wrong_assumption_is_told_and_its_figures_are_unknown(wrong):
    summary = analyzed(RECORDED / "vllm_serve_torch.json.xz", model="qwen2-1.5b", **wrong)
    check_within_peaks(summary)
    assert "over_peak" in codes(summary)
    assert "faster than its count allows" in str(section.table(summary, brief=False))


def test_a_slow_kernel_is_named_by_its_back_end_with_a_setting_to_try(tmp_path):
    summary = analyzed(unpack_run("vllm-fp8", tmp_path))
    (headline,) = (line for line in summary["findings"]["headlines"] if "slow kernel" in line)
    assert "CutlassFp8BlockScaledMMKernel" in headline
    assert "Try --linear-backend triton" in headline
    assert "--model" not in headline
    (advice,) = (each for each in summary["findings"]["advice"] if each["code"] == "linear_backend")
    assert advice["arguments"] == ["--linear-backend", "triton"]
    assert "limited by the GPU's compute" not in " ".join(summary["findings"]["headlines"])


def test_without_the_log_the_kernel_is_named(tmp_path):
    run = unpack_run("vllm-fp8", tmp_path)
    (run / "workload.log").unlink()
    (headline,) = (line for line in analyzed(run)["findings"]["headlines"] if "slow kernel" in line)
    assert "`cutlass_3x_gemm_fp8_blockwise<" in headline


@pytest.mark.parametrize("source", ["by_stage", "by_stage/1-TP-0-DECODE.trace.json.xz"])
def test_products_that_stream_at_a_quarter_of_the_bandwidth_are_limited_by_memory(source):
    summary = analyzed(FAULTS / source, model=str(FAULTS / "small_dense"))
    assert [row["bound"] for row in summary["phases"] if row["phase"] == "decode"] == ["memory"]


def test_a_slow_kernel_by_a_given_model_says_to_check_that_model():
    summary = analyzed(FAULTS / "by_stage", model=str(FAULTS / "small_dense"))
    (headline,) = (line for line in summary["findings"]["headlines"] if "slow kernel" in line)
    assert headline.startswith("Prefill")
    assert "check --model" in headline


def test_the_drafts_share_and_its_head(tmp_path):
    summary = analyzed(unpack_run("vllm-eagle", tmp_path))
    (row,) = (row for row in summary["phases"] if row["phase"] == "decode" and not row["warmup"])
    (draft,) = (one["draft"] for one in row["operators"] if one["draft"])
    assert draft == pytest.approx({"share": 0.28, "passes": 3, "step_head_ns": 780_000}, rel=0.02)
    assert any("of that is its own LM head" in sentence for sentence in summary["findings"]["headlines"])
    assert len(section.drafts(summary).rows) >= 1


def test_a_loads_untraced_steps_tell_whether_the_idle_time_is_tracings_doing(tmp_path):
    """The GPU works 7 ms of a prefill step. Untraced, one takes 21 ms."""
    run = unpack_run("vllm-moe", tmp_path)
    (load,) = (row for row in analyzed(run)["phases"] if row["phase"] == "prefill" and not row["warmup"])
    (bare,) = (row for row in analyzed(run / "trace.0.sqlite")["phases"] if row["phase"] == "prefill")
    assert 0.4 < load["diagnosis"]["idle_share"] < 0.6
    assert (load["bound"], bare["bound"]) == ("host", "memory")
