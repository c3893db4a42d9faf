import copy
import itertools
import json

import pytest

from harness.analysis.pipeline import summarize
from tests.runs import write_run

SMALL = {"scenarios": [("chat", 640, 40)], "batch_sizes": [1, 32], "trace": "windows"}


@pytest.fixture(scope="session")
def run(tmp_path_factory):
    """run("slow", slow=1.2) is a simulated run folder of that name. Do not change it."""
    folder = tmp_path_factory.mktemp("runs")

    def make(name, **how):
        return folder / name if (folder / name).exists() else write_run(folder / name, **SMALL | how)

    return make


@pytest.fixture(scope="session")
def _summary(run):
    return summarize([run("base")])


@pytest.fixture
def summary(_summary):
    return copy.deepcopy(_summary)


@pytest.fixture
def saved(tmp_path):
    numbers = itertools.count()

    def save(summary):
        path = tmp_path / f"{next(numbers)}.json"
        path.write_text(json.dumps(summary))
        return path

    return save
