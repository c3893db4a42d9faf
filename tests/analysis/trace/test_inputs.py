"""Every kind of file that a user may name, whole and damaged."""

import contextlib
import gzip
import json
import lzma
import os
import random
import shutil
import sqlite3
import subprocess
import sys

import pytest

from harness.analysis.base.errors import HarnessError
from harness.analysis.trace.attribution.run import why_no_kernels
from harness.analysis.trace.read import export, source
from tests.analysis.trace.synthetic import Synthetic, analyze, by_phase, codes, edited
from tests.conftest import RECORDED

KERNELS = {"prefill": 10, "decode": 96, "other": 3}


@pytest.mark.parametrize("name", ["a b?mode=rw#1.sqlite", "100%25 'x'.db", "追踪", os.fsdecode(b"\xff.sqlite")])
def test_odd_names_in_a_read_only_folder_are_left_unchanged(trace, tmp_path, name):
    path = edited(trace("late"), tmp_path / "wal", "PRAGMA journal_mode=WAL").rename(tmp_path / name)
    before = path.read_bytes(), path.stat().st_mtime_ns, tmp_path.stat().st_mtime_ns
    path.chmod(0o444)
    tmp_path.chmod(0o555)
    try:
        assert by_phase(analyze(path), "kernels") == KERNELS
    finally:
        tmp_path.chmod(0o755)
    assert (path.read_bytes(), path.stat().st_mtime_ns, tmp_path.stat().st_mtime_ns) == before


def test_packed_exports_and_progress(trace, tmp_path):
    (tmp_path / "late.gz").write_bytes(gzip.compress(trace("late").read_bytes()))
    shares = {}
    for path in RECORDED / "late.sqlite.xz", tmp_path / "late.gz":
        assert by_phase(analyze(path, progress=shares.__setitem__), "kernels") == KERNELS
    assert shares["Reading late.gz"] == 1
    assert "Unpacking late.gz" in shares


def test_a_real_report_is_converted(nsys, tmp_path):
    script = "import harness\nwith harness.scenario('a]', 2), harness.phase('prefill', tokens=7): pass"
    flags = ["-t", "nvtx", "--sample=none", "--cpuctxsw=none", "-o", tmp_path / "r"]
    subprocess.run([nsys.path, "profile", *flags, sys.executable, "-P", "-c", script], check=True, capture_output=True)
    report = (tmp_path / "r.nsys-rep").rename(tmp_path / "my %p run.nsys-rep")
    found = analyze(report)
    assert [(row["scenario"], row["phase"], row["prefill_tokens"]) for row in found.phases] == [("a]", "prefill", 7)]
    assert codes(found) == ["no_kernels"]
    assert list(tmp_path.iterdir()) == [report]
    report.write_bytes(report.read_bytes()[:2000])
    with pytest.raises(HarnessError, match="damaged, or from a newer nsys"):
        analyze(report)


def test_the_raw_stream_of_an_nsys_without_its_importer_is_converted(nsys, tmp_path):
    folder = nsys.path.resolve().parent
    alone = shutil.copytree(folder, tmp_path / "alone" / folder.name, symlinks=True) / "nsys"
    script = "import harness\nwith harness.phase('decode', tokens=3): pass"
    flags = ["-t", "nvtx", "--sample=none", "--cpuctxsw=none", "-o", tmp_path / "r"]
    subprocess.run([alone, "profile", *flags, sys.executable, "-P", "-c", script], check=False, capture_output=True)
    shutil.rmtree(tmp_path / "alone")
    assert by_phase(analyze(tmp_path / "r.qdstrm"), "decode_tokens") == {"decode": 3}


LFS = b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n"


@pytest.mark.parametrize(
    ("name", "make", "message"),
    [
        ("t.sqlite", lambda whole: b"", "is empty"),
        ("t.sqlite", lambda whole: whole[:10], "cut off"),
        ("t.sqlite", lambda whole: whole[:-1], "cut off"),
        ("t.sqlite", lambda whole: whole[:4096] + bytes(len(whole) - 4096), "corrupt"),
        ("t.sqlite", lambda whole: b"timestamp,power_w\n", "not an nsys trace"),
        ("t.sqlite", lambda whole: LFS, "Git LFS pointer"),
        ("t.nsys-rep", lambda whole: LFS, "Git LFS pointer"),
        ("t.sqlite.xz", lambda whole: lzma.compress(whole)[:-99], "cannot be unpacked"),
        ("t.sqlite.gz", lambda whole: gzip.compress(whole)[:-8] + bytes(8), "cannot be unpacked"),
        ("t.sqlite.gz", lambda whole: gzip.compress(bytes(10**6)), "not an nsys trace"),
    ],
)
def test_files_that_are_no_trace(trace, tmp_path, name, make, message):
    (tmp_path / name).write_bytes(make(trace("late").read_bytes()))
    with pytest.raises(HarnessError, match=message) as caught:
        analyze(tmp_path / name)
    assert name in caught.value.cause
    assert caught.value.remedy


