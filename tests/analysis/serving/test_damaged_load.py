"""A load folder that lost part of a file keeps what is whole, and says what is not."""

import shutil

import pytest

from harness.analysis.pipeline import summarize
from harness.analysis.runfolder import files
from tests import loads


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    slo = {"ttft_ms": 200, "tpot_ms": None, "e2e_ms": None, "share": 0.99}
    return loads.write_serve_load(tmp_path_factory.mktemp("whole"), slo=slo)


@pytest.mark.parametrize(
    ("name", "kept", "code", "lost"),
    [
        (files.LOAD_REQUESTS, 0.6, "load_cut", "meets_slo"),
        (files.LOAD_REQUESTS, None, "load_cut", "ttft_ms"),
        (files.LOAD_CHUNKS, 0.6, "chunks_unusable", "itl_ms"),
        (files.LOAD_CHUNKS, None, "chunks_unusable", "itl_ms"),
        (files.SERVER_STEPS, 0.9, "steps_missing", "ttft_split"),
        (files.SERVER_STEPS, None, "steps_unusable", "ttft_split"),
        (files.SERVER_BATCHES, 0.6, "steps_missing", "ttft_split"),
        (files.SERVER_REQUESTS, 0.6, "steps_missing", "ttft_split"),
    ],
)
def test_what_a_cut_file_held_is_unknown(whole, tmp_path, name, kept, code, lost):
    path = shutil.copytree(whole, tmp_path / "moved") / name
    if kept:
        path.write_bytes(path.read_bytes()[: int(kept * path.stat().st_size)])
    else:
        path.unlink()
    summary = summarize([path.parent])
    assert code in [warning["code"] for warning in summary["warnings"]]
    assert summary["loads"][-1][lost] is None
    assert summary["capacity"]["rate"] != 80  # its slowest requests are among those that a cut loses
    assert not kept or summary["loads"][0][lost]
