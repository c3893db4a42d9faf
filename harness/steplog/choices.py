"""Keeps hold of the tensors in which a step's routers chose experts, also where a CUDA graph runs the routers.

A graph's replay calls no Python. But the memory of a tensor that was held since the capture is given to nothing else
in that graph, so after each replay it has that step's choices. The graph and its kernels stay as they are.
"""

import itertools
from typing import Any

import torch

_HELD, _NUMBER = "_harness_choices", "_harness_number"  # on a graph, so that they go when it does


class ExpertChoices:
    """Each tensor has a row for each token and, in it, the ids of the token's experts in one layer."""

    def __init__(self) -> None:
        self.wanted = False  # by the step that is being launched
        self._of_step: list[torch.Tensor] = []
        self._newest_holder = 0  # the number of the last graph to be captured whose tensors are among those
        self._captured: list[torch.Tensor] | None = None
        self._numbers = itertools.count(1)

    def chose(self, ids: torch.Tensor) -> None:
        if self._captured is not None:
            self._captured.append(ids)
        elif self.wanted:
            self._of_step.append(ids)

    def take(self) -> list[torch.Tensor]:
        """Those of the step that was launched last. Copy them, on its stream, before the next is launched."""
        taken, self._of_step, self._newest_holder = self._of_step, [], 0
        return taken

    def follow_graphs(self, graph_class: Any) -> None:
        """Call it with `torch.cuda.CUDAGraph`, before the model's graphs are captured."""
        begin, end, replay = graph_class.capture_begin, graph_class.capture_end, graph_class.replay

        def capture_begin(graph: Any, *args: Any, **kwargs: Any) -> Any:
            result = begin(graph, *args, **kwargs)
            self._captured = []
            return result

        def capture_end(graph: Any, *args: Any, **kwargs: Any) -> Any:
            held, self._captured = self._captured, None
            setattr(graph, _HELD, held)
            setattr(graph, _NUMBER, next(self._numbers))
            return end(graph, *args, **kwargs)

        def replay_and_note(graph: Any, *args: Any, **kwargs: Any) -> Any:
            if self.wanted:
                self._before_replay(graph)
            return replay(graph, *args, **kwargs)

        graph_class.capture_begin, graph_class.capture_end = capture_begin, capture_end
        graph_class.replay = replay_and_note

    def _before_replay(self, graph: Any) -> None:
        """Graphs share their memory, so one that was captured earlier, such as a draft's, may write over a tensor."""
        number = getattr(graph, _NUMBER, 0)
        if self._newest_holder and number <= self._newest_holder:
            self._copy_out_of_graphs()
        if held := getattr(graph, _HELD, None):
            self._of_step += held
            self._newest_holder = number

    def _copy_out_of_graphs(self) -> None:
        layers = self.take()
        try:
            self._of_step = list(torch.cat(layers).split([len(ids) for ids in layers]))
        except RuntimeError:  # such as a lack of memory: the step goes without its routing
            self.wanted = False
