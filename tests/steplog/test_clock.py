"""The device's clock against the true times of a made-up GPU, and its two ways of reading against each other."""

from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace as Of

import numpy as np
import pytest

from harness.analysis.runfolder.steplog_reader import read_step_log
from harness.steplog import eventclock
from harness.steplog.clock import clock_of
from harness.steplog.generation import GenerationRecorder, WorkerOrders
from harness.steplog.step import ScheduledTokens
from tests.steplog.engine import Engine
from tests.steplog.fake_cuda import Machine, gpu

US, MS, S = 10**3, 10**6, 10**9
GPU = gpu(1)
ORDERS = WorkerOrders(scenario_range="s", setup_range="w", prefill_is_setup=False, decode_steps=None)


@pytest.fixture(params=[-5e-5, 5e-5], ids=["slow GPU clock", "fast GPU clock"])
def machine(request, monkeypatch):
    made_up = Machine(drift=request.param)
    monkeypatch.setattr(eventclock, "torch", Of(cuda=made_up))
    monkeypatch.setattr(eventclock, "time", made_up)
    return made_up


def launch_and_mark(machine, clock, works_ns):
    """The marks, and when each truly passes."""
    marks, true_ns = [], []
    for work_ns in works_ns:
        true_ns.append(machine.launch(GPU, work_ns))
        marks.append(clock.mark(machine.time_ns()))
    return marks, true_ns


def generation_errors_ns(machine, clock, works_ns):
    clock.begin_generation()
    marks, true_ns = launch_and_mark(machine, clock, works_ns)
    return np.abs(np.subtract(clock.read_generation_ns(marks), true_ns))


def served_errors_ns(machine, clock, seconds):
    """Steps of 10 ms, read ten times a second."""
    errors = []
    for _ in range(10 * seconds):
        marks, true_ns = launch_and_mark(machine, clock, [10 * MS] * 10)
        machine.now_ns += 100 * MS
        errors += [abs(clock.read_ns(mark) - at_ns) for mark, at_ns in zip(marks, true_ns, strict=True)]
    return errors


@pytest.mark.parametrize(("step_ns", "within_ns"), [(50 * US, 1 * US), (20 * MS, 2 * US), (600 * MS, 32 * US)])
def test_a_generation_of_any_length_is_read_without_its_drift(machine, step_ns, within_ns):
    """Ten minutes drift by 30 ms. Their first and last steps lose nothing to the float32."""
    errors = generation_errors_ns(machine, clock_of(GPU), [step_ns + 1234] * 1000)
    assert errors.max() < within_ns
    assert max(*errors[:10], *errors[-10:]) < 1 * US


def test_a_generation_owes_nothing_to_the_one_hours_before_and_uses_its_events_again(machine):
    clock = clock_of(GPU)
    generation_errors_ns(machine, clock, [MS] * 100)
    machine.now_ns += 7200 * S
    machine.use_new_stream(GPU)
    made = machine.events
    assert generation_errors_ns(machine, clock, [MS] * 100).max() < 1 * US
    assert machine.events - made < 10


def test_marks_never_wait_and_a_generation_adds_no_stream(machine):
    clock = clock_of(GPU)
    clock.begin_generation()
    waits = machine.waits
    marks, _ = launch_and_mark(machine, clock, [MS] * 10)
    assert machine.waits == waits
    clock.read_generation_ns(marks)
    assert len(machine.streams) == 1


@pytest.mark.parametrize("half_ns", range(200 * S, 200 * S + 35 * US, 5 * US))
def test_marks_that_are_closer_than_the_rounding_stay_in_order(machine, half_ns):
    clock = clock_of(GPU)
    clock.begin_generation()
    marks, _ = launch_and_mark(machine, clock, [half_ns, *[US] * 200, half_ns])
    times_ns = clock.read_generation_ns(marks)
    assert times_ns == sorted(times_ns)


@pytest.mark.parametrize("set_by_ns", [-3600 * S, 2 * S])
def test_a_host_clock_that_is_set_in_a_generation_moves_none_of_its_marks(machine, set_by_ns):
    clock = clock_of(GPU)
    clock.begin_generation()
    marks, true_ns = launch_and_mark(machine, clock, [10 * MS] * 100)
    machine.to_unix_ns += set_by_ns
    assert np.abs(np.subtract(clock.read_generation_ns(marks), true_ns)).max() < 1 * US


