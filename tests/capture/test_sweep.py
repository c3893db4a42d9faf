"""`harness profile` from end to end, with the tiny model and real nsys."""

import csv
import json
import sqlite3

import pytest

from tests.capture.conftest import FAKE_GPU, manifest_of
from tests.conftest import harness

TOKEN = "not-a-real-token-0123456789"
SMALL = ("--model", "tiny", "--prompt-tokens", 16, "--output-tokens", 30, "--batch-sizes", "1,2", "--repeats", 2)


@pytest.fixture(scope="module")
def run(tmp_path_factory, nsys):
    """One traced run, from a folder that holds the user's own modules, on a fake GPU that draws 100 W."""
    home = tmp_path_factory.mktemp("their 100% folder")
    for name in ("analysis.py", "torch.py"):
        (home / name).write_text("raise SystemExit('the wrong module')")
    arguments = (*SMALL, "--module-ranges", "--set", 'power.gpus=["0"]', "--label", f"x {TOKEN}", "--format", "json")
    done = harness("profile", *arguments, cwd=home, env={"HF_TOKEN": TOKEN, **FAKE_GPU})
    (folder,) = (home / "runs").iterdir()
    return folder, json.loads(done.stdout)


def test_the_folder_holds_the_run(run):
    folder, _ = run
    expected = {"manifest.json", "repeats.csv", "requests.csv", "steps.csv", "trace.nsys-rep", "trace.sqlite"}
    expected |= {"quick_power_log.csv", "quick_io_log.csv", "workload.log", "results.db", "summary.csv", "report.html"}
    assert expected <= {path.name for path in folder.iterdir()}
    manifest = manifest_of(folder)
    assert (manifest["status"], manifest["settings"]["model"], manifest["settings"]["seed"]) == (
        "complete",
        "tiny",
        1234,
    )
    assert {"torch", "transformers"} <= manifest["engine"]["versions"].keys()
    assert "no_kernels" not in [notice["code"] for notice in run[1]["warnings"]]  # cpu_run has said why
    assert manifest["gpus"][0]["idle_w"] == pytest.approx(100, rel=0.01)


def test_cells_have_latency_memory_and_joules(run):
    _, summary = run
    assert [(cell["scenario"], cell["batch_size"]) for cell in summary["cells"]] == [
        ("prefill16_decode30", 1),
        ("prefill16_decode30", 2),
    ]
    for cell in summary["cells"]:
        assert cell["ttft_ms"]["n"] == 2 * cell["batch_size"]
        assert cell["energy_j"] == pytest.approx(100 * cell["wall_ms"]["mean"] / 1000, rel=0.05)
        assert cell["memory"]["process_rss_bytes"] > 10**8
        assert cell["memory"]["gpu_total_bytes"] > cell["memory"]["gpu_used_bytes"]
    assert "random_weights" in {notice["code"] for notice in summary["warnings"]}


def test_the_trace_has_the_real_prefill_and_three_windows(run):
    _, summary = run
    rows = {r["phase"]: r for r in summary["phases"] if r["batch_size"] == 2 and not r["warmup"]}
    assert (rows["prefill"]["steps"], rows["prefill"]["prefill_tokens"]) == (1, 32)
    assert (rows["decode"]["steps"], rows["decode"]["decode_tokens"]) == (24, 48)


def test_ranges_are_named_and_coloured_by_phase(run):
    with sqlite3.connect(run[0] / "trace.sqlite") as db:
        names = "select coalesce(text, value), color from NVTX_EVENTS left join StringIds on id = textId"
        colours = dict(db.execute(names))
    assert {"LLM_init", "WARMUP [prefill16_decode30] bs=2", "generate [prefill16_decode30] bs=2"} <= colours.keys()
    assert "module model.layers.1.mlp.down_proj" in colours
    assert colours["prefill p=16 d=0"] == colours["prefill p=32 d=0"] != colours["decode p=0 d=2"]


def test_the_io_log_shares_a_batchs_joules_between_its_requests(run):
    folder, summary = run
    with (folder / "quick_io_log.csv").open(newline="") as file:
        rows = list(csv.DictReader(file))
    assert [row["total_output_tokens"] for row in rows] == ["30"] * 6
    assert sum(float(row["total_energy_j"]) for row in rows[2:]) == pytest.approx(
        2 * summary["cells"][1]["energy_j"], rel=0.03
    )


def test_no_file_holds_the_token(run):
    """The label put it on the command line, which nsys records."""
    assert {path.name for path in run[0].iterdir() if TOKEN.encode() in path.read_bytes()} <= {"trace.nsys-rep"}


def test_a_folder_is_not_overwritten_and_a_manifest_is_a_profile(run):
    folder, _ = run
    assert "--force" in harness("profile", "-o", folder, status=2).stderr
    assert "other settings for: repeats" in harness("profile", "--resume", folder, "--repeats", 3, status=2).stderr
    plan = harness("profile", folder / "manifest.json", "--dry-run").stdout
    assert "prefill16_decode30 bs=2: 16 tokens in, 30 out" in plan


def test_without_nvml_energy_is_unknown_and_force_spares_the_users_files(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    (tmp_path / "trace.sqlite").write_text("an earlier run's")
    arguments = (*SMALL, "--set", 'power.gpus=["0"]', "--target-interval", 5, "--force", "-o", tmp_path)
    done = harness("profile", *arguments, "--format", "json", env={**FAKE_GPU, "FAKE_NVML_LACKS": "driver"})
    cell = json.loads(done.stdout)["cells"][0]
    assert (cell["repeats"], cell["energy_j"], cell["memory"]["gpu_used_bytes"]) == (2, None, None)
    assert "no power readings" in done.stderr
    assert (tmp_path / "notes.txt").exists()
    assert not (tmp_path / "trace.sqlite").exists()


def test_a_cell_repeats_until_its_interval_is_narrow_or_the_limit_is_reached(tmp_path):
    limits = ("--set", 'power.gpus=["0"]', "--set", "power.max_repeats=5", "--target-interval", 1e-6)
    harness("profile", *SMALL, *limits, "--batch-sizes", 1, "--cooldown", 0.1, "-o", tmp_path, env=FAKE_GPU)
    assert len((tmp_path / "repeats.csv").read_text().splitlines()) == 1 + 5
    assert "interval_not_reached" in {notice["code"] for notice in manifest_of(tmp_path)["warnings"]}


def test_list_and_dry_run_run_nothing(tmp_path, nsys):
    assert "batch-sweep" in harness("profile", "--list").stdout
    plan = harness("profile", "--nsys-arg=-t cuda,osrt", "--nsys-arg=--sample=cpu", "--dry-run", cwd=tmp_path).stdout
    command = plan.splitlines()[-1]
    assert "-t cuda,osrt --sample=cpu" in command
    assert "--capture-range=cudaProfilerApi" in command
    assert "--trace=" not in command
    assert "--sample=none" not in command
    assert list(tmp_path.iterdir()) == []
