import pytest

from harness.analysis.traffic.calibration import CalibrationLimits, calibration_loads


@pytest.mark.parametrize(
    "limits",
    [
        CalibrationLimits(1024, 8192, 131_072, 2_000_000, 512),
        CalibrationLimits(16, 512, 4096, 8000, 32),
        CalibrationLimits(1, 16, 64, 64, 0),
    ],
)
def test_a_calibration_fits_any_engine_and_spans_its_sizes(limits):
    loads = calibration_loads(limits)
    shapes = [shape for load in loads for shape in load.traffic.shapes]
    assert max(shape.prompt_tokens + shape.output_tokens for shape in shapes) < limits.max_model_len
    assert min(shape.prompt_tokens for shape in shapes) <= 2
    assert max(shape.prompt_tokens for shape in shapes) > limits.largest_graph_tokens
    assert max(load.traffic.concurrency for load in loads) == min(limits.slots, 512)
    assert 40 <= sum(load.traffic.duration_s for load in loads) <= 60
    assert len({load.name for load in loads}) == len(loads)


def test_the_seed_decides_a_calibration():
    limits = CalibrationLimits(16, 512, 4096, 8000, 32)
    assert calibration_loads(limits, 1) == calibration_loads(limits, 1) != calibration_loads(limits, 2)
