"""The routing log, with graphs that share their memory as CUDA's do."""

from types import SimpleNamespace as Of

import pytest
import torch

from harness.analysis.base.errors import HarnessError
from harness.analysis.runfolder.files import NSYS_OUTPUT, ROUTING
from harness.analysis.runfolder.routing import read_routing
from harness.steplog import routing
from harness.steplog.choices import ExpertChoices


@pytest.fixture
def engine(tmp_path):
    class Graph:
        """A replay fills the tensors that were captured, and calls no router."""

        def capture_begin(self, pool=None): ...

        def capture_end(self): ...

        def replay(self):
            for tensor, values in zip(self.tensors, self.values, strict=True):
                tensor.copy_(torch.tensor(values))

    def capture(*tensors, routed=True):
        graph = Graph()
        graph.capture_begin(pool=1)
        for tensor in tensors if routed else ():
            choices.chose(tensor)
        graph.capture_end()
        graph.tensors = tensors
        return graph

    def counts():
        log.next_step(0)
        log.write()
        return [step[1:] for step in read_routing(tmp_path)]

    choices = ExpertChoices()
    choices.follow_graphs(Graph)
    log = routing.RoutingLog(tmp_path, choices, 8, torch.device("cpu"))
    (tmp_path / NSYS_OUTPUT).mkdir()
    log.write()
    return Of(log=log, choices=choices, capture=capture, counts=counts)


def ids(rows):
    return torch.zeros(rows, 2, dtype=torch.int32)


def replay(graph, *values):
    graph.values = values
    graph.replay()


def test_each_replay_gives_its_own_steps_choices_and_padding_counts_only_as_touched(engine):
    whole, pieces = engine.capture(ids(2), ids(2)), [engine.capture(ids(3)), engine.capture(ids(3))]
    engine.log.next_step(2)
    replay(whole, [[0, 1], [0, 2]], [[4, 5], [6, 7]])
    engine.log.next_step(2)
    replay(whole, [[0, 1], [0, 1]], [[4, 5], [4, 5]])
    engine.log.next_step(2)
    replay(pieces[0], [[0, 1], [2, 3], [6, 7]])
    replay(pieces[1], [[0, 1], [2, 3], [-1, -1]])
    assert engine.counts() == [(2, 2, 7, 7, 8, 3), (2, 2, 4, 4, 8, 4), (2, 2, 10, 8, 8, 2)]


def test_a_drafts_older_graph_that_uses_the_same_memory_does_not_spoil_them(engine):
    memory = ids(2)
    draft, target = engine.capture(memory, routed=False), engine.capture(memory)
    engine.log.next_step(2)
    replay(target, [[0, 1], [2, 3]])
    replay(draft, [[7, 7], [7, 7]])
    assert engine.counts() == [(2, 1, 4, 4, 4, 1)]


def test_outside_a_trace_nothing_is_held_or_written(engine, tmp_path):
    (tmp_path / NSYS_OUTPUT).rmdir()
    engine.log.write()
    engine.log.next_step(1)
    engine.choices.chose(ids(1))
    assert engine.choices.take() == []
    assert engine.counts() == []


def test_steps_that_the_ring_has_no_room_for_are_left_out_and_spoil_no_other(engine, monkeypatch):
    monkeypatch.setattr(routing, "_RING_BYTES", 100)
    for _ in range(3):
        for step in range(5):
            engine.log.next_step(2)
            engine.choices.chose(torch.tensor([[0, 1], [step, step + 1]], dtype=torch.int32))
        touched = [row[2] for row in engine.counts()]
    assert touched == [2, 3, 4] * 3


def test_a_fault_ends_the_log_and_not_the_step(engine, capsys):
    engine.log.next_step(1)
    engine.choices.chose(ids(1))
    engine.choices.chose(torch.zeros(1, 3))
    engine.log.next_step(1)
    engine.choices.chose(ids(1))
    assert engine.counts() == []
    assert capsys.readouterr().err.count("routing is no longer recorded") == 1


def test_a_cut_last_line_is_dropped_and_a_damaged_file_is_named(tmp_path):
    text = "began_ns,tokens,layers,touched,chosen,choices,busiest,later\n5,1,1,2,2,2,1,x\n6,1,1,2,2,2,1"
    (tmp_path / ROUTING).write_text(text)
    assert read_routing(tmp_path) == [(5, 1, 1, 2, 2, 2, 1)]
    (tmp_path / ROUTING).write_text(text.replace("5,1", "5,?"))
    with pytest.raises(HarnessError, match=ROUTING):
        read_routing(tmp_path)
