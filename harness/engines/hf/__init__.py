"""The transformers engine. Read `engine` (the loop), then `decoding` (one step), `loader` and `cache`."""

from harness.analysis.runfolder.profile import Profile
from harness.config.models import resolve_model
from harness.engines import Engine


def load(profile: Profile, traced: bool) -> Engine:
    from harness.engines.hf.engine import HfEngine

    return HfEngine(profile, traced=traced)


def check_settings(profile: Profile) -> None:
    resolve_model(profile.model, on_gpu=False)
