"""vLLM with its defaults left on. vLLM imports this package in every process, for the plugin, so it stays light."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from harness.analysis.runfolder.profile import Profile
    from harness.engines import Engine


def load(profile: "Profile", traced: bool) -> "Engine":
    from harness.engines.vllm.engine import VllmEngine

    return VllmEngine(profile, traced)
