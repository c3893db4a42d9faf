"""A release that the hook does not know serves on, and the run says what it lacks."""

import pytest

from harness.analysis.base.errors import HarnessError
from harness.engines.sglang.layout import SGLANG
from tests.engines.sglang.conftest import load_sglang

# Another plugin, which gives the later of SGLang's steps a kind that no release has.
PLUGIN = """
def register():
    from sglang.srt.model_executor.forward_batch_info import ForwardMode

    ForwardMode.MIXED._name_ = "BRAIDED"
"""


def test_a_server_whose_steps_change_their_form_serves_on(sglang_python, tmp_path):
    (tmp_path / "later.py").write_text(PLUGIN)
    (about := tmp_path / "later-1.dist-info").mkdir()
    (about / "METADATA").write_text("Name: later\nVersion: 1\n")
    (about / "entry_points.txt").write_text("[sglang.srt.plugins]\nlater = later:register\n")
    loads = "--concurrency 4 --requests 12 --prompt-tokens 60 --output-tokens 10-30"
    flags = "--enable-mixed-chunk --chunked-prefill-size=32 --max-total-tokens=2000"
    _, summary = load_sglang(sglang_python, tmp_path, loads, flags, PYTHONPATH=str(tmp_path))
    (said,) = (notice["message"] for notice in summary["warnings"] if notice["code"] == "hook_failed")
    assert "does not know" in said and "BRAIDED" in said and "pip install 'sglang>=" in said
    assert (summary["loads"][0]["completed"], summary["loads"][0]["steps"]) == (12, None)
    assert summary["run"]["engine"]["name"] == "sglang"


def test_only_an_older_release_is_refused_by_its_number():
    for version in ("0.5.16", "0.5.16.post1", "1.0.1", "2.0.0", "0.0.0.dev1+g12ab"):
        SGLANG.check_version(version)
    with pytest.raises(HarnessError, match=r"0\.5\.9 is too old"):
        SGLANG.check_version("0.5.9")
    assert SGLANG.doubt_about("1.0.9") is None
    assert "1.1.0 is newer" in SGLANG.doubt_about("1.1.0")
