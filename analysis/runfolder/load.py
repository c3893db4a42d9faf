"""The records of a `harness load` run: what its manifest holds under `load`, and a request's row.

Stored runs lack whatever is added here. So a new key needs a value in `manifest.LATER_SETTINGS`, and a new column a
default.
"""

from typing import Literal, NamedTuple, TypedDict

from harness.analysis.runfolder.watch_record import CacheFacts

Endpoint = Literal["completions", "chat"]
# A load that was `cut` ended early, and the rows that it has count. Those of a `pending` load do not.
LoadStatus = Literal["pending", "done", "cut"]
LoadStage = Literal["warmup", "timed", "traced"]
Failure = Literal[
    "refused",  # no connection was made
    "rate_limited",  # HTTP 429
    "http_error",  # any other status but 200
    "stream_error",  # an error inside a 200 stream, or something that is no event of the API
    "cut",  # the connection or the stream ended before the answer did
    "timeout",  # it stalled, and ran past --timeout
    "empty",  # the answer ended with no token
    "client",  # the client ran out of sockets or ports
    "cancelled",  # it was under way when its load was cut
]


class RecordedSlo(TypedDict):
    """The fields of `schema.serving.Slo`."""

    ttft_ms: float | None
    tpot_ms: float | None
    e2e_ms: float | None
    share: float


class RecordedLoadSettings(TypedDict):
    """`harness.load.settings.LoadSettings` as it was given, with no secret."""

    url: str | None  # None if it follows from the command
    command: list[str] | None  # with its {port}
    endpoint: Endpoint | None  # None until the server has answered, unless it was given
    model: str | None
    rates: list[float]
    concurrencies: list[int]
    burstiness: float
    duration_s: float | None
    requests: int | None
    conversations: int | None
    turns: list[int] | None  # least and most
    think_s: list[float] | None
    shared_prefix: int | None
    prefixes: int | None
    warmup: int
    seed: int
    prompt_tokens: list[list[int]]  # least and most, once for all loads or once for each
    output_tokens: list[list[int]]
    prompt_file: str | None
    prompt_fields: list[str]  # that make its prompts, if they were given
    replay: str | None
    speed: float
    scale_prompts: float
    scale_outputs: float
    time_unit: str | None  # of the replay, if it was given
    prompt_digest: str | None  # of the prompts that were read; None with no file, and in older runs
    replay_digest: str | None
    outputs_from_file: bool  # the file's entries set their answers' lengths, and output_tokens is their range
    timeout_s: float
    slo: RecordedSlo | None
    find_capacity: bool
    calibrate: bool
    gpu_hour_price: float | None
    kwh_price: float | None
    nsys: bool
    counters: bool
    window_s: float


class ServerInfo(TypedDict):
    url: str  # the base, without /v1 and without a login
    model: str  # as requests name it
    local: bool  # on this machine, so its power can be sampled
    software: str | None  # its own word, such as vllm or llamacpp
    max_context_tokens: int | None
    ready_s: float | None  # how long a server that we started took to answer
    prompts: str  # how they were made: token_ids, words or file
    fixed_output: bool  # it accepted ignore_eos


class ServerMetrics(CacheFacts):
    """From the server's Prometheus page, over one load's timed requests. They include any other client's."""

    prefix_cache_queries: float | None  # in tokens
    prefix_cache_hits: float | None
    preemptions: float | None
    prompt_tokens: float | None
    output_tokens: float | None
    waiting_mean: float | None  # requests in the queue, read twice a second
    waiting_max: float | None
    running_mean: float | None
    running_max: float | None
    kv_cache_usage_max: float | None  # 0 to 1
    drafts: float | None  # one for each request and step that had any drafted token
    drafted_tokens: float | None
    accepted_tokens: float | None
    accepted_by_position: list[float] | None  # the drafts whose first token was accepted, whose second, and so on
    tokens_per_draft_mean: float | None  # of a server that has only a gauge of it


class ClientHealth(TypedDict):
    """Whether the client kept up. Each figure is that of its busiest process."""

    processes: int
    cpu_share: float  # of one core
    loop_lag_p99_ms: float | None  # how late a timer fired, and so how late a chunk may have been stamped
    loop_lag_max_ms: float | None


class LoadEntry(TypedDict):
    """One load. With a speed it is a replay, which has a rate too where a search chose it."""

    load: int  # its place in the list, from 0, and its rows' `load`
    name: str  # unique in the run, such as "rate 40"
    rate: float | None  # requests or conversations a second, as asked for
    concurrency: int | None
    speed: float | None  # of a replay
    probe: bool  # the capacity search chose it
    duration_s: float | None  # that the search gave it; None where the settings say
    seed: int | None  # likewise, so that a second try has other arrivals
    status: LoadStatus
    traced: LoadStatus | None  # its window under nsys; None without one
    error: str | None  # why it was cut
    start_ns: int | None  # Unix time at which its timed arrivals began
    arrivals_end_ns: int | None  # when they stopped
    end_ns: int | None  # when its last request ended
    metrics: ServerMetrics | None
    client: ClientHealth | None


class LoadRun(TypedDict):
    settings: RecordedLoadSettings
    server: ServerInfo | None  # None until it has answered
    loads: list[LoadEntry]  # in the order in which they ran
    config_words: list[str] | None  # the arguments that the command's --config file stands for


class LoadRequest(NamedTuple):
    """A row of `load_requests.csv`. Times are Unix nanoseconds; None is unknown, and an empty cell."""

    load: int
    stage: LoadStage
    request: int  # within its load and stage, from 0: in order of arrival, but a conversation's turns stand together
    id: str  # as sent in X-Request-Id
    planned_ns: int  # when it should have been sent; every latency runs from here
    sent_ns: int
    first_ns: int | None  # its first token
    last_ns: int | None  # its last token
    end_ns: int  # the end of its stream, or its failure
    asked_prompt_tokens: int | None
    asked_output_tokens: int
    prompt_tokens: int | None
    output_tokens: int
    estimated: bool  # the server sent no usage, so the two counts are the client's
    cached_tokens: int | None
    chunks: int
    chunks_spread: bool  # the server did not count each chunk's tokens, and there were more or fewer than one each
    finish_reason: str | None
    failure: Failure | None
    http_status: int | None
    error: str | None  # the server's own words, shortened
    first_tokens: int | None = None  # made by the time of its first chunk, hidden reasoning included
    hidden_tokens: bool = False  # far more were counted than streamed, and nothing says when they were made
    conversation: int | None = None  # within its load and stage; None where the load has no conversations
    turn: int | None = None  # from 1. A later one is planned for a think time after the end of the one before
    turns: int | None = None  # that its conversation was to have. Those that were not sent have no row
    reusable_tokens: int | None = None  # the longest start of its prompt that was in an earlier prompt or answer
    reuses: int | None = None  # the `request` that had it, in the same load and stage
