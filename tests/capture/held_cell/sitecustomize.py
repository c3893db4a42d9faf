"""On the PYTHONPATH, makes the scenario `long` last until the run is disturbed, however slow the test is.

HOLD_PASS is `timed` or `traced`. Once the engine's process has got there, HOLD_FILE holds its id.
"""

import os
import sys
import time
from pathlib import Path

if "harness.engines.worker" in sys.orig_argv:
    from harness import ranges
    from harness.analysis.base.files import write_atomically

    scenario = ranges.scenario

    def held_scenario(name, *args, **kwargs):
        this_pass = "traced" if ranges.have_listener() else "timed"
        if name == "long" and this_pass == os.environ["HOLD_PASS"]:
            write_atomically(Path(os.environ["HOLD_FILE"]), str(os.getpid()))
            while True:
                time.sleep(0.05)
        return scenario(name, *args, **kwargs)

    ranges.scenario = held_scenario
