"""The keys of a profile, with their defaults and allowed values."""

from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, field_validator, model_validator

from harness.analysis.runfolder.engines import ENGINES, SERVERS

if TYPE_CHECKING:
    EngineName = str
else:
    EngineName = Literal[tuple(ENGINES)]
Count = Annotated[int, Field(ge=1, le=2**24)]
BatchSizes = Annotated[list[Annotated[int, Field(ge=1, le=65536)]], Field(min_length=1)]
Dtype = Literal["auto", "bfloat16", "float16", "float32"]


def _holds_no_token(arguments: dict[str, Any]) -> dict[str, Any]:
    if {"token", "hf_token", "use_auth_token"} & arguments.keys():
        raise ValueError("must not hold a token, since the manifest records the settings; set HF_TOKEN instead")
    return arguments


Arguments = Annotated[dict[str, Any], AfterValidator(_holds_no_token)]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, strict=True, allow_inf_nan=False)

    @classmethod
    def as_recorded(cls, settings: dict[str, Any]) -> Self:
        """What a run was given, which today's rules do not judge: it may be masked, or another release's.

        An absent key has its default, and an unknown key is left out.
        """
        values = {key: value for key, value in settings.items() if key in cls.model_fields}
        for key, value in values.items():
            if isinstance(section := cls.model_fields[key].default, Section):
                values[key] = section.as_recorded(value)
            elif key == "scenarios":
                values[key] = list(map(Scenario.as_recorded, value))
        return cls.model_construct(**values)


class Scenario(Section):
    """What each request of a batch asks for."""

    name: str = Field(min_length=1, max_length=200)
    prompt_tokens: Count | None = None  # alone: random tokens; with text: repeat or cut the text to this length
    prompt_words: Count | None = None  # generated text of this many words
    prompt: str | None = Field(default=None, min_length=1)
    prompt_file: str | None = Field(default=None, min_length=1)  # text or JSONL
    output_tokens: Count
    chat: bool = False  # put the text through the model's chat template
    use_cache: bool = True
    inspect: bool = False  # record each step's token, cache size and memory
    experiment: str | None = None  # groups the scenarios of a scan
    batch_sizes: BatchSizes | None = None  # instead of the profile's

    @field_validator("name")
    @classmethod
    def _fits_a_range_name(cls, name: str) -> str:
        if any(character < " " for character in name):
            raise ValueError("must not contain control characters")
        return name

    @model_validator(mode="after")
    def _has_one_prompt(self) -> Self:
        texts = sum(source is not None for source in (self.prompt_words, self.prompt, self.prompt_file))
        if texts > 1:
            raise ValueError("takes only one of prompt_words, prompt and prompt_file")
        if not texts and self.prompt_tokens is None:
            raise ValueError("needs prompt_tokens, prompt_words, prompt or prompt_file")
        if not texts and self.chat:
            raise ValueError("chat = true needs text: prompt_words, prompt or prompt_file")
        return self

    @property
    def has_text(self) -> bool:
        return (self.prompt_words, self.prompt, self.prompt_file) != (None, None, None)


class Sampling(Section):
    temperature: float = Field(default=0.0, ge=0)  # 0 is greedy
    top_p: float = Field(default=1.0, gt=0, le=1)
    stop_at_eos: bool = False


class Trace(Section):
    enabled: bool = False  # --nsys
    all: bool = False  # --trace-all
    decode_steps: Count = 8  # in each of the windows at the start, middle and end of a generation
    modules: bool = False  # ranges on the transformers model's modules
    nsys_args: list[str] = []
    counters: bool = False  # sample the GPU's metrics
    single_load: bool = False  # both passes in one process, with nsys attached from its start


class Power(Section):
    interval_ms: float = Field(default=75.0, ge=5, le=2000)
    idle_s: float = Field(default=1.0, ge=0, le=600)
    gpus: list[str] | None = None  # NVML indexes or UUIDs, instead of the GPUs that the engine uses
    target_interval_pct: float | None = Field(default=None, gt=0)  # repeat until each 95% interval is within ± this
    max_repeats: Count = 200


