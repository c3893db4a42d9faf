"""Run folders that an H100 wrote in format version 1. Every later release must open them whole."""

import json
import shutil

import pytest
from pytest import approx

import harness as api
from harness.analysis.runfolder.folder import RunFolder
from harness.config.profilefile import load_profile
from tests.conftest import RUNS, harness, unpack_run


@pytest.fixture(scope="module")
def vllm_cells(tmp_path_factory):
    return api.analyze(unpack_run("vllm-sweep-h100", tmp_path_factory.mktemp("runs"))).summary["cells"]


def phases_of(cell):
    return {row["phase"]: row for row in cell["phases"]}


def test_the_quick_run_opens_whole(tmp_path):
    folder = shutil.copytree(RUNS / "quick-h100", tmp_path / "run")
    summary = json.loads(harness("analyze", folder, "--format", "json").stdout)
    by_nsys_stats = {"prefill": 131_567_336, "decode": 180_744_752}
    for phase, kernel_ns in by_nsys_stats.items():
        assert sum(row["kernel_ns"] for row in summary["phases"] if row["phase"] == phase) == kernel_ns
    one, eight = summary["cells"]
    assert (one["ttft_ms"]["median"], one["tpot_ms"]["median"]) == approx((29.68, 26.05), abs=0.01)
    assert (one["repeats"], eight["ttft_ms"]["n"]) == (5, 40)
    assert [phases_of(eight)[phase]["bound"] for phase in ("prefill", "decode")] == ["compute", "host"]
    assert eight["energy_j"] == approx(140, rel=0.02)
    assert eight["memory"]["gpu_used_bytes"] > eight["memory"]["torch_peak_reserved_bytes"] > 3e9
    assert (folder / "report.html").exists()


def test_an_older_run_resumes_and_has_the_settings_of_a_new_one_like_it(tmp_path):
    """When this fails for a new key of a profile, add that key to `LATER_SETTINGS`."""
    folder = shutil.copytree(RUNS / "quick-h100", tmp_path / "run")
    assert RunFolder(folder).read_manifest()["settings"] == load_profile(str(folder)).model_dump(mode="json")
    assert "other settings" not in harness("profile", "--resume", folder).stderr


def test_a_vllm_sweep_has_exact_tokens_and_every_kernel_in_a_phase(vllm_cells):
    assert [cell["status"] for cell in vllm_cells] == ["done"] * 27
    for cell in vllm_cells:
        steps = [row for row in cell["phases"] if row["phase"] != "other"]
        assert sum(row["prefill_tokens"] for row in steps) == cell["batch_size"] * cell["prompt_tokens"]
        assert sum(row["decode_tokens"] for row in steps) == cell["batch_size"] * (cell["output_tokens"] - 1)
        assert all(row["kernel_ns"] and row["bound"] for row in steps)
        assert phases_of(cell)["other"]["kernel_ns"] == 0


def test_its_phases_have_joules_that_a_gpu_can_draw(vllm_cells):
    for cell in vllm_cells:
        assert sum(row["energy_j"] for row in cell["phases"]) == approx(cell["energy_j"])
        for row in cell["phases"]:
            assert row["energy_low_j"] <= row["energy_j"] <= row["energy_high_j"] <= cell["energy_high_j"]
            assert 85 < row["mean_w"] < 1000  # it idles at 120 W


def test_decode_costs_the_same_after_either_prompt(vllm_cells):
    """At batch 1 the cache is a small part of a step, so the scenario of decode alone is a reference."""
    alone, after_prefill = (phases_of(c)["decode"] for c in vllm_cells if c["batch_size"] == 1 and c["tpot_ms"])
    assert after_prefill["energy_j"] == approx(alone["energy_j"], rel=0.03)
