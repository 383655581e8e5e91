"""A compressed-tensors checkpoint has its smoothing scales folded, and our loader takes them out again."""

import json

import pytest
import torch
import transformers
from safetensors.torch import load_file

from tests.helpers.checkpoints import edited_tensors
from tests.helpers.language_models import IDS, causal
from tests.helpers.support import decibels
from trt_quant import TrtQuantWarning, from_pretrained, quantize
from trt_quant.formats.state import QuantizationState

NORM = "model.layers.0.input_layernorm.weight"


def smoothed(recipe, dtype=torch.float32):
    """A Llama with loud channels after each norm, and after two linear layers."""
    model = causal(
        num_hidden_layers=1, num_key_value_heads=4, attention_bias=True, initializer_range=0.05, dtype=dtype
    )
    block = model.model.layers[0]
    attention, gated = block.self_attn, block.mlp
    attention.v_proj.bias.normal_(std=0.1)
    for loud, readers in [
        (block.input_layernorm, (attention.q_proj, attention.k_proj, attention.v_proj)),
        (attention.v_proj, (attention.o_proj,)),
        (block.post_attention_layernorm, (gated.gate_proj, gated.up_proj)),
        (gated.up_proj, (gated.down_proj,)),
    ]:
        loud.weight[::16] *= 20
        for reader in readers:
            reader.weight[:, ::16] /= 20
    return model, quantize(model, recipe, [IDS.repeat(1, 4)], target="sm120")


def method_of(folder):
    return json.loads((folder / "config.json").read_text())["quantization_config"]["quant_method"]


@pytest.mark.parametrize(
    ("recipe", "dtype"),
    [("int4", torch.float32), ("int4", torch.bfloat16), ("nvfp4", torch.float32), ("w8a8", torch.float32)],
)
def test_transformers_reads_the_same_model_and_we_read_the_very_same(tmp_path, recipe, dtype):
    model, small = smoothed(recipe, dtype)
    assert sum(one.pre_scale is not None for one in QuantizationState.of(small).inputs.values()) == 7
    wanted = small(IDS).logits.float()
    small.save_pretrained(tmp_path / "first")
    loaded = from_pretrained(tmp_path / "first")
    loaded.save_pretrained(tmp_path / "second")
    assert method_of(tmp_path / "second") == "compressed-tensors"
    for one in (small, loaded, from_pretrained(tmp_path / "second")):
        assert torch.equal(one(IDS).logits.float(), wanted)
    assert not torch.allclose(
        load_file(tmp_path / "second" / "model.safetensors")[NORM], small.get_parameter(NORM), 0.5
    )
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "second")(IDS).logits
    # Rounded activations flip with the last bit.
    margin = -3 if recipe == "w8a8" else 10
    assert decibels(wanted, theirs) > decibels(model(IDS).logits, wanted) + margin


def test_a_part_folds_too_and_what_is_written_over_it_is_read_as_it_is(tmp_path):
    model, small = smoothed("int4")
    small.model.save_pretrained(tmp_path)
    assert method_of(tmp_path) == "compressed-tensors"
    with edited_tensors(tmp_path) as tensors:
        edited = tensors[NORM.removeprefix("model.")].mul_(1.01)
    with pytest.warns(TrtQuantWarning, match="trt_quant.state is for other weights"):
        assert torch.equal(from_pretrained(tmp_path).layers[0].input_layernorm.weight, edited)
    model.model.save_pretrained(tmp_path)
    assert torch.equal(from_pretrained(tmp_path)(IDS)[0], model.model(IDS)[0])


def test_nothing_is_folded_past_a_float_layer_that_was_put_back(tmp_path):
    model, small = smoothed("int4")
    small.model.layers[0].self_attn.q_proj = model.model.layers[0].self_attn.q_proj
    with pytest.warns(TrtQuantWarning, match="only trt_quant.from_pretrained can read"):
        small.save_pretrained(tmp_path)
    assert torch.equal(from_pretrained(tmp_path)(IDS).logits, small(IDS).logits)
