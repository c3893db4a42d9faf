"""The transformers engine."""

from harness.engines import Engine
from harness.settings import Profile


def load(profile: Profile, traced: bool) -> Engine:
    from harness.engines.hf.engine import HfEngine

    return HfEngine(profile, traced=traced)
