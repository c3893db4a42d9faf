"""Sequences that no recording holds."""

import pytest

from tests.analysis.operators import engines as e
from tests.analysis.operators.engines import Kernel, expected, layer, operators, step, summary_of, times, write
from tests.analysis.trace.synthetic import Synthetic

DENSE = step(layer())
ALL_GATHER = [Kernel("communication", "ncclDevKernel_AllGather_RING_LL")]
SHARDED = step(layer(between=(e.ALL_REDUCE, e.NORM)), gather=ALL_GATHER)
COMPILED_NORM = Kernel("norm", "triton_red_fused__to_copy_add_all_reduce_marlin_gemm_mean_mul_pow_rsqrt_0")
PRODUCTS = (e.plain, e.split_k, e.fp8, e.marlin, e.awq, e.bitsandbytes, e.lora)
CASES = {
    **{product.__name__: (e.LLAMA, step(layer(product))) for product in PRODUCTS},
    "compiled names": (e.LLAMA, step(layer(e.marlin, between=[COMPILED_NORM]))),
    "norms on queries and keys": (e.LLAMA, step(layer(attend=[e.NORM, e.NORM._replace(stream=9), *e.ATTEND]))),
    "norms fused with all-reduce": (e.LLAMA, step(layer(between=[e.FUSED_ALL_REDUCE], attend=[e.NORM, *e.ATTEND]))),
    "unfused attention": (e.LLAMA, step(layer(attend=e.UNFUSED_ATTENTION))),
    "parallel block": (
        e.LLAMA | {"model_type": "phi"},
        step([*e.plain("qkv_proj"), *e.ATTEND, *e.plain("o_proj"), *e.mlp(), e.NORM]),
    ),
    "experts": (e.MIXTRAL, step(layer(block=e.ROUTED))),
    "experts in a loop": (e.MIXTRAL, step(layer(block=e.LOOPED))),
    "shared expert first": (e.QWEN_MOE, step(layer(block=e.SHARED_FIRST))),
    "shared expert last": (e.QWEN_MOE, step(layer(block=e.SHARED_LAST))),
    "shared expert last, without norms": (e.QWEN_MOE, step(layer(block=e.SHARED_LAST, between=[e.FUSED_ALL_REDUCE]))),
    **{
        f"latent {name}": (e.DEEPSEEK, step(layer(product, attend=attend), *[layer(product, block, attend=attend)] * 2))
        for name, product, attend, block in (
            ("prefill", e.plain, e.LATENT_PREFILL, e.SHARED_LAST),
            ("with an indexer", e.plain, e.SPARSE, e.SHARED_LAST),
            ("mixed", e.plain, e.LATENT_MIXED, e.SHARED_LAST),
            ("in FP8", e.fp8, e.LATENT, e.QUANTIZED_SHARED),
        )
    },
    "gated shared expert after the router": (e.QWEN_MOE, step(layer(block=e.SHARED_AFTER_ROUTER))),
    "gated shared expert beside the others": (e.QWEN_MOE, step(layer(block=e.SHARED_BESIDE))),
    "experts on Blackwell": (e.MIXTRAL, step(layer(block=e.BLACKWELL))),
    "batched experts": (e.MIXTRAL, step(layer(block=e.BATCHED))),
    "latent, with norms fused with all-reduce": (
        e.DEEPSEEK,
        step(
            *(
                layer(attend=e.LATENT, block=block, between=[e.FUSED_ALL_REDUCE])
                for block in (None, e.SHARED_LAST, e.SHARED_LAST)
            )
        ),
    ),
    "hybrid": (e.HYBRID, step(layer(attend=e.DELTA_RULE), layer(attend=e.DELTA_RULE), layer())),
}


def codes(summary):
    return [notice["code"] for notice in summary["warnings"] if notice["code"].startswith("operators")]


def message(summary):
    return "".join(notice["message"] for notice in summary["warnings"] if notice["code"] == "operators_unmatched")


@pytest.mark.parametrize("case", CASES)
def test_each_kernel_gets_its_operator(tmp_path, case):
    model, kernels = CASES[case]
    summary = summary_of(write(tmp_path / "t.sqlite", [kernels] * 2), model)
    assert times(summary) == expected(kernels, 2)
    assert {one["basis"] for one in operators(summary).values()} == {"order"}
    assert "operators_unmatched" not in codes(summary)


