"""The results of the three studies, as they appear under `studies` in the JSON output."""

from typing import Any, TypedDict

from harness.analysis.base.stats import Stats
from harness.analysis.runfolder.records import Phase


class KvStep(TypedDict):
    """A row of `kv_cache_steps.csv`. Step 0 is the prefill."""

    scenario: str
    batch_size: int
    use_cache: bool
    step: int
    phase: Phase
    token: str | None  # the first request's
    time_ms: float | None  # the median over the repeats that have the same lengths
    sequence_tokens: float  # of a request, before this step's token
    cache_tokens: float | None
    cache_bytes: int | None  # of the whole batch
    gpu_allocated_bytes: int | None


class KvCache(TypedDict):
    kind: str | None
    layers: int | None
    tensor_shape: list[int] | None  # of one layer's keys, for one request of `tensor_tokens` tokens
    tensor_tokens: int | None
    dtype: str | None
    measured_bytes_per_token: float | None
    config_bytes_per_token: int | None
    fixed_bytes: float | None  # the part that does not grow: a hybrid model's states, or a static cache


class KvRun(TypedDict):
    """Times are medians of the steps' own, which leave out the time that `inspect` takes between steps."""

    scenario: str
    batch_size: int
    use_cache: bool
    repeats: int
    generation_ms: float | None
    prefill_ms: float | None
    decode_step_ms: float | None
    prefill_over_decode: float | None
    early_step_ms: float | None  # in the first and the last third of the decode
    late_step_ms: float | None
    growth_ms_per_100_tokens: Stats | None  # from the one to the other, in each repeat
    prefill_kernel_ns: float | None
    decode_step_kernel_ns: float | None  # scaled to the whole generation, if `kernels_estimated`
    kernels_estimated: bool
    decode_step_kernels: float | None  # these two describe the traced steps
    decode_class_shares: dict[str, float]


class KvComparison(TypedDict):
    cache_on: str
    cache_off: str
    batch_size: int
    tokens_agree: bool | None  # None if the two had different prompts
    first_difference: int | None  # the step, where both have `inspect`
    speedup: float | None
    decode_step_speedup: float | None
    decode_kernel_speedup: float | None


class KvStudy(TypedDict):
    cache: KvCache
    runs: list[KvRun]
    comparisons: list[KvComparison]
    steps: list[KvStep]


class ScanRow(TypedDict):
    """A row of `length_scan.csv`. People's scripts read the columns up to `done_reason`, in this order."""

    experiment: str
    target: int | None  # the length that the experiment varies
    run: int
    prompt_tokens: int | None
    output_tokens: int | None
    load_ms: float | None
    prefill_ms: float | None
    decode_ms: float | None
    approx_tpot_ms: float | None  # these two count all output tokens, as Ollama does
    decode_tokens_per_s: float | None
    total_ms: float | None
    client_ms: float
    done_reason: str | None
    ttft_ms: float | None
    tpot_ms: float | None
    energy_j: float | None  # its batch's, shared by output tokens
    early_stop: bool | None
    scenario: str
    batch_size: int
    request: int


class LengthScan(TypedDict):
    targets: dict[str, str]  # by experiment, the profile key that `target` is
    requests: list[ScanRow]
    medians: list[dict[str, Any]]  # the rows of `length_scan_medians.csv`


class TextCase(TypedDict):
    """Statistics are over requests, and memory is the largest over the runs."""

    name: str
    batch_size: int
    runs: int
    output_limit: int
    input_tokens: Stats | None
    output_tokens: Stats | None  # really produced
    time_ms: Stats | None
    tokens_per_s: Stats | None  # output tokens over the whole time
    prefill_ms: Stats | None
    prefill_tokens_per_s: Stats | None
    decode_ms: Stats | None
    decode_tokens_per_s: Stats | None  # the first token is the prefill's
    energy_j: float | None  # of a run
    gpu_allocated_bytes: int | None
    gpu_reserved_bytes: int | None
    process_rss_bytes: int | None
    input_text: str | None  # of the first run; the io log has them all
    output_text: str | None


class TextCases(TypedDict):
    model: str
    random_weights: bool
    dtype: str | None
    quantization: str | None
    device: str
    load_s: float | None
    weight_bytes: int | None
    gpu_allocated_bytes: int | None  # after loading
    gpu_reserved_bytes: int | None
    gpu_total_bytes: int | None
    cases: list[TextCase]
