"""Torch profiler traces: recorded ones, and small ones that are written here."""

import codecs
import contextlib
import gzip
import io
import json
import lzma
import sqlite3

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import harness
from harness.analysis.base.errors import HarnessError
from harness.analysis.trace.read import source, torch_json
from harness.analysis.trace.read.torch_export import short_name
from tests import conftest
from tests.conftest import RECORDED, public

BASE_NS = 1_790_857_026 * 10**9
SERVED = RECORDED / "vllm_serve_torch.json.xz"


def event(cat, name, ts, dur, pid=7, **args):
    return {"ph": "X", "cat": cat, "name": name, "pid": pid, "tid": pid, "ts": ts, "dur": dur, "args": args}


def step(name, ts, number, pid=7, device=0, call="cudaLaunchKernel"):
    return [
        event("user_annotation", name, ts, 50, pid),
        event("cuda_runtime", call, ts + 1, 2, pid, correlation=number),
        event("kernel", "gemm", ts + 60, 10.001, device, device=device, correlation=number),
    ]


def steps(**where):
    names = ["prefill p=8 d=0", *["decode p=0 d=1"] * 3]
    return [one for number, name in enumerate(names, 1) for one in step(name, 100 * number, number, **where)]


def document(events, **more):
    return {"traceEvents": events, "baseTimeNanoseconds": BASE_NS, **more}


def save(path, content):
    raw = content if isinstance(content, bytes) else json.dumps(content).encode()
    path.write_bytes(gzip.compress(raw) if path.suffix == ".gz" else raw)
    return path


def summarize(path, **options):
    return harness.analyze(path, **options).summary


def answer(summary):
    return {row["phase"]: (row["steps"], row["kernels"], row["kernel_ns"]) for row in summary["phases"]}


def warnings(summary):
    return {notice["code"]: notice["message"] for notice in summary["warnings"]}


def query(path, sql):
    with source.as_export(path, None, lambda *_: None) as export, contextlib.closing(sqlite3.connect(export)) as db:
        return db.execute(sql).fetchall()


SMALL = {"prefill": (1, 1, 10_001), "decode": (3, 3, 30_003)}


def test_a_served_model():
    summary = summarize(SERVED)
    assert answer(summary) == {
        "prefill": (1, 332, 6623026),
        "decode": (20, 7121, 43088940),
        "mixed": (1, 332, 2778999),
    }
    assert summary["warnings"] == []
    assert summary["traces"][0]["gpus"][0]["name"] == "NVIDIA H100 80GB HBM3"
    assert "Nsight" not in json.dumps(summary)


def test_a_trace_without_ranges_gets_remedies_for_its_profiler():
    summary = summarize(RECORDED / "hf_generate_torch.json.xz")
    assert answer(summary) == {"other": (0, 1056, 7801504)}
    assert "record_function" in warnings(summary)["no_phases"]
    assert "nvtx" not in warnings(summary)["no_phases"].lower()


@pytest.mark.parametrize(
    ("name", "expected", "gpu"),
    [
        ("sglang_mi300_decode_graph", {"decode": (1, 555, 9765437)}, "AMD Instinct MI300X"),
        ("vllm_mi300_mixed_piecewise", {"mixed": (1, 413, 156008506)}, None),
    ],
)
def test_amd(name, expected, gpu):
    summary = summarize(public(f"{name}.json.xz"))
    assert answer(summary) == expected
    assert summary["traces"][0]["gpus"][0]["name"] == gpu
    assert summary["phases"][0]["waits"]["graph_kernel_ns"] > 0.9 * summary["total"]["kernel_ns"]


def test_each_launch_keeps_the_operator_that_the_profiler_links_it_to():
    path = RECORDED / "hf_generate_torch.json.xz"
    events = json.loads(lzma.decompress(path.read_bytes()))["traceEvents"]
    operators = {one["args"]["External id"]: one for one in events if one.get("cat") == "cpu_op"}
    expected = set()
    for kernel in (one["args"] for one in events if one.get("cat") == "kernel"):
        linked = operators[kernel["External id"]]
        inputs = (json.dumps(linked["args"].get(key), separators=(",", ":")) for key in ("Input Dims", "Input type"))
        expected.add((kernel["correlation"], kernel["grid"][0], kernel["block"][0], linked["name"], *inputs))
    texts = ", ".join(f"(SELECT value FROM StringIds WHERE id = o.{key})" for key in ("nameId", "shapesId", "typesId"))
    joined = "CUPTI_ACTIVITY_KIND_KERNEL JOIN CUPTI_ACTIVITY_KIND_RUNTIME USING (correlationId)"
    found = query(
        path, f"SELECT correlationId, gridX, blockX, {texts} FROM {joined} JOIN OPERATORS o ON o.id = operatorId"
    )
    assert len(found) == 1056
    assert set(found) == expected


