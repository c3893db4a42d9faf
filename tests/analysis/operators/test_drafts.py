"""Speculating steps that no recording holds. Their kernels' names and order are those of the engines' source."""

from collections import Counter

import pytest

from tests.analysis.operators import engines as e
from tests.analysis.operators.engines import Kernel, expected, layer, operators, step, summary_of, times, write
from tests.analysis.trace.synthetic import Synthetic

ARGMAX = "at::native::reduce_kernel<512, 1, at::native::ArgMaxOps<float> >"
INDEX = "at::native::index_elementwise_kernel<128, 4>"
TOP_K = ("cunn_SoftMaxForward<4, float>", "at::native::sbtopk::gatherTopK<float>")


def named(operator, *parts):
    names = [one for part in parts for one in ([part] if isinstance(part, str) else [k.name for k in part])]
    return [Kernel(operator, name) for name in names]


def draft_pass(*layers, choice=(ARGMAX,)):
    return named("draft", step(layer())[1:3], e.GEMM, *layers, e.GEMM, *choice)


TARGET = step(layer())[:-2]
PLAIN_V1 = step(layer())[-2:]
# The first runner samples the token after the drafts as ever, and takes the target's choices to compare them.
VERIFY_V1 = [*PLAIN_V1, *named("verification", INDEX, ARGMAX, "rejection_greedy_sample_kernel")]
VERIFY_V1_RANDOM = [
    *PLAIN_V1,
    *named(
        "verification", "expand_kernel", TOP_K[0], "sample_recovered_tokens_kernel", "rejection_random_sample_kernel"
    ),
]
_KEEP = named("sampling", "_get_num_sampled_and_rejected_kernel", "_post_update_kernel")
PLAIN_V2 = [*named("sampling", "_gumbel_sample_kernel", ARGMAX), *_KEEP]
VERIFY_V2 = [
    *named("sampling", INDEX, "_temperature_kernel"),
    *named("verification", "_compute_local_logits_stats_kernel", "_rejection_kernel", "_resample_kernel"),
    *_KEEP,
]
_NEXT_TOKEN = named("draft", "eagle_prepare_next_token_padded_kernel", "eagle_prepare_inputs_padded_kernel")


def in_v1(one_pass, before=()):
    return [*_NEXT_TOKEN, *before, *one_pass, *named("draft", "eagle_step_slot_mapping_metadata_kernel"), *one_pass]


def in_v2(one_pass):
    prepare, between, after = named(
        "draft", "_prepare_prefill_inputs", "_prepare_decode_inputs", "_update_draft_inputs"
    )
    return [prepare, *one_pass, between, *one_pass, after, *named("draft", INDEX)]


MODELS = {
    "EAGLE": draft_pass(layer()),
    "MTP": draft_pass(layer(attend=e.LATENT, block=e.SHARED_LAST)),
    "a model as deep": draft_pass(*[layer()] * 3),
    "a deeper model with experts": draft_pass(*[layer(block=e.LOOPED[:3] + e.EXPERTS)] * 5),
}
FIRST_RUNNER = {
    **{name: in_v1(one) for name, one in MODELS.items()},
    "EAGLE-3": in_v1(MODELS["EAGLE"], before=named("draft", e.GEMM, "copy_and_expand_eagle_inputs_kernel")),
    "Medusa": named("draft", INDEX, *[e.GEMM, e.SILU] * 2, e.GEMM, e.GEMM, ARGMAX, ARGMAX, "CatArrayBatchedCopy"),
    "n-gram on the GPU": named("draft", INDEX, "triton_red_fused__to_copy_all_any_argmax_eq_gather_unfold_0", INDEX),
}
SECOND_RUNNER = {
    **{name: in_v2(one) for name, one in MODELS.items()},
    "one drafted token": MODELS["EAGLE"],
    "n-gram": named("draft", "_ngram_scan_kernel", "_ngram_finalize_kernel"),
}
CASES = {
    **{f"V1, {name}": (PLAIN_V1, VERIFY_V1, draft) for name, draft in FIRST_RUNNER.items()},
    "V1, sampled at random": (PLAIN_V1, VERIFY_V1_RANDOM, FIRST_RUNNER["EAGLE"]),
    **{f"V2, {name}": (PLAIN_V2, VERIFY_V2, draft) for name, draft in SECOND_RUNNER.items()},
}
EAGLE = TARGET + VERIFY_V2 + SECOND_RUNNER["EAGLE"]


@pytest.mark.parametrize("verifies", [True, False], ids=["decode", "prefill"])
@pytest.mark.parametrize("case", CASES)
def test_the_target_the_verification_and_the_draft(tmp_path, case, verifies):
    plain, verifying, draft = CASES[case]
    kernels = TARGET + (verifying if verifies else plain) + draft
    summary = summary_of(write(tmp_path / "t.sqlite", [kernels] * 2), e.LLAMA)
    assert times(summary) == expected(kernels, 2)
    assert operators(summary)["down_proj"]["flops"] == 2 * 3 * 2 * 4 * 4096 * 1024
    assert "operators_unmatched" not in [notice["code"] for notice in summary["warnings"]]


