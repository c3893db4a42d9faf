"""The default run's batch sizes on a GPU: large enough that the power sensor resolves each prefill.

The sensor reports every 20 ms. On an H200, a prefill of 35 ms was known to ±21% and one of 65 ms to ±10%, and repeats
hardly narrow that. So the smaller batch is sized to about 100 ms of the default model, at the 40% of its peak that a
card reaches. The prompt keeps its length, and the scenario its name.
"""

from harness.analysis.roofline.peaks import find_peaks
from harness.analysis.runfolder.engines import ENGINES
from harness.analysis.runfolder.profile import Profile
from harness.analysis.schema.options import DiagnosisOptions
from harness.config.profilefile import DEFAULT, Overrides, load_profile
from harness.power.selection import cuda_boards

# vLLM puts 8,192 or 16,384 tokens into a step. Multiples of 12 prompts nearly fill their steps; a batch of 32 would
# leave a remainder that is too short to resolve.
_BATCH_SIZES_FROM_TFLOPS = {1500: [48, 96], 600: [24, 48], 250: [12, 24], 0: [6, 12]}
_UNKNOWN_CARD_TFLOPS = 250


def load_for_this_machine(source: str, overrides: Overrides) -> Profile:
    """Batch sizes that the user gave stand. With their model or prompt, nothing says that a larger batch would fit."""
    profile = load_profile(source, overrides)
    if source != DEFAULT or not _is_default_work(profile, overrides) or not (boards := cuda_boards()):
        return profile
    return profile.model_copy(update={"batch_sizes": batch_sizes_for(boards[0].name or "")})


def batch_sizes_for(gpu_name: str) -> list[int]:
    peaks = find_peaks([gpu_name], "half", DiagnosisOptions())
    tflops = peaks["flops_per_s"] / 1e12 if peaks and peaks["flops_per_s"] else _UNKNOWN_CARD_TFLOPS
    return next(list(sizes) for least, sizes in _BATCH_SIZES_FROM_TFLOPS.items() if tflops >= least)


def _is_default_work(profile: Profile, overrides: Overrides) -> bool:
    given = [*overrides.keys, *(assignment.partition("=")[0].strip() for assignment in overrides.assignments)]
    default = load_profile(DEFAULT)
    return (
        not any(key.startswith("batch_sizes") for key in given)
        and (profile.model, profile.scenarios) == (default.model, default.scenarios)
        and profile.hf.device != "cpu"
        and not ENGINES[profile.engine].outside_server
    )
