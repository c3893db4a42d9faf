"""A dry run refuses what a run refuses before it loads anything, and neither leaves a folder."""

import pytest

from tests.conftest import harness


@pytest.mark.parametrize("dry", [["--dry-run"], []], ids=["dry", "real"])
@pytest.mark.parametrize(
    ("engine", "setting", "message"),
    [
        ("vllm", "vllm.max_num_seqs=2", "the largest batch has 4"),
        ("vllm", "vllm.max_model_len=2", "every scenario needs"),
        ("ollama", "ollama.options.num_predict=1", "Set output_tokens"),
        ("hf", "model=./absent", "neither a folder nor"),
    ],
)
def test_bad_settings(tmp_path, dry, engine, setting, message):
    settings = ("--engine", engine, "--set", "batch_sizes=[4]", "--set", setting)
    assert message in harness("profile", *settings, "-o", tmp_path / "run", *dry, status=2).stderr
    assert not (tmp_path / "run").exists()


def test_a_dry_run_into_a_folder_that_is_taken(tmp_path):
    (tmp_path / "notes.txt").touch()
    assert "--force" in harness("profile", "--dry-run", "-o", tmp_path, status=2).stderr
    assert "Timed pass" in harness("profile", "--dry-run", "-o", tmp_path, "--force").stdout
