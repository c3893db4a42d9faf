"""The fake GPU, in this process and in child processes."""

import importlib.util
import os

import pytest

from tests.conftest import ROOT

FAKE = ROOT / "tests/fake_nvml"


@pytest.fixture
def gpu(monkeypatch):
    """gpu(WATTS="100,250") sets the fake's variables. It returns the fake module."""
    spec = importlib.util.spec_from_file_location("fake_pynvml", FAKE / "pynvml.py")
    fake = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(fake)
    monkeypatch.setattr("harness.power.nvml.pynvml", fake)
    monkeypatch.setenv("PYTHONPATH", str(FAKE), prepend=os.pathsep)
    for name in ("CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER"):
        monkeypatch.delenv(name, raising=False)

    def configure(**variables):
        for name, value in variables.items():
            monkeypatch.setenv(f"FAKE_NVML_{name}", str(value))
        return fake

    return configure
