import pytest
import torch
from modelopt.torch.quantization.qtensor import MXFP4QTensor, MXFP8QTensor, NVFP4QTensor
from torch import nn

from tests.helpers.checkpoint_producers import export_with_modelopt, mtq, quantize_with_modelopt
from tests.helpers.checkpoints import (
    DOWN,
    assert_matches_producer,
    edited_json,
    edited_tensors,
    output_of,
    packed_weights,
    relative_error,
    tiny,
)
from trt_quant.checkpoints import from_pretrained
from trt_quant.errors import TrtQuantError, TrtQuantWarning


def round_trip(folder, config, architecture="llama", rules=(), **sizes):
    model = tiny(architecture, **sizes)
    unquantized = output_of(model)
    expected = output_of(quantize_with_modelopt(model, config, rules))
    export_with_modelopt(model, folder)
    return from_pretrained(folder), expected, unquantized


@pytest.mark.parametrize(
    ("config", "weights"),
    [
        ("INT8_DEFAULT_CFG", "int8 per channel"),
        ("INT8_SMOOTHQUANT_CFG", "int8 per channel"),
        ("INT8_WEIGHT_ONLY_CFG", "int8 per channel"),
        ("FP8_DEFAULT_CFG", "fp8 per tensor"),
        ("FP8_PER_CHANNEL_PER_TOKEN_CFG", "fp8 per channel"),
        ("FP8_2D_BLOCKWISE_WEIGHT_ONLY_CFG", "fp8 blocks of 128x128"),
        ("INT4_BLOCKWISE_WEIGHT_ONLY_CFG", "int4 blocks of 128"),
    ],
)
def test_gives_modelopts_logits(tmp_path, config, weights):
    # Wider than one 128 x 128 block: the export would give such q, k and v weights one common scale.
    loaded, expected, unquantized = round_trip(tmp_path, config, hidden_size=256)
    assert_matches_producer(loaded, expected, unquantized)
    assert [packed.format.describe() for packed in packed_weights(loaded).values()] == [weights] * 7


@pytest.mark.parametrize("config", ["INT4_AWQ_CFG", "W4A8_AWQ_BETA_CFG"])
@torch.no_grad()
def test_awq_layers_compute_what_modelopts_do(tmp_path, config):
    """The export rescales layers that share an input and rounds them anew, so only the others can match."""
    model, x = quantize_with_modelopt(tiny(), config), torch.randn(8, 256) * 0.1
    layer = model.get_submodule(DOWN)
    if config == "W4A8_AWQ_BETA_CFG":
        layer.weight_quantizer[1].disable()  # A second rounding, to FP8, that no checkpoint stores.
    expected = layer(x)
    if config == "W4A8_AWQ_BETA_CFG":
        layer.weight_quantizer[1].enable()
    whole = output_of(model)
    export_with_modelopt(model, tmp_path)
    loaded = from_pretrained(tmp_path)
    assert loaded.get_submodule(DOWN).input_quantizer.pre_scale is not None
    assert relative_error(loaded.get_submodule(DOWN)(x), expected) < 1e-5
    unquantized = output_of(tiny())
    assert relative_error(output_of(loaded), unquantized) < 1.5 * relative_error(whole, unquantized)


def _nvfp4(values, amax):
    quantized, scale, global_scale = NVFP4QTensor.quantize(values, 16, None, amax / (6 * 448))
    return quantized.dequantize(scale=scale, double_scale=global_scale, block_sizes={-1: 16})


def _mxfp8(values, amax):
    quantized, scale = MXFP8QTensor.quantize(values)
    return quantized.dequantize(scale=scale)


def _mxfp4(values, amax):
    quantized, scale = MXFP4QTensor.quantize(values, 32)
    return quantized.dequantize(scale=scale, block_sizes={-1: 32})


def _fp8(values, amax):
    return (values * (448 / amax)).clamp(-448, 448).to(torch.float8_e4m3fn).float() * (amax / 448)