def test_one_undisturbed_try_is_enough_for_an_anchor(machine):
    machine.pauses_ns = [5 * MS, 5 * MS, 5 * MS, 0, 5 * MS] * 2
    assert generation_errors_ns(machine, clock_of(GPU), [MS] * 10).max() < 1 * US


def test_a_server_is_never_more_than_a_seconds_drift_off(machine):
    assert max(served_errors_ns(machine, clock_of(GPU), 120)) < 60 * US


def test_a_servers_mark_is_read_without_waiting_for_the_work_behind_it(machine):
    clock = clock_of(GPU)
    (first, second), (first_ns, _) = launch_and_mark(machine, clock, [MS, 60 * S])
    assert clock.read_ns(first) is None
    machine.now_ns += 2 * MS
    assert abs(clock.read_ns(first) - first_ns) < 1 * US
    assert clock.read_ns(second) is None


def test_a_servers_first_steps_after_an_idle_day_are_as_exact_as_any(machine):
    clock = clock_of(GPU)
    served_errors_ns(machine, clock, 2)
    machine.now_ns += 86_400 * S
    assert max(served_errors_ns(machine, clock, 1)[:10]) < 1 * US


def test_a_server_keeps_its_anchor_while_the_host_is_too_busy_for_a_better_one(machine):
    clock = clock_of(GPU)
    served_errors_ns(machine, clock, 1)
    machine.pauses_ns = [5 * MS] * 15
    assert max(served_errors_ns(machine, clock, 3)) < 250 * US


@pytest.mark.parametrize("set_by_ns", [-3600 * S, 2 * S])
def test_a_server_follows_a_host_clock_that_is_set_within_a_second(machine, set_by_ns):
    clock = clock_of(GPU)
    served_errors_ns(machine, clock, 2)
    machine.to_unix_ns += set_by_ns
    assert max(served_errors_ns(machine, clock, 3)[110:]) < 60 * US


def test_the_reading_thread_starts_no_context_on_another_gpu(machine):
    clock = clock_of(GPU)
    (mark,), _ = launch_and_mark(machine, clock, [MS])
    machine.now_ns += 2 * MS
    with ThreadPoolExecutor(1) as reader:
        assert reader.submit(clock.read_ns, mark).result()
    assert machine.contexts == {GPU.index}


def test_a_generation_and_a_server_give_the_same_steps_the_same_times(tmp_path):
    """The device is busy at the second step, and idle at the third. The fourth's mark reads as before it began."""
    began_ns, marked_ns = [10, 20, 80, 100, 101], [50, 60, 90, 99, 120]
    expected = [(10, 50), (50, 60), (80, 90), (100, 100), (101, 120)]

    def clock():
        marks = iter(marked_ns)
        return Of(mark=lambda _: next(marks), read_ns=int, begin_generation=lambda: None, read_generation_ns=list)

    recorder, server = GenerationRecorder(clock(), ORDERS), Engine(tmp_path, clock())
    for number, at_ns in enumerate(began_ns):
        recorder.step_began(ScheduledTokens(1, 0, 1, 1), at_ns)
        recorder.step_ended()
        server.prefill(f"r{number}", 1, began_ns=at_ns)
    server.writer.write()
    logged = read_step_log(tmp_path).steps
    assert [(step.start_ns, step.end_ns) for step in recorder.finish()] == expected
    assert list(zip(logged.start_ns, logged.end_ns, strict=True)) == expected


def test_marks_read_as_they_pass_agree_with_marks_read_afterwards(machine):
    afterwards, at_once = clock_of(GPU), clock_of(GPU)
    afterwards.begin_generation()
    kept, read_ns = [], []
    for _ in range(500):
        machine.launch(GPU, 10 * MS)
        kept.append(afterwards.mark(machine.time_ns()))
        mark = at_once.mark(machine.time_ns())
        machine.now_ns += 11 * MS
        read_ns.append(at_once.read_ns(mark))
    assert np.abs(np.subtract(afterwards.read_generation_ns(kept), read_ns)).max() < 60 * US
