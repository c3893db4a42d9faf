"""Which of llama-server's settings lifts each of its limits. We know it only by its URL."""

from harness.analysis.diagnosis.advice.levers import Levers, Lift
from harness.analysis.diagnosis.advice.setting import EngineSetting


class LlamaCppLevers(Levers):
    TITLE, SLOTS = "llama.cpp", "--parallel"

    def more_slots(self, slots: int, wanted: int) -> Lift:
        note = " The slots share --ctx-size, so raise that with them."
        return Lift(EngineSetting("slots", wanted, "--parallel"), note)