@pytest.mark.parametrize(
    ("model", "kernels"),
    [
        (e.LLAMA | {"num_hidden_layers": 4}, DENSE),
        (e.LLAMA | {"num_hidden_layers": 1}, DENSE),
        (e.MIXTRAL, DENSE),
        (e.LLAMA, CASES["experts"][1]),
        (e.MIXTRAL, CASES["shared expert last"][1]),
        (e.LLAMA, CASES["latent in FP8"][1]),
    ],
)
def test_another_model_gives_unknown(tmp_path, model, kernels):
    summary = summary_of(write(tmp_path / "t.sqlite", [kernels] * 2), model)
    assert list(times(summary)) == ["unknown"]
    assert codes(summary) == ["operators_unmatched"]
    assert "Check --model" in message(summary)


def per_step(found):
    return {name: (one["step_ns"], pytest.approx(one["bytes"])) for name, one in found.items()}


def test_a_step_that_was_cut_is_unknown_and_counts_no_work(tmp_path):
    products = [at for at, kernel in enumerate(DENSE) if kernel.name == e.GEMM]
    cut = [DENSE[:at] for at in range(1, products[-1] + 1)] + [DENSE[at:] for at in range(products[0] + 1, len(DENSE))]
    whole = operators(summary_of(write(tmp_path / "whole.sqlite", [DENSE]), e.LLAMA))
    summary = summary_of(write(tmp_path / "t.sqlite", [DENSE, *cut]), e.LLAMA)
    found = operators(summary)
    assert found.pop("unknown")["kernels"] == sum(map(len, cut))
    assert per_step(found) == per_step(whole)
    assert "--model" not in message(summary)


@pytest.mark.parametrize("change", [0, 2], ids=["lost", "gained"])
@pytest.mark.parametrize("product", range(1, 13))
def test_a_lost_or_gained_product_leaves_the_other_layers_their_names(tmp_path, product, change):
    at = [at for at, kernel in enumerate(DENSE) if kernel.name == e.GEMM][product]
    kernels = [*DENSE[:at], *[DENSE[at]] * change, *DENSE[at + 1 :]]
    found = operators(summary_of(write(tmp_path / "t.sqlite", [kernels]), e.LLAMA))
    whole = operators(summary_of(write(tmp_path / "whole.sqlite", [DENSE]), e.LLAMA))
    assert 0 < found.pop("unknown")["kernels"] <= len(layer())
    assert found["attention"]["kernel_ns"] == expected(kernels)["attention"]
    for name in found.keys() & {"qkv_proj", "o_proj", "gate_up_proj", "down_proj", "lm_head"}:
        assert found[name]["flops"] / found[name]["kernels"] == pytest.approx(
            whole[name]["flops"] / whole[name]["kernels"]
        )


def unknown(kernels):
    return [kernel._replace(operator="unknown") for kernel in kernels]


def test_only_the_layer_that_differs_is_unknown(tmp_path):
    routed = layer(block=e.ROUTED)
    odd = [*e.plain("qkv_proj"), *e.ATTEND, *e.plain("unknown"), e.NORM, *unknown(e.mlp()), e.NORM]
    kernels = step(routed, odd, routed)
    summary = summary_of(write(tmp_path / "t.sqlite", [kernels]), e.MIXTRAL)
    assert times(summary) == expected(kernels)
    assert "--model" not in message(summary)


def test_two_layers_that_differ_are_another_models(tmp_path):
    kernels = step(*[layer(block=e.ROUTED)] * 4, layer(), layer())
    summary = summary_of(write(tmp_path / "t.sqlite", [kernels]), e.MIXTRAL | {"num_hidden_layers": 6})
    assert list(times(summary)) == ["unknown"]


@pytest.mark.parametrize("odd", [e.mlp(), e.plain("lm_head"), layer(), e.ATTEND[2:]], ids=len)
def test_a_pass_keeps_its_names_whatever_follows_it(tmp_path, odd):
    kernels = DENSE + unknown(odd)
    assert times(summary_of(write(tmp_path / "t.sqlite", [kernels]), e.LLAMA)) == expected(kernels)


def test_a_pipelines_stage_does_not_speak_against_the_model(tmp_path):
    first_stage = DENSE[: 3 + 2 * len(layer())]
    assert "pipeline's stage" in (said := message(summary_of(write(tmp_path / "t.sqlite", [first_stage]), e.LLAMA)))
    assert "--model" not in said


