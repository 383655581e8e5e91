import json

import pytest
import torch

import trt_quant
from tests.helpers.checkpoints import tiny
from tests.helpers.language_models import IDS, MASK, MAX_LENGTH, build, causal, pair
from tests.helpers.packing import with_packed_weights
from tests.helpers.support import assert_verified, decibels, with_modelopt
from trt_quant import TrtQuantError
from trt_quant.serving.service import Service


@pytest.mark.parametrize("architecture", ["llama", "gpt2"])
def test_called_like_the_model_it_gives_every_logit(architecture):
    model, compiled = pair(architecture)
    assert decibels(model(IDS).logits, compiled.simulate(IDS).logits) > 90
    assert decibels(model(IDS[:1, :1]).logits, compiled.simulate(input_ids=IDS[:1, :1])[0]) > 90
    assert (
        decibels(model(IDS, position_ids=IDS % 9).logits, compiled.simulate(IDS, position_ids=IDS % 9).logits)
        > 90
    )
    for mask in (MASK, MASK.flip(1), MASK.roll(2, 1)):
        expected, found = model(IDS, attention_mask=mask).logits, compiled.simulate(IDS, mask).logits
        assert decibels(expected[mask.bool()], found[mask.bool()]) > 90
        assert not found[~mask.bool()].any()


def test_with_a_growing_cache_also_those_of_the_padding():
    model, compiled = pair("llama", growing_cache=True)
    for mask in (MASK, MASK.flip(1)):
        assert decibels(model(IDS, attention_mask=mask).logits, compiled.simulate(IDS, mask).logits) > 90
    assert_verified(model, compiled, IDS, MASK)


@pytest.mark.gpu
def test_called_like_the_model_on_a_gpu():
    model, compiled = pair("llama")
    # A GPU may multiply in TF32.
    assert decibels(model(IDS).logits, compiled(IDS).logits) > 40


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({"input_ids": IDS.repeat(1, 5)}, f"35 tokens, outside the compiled range of 1..{MAX_LENGTH}"),
        ({"input_ids": IDS.int()}, "compiled for torch.int64"),
        ({"input_ids": IDS, "attention_mask": MASK[:1]}, "sizes that agree"),
        ({"input_ids": IDS, "use_cache": True}, "call generate"),
        ({"attention_mask": MASK}, "takes input_ids"),
    ],
)
def test_a_wrong_call(inputs, message):
    with pytest.raises(TrtQuantError, match=message):
        pair("llama")[1].simulate(**inputs)


@pytest.mark.parametrize("architecture", ["llama", "gpt2"])
def test_the_report_and_verify_name_the_models_own_modules(architecture):
    model, compiled = pair(architecture)
    names = [layer.name for layer in compiled.report.layers]
    assert set(names) <= dict(model.named_modules()).keys()
    assert sorted(check.name for check in assert_verified(model, compiled, IDS, MASK).layers) == sorted(names)


def test_a_server_gets_logits_for_a_batch_of_requests():
    model, compiled = pair("llama")
    bodies = [{"input_ids": [row], "attention_mask": [[1] * len(row)]} for row in IDS.tolist()]
    *answers, refusal = Service(compiled, True, 10**7).answer([*bodies, {"past_mask": [[1]]}])
    assert ([answer.batch for answer in answers], refusal.status) == ([3, 3, 3], 400)
    logits = torch.tensor([json.loads(answer.body)["logits"][0] for answer in answers])
    assert decibels(model(IDS).logits, logits) > 90


@pytest.mark.slow
@pytest.mark.parametrize(("format", "bytes_a_weight"), [("int4", 0.5), ("int8", 1)])
def test_one_engine_stores_the_weights_once(format, bytes_a_weight):
    """The embedding and the head share their table, which is most of this model."""
    compiled = build(
        with_packed_weights(causal(vocab_size=2**16, hidden_size=512, num_hidden_layers=1).half(), format)
    )
    assert (len(compiled.engines), compiled.report.fallbacks) == (1, [])
    assert 1 < len(compiled.engines[0].plan) / (2**16 * 512 * bytes_a_weight) < 1.4


@pytest.mark.slow
@pytest.mark.parametrize("architecture", ["mistral", "gemma3_text", "opt", "bloom", "falcon", "gpt_neox"])
def test_sliding_windows_and_other_ways_to_count_positions(architecture):
    model = causal(architecture)
    model.generation_config.repetition_penalty = 1.3
    compiled = build(model, max_length=24)
    assert compiled.engines[0].aliases
    expected = model.generate(IDS, attention_mask=MASK, max_new_tokens=8)
    assert torch.equal(compiled.generate(IDS, 8, attention_mask=MASK, simulate=True), expected)
    kept = MASK.bool()
    assert decibels(model(IDS, attention_mask=MASK).logits[kept], compiled.simulate(IDS, MASK)[0][kept]) > 90
    with pytest.raises(TrtQuantError, match="no tokenizer, so it takes only token ids"):
        compiled.generate("Bees", simulate=True)


@pytest.mark.slow
def test_a_model_with_quantized_activations():
    model = with_modelopt(causal(), "FP8_DEFAULT", IDS)
    compiled = build(model)
    assert "native" in {layer.mode for layer in compiled.report.layers}
    assert_verified(model, compiled, IDS, MASK)


@pytest.mark.parametrize(
    ("make", "options", "message"),
    [
        (lambda: causal("rwkv"), {}, "RwkvForCausalLM: it can't be compiled with a cache.*--no-cache"),
        (
            lambda: causal("roberta", is_decoder=True),
            {"max_length": 16},
            "computes position ids in a non-standard way",
        ),
        (lambda: tiny("bert"), {}, "BertForMaskedLM is no causal language model"),
        (lambda: causal().model, {}, "LlamaModel is no causal language model"),
        (lambda: pair("llama")[0], {"quantize": "int4"}, r"quantized already \(torchao\)"),
        (causal, {"max_length": 33}, "positions for 32 tokens"),
        (causal, {"max_length": 1}, "no room"),
        (causal, {"max_length": "8"}, "positive integer"),
        (causal, {"quantize": "int3"}, "Choose among int8"),
        (causal, {"quantize": "int8", "min_sqnr_db": 20}, "only to the format 'auto'"),
        (causal, {"quantize": "auto", "calibration": "text"}, "list of texts"),
        (causal, {"quantize": "auto", "calibration": ["text"]}, "no tokenizer"),
        (causal, {"key_lengths": "yes"}, "True or False"),
        (causal, {"key_lengths": True, "growing_cache": True}, "only to a fixed cache"),
        (causal, {"tokenizer": "gpt2"}, "AutoTokenizer"),
        (causal, {"inputs": [IDS]}, "does not apply"),
    ],
)
def test_what_it_refuses(make, options, message):
    with pytest.raises(TrtQuantError, match=message):
        build(make(), **options)


def test_verify_refuses_another_kind_of_model():
    with pytest.raises(TrtQuantError, match="Pass the model that was compiled"):
        trt_quant.verify(tiny("bert"), pair("llama")[1], [IDS])
