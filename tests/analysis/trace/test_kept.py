"""The export that `harness analyze REPORT -o DIR` keeps."""

import json
import os
import subprocess
import sys

from tests.conftest import harness

SECRET = "hunter2-hunter2-hunter2"


def test_an_export_is_reused_only_for_its_own_report(nsys, tmp_path):
    report, out = tmp_path / "r.nsys-rep", tmp_path / "out"

    def record(tokens):
        script = f"import harness\nwith harness.phase('prefill', tokens={tokens}): pass"
        flags = ["-t", "nvtx", "--sample=none", "--cpuctxsw=none", "-f", "true", "-o", report]
        command = [nsys.path, "profile", *flags, sys.executable, "-P", "-c", script]
        subprocess.run(command, check=True, capture_output=True, env={**os.environ, "UNSUSPECTED": SECRET})

    def tokens(*more):
        summary = json.loads(harness("analyze", report, "-o", out, "--format", "json", *more).stdout)
        assert summary["traces"][0]["path"] == str(report)
        return summary["phases"][0]["prefill_tokens"]

    record(7)
    assert tokens() == 7
    (kept,) = (out / "exports").iterdir()
    assert SECRET.encode() not in kept.read_bytes()
    assert tokens("--nsys-path", tmp_path / "absent", "--perfetto") == 7
    record(9)
    assert tokens() == 9
    (kept,) = (out / "exports").iterdir()
    kept.write_bytes(kept.read_bytes()[:5000])
    assert tokens() == 9