def test_operators_know_the_one_around_them(tmp_path):
    operators = [
        event("cpu_op", "aten::mm", 101, 5),
        event("cpu_op", "aten::linear", 101, 9),
        event("cpu_op", "x", 120, 1),
    ]
    path = save(tmp_path / "t.json", document(operators + steps()))
    sql = "SELECT o.id, parentId, value FROM OPERATORS o JOIN StringIds s ON s.id = nameId"
    assert query(path, sql) == [(0, -1, "aten::linear"), (1, 0, "aten::mm")]
    assert query(path, "SELECT operatorId FROM CUPTI_ACTIVITY_KIND_RUNTIME") == [(1,), (-1,), (-1,), (-1,)]


@pytest.mark.parametrize("base_us", [7_643_816_187_779, 1_712_867_402_348_676])
def test_times_are_exact_on_a_large_base(tmp_path, base_us):
    kernels = [f'{{"ph":"X","cat":"kernel","ts":{base_us}.{ns:03},"dur":0.{ns:03}}}' for ns in range(1000)]
    path = save(tmp_path / "t.json", f"[{','.join(kernels)}]".encode())
    assert query(path, "SELECT start, end FROM CUPTI_ACTIVITY_KIND_KERNEL") == [(ns, 2 * ns) for ns in range(1000)]
    summary = summarize(path)
    assert summary["traces"][0]["epoch_ns"] == (base_us * 1000 if base_us > 10**15 else None)
    assert summary["phases"][0]["reasons"] == {"no_launch": 1000}


TRICKY = st.text('{}[],"\\: é', max_size=12) | st.just("},{")


@settings(max_examples=60)
@given(
    st.lists(TRICKY, min_size=1, max_size=12),
    st.sampled_from([None, 0, 2, "\r\t"]),
    st.permutations(["traceEvents", "baseTimeNanoseconds", "deviceProperties", "other"]),
    st.booleans(),
    st.sampled_from([b"", codecs.BOM_UTF8]),
    st.integers(4, 300),
)
def test_any_layout_gives_the_same_events(names, indent, order, bare, bom, piece_bytes):
    events = [event("kernel", name, 1, 1, nested=[{"a": name}, {"traceEvents": [{}, {}]}]) for name in names]
    keys = document(events, deviceProperties=[{"id": 0}, {"id": 1}], other=events)
    text = json.dumps(events if bare else {key: keys[key] for key in order}, indent=indent, ensure_ascii=False)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch_json, "PIECE_BYTES", piece_bytes)
        pieces = list(torch_json.pieces(io.BytesIO(bom + text.encode()).read, SERVED))
    assert [one.name for piece in pieces for one in piece.events] == names
    assert [len(piece.devices) for piece in pieces if piece.devices] == ([] if bare else [2])


@pytest.mark.parametrize(
    "content",
    [
        steps(),
        document(steps()[::-1]),
        codecs.BOM_UTF8 + b" \r\n" * 99 + json.dumps(document(steps()), indent=1).encode() + b"\n" * 200,
        json.dumps(document([event("python_function", "@@", 1, 1), *steps()])).encode().replace(b"@@", b"\xff\xfe"),
    ],
    ids=["bare", "reversed", "bom", "not utf-8"],
)
def test_forms_of_one_trace(tmp_path, content):
    assert answer(summarize(save(tmp_path / "t.json", content))) == SMALL


