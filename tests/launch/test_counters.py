"""`--counters`, with real nsys. It is told of no GPU, so it refuses them."""

import json
import sys

import pytest

from harness.launch.counters import refusal
from tests.conftest import harness

NO_GPU = {"CUDA_VISIBLE_DEVICES": ""}


def test_a_run_goes_on_without_counters(tmp_path, nsys):
    command = sys.executable, "-c", "import harness\nwith harness.phase('prefill'): pass"
    done = harness("profile", "--counters", "-o", tmp_path / "run", "--format", "json", "--", *command, env=NO_GPU)
    summary = json.loads(done.stdout)
    assert [(row["phase"], row["counters"]) for row in summary["phases"]] == [("prefill", None)]
    (warning,) = [notice["message"] for notice in summary["warnings"] if notice["code"] == "no_counters"]
    assert "They need an NVIDIA GPU" in warning
    assert "gpu-metrics" not in " ".join(summary["run"]["nsys_command"])


def test_a_dry_run_shows_the_flags_and_the_users_overrule_them(tmp_path, nsys):
    flags = "--counters", "--nsys-arg=--gpu-metrics-frequency=200", "--dry-run", "-o", tmp_path / "run"
    shown = harness("profile", *flags, env=NO_GPU).stdout
    assert "--gpu-metrics-devices=cuda-visible" in shown
    assert (shown.count("--gpu-metrics-frequency"), "frequency=200 " in shown) == (1, True)


@pytest.mark.parametrize(
    ("said", "remedy"),
    [
        ("H100 PCI[0000:65:00.0] - Insufficient privilege, see https://developer.nvidia.com/ERR_NVGPUCTRPERM", "root"),
        ("H100 PCI[0000:65:00.0] - Already under profiling", "dcgmi profile --pause"),
    ],
)
def test_a_refusal_gets_its_own_remedy(said, remedy):
    assert remedy in str(refusal(f"None of the installed GPUs are supported:\n\t{said}\n\nusage: nsys profile"))
