"""harness's frames do not move vLLM's on Python's stack."""

import sys
from pathlib import Path

import pytest

from tests.conftest import ROOT
from tests.engines.vllm.conftest import result_of


def top_level_slots(path):
    return compile(path.read_bytes(), path, "exec").co_stacksize


@pytest.fixture(scope="module")
def room():
    found = result_of(sys.executable, "stack_room.py")
    if found["script"] > 2048:
        pytest.skip("this Python keeps a spare chunk, or this kernel counts no page faults")
    return found


def test_the_hook_leaves_the_forward_pass_all_its_room(room):
    assert room["hooked"] == room["plain"] < room["script"]


def test_the_engine_starts_with_the_room_of_the_bare_script_at_any_depth(room):
    probe, bare = Path(__file__).parent / "programs/stack_room.py", ROOT / "scripts/gpu/bare_generate.py"
    assert set(room["as_script"]) == {room["script"] + top_level_slots(probe) - top_level_slots(bare)}
