"""vLLM with its defaults left on. vLLM imports this package in every process, for the plugin, so it stays light.

Read `engine` first: it drives `vllm.LLM` in our worker. The rest, in the order in which it uses them:

- `layout`: which releases are understood. `arguments`: a profile as the arguments of `LLM`.
- `describe`: the loaded engine, for the manifest. `window`: the lengths of a job's prompts and outputs.
- `inside/`: what marks and times the steps in vLLM's own processes.
- `statlogger`, `metrics`: vLLM's statistics. `results`: all of it as a run's records.
- `failures`: why vLLM died. `shutdown`: time for its traced processes to end. `ray_nsight`: tracing Ray's workers.

`plugin` is the other way in: vLLM's entry point, which has `install` hook a user's own script or server.
"""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from harness.analysis.runfolder.profile import Profile
    from harness.engines import Engine


def load(profile: "Profile", traced: bool) -> "Engine":
    from harness.engines.vllm.engine import VllmEngine

    return VllmEngine(profile, traced)


def check_settings(profile: "Profile") -> None:
    from harness.engines.vllm import arguments

    arguments.check_settings(profile)