class Hf(Section):
    device: Literal["auto", "cuda", "cpu"] = "auto"
    attention: str | None = None  # transformers' attn_implementation
    cudnn_attention: bool = True
    compile: bool = False
    compile_mode: Literal["default", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs"] = "default"
    quantize: Literal["nf4", "int8"] | None = None
    compute_dtype: Dtype = "auto"  # of a quantized model's matrix products
    args: Arguments = {}  # passed to from_pretrained


class Vllm(Section):
    tensor_parallel_size: Count = 1
    executor: Literal["mp", "ray"] | None = None
    gpu_memory_utilization: float = Field(default=0.9, gt=0, le=1)
    max_model_len: Count | None = None
    max_num_seqs: Count | None = None
    enforce_eager: bool = False
    prefix_caching: bool = False
    hold_batch: bool = True  # start a batch only once all of it is queued
    args: Arguments = {}  # passed to vllm.LLM


class Sglang(Section):
    tp_size: Count = 1
    mem_fraction_static: float | None = Field(default=None, gt=0, le=1)
    context_length: Count | None = None
    max_running_requests: Count | None = None
    enforce_eager: bool = False
    prefix_caching: bool = False
    args: Arguments = {}  # passed to sglang.Engine


class Ollama(Section):
    host: str | None = None  # instead of OLLAMA_HOST
    num_ctx: Count | None = None
    timeout_s: float = Field(default=300.0, gt=0, le=86400)
    options: dict[str, Any] = {}  # passed in each request's options


class Profile(Section):
    name: str = Field(pattern=r"^[\w][\w.\- ]{0,99}$")
    description: str = ""
    engine: EngineName = "hf"
    model: str = Field(default="auto", min_length=1)  # auto: Qwen2-1.5B's shape on a GPU, the tiny shape on a CPU
    revision: str | None = None
    trust_remote_code: bool = False
    dtype: Dtype = "auto"  # auto: bfloat16 on a GPU, float32 on a CPU
    batch_sizes: BatchSizes = [1]
    repeats: Count = 5
    warmups: int = Field(default=1, ge=0, le=1000)
    seed: int = Field(default=1234, ge=0, lt=2**31)
    shuffle: bool = False
    cooldown_s: float = Field(default=0.0, ge=0, le=86400)
    scenarios: list[Scenario] = Field(min_length=1)
    sampling: Sampling = Sampling()
    trace: Trace = Trace()
    power: Power = Power()
    hf: Hf = Hf()
    vllm: Vllm = Vllm()
    sglang: Sglang = Sglang()
    ollama: Ollama = Ollama()

    @field_validator("scenarios")
    @classmethod
    def _names_differ(cls, scenarios: list[Scenario]) -> list[Scenario]:
        names = [scenario.name for scenario in scenarios]
        if repeated := sorted({name for name in names if names.count(name) > 1}):
            raise ValueError(f"the name {repeated[0]!r} is used twice; each scenario needs its own")
        return scenarios

    @model_validator(mode="after")
    def _engine_can_do_it(self) -> Self:
        if self.trace.single_load and (ENGINES[self.engine].outside_server or self.vllm.executor == "ray"):
            raise ValueError("trace.single_load needs a model in processes that we start: not ollama, nor Ray")
        able = [name for name, kind in ENGINES.items() if kind.own_model_loop]
        if self.own_loop_settings and self.engine not in able:
            raise ValueError(f"{self.own_loop_settings[0]} needs engine {' or '.join(able)}, not {self.engine}")
        return self

    @property
    def own_loop_settings(self) -> list[str]:
        """Those in use that need an engine whose model we drive ourselves."""
        needs_own_loop = {
            "hf.quantize (--quantize)": self.hf.quantize is not None,
            "trace.modules": self.trace.modules,
            "use_cache = false": not all(scenario.use_cache for scenario in self.scenarios),
            "inspect": any(scenario.inspect for scenario in self.scenarios),
        }
        return [key for key, used in needs_own_loop.items() if used]

    @property
    def engine_arguments(self) -> dict[str, Any]:
        """Those that go to an engine with a server's settings. Others have none."""
        return dict(getattr(self, self.engine).args) if self.engine in SERVERS else {}

    @property
    def engine_settings(self) -> dict[str, Any]:
        """Its section's own keys too, which the arguments overrule."""
        section = getattr(self, self.engine) if self.engine in SERVERS else ()
        return {key: value for key, value in section if key != "args" and value is not None} | self.engine_arguments

    def scenario(self, name: str | None) -> Scenario | None:
        return next((scenario for scenario in self.scenarios if scenario.name == name), None)

    def cells(self) -> list[tuple[Scenario, int]]:
        """Every scenario at each of its batch sizes, in the profile's order."""
        return [(s, size) for s in self.scenarios for size in dict.fromkeys(s.batch_sizes or self.batch_sizes)]