def test_paths_that_are_no_file(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    for name, message in ("pipe", "not a regular file"), ("absent", "No such file"):
        with pytest.raises(HarnessError, match=message):
            analyze(tmp_path / name)


def test_another_programs_database_and_one_that_is_being_written(tmp_path):
    with contextlib.closing(sqlite3.connect(tmp_path / "t.db")) as db:
        db.executescript("PRAGMA journal_mode=WAL; CREATE TABLE customers (name)")
        with pytest.raises(HarnessError, match=r"still in t\.db-wal"):
            analyze(tmp_path / "t.db")
    with pytest.raises(HarnessError, match=r"not an nsys export .*customers"):
        analyze(tmp_path / "t.db")


@pytest.mark.parametrize(
    ("script", "message"),
    [
        ("UPDATE CUPTI_ACTIVITY_KIND_KERNEL SET start = 'soon' WHERE rowid = 9", "text where numbers belong"),
        ("UPDATE CUPTI_ACTIVITY_KIND_KERNEL SET start = x'00' WHERE rowid = 9", "corrupt"),
        ("UPDATE CUPTI_ACTIVITY_KIND_KERNEL SET end = 1e300 WHERE rowid = 9", "out of range"),
        ("UPDATE NVTX_EVENTS SET end = 9223372036854775807", "limit of 30 days"),
        ("ALTER TABLE CUPTI_ACTIVITY_KIND_KERNEL DROP COLUMN correlationId", "lacks the column correlationId"),
    ],
)
def test_impossible_contents(trace, tmp_path, script, message):
    with pytest.raises(HarnessError, match=message):
        analyze(edited(trace("late"), tmp_path / "t.sqlite", script))


def test_an_export_that_went_through_pandas(trace, tmp_path):
    script = """CREATE TABLE copy AS SELECT start, end * 1.0 AS end, eventType, text, textId * 1.0 AS textId, globalTid
        FROM NVTX_EVENTS; DROP TABLE NVTX_EVENTS; ALTER TABLE copy RENAME TO NVTX_EVENTS"""
    assert analyze(edited(trace("threads"), tmp_path / "t.sqlite", script)).phases == analyze(trace("threads")).phases


def test_names_may_hold_any_bytes(tmp_path):
    trace = Synthetic().range(None, 0, 9).range(b"bad \xff", 0, 8).range("a\0b", 0, 7).range("decode", 0, 6)
    found = analyze(trace.kernel(1).write(tmp_path / "t.sqlite"))
    assert [row["name"] for row in found.ranges] == ["", "bad \ufffd", "a\0b", "decode"]


def test_limits_of_size(trace, monkeypatch):
    monkeypatch.setitem(export.MAX_ROWS, export.KERNELS, 100)
    with pytest.raises(HarnessError, match=r"109 rows .* the limit is 100"):
        analyze(trace("late"))
    monkeypatch.setattr(source, "MAX_FILE_BYTES", 100_000)
    for path in trace("late"), RECORDED / "late.sqlite.xz":
        with pytest.raises(HarnessError, match="larger than the limit"):
            analyze(path)


def damage_bytes(rng, source, target):
    data = bytearray(source.read_bytes())
    filled = [index for index in range(0, len(data), 16) if any(data[index : index + 16])]
    for _ in range(rng.choice([1, 5, 40])):
        at, size = rng.choice(filled) + rng.randrange(16), rng.choice([1, 1, 1, 8, 600])
        data[at : at + size] = rng.choice([rng.randbytes(size), bytes(size), b"\xff" * size])
    target.write_bytes(data)


def damage_cells(rng, source, target):
    values = ["NULL", "-1", "0", "2.5", "'x'", "x'ff'", 2**63 - 1, -(2**63), 2**62, 2**40, "9e999"]
    target.write_bytes(source.read_bytes())
    with contextlib.closing(sqlite3.connect(target, isolation_level=None)) as db:
        db.execute("PRAGMA synchronous=OFF")
        tables = [name for (name,) in db.execute("SELECT name FROM sqlite_master WHERE name NOT LIKE 'ENUM%'")]
        for table in rng.sample(tables, 3):
            db.executescript(f"CREATE TABLE loose AS SELECT * FROM {table}; DROP TABLE {table}")
            column = rng.choice([row[1] for row in db.execute("PRAGMA table_info(loose)")][:11])
            db.execute(f"UPDATE loose SET [{column}] = {rng.choice(values)} WHERE rowid % {rng.choice([1, 3, 20])} = 0")
            db.execute(f"ALTER TABLE loose RENAME TO {table}" if rng.random() < 0.9 else "DROP TABLE loose")


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("damage", [damage_bytes, damage_cells])
def test_random_damage_gives_an_answer_or_one_message(trace, tmp_path, damage):
    outcomes = set()
    for seed in range(int(os.environ.get("HARNESS_TEST_DAMAGE_ROUNDS", 80))):
        rng = random.Random(seed)
        damage(rng, trace(rng.choice(["late", "graph_whole", "processes", "threads"])), tmp_path / "t.sqlite")
        try:
            found = analyze(tmp_path / "t.sqlite")
        except HarnessError as error:
            assert error.remedy, seed
            outcomes.add("refused")
        else:
            json.dumps([found.phases, found.ranges, found.ranks, found.traces, found.warnings], allow_nan=False)
            assert all(0 <= row["busy_ns"] <= row["kernel_ns"] for row in found.phases), seed
            outcomes.add("read")
    assert outcomes == {"read", "refused"}


def test_kernels_are_found_without_an_attribution(trace, tmp_path):
    bare = shutil.copy(trace("late"), tmp_path / "bare.sqlite")
    with contextlib.closing(sqlite3.connect(bare)) as db, db:
        db.execute("DELETE FROM CUPTI_ACTIVITY_KIND_KERNEL")
    assert why_no_kernels([bare]).startswith("nsys recorded")
    assert why_no_kernels([bare, trace("graph_whole")]) is None
