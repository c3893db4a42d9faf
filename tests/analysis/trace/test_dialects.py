import pytest

from harness.analysis.base.errors import UsageError
from harness.analysis.runfolder.range_names import ScenarioName, parse_scenario, step_name
from harness.analysis.trace.dialects import parse_phase_option, parse_step

PREFILLS = "prefill_b4", "prefill_bs8_len256", "runPrefill", "Prefill (512 tokens)", "req3/prefill", "chunked_prefill"
DECODES = "decode_loop", "DECODE_ITER_0", "decode_batch:batch=8", "decode_one_token", "Decoding", "decode[bs=3/4 t=a]"


@pytest.mark.parametrize(
    ("name", "meaning"),
    [
        ("prefill p=640 d=0", ("prefill", 640, 0)),
        ("mixed p=2045 d=3", ("mixed", 2045, 3)),
        ("mixed", ("mixed", None, None)),
        *[(name, ("prefill", None, None)) for name in ("PREFILL", "Prefill phase", "phase:prefill", "prefill_0")],
        *[(name, ("decode", None, None)) for name in ("decode_step_3", "DecodeStep", "step 3 decode", "decode[7]")],
        ("execute_new_2_cached_0", ("prefill", None, 0)),
        ("execute_new_0_cached_8", ("decode", 0, 8)),
        ("execute_new_1_cached_8", ("mixed", None, 8)),
        ("execute_context_3(1536)_generation_0(0)", ("prefill", 1536, 0)),
        ("execute_context_4(2045)_generation_3(12)", ("mixed", 2045, 12)),
        ("execute_context_0(0)_generation_0(0)", ("other", 0, 0)),
        ("execute_context_1(888_788544)_generation_0(0)", ("prefill", 888, 0)),
        ("execute_context_1(888_788544)_generation_3(3_2700)", ("mixed", 888, 3)),
        ("execute_515_context_1(sq512sk512sqsq262144sqsk262144)_generation_3(sq3sk90sqsq3sqsk90)", ("mixed", 512, 3)),
        ("step[EXTEND bs=2 toks=1024]", ("prefill", 1024, 0)),
        ("step[EXTEND bs=2 toks=1024 c_sqsq=5]", ("prefill", 1024, 0)),
        ("step[DECODE bs=16]", ("decode", 0, 16)),
        ("step[DECODE bs=16 g_sk=900]", ("decode", 0, 16)),
        ("step[MIXED bs=5]", ("mixed", None, None)),
        ("step[MIXED bs=2 c=1 g=1 c_sq=5 c_sk=8 g_sq=1 g_sk=12]", ("mixed", 5, 1)),
        ("step[DECODE bs=64 g_sq=128 g_sk=900]", ("decode", 0, 128)),
        ("step[TARGET_VERIFY bs=2]", ("decode", 0, None)),
        ("step[VERIFY bs=2 g_sq=8]", ("decode", 0, 8)),
        ("step[DRAFT_LOOP raw_bs=3 bs=4 topk=1]", ("decode", 0, None)),
        ("step[IDLE bs=0]", ("other", None, None)),
        *[(name, ("prefill", None, None)) for name in PREFILLS],
        *[(name, ("decode", None, None)) for name in DECODES],
        ("[Executor] _forward_step 12: 1 ctx reqs, 512 ctx tokens, 3 gen reqs", ("mixed", 512, 3)),
        ("[Executor] _forward_step 3: 2 ctx reqs, 0 gen reqs", ("prefill", None, 0)),
        ("[Executor] _forward_step: 0 ctx reqs, 4 gen reqs", ("decode", 0, 4)),
    ],
)
def test_step_names(name, meaning):
    step = parse_step(name)
    assert (step.phase, step.prefill_tokens, step.decode_tokens) == meaning


@pytest.mark.parametrize(
    "name",
    [
        "",
        "decoder",
        "decode_attention",
        "flash_decode",
        "prefill640_decode16",
        *("decoder_layer", "tokenizer.decode", "prefill_attention", "decode_layer_3", "decode_layer3", "vae_decode"),
        *("batch_decode", "decode layer=3", "warmup_decode", "decode_text", "prefill_and_decode", "DecoderStep"),
        "decode\n",
        "1" * 9999,
    ],
    ids=lambda name: name[:20],
)
def test_names_that_are_no_step(name):
    assert parse_step(name) is None


@pytest.mark.parametrize(
    ("name", "context_tokens", "requests"),
    [
        (step_name("mixed", 5, 2, 90, 3), 90, 3),
        (step_name("decode", 0, 2, 90), 90, None),
        (step_name("decode", 0, 2), None, None),
        ("execute_515_context_1(sq512sk600sqsq262144sqsk307200)_generation_3(sq3sk90sqsq3sqsk90)", 690, 4),
        ("execute_context_4(2045)_generation_3(12)", None, 7),
        ("step[EXTEND bs=2 toks=14 c_sq=14 c_sqsq=100 c_sqsk=140 c_sk=20]", 20, 2),
        ("step[MIXED bs=2 c=1 g=1 c_sq=5 c_sk=8 c_sqsq=25 c_sqsk=40 g_sq=1 g_sk=12 g_sqsq=1 g_sqsk=12]", 20, 2),
    ],
)
def test_context_lengths_and_requests(name, context_tokens, requests):
    step = parse_step(name)
    assert (step.context_tokens, step.requests) == (context_tokens, requests)


@pytest.mark.parametrize("name", ["a", "", "a] bs=3 [b", "短 =1+1", "two\nlines"])
def test_a_scenario_may_have_any_name(name):
    assert parse_scenario(f"RUN [{name}] bs=8") == ScenarioName(name, 8, False)
    assert parse_scenario(f"WARMUP [{name}] bs=8") == ScenarioName(name, 8, True)


def test_the_users_pattern_comes_first_and_keeps_what_the_dialect_knows():
    name = "execute_context_1(5)_generation_2(2)"
    agreeing, overruling = (parse_step(name, [parse_phase_option(f"{p}=context_[1-9]")]) for p in ("mixed", "prefill"))
    assert (agreeing.phase, agreeing.prefill_tokens) == ("mixed", 5)
    assert (overruling.phase, overruling.prefill_tokens, overruling.dialect.ends_early) == ("prefill", None, True)
    assert parse_phase_option("Decode=a=b")[1].pattern == "a=b"


@pytest.mark.parametrize("option", ["prefill", "prefill=", "forward=x", "other=x", "decode=(", "decode=a{99999999999}"])
def test_a_bad_phase_option_is_wrong_usage(option):
    with pytest.raises(UsageError, match="--phase"):
        parse_phase_option(option)
