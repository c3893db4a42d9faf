"""The Perfetto export."""

import gzip
import itertools
import json
from collections import Counter, defaultdict

from tests import loads


def exported(analyze, source, folder):
    analyze(source, "-o", folder, "--perfetto")
    events = json.loads(gzip.decompress((folder / "perfetto.json.gz").read_bytes()))["traceEvents"]
    assert min(event.get("ts", 0) for event in events) >= 0
    tracks = defaultdict(list)
    for event in (event for event in events if event["ph"] == "X"):
        tracks[event["pid"], event["tid"]].append(event)
    assert tracks.keys() == {(event["pid"], event["tid"]) for event in events if event.get("name") == "thread_name"}
    for slices in tracks.values():
        assert all(one["ts"] + one["dur"] <= other["ts"] + 1e-4 for one, other in itertools.pairwise(slices))
    return events


def test_perfetto_gets_every_kernel_with_its_phase(trace, analyze, tmp_path):
    times_ns = Counter()
    for event in exported(analyze, trace("threads"), tmp_path):
        if event.get("cat", "phase") != "phase":
            times_ns[event["cat"]] += round(event["dur"] * 1000)
    assert times_ns == {"prefill": 23081996, "decode": 8687520, "other": 339232}


def test_perfetto_has_phases_kernels_and_power_on_one_axis(pristine, analyze, tmp_path):
    events = exported(analyze, pristine, tmp_path)
    steps = [event for event in events if event.get("cat") == "phase" and event["name"] == "mixed"]
    kernels = [event for event in events if event.get("cat") == "mixed"]
    assert kernels
    assert all(any(step["ts"] <= kernel["ts"] < step["ts"] + step["dur"] for step in steps) for kernel in kernels)
    peak = max((event for event in events if "power_w" in event.get("args", {})), key=lambda e: e["args"]["power_w"])
    during = [
        e["name"] for e in events if e.get("cat") == "phase" and e["ts"] <= peak["ts"] + 1e4 <= e["ts"] + e["dur"]
    ]
    assert during in (["prefill"], ["mixed"])


def stages(events):
    return [(e["args"]["id"], e["name"], e["ts"] / 1e3, e["dur"] / 1e3) for e in events if e.get("cat") == "request"]


def test_perfetto_shows_each_request_wait_prefill_and_decode(analyze, tmp_path):
    requests = [loads.request(0, 0, 30, 40), loads.request(1, 5, None, None, end=9, failure="rate_limited", output=0)]
    steps = [(10, 30, {"r0-0": (100, 0)}), (30, 40, {"r0-0": (0, 1)})]
    decode, failed = ("r0-0", "decode", 30, 10), ("r0-1", "failed: rate_limited", 5, 4)

    events = exported(analyze, loads.write_load(tmp_path / "hooked", requests, steps=steps), tmp_path / "a")
    assert stages(events) == [("r0-0", "waiting", 0, 10), ("r0-0", "prefill", 10, 20), decode, failed]
    assert [(e["name"], e["ts"]) for e in events if e.get("cat") == "phase"] == [("prefill", 1e4), ("decode", 3e4)]

    events = exported(analyze, loads.write_load(tmp_path / "remote", requests), tmp_path / "b")
    assert stages(events) == [("r0-0", "waiting or prefill", 0, 30), decode, failed]


def test_perfetto_has_a_servers_requests_steps_and_power_on_one_axis(analyze, tmp_path):
    events = exported(analyze, loads.write_serve_load(tmp_path / "run"), tmp_path / "out")
    decodes = [event for event in events if event.get("cat") == "request" and event["name"] == "decode"]
    assert all(event["args"]["energy_j"] > 0 for event in decodes)
    peak = max((event for event in events if "power_w" in event.get("args", {})), key=lambda e: e["args"]["power_w"])
    assert {e["args"]["load"] for e in decodes if e["ts"] <= peak["ts"] <= e["ts"] + e["dur"]} == {"rate 80"}
