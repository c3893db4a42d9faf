"""The work of speculating steps and of sparse attention."""

import pytest

from harness.analysis.roofline.model import read_model
from harness.analysis.roofline.work import MeanStep, decode_work, is_whole, operator_work, step_work
from harness.analysis.runfolder.tensors import tensor_table
from harness.analysis.schema.options import DiagnosisOptions

LLAMA = {"model_type": "llama", "num_hidden_layers": 4}
HIDDEN, LAYER, HEAD = 4096, 4 * 4096**2 + 3 * 4096 * 11008, 32000 * 4096
PLAIN, VERIFYING = MeanStep(8, 8, 8000, 8), MeanStep(32, 8, 8000, 8, 24)


def loaded(config, tensors=()):
    facts = {"name": "m", "dtype": "bfloat16", "quantization": None, "parameters": None}
    return facts | {"config": config, "tensors": tensor_table(tensors)}


def layout(method=None, draft=None, target=LLAMA):
    speculation = method and {"method": method, "draft_tokens": 3, "draft": draft}
    return read_model(loaded(target), None, DiagnosisOptions(), speculation).layout


def test_verification_has_a_head_row_for_each_position_and_reads_the_cache_once():
    plain, verifying = (operator_work(layout("ngram"), step) for step in (PLAIN, VERIFYING))
    assert verifying["lm_head"].flops == 4 * plain["lm_head"].flops
    assert verifying["attention"].cache_bytes == plain["attention"].cache_bytes
    assert "draft" not in verifying


def test_a_mixed_step_keeps_drafts_apart_from_prompts():
    parts = [step_work(layout(), step).flops for step in (MeanStep(500, 1, 500), VERIFYING)]
    assert step_work(layout(), MeanStep(532, 9, 8500, 8, 24)).flops == pytest.approx(sum(parts))


ONE_LAYER = LLAMA | {"num_hidden_layers": 1}


@pytest.mark.parametrize(
    ("method", "draft", "weights"),
    [
        ("eagle", None, 3 * (LAYER + 2 * HIDDEN**2 + HEAD)),
        ("mtp", None, 3 * (LAYER + 2 * HIDDEN**2 + HEAD)),
        ("eagle", {"model_type": "eagle", "model": ONE_LAYER}, 3 * (LAYER + 2 * HIDDEN**2 + HEAD)),
        ("eagle3", ONE_LAYER | {"draft_vocab_size": 8000}, 3 * (LAYER + 3 * HIDDEN**2 + HEAD / 4) + 3 * HIDDEN**2),
        ("draft_model", LLAMA | {"num_hidden_layers": 2}, 3 * (2 * LAYER + HEAD)),
    ],
)
def test_a_draft_reads_its_weights_in_every_pass(method, draft, weights):
    model = layout(method, draft and loaded(draft))
    assert operator_work(model, VERIFYING)["draft"].weight_bytes == 2 * weights
    assert model.draft.estimated == (draft is None)
    with_draft, without = (decode_work(model, 8, 8000, drafted) for drafted in (3, 0))
    assert with_draft.weight_bytes - without.weight_bytes == 2 * weights


def test_an_mtp_layer_has_the_width_of_its_tensors_or_of_its_own_name():
    target = LLAMA | {"quantization_config": {"quant_method": "fp8", "ignored_layers": ["mtp*"]}}
    assert layout("mtp", target=target).draft.model.weight_bits == 16
    shapes = {"self_attn.qkv_proj": (3 * HIDDEN, HIDDEN), "self_attn.o_proj": (HIDDEN, HIDDEN)}
    shapes |= {"mlp.gate_up_proj": (22016, HIDDEN), "mlp.down_proj": (HIDDEN, 11008)}
    tensors = [(f"model.layers.4.mtp_block.{name}.weight", shape, "float8_e4m3fn") for name, shape in shapes.items()]
    tensors.append(("model.layers.4.shared_head.head.weight", (32000, HIDDEN), "bfloat16"))
    draft = layout("mtp", loaded(LLAMA, tensors), target).draft.model
    assert (draft.weight_bits, draft.active_parameters) == (8, LAYER + 2 * HIDDEN**2 + HEAD)


@pytest.mark.parametrize("method", ["eagle3", "draft_model", "medusa"])
def test_a_draft_of_unknown_shape_has_no_work(method):
    model = layout(method)
    assert not is_whole(model)
    assert decode_work(model, 8, 8000, 3) is None
    assert decode_work(model, 8, 8000, 0) == decode_work(layout(), 8, 8000, 0)


def test_past_the_top_keys_only_the_indexer_grows():
    model = layout(target={"model_type": "deepseek_v32", "num_hidden_layers": 1})
    short, long = (operator_work(model, MeanStep(1, 1, length))["attention"] for length in (4096, 5096))
    assert short.cache_bytes == 2048 * 576 * 2 + 4096 * 132
    assert (long.cache_bytes - short.cache_bytes, long.flops - short.flops) == (1000 * 132, 1000 * 2 * 64 * 128)
