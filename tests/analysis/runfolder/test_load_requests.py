"""A load run's rows and chunks read back as they were written."""

import numpy as np
import pytest

from harness.analysis.base.errors import HarnessError
from harness.analysis.runfolder import load_requests
from harness.analysis.runfolder.load import LoadRequest
from harness.analysis.runfolder.load_requests import CHUNK, append_requests, drop_requests, read_chunks, read_requests

NOW_NS = 1_798_506_365_123_456_789
ROW = LoadRequest(0, "timed", 0, "a", *[NOW_NS] * 5, None, 3, 7, 3, False, None, 3, False, "length", None, 200, None)
FAILED = ROW._replace(first_ns=None, last_ns=None, chunks=0, failure="cut", error='=1,"a"\nb')


@pytest.fixture
def folder(tmp_path):
    append_requests(tmp_path, [ROW, FAILED], np.array([(0, 1), (5, 1), (6, 1)], CHUNK).tobytes())
    append_requests(tmp_path, [ROW._replace(load=1, chunks=2)], np.array([(0, 1), (9, 2)], CHUNK).tobytes())
    return tmp_path


def test_times_keep_every_digit_and_text_stays_on_its_line(folder):
    rows = read_requests(folder)
    assert rows["first_ns"].dropna().tolist() == [NOW_NS] * 2
    assert rows["error"].dropna().tolist() == ['=1,"a"\\nb']


@pytest.mark.parametrize("batch", [1, 100])
def test_a_dropped_load_and_a_row_that_was_cut_off_leave_the_others_chunks(folder, batch, monkeypatch):
    monkeypatch.setattr(load_requests, "_BATCH_CHUNKS", batch)
    with (folder / "load_requests.csv").open("a") as file:
        file.write("1,timed,1,b,17")
    assert np.concatenate(list(read_chunks(folder, read_requests(folder)))).tolist() == [(5, 1), (6, 1), (9, 2)]
    drop_requests(folder, [(0, "timed")])
    assert np.concatenate(list(read_chunks(folder, read_requests(folder)))).tolist() == [(9, 2)]


def test_damage_is_named(folder):
    rows, path = read_requests(folder), folder / "load_requests.csv"
    (folder / "load_chunks.bin").write_bytes(b"")
    with pytest.raises(HarnessError, match="cut short"):
        list(read_chunks(folder, rows))
    path.write_text(path.read_text().replace("timed", "other"))
    with pytest.raises(HarnessError, match="stage is 'other'"):
        read_requests(folder)