@pytest.mark.parametrize(
    ("config", "round_weight", "round_input"),
    [
        ("NVFP4_DEFAULT_CFG", _nvfp4, _nvfp4),
        ("W4A16_NVFP4_CFG", _nvfp4, lambda values, amax: values),
        ("MXFP8_DEFAULT_CFG", _mxfp8, _mxfp8),
        ("MXFP4_DEFAULT_CFG", _mxfp4, _mxfp4),
        ("W4A8_MXFP4_FP8_CFG", _mxfp4, _fp8),
    ],
)
@torch.no_grad()
def test_block_formats_match_modelopts_tensor_classes(tmp_path, config, round_weight, round_input):
    """ModelOpt's forward needs CUDA for these, but its packed tensor classes don't."""
    model, x = quantize_with_modelopt(tiny(), config), torch.randn(8, 256) * 0.1
    weight, amax = (
        tiny().get_submodule(DOWN).weight,
        getattr(model.get_submodule(DOWN).input_quantizer, "_amax", None),
    )
    expected = (
        round_input(x, x.abs().max() if amax is None else amax) @ round_weight(weight, weight.abs().max()).T
    )
    export_with_modelopt(model, tmp_path)
    assert relative_error(from_pretrained(tmp_path).get_submodule(DOWN)(x), expected) < 1e-5


@pytest.mark.parametrize("architecture", ["bert", "gpt2"])
def test_other_architectures(tmp_path, architecture):
    rules = [{"quantizer_name": "*predictions.decoder*", "enable": False}]
    assert_matches_producer(*round_trip(tmp_path, "INT8_WEIGHT_ONLY_CFG", architecture, rules))


def test_an_excluded_square_conv1d_is_not_read_transposed(tmp_path):
    rules = [{"quantizer_name": "*attn.c_proj*", "enable": False}]
    loaded, expected, unquantized = round_trip(tmp_path, "FP8_DEFAULT_CFG", "gpt2", rules)
    assert isinstance(loaded.transformer.h[0].attn.c_proj.weight, nn.Parameter)
    assert_matches_producer(loaded, expected, unquantized)
    with pytest.raises(TrtQuantError, match="c_proj: save_pretrained can't store a float Conv1D"):
        loaded.save_pretrained(tmp_path / "again")


def test_mixed_precision(tmp_path):
    rules = [
        {"quantizer_name": "*mlp*weight_quantizer", "cfg": {"num_bits": 4, "block_sizes": {-1: 64}}},
        {"quantizer_name": "*mlp*input_quantizer", "enable": False},
    ]
    loaded, expected, unquantized = round_trip(tmp_path, "INT8_WEIGHT_ONLY_CFG", rules=rules)
    assert_matches_producer(loaded, expected, unquantized)
    formats = {packed.format.describe() for packed in packed_weights(loaded).values()}
    assert formats == {"int8 per channel", "int4 blocks of 64"}


@pytest.mark.parametrize("kept", ["config.json", "hf_quant_config.json"])
def test_the_config_may_be_in_either_file(fp8_folder, kept):
    expected = output_of(from_pretrained(fp8_folder))
    if kept == "config.json":
        (fp8_folder / "hf_quant_config.json").unlink()
    else:
        with edited_json(fp8_folder / "config.json") as config:
            del config["quantization_config"]
    assert torch.equal(output_of(from_pretrained(fp8_folder)), expected)


def test_configs_that_disagree(fp8_folder):
    with edited_json(fp8_folder / "config.json") as config:
        config["quantization_config"]["quant_algo"] = "NVFP4"
    with pytest.raises(TrtQuantError, match=r"hf_quant_config\.json.*'FP8', but 'NVFP4' in config\.json"):
        from_pretrained(fp8_folder)


def test_without_an_input_scale_the_input_stays_in_float(fp8_folder):
    with edited_tensors(fp8_folder) as tensors:
        del tensors[f"{DOWN}.input_scale"]
    with pytest.warns(TrtQuantWarning, match=f"{DOWN}.input_scale, so those inputs stay in float"):
        layer = from_pretrained(fp8_folder).get_submodule(DOWN)
    x = torch.randn(2, 256)
    torch.testing.assert_close(layer(x), x @ layer.weight_packed().T)


def test_a_quantized_kv_cache_is_reported(tmp_path, fp8_folder):
    model = quantize_with_modelopt(tiny(), "FP8_DEFAULT_CFG", mtq.FP8_KV_CFG["quant_cfg"])
    export_with_modelopt(model, tmp_path / "kv")
    with pytest.warns(TrtQuantWarning, match="KV cache.*float") as caught:
        loaded = from_pretrained(tmp_path / "kv")
    assert len(caught) == 1
    assert torch.equal(output_of(loaded), output_of(from_pretrained(fp8_folder)))