@pytest.mark.parametrize("piece_bytes", [300, 2**20])
@pytest.mark.parametrize("name", ['{"device": "cpu"}(12): run', "torch\\cuda\\utils.py(2)", 'f("a\n(1): inf, \x01'])
@pytest.mark.parametrize("number", ["nan", "-nan", "inf", "NaN", "-Infinity"])
def test_invalid_json_as_the_profiler_writes_it(name, number, piece_bytes, monkeypatch):
    events = [event("kernel", "@name", 1, 1, blocks="@number"), event("kernel", 'a": nan, \\', 1, 1, none=None)] * 9
    text = json.dumps(document(events)).replace("@name", name).replace('"@number"', number)
    monkeypatch.setattr(torch_json, "PIECE_BYTES", piece_bytes)
    pieces = torch_json.pieces(io.BytesIO(text.encode()).read, SERVED)
    assert [one.name for piece in pieces for one in piece.events] == [name, 'a": nan, \\'] * 9


WHOLE = json.dumps(document(steps())).encode()


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("t.json", WHOLE[:-9], "cut off"),
        ("t.json", WHOLE[: WHOLE.index(b"}}") + 2], "cut off"),
        ("t.json.gz", WHOLE[:200], "cut off"),
        ("packed.json", gzip.compress(WHOLE)[:-20], "cut off"),
        ("t.json", WHOLE.replace(b'"ts"', b"ts"), "not valid JSON"),
        ("t.json.gz", WHOLE.replace(b'"ts"', b'ts"') + b" " * 2**26, "not valid JSON"),
        ("t.json", WHOLE.replace(b'"ts": 100', b'"ts": "soon"'), "corrupt"),
        ("t.json", WHOLE.replace(b'"ts": 100', b'"ts": 1e30'), "out of range"),
        ("t.json", WHOLE.replace(b'"ts": 100', b'"ts": -nan'), "corrupt"),
        ("t.json", WHOLE.decode().encode("utf-16"), "UTF-16"),
        ("t.json", {"model_type": "qwen2"}, "no traceEvents"),
        ("t.json", [{"prompt": "Hello"}], "not a torch profiler trace"),
        ("t.json", [1, 2], "not a torch profiler trace"),
        ("t.json", document([]), "no kernels and no ranges.*ProfilerActivity"),
        ("t.json", document(steps() + steps(pid=8)), "merged"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_files_that_are_no_whole_trace(tmp_path, name, content, message):
    with pytest.raises(HarnessError, match=message):
        summarize(save(tmp_path / name, content))


def test_limits(tmp_path, monkeypatch):
    monkeypatch.setattr(torch_json, "MAX_PIECE_BYTES", 2**20)
    with pytest.raises(HarnessError, match="limit of 1 MiB"):
        summarize(save(tmp_path / "t.json.gz", b"[" + b" " * 2**23))
    monkeypatch.setattr(source, "MAX_FILE_BYTES", 10**6)
    with pytest.raises(HarnessError, match="larger than the limit"):
        summarize(SERVED)


@pytest.fixture
def server_folder(tmp_path):
    folder = tmp_path / "profile"
    folder.mkdir()
    for rank in range(2):
        trace = document(steps(pid=7 + rank, device=rank), owner={"HF_TOKEN": "hunter2-hunter2"})
        save(folder / f"rank{rank}.17.pt.trace.json.gz", trace)
    save(folder / "rank0.17.pt.trace.json", document(steps()))  # unpacked in place
    save(folder / "host.async_llm.17.pt.trace.json.gz", document([event("python_function", "f", 1, 1)]))
    save(folder / "config.json", {"model_type": "qwen2"})
    (folder / "profiler_out_0.txt").write_text("a table")
    return folder


def test_a_servers_folder_with_a_power_log(server_folder, tmp_path):
    log, out = tmp_path / "power.csv", tmp_path / "out"
    rows = [f"{BASE_NS / 1e9 + tick / 10:.1f},{gpu},100" for tick in range(-20, 20) for gpu in (0, 1)]
    log.write_text("\n".join(["timestamp,gpu,power_w", *rows]))
    before = sorted(server_folder.iterdir())
    done = conftest.harness("analyze", server_folder, "--power", log, "-o", out, "--perfetto", "--format", "json")
    summary = json.loads(done.stdout)
    assert answer(summary) == {"prefill": (1, 2, 20_002), "decode": (3, 6, 60_006), "other": (0, 0, 0)}
    assert (summary["label"], len(summary["ranks"])) == ("profile", 2)
    assert "empty_trace" not in warnings(summary)
    assert summary["phases"][1]["energy_j"] > 0
    assert sorted(server_folder.iterdir()) == before
    written = [gzip.decompress(f.read_bytes()) if f.suffix == ".gz" else f.read_bytes() for f in out.iterdir()]
    assert not any(b"hunter2" in content for content in written)
    alone = summarize(server_folder / "rank1.17.pt.trace.json.gz", power=log)
    assert "CUDA_VISIBLE_DEVICES" in warnings(alone)["power_gpus_by_number"]


def test_a_damaged_rank_is_not_left_out(server_folder):
    save(server_folder / "rank1.17.pt.trace.json.gz", WHOLE[:99])
    with pytest.raises(HarnessError, match=r"rank1.* cut off"):
        summarize(server_folder)


def test_graph_launches_without_kernels_are_not_host_bound(tmp_path):
    sampling = [one for n in range(1, 9) for one in step("decode p=0 d=1", 1000 * n, n, call="hipLaunchKernel")]
    assert summarize(save(tmp_path / "t.json", document(sampling)))["phases"][0]["bound"] == "host"
    graphs = [event("cuda_runtime", "hipGraphLaunch", 1000 * n, 1, correlation=100 + n) for n in range(1, 9)]
    summary = summarize(save(tmp_path / "t.json", document(sampling + graphs)))
    assert warnings(summary)["graphs_without_kernels"].startswith("8 graph launches")
    assert summary["phases"][0]["bound"] is None
    assert "waits for the CPU" not in json.dumps(summary)


def test_a_host_that_waits_for_untraced_work_is_not_the_limit(tmp_path):
    events = [
        event("user_annotation", "decode", 0, 10_000),
        *step("first", 0, 1),
        event("cuda_runtime", "hipMemcpyWithStream", 100, 9000),
        *step("second", 9200, 2),
    ]
    (row,) = summarize(save(tmp_path / "t.json", document(events)))["phases"]
    assert row["bound"] is None
    assert "work that the trace lacks" in row["diagnosis"]["evidence"][0]


def test_a_graph_that_was_still_queued_is_no_loss(tmp_path):
    assert summarize(save(tmp_path / "t.json", document(steps(call="cudaGraphLaunch")[:-1])))["warnings"] == []


@pytest.mark.parametrize(
    ("name", "short"),
    [
        ("void at::native::(anonymous namespace)::cat<4, f(int)::{lambda()#2}>(int, std::array<char*, 2>)", "cat"),
        ("std::enable_if<!(false), void>::type internal::gemvx::kernel<int>(P<int>)", "kernel"),
        ("nvjet_sm90_tst_256x8", "nvjet_sm90_tst_256x8"),
        ("CUDA kernel", "CUDA kernel"),
    ],
)
def test_short_names(name, short):
    assert short_name(name) == short


def test_our_ranges_show_in_the_torch_profiler(tmp_path):
    import torch

    profiler = torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU])
    with harness.scenario("opened before"):
        profiler.start()
    with harness.scenario("chat", 2):
        with harness.phase("prefill", 16):
            torch.ones(4, 4) @ torch.ones(4, 4)
        for _ in range(3):
            with harness.phase("decode", 2):
                torch.ones(4).sum()
    profiler.stop()
    profiler.export_chrome_trace(str(tmp_path / "t.json"))
    summary = summarize(tmp_path / "t.json")
    keys = ("scenario", "phase", "steps", "prefill_tokens", "decode_tokens")
    rows = [tuple(row[key] for key in keys) for row in summary["phases"]]
    assert rows == [("chat", "prefill", 1, 16, 0), ("chat", "decode", 3, 0, 6)]
    assert "ProfilerActivity.CUDA" in warnings(summary)["no_kernels"]


def test_compare_tells_a_trace_from_a_summary_by_content(server_folder, tmp_path):
    trace = save(tmp_path / "summary.json", document(steps()))
    saved = save(tmp_path / "trace.json", summarize(trace, label="saved"))
    printed = conftest.harness("compare", saved, trace, server_folder).stdout
    assert all(label in printed for label in ("saved", "summary", "profile", "decode"))
