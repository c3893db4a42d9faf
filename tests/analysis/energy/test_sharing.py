import pytest

from harness.analysis.energy.sharing import TokenCounts, split_batch, split_mixed
from harness.analysis.runfolder.records import Request


def test_mixed_steps_are_split_by_the_cost_of_pure_steps_or_else_by_tokens():
    costs, tokens = {"prefill": 100, "mixed": 240}, {"prefill": TokenCounts(100, 0), "mixed": TokenCounts(90, 10)}
    assert split_mixed(costs, tokens) == (216, 24)
    assert split_mixed(costs | {"decode": 30}, tokens | {"decode": TokenCounts(0, 10)}) == (180, 60)
    assert split_mixed({"mixed": 240}, {"mixed": TokenCounts()}) is None


@pytest.mark.parametrize(
    ("joules", "lengths", "batch_size", "expected"),
    [
        (8.0, [1, 3], 2, [2, 6]),
        (8.0, [None], 1, [8]),
        (8.0, [None, 3], 2, [None, None]),
        (8.0, [0, 0], 2, [None, None]),
        (8.0, [3], 2, [None]),
        (None, [1, 3], 2, [None, None]),
    ],
)
def test_a_batch_is_split_by_output_tokens_if_all_are_known(joules, lengths, batch_size, expected):
    assert split_batch(joules, [Request(5, length, None, None, 1.0) for length in lengths], batch_size) == expected
