import pytest

from harness.analysis.powerlog import read_power_log
from harness.analysis.powerlog.model import LogOptions


@pytest.fixture
def read(tmp_path):
    def read_text(text, **options):
        path = tmp_path / "log.csv"
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return read_power_log(path, LogOptions(**options))

    return read_text