def test_work_and_floor(tmp_path):
    found = operators(summary_of(write(tmp_path / "t.sqlite", [DENSE] * 2), e.LLAMA))
    down, calls = found["down_proj"], 2 * 3
    assert down["flops"] == calls * 2 * 4 * 4096 * 1024
    assert down["bytes"] == calls * 2 * (4096 * 1024 + 4 * (4096 + 1024))
    assert (down["floor_ns"], down["bound"]) == (pytest.approx(down["bytes"] / 3350), "memory")
    assert down["headroom_ns"] == pytest.approx(down["kernel_ns"] - down["floor_ns"])
    headrooms = [one["headroom_ns"] for one in found.values() if one["headroom_ns"] is not None]
    assert headrooms == sorted(headrooms, reverse=True)
    assert found["sampling"]["floor_ns"] is found["sampling"]["gain_ns"] is None


def test_experts_bytes_are_a_range(tmp_path):
    experts = operators(summary_of(write(tmp_path / "t.sqlite", [CASES["experts"][1]]), e.MIXTRAL))["experts"]
    one_expert = 3 * 3 * 1024 * 4096 * 2
    assert experts["low_bytes"] == pytest.approx(2 * one_expert, rel=0.01)
    assert experts["high_bytes"] == pytest.approx(8 * one_expert, rel=0.01)
    assert experts["low_bytes"] < experts["bytes"] < experts["high_bytes"]


def test_a_shared_expert_among_the_routed_ones_leaves_the_work_unknown(tmp_path):
    kernels = CASES["experts"][1]
    summary = summary_of(write(tmp_path / "t.sqlite", [kernels]), e.QWEN_MOE)
    assert times(summary) == expected(kernels)
    assert operators(summary)["experts"]["bytes"] is None


def test_tensor_parallel_ranks_share_the_work(tmp_path):
    alone = operators(summary_of(write(tmp_path / "one.sqlite", [DENSE] * 3), e.LLAMA))["gate_up_proj"]
    summary = summary_of(write(tmp_path / "t.sqlite", [SHARDED] * 3, ranks=2), e.LLAMA)
    assert times(summary) == expected(SHARDED, 6)
    shared = operators(summary)["gate_up_proj"]
    assert shared["flops"] == alone["flops"]
    assert shared["step_floor_ns"] == pytest.approx(alone["step_floor_ns"] / 2, rel=0.01)


def test_one_rank_of_several_has_times_and_no_floors(tmp_path):
    summary = summary_of(write(tmp_path / "t.sqlite", [SHARDED]), e.LLAMA)
    assert times(summary) == expected(SHARDED)
    assert {one["floor_ns"] for one in operators(summary).values()} == {None}
    assert codes(summary) == ["operators_lack_ranks"]


def test_products_that_beat_their_floors_promise_no_gain(tmp_path):
    found = operators(summary_of(write(tmp_path / "t.sqlite", [DENSE]), e.LLAMA | {"intermediate_size": 65536}))
    assert {one["gain_ns"] for one in found.values()} == {None}


def test_without_a_model_only_names_count(tmp_path):
    found = operators(summary_of(write(tmp_path / "t.sqlite", [DENSE]), None))
    assert {one["basis"] for one in found.values()} == {"name"}
    assert found["attention"]["kernel_ns"] == expected(DENSE)["attention"]
    assert "unknown" in found
    assert "qkv_proj" not in found


@pytest.mark.parametrize(
    ("basis", "name"),
    [
        ("ranges", "module model.layers.{at}.mlp.{operator}"),
        ("ranges", "{{'Module': 'model.layers.{at}.mlp.{operator}', 'Inputs': [[4, 64]]}}"),
        ("shapes", "aten::mm, op_id = {at}, sizes = [[4, 64], [64, 64]], input_op_ids = [(0,0), (0,0)]"),
    ],
)
def test_ranges_around_the_products_need_no_model(tmp_path, basis, name):
    trace = Synthetic().range("decode", 0, 10**6)
    for at, kernel in enumerate(DENSE):
        if kernel.name == e.GEMM:
            trace.range(name.format(at=at, operator=kernel.operator), 10 * at + 1, 10 * at + 5)
        trace.kernel(10 * at + 2, at * 11_000, at * 11_001 + 10_000, name=kernel.name)
    summary = summary_of(trace.write(tmp_path / "t.sqlite"), None)
    assert times(summary) == expected(DENSE)
    assert operators(summary)["down_proj"]["basis"] == basis
