import os
import shutil
from types import SimpleNamespace

import pytest
from click.testing import CliRunner

from harness.cli import main
from tests.runs import write_run


@pytest.fixture(scope="session")
def pristine(tmp_path_factory):
    """A traced vLLM-like run that no test changes. Its second cell has mixed steps."""
    folder = tmp_path_factory.mktemp("runs") / "run"
    return write_run(folder, engine="vllm", trace="windows", batch_sizes=[1, 8], repeats=3)


@pytest.fixture
def run(pristine, tmp_path):
    return shutil.copytree(pristine, tmp_path / "run")


@pytest.fixture
def analyze():
    """`harness analyze` in this process, which saves importing the chart library again for each call."""

    def invoke(*arguments, status=0):
        result = CliRunner().invoke(main, ["analyze", *map(os.fspath, arguments)], catch_exceptions=False)
        assert result.exit_code == status, result.output
        assert "Unexpected" not in result.stderr
        return SimpleNamespace(stdout=result.stdout, stderr=result.stderr)

    return invoke