@pytest.mark.parametrize("case", ["V2, EAGLE", "V1, Medusa", "V1, a model as deep"])
def test_a_draft_needs_no_model(tmp_path, case):
    kernels = TARGET + CASES[case][1] + CASES[case][2]
    found = times(summary_of(write(tmp_path / "t.sqlite", [kernels]), None))
    assert (found["draft"], found["attention"]) == (expected(kernels)["draft"], expected(kernels)["attention"])
    assert found["verification"] > 0


@pytest.mark.parametrize("layers", [1, 4], ids=["the draft's", "another"])
def test_a_wrong_model_names_neither(tmp_path, layers):
    summary = summary_of(write(tmp_path / "t.sqlite", [EAGLE]), e.LLAMA | {"num_hidden_layers": layers})
    assert list(times(summary)) == ["unknown"]
    assert any("3 layers" in one["message"] and "--model" in one["message"] for one in summary["warnings"])


def test_the_draft_of_a_cut_step_is_not_added_to_the_mean_step(tmp_path):
    cut = [EAGLE[at:] for at in range(4, len(TARGET))]
    found = operators(summary_of(write(tmp_path / "t.sqlite", [EAGLE, *cut]), e.LLAMA))
    assert found["unknown"]["kernels"] == sum(map(len, cut))
    assert found["draft"]["step_ns"] == expected(EAGLE)["draft"]


def test_a_draft_may_stand_before_a_prompts_pass(tmp_path):
    """As in an inferred step, which begins at the host's longest pause."""
    kernels = MODELS["EAGLE"] + named("draft", "_update_draft_inputs_kernel") + TARGET[1:] + PLAIN_V2
    found = times(summary_of(write(tmp_path / "t.sqlite", [kernels, EAGLE]), e.LLAMA))
    assert Counter(found) == Counter(expected(kernels)) + Counter(expected(EAGLE))


def test_a_prompts_log_probabilities_are_no_draft(tmp_path):
    scores = named("unknown", e.GEMM, "_topk_log_softmax_kernel", "_post_update_kernel")
    kernels = TARGET + PLAIN_V2[:-1] + scores + MODELS["EAGLE"]
    assert times(summary_of(write(tmp_path / "t.sqlite", [kernels]), e.LLAMA)) == expected(kernels)


def launched(path, *ranges):
    """Each range has a name, or None, and its kernels. Their times are as `write` gives them."""
    trace, place = Synthetic(), 0
    for name, kernels in ranges:
        if name:
            trace.range(name, 10 * place, 10 * (place + len(kernels)) - 1)
        for kernel in kernels:
            trace.kernel(10 * place + 2, 10**5 + place * 11_000, 10**5 + place * 11_001 + 10_000, name=kernel.name)
            place += 1
    return trace.write(path)


@pytest.mark.parametrize("case", ["V2, EAGLE", "V1, Medusa"])
def test_a_trace_without_ranges(tmp_path, case):
    plain, verifying, draft = CASES[case]
    kernels = TARGET[1:] + plain + draft + (TARGET[1:] + verifying + draft) * 2
    assert times(summary_of(launched(tmp_path / "t.sqlite", (None, kernels)), e.LLAMA), "other") == expected(kernels)


def test_without_ranges_a_draft_as_deep_is_not_taken_for_the_target(tmp_path):
    kernels = (TARGET[1:] + VERIFY_V2 + SECOND_RUNNER["a model as deep"]) * 2
    found = times(summary_of(launched(tmp_path / "t.sqlite", (None, kernels)), e.LLAMA), "other")
    assert found["down_proj"] == expected(kernels)["down_proj"]


@pytest.mark.parametrize("model", [e.LLAMA, None], ids=["model", "no model"])
def test_sglang_drafts_before_it_verifies(tmp_path, model):
    tree = [*draft_pass(layer(), choice=TOP_K) * 2, *named("draft", "build_tree_efficient", "a_new_kernel")]
    target = [*TARGET, *named("sampling", ARGMAX), *named("verification", "VerifyTreeGreedy<int>")]
    catch_up = draft_pass(layer(), choice=TOP_K)
    ranges = ("step[DRAFT bs=4]", tree), ("step[VERIFY bs=4]", target), ("step[DRAFT_EXTEND_V2 bs=4]", catch_up)
    summary = summary_of(launched(tmp_path / "t.sqlite", *ranges * 2), model)
    found, right = times(summary), expected((tree + target + catch_up) * 2)
    assert (
        found == right if model else (found["draft"], found["verification"]) == (right["draft"], right["verification"])
    )
    assert operators(summary)["draft"]["basis"] == "ranges"
