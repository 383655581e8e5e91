"""What the builder's kernel list must show for real architectures."""

import pytest
import torch
import transformers
from torch import nn

import trt_quant
from tests.helpers.packing import with_packed_weights
from tests.helpers.pt2e import Block, quantized
from tests.helpers.support import assert_verified, build, modelopt_config, modes, with_modelopt
from tests.helpers.transformers import token_ids, transformer, varying
from trt_quant.api.compiled import artifact_of
from trt_quant.formats import INT4, INT8, PER_ROW, PER_TENSOR, Format, PackedWeight, attach_weight


def assert_read_packed(report):
    assert [kernel for kernel in report.kernels if kernel.kind == "dequantize"] == []
    packed = [layer for layer in (*report.layers, *report.embeddings) if layer.weight_bytes]
    assert {layer.mode for layer in packed} == {"weight_only"}


@pytest.mark.slow_except("fixed-bert-int8", "fixed-gpt2-int4", "one token-gpt2-int8", "varying-qwen2-int4")
@pytest.mark.parametrize("family", ["int8", "int4"])
@pytest.mark.parametrize("name", ["bert", "tied llama", "qwen2", "gpt2"])
@pytest.mark.parametrize("shape", [(4, 32), (1, 1), None], ids=["fixed", "one token", "varying"])
def test_no_weight_is_dequantized_in_a_kernel_of_its_own(family, name, shape):
    model, ids = with_packed_weights(transformer(name), family), token_ids(*shape or (3, 9))
    compiled = build(model, ids if shape else varying(4, 32), target="sm89")
    assert_read_packed(compiled.report)
    assert_verified(model, compiled, ids)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["int8", "int4"])
@pytest.mark.parametrize("name", ["tied llama", "qwen2"])
def test_nor_in_a_decoding_step(family, name):
    report = trt_quant.compile_language_model(transformer(name), family, max_length=64, target="sm89").report
    assert_read_packed(report)


@pytest.mark.slow_except(
    "(96,)-torch.float16-int8 per tensor",
    "(96,)-torch.float16-int4 per channel",
    "(5, 96)-torch.bfloat16-int8 per channel",
    "(5, 96)-torch.bfloat16-int4 blocks of 32",
    "(1, 1, 96)-torch.float32-int8 blocks of 32",
    "(2, 3, 4, 96)-torch.float16-int8 per tensor",
    "(2, 3, 4, 96)-torch.float16-int4 per channel",
)
@pytest.mark.parametrize(
    "format",
    [
        Format(INT8, PER_TENSOR),
        Format(INT8, PER_ROW),
        Format(INT8, (1, 32)),
        Format(INT4, PER_ROW),
        Format(INT4, (1, 32)),
    ],
    ids=Format.describe,
)
@pytest.mark.parametrize(
    ("shape", "dtype"),
    [
        ((96,), torch.half),
        ((5, 96), torch.bfloat16),
        ((1, 1, 96), torch.float32),
        ((2, 3, 4, 96), torch.half),
    ],
    ids=str,
)
def test_nor_at_any_rank_with_an_odd_number_of_outputs(format, shape, dtype):
    layer, x = nn.Linear(96, 77).to(dtype).eval(), torch.randn(shape).to(dtype)
    attach_weight(layer, PackedWeight.quantize(layer.weight, format))
    compiled = build(layer, x)
    assert_read_packed(compiled.report)
    assert_verified(layer, compiled, x)


@pytest.mark.slow_except("INT8_DEFAULT-bert", "INT4_BLOCKWISE_WEIGHT_ONLY-qwen2")
@pytest.mark.parametrize("name", ["bert", "qwen2"])
@pytest.mark.parametrize("recipe", ["INT8_DEFAULT", "FP8_DEFAULT", "INT4_BLOCKWISE_WEIGHT_ONLY"])
def test_a_transformer_does_no_more_than_in_fp16(name, recipe):
    model = transformer(name, hidden_size=768, num_attention_heads=12, intermediate_size=3072)
    model = with_modelopt(model, recipe, token_ids(1, 4))
    report = build(model, token_ids(8, 128), target="sm89", compare_fp16=True).report
    assert report.cost.launches <= 1.1 * report.fp16_cost.launches
    assert "INT4" in recipe or report.cost.bytes_moved <= report.fp16_cost.bytes_moved
    projections = next(kernel for kernel in report.kernels if kernel.kind == "matmul")
    assert len(projections.layers) == 3


def test_an_int8_matmul_with_no_bias_quantizes_its_own_result():
    model = (
        nn.Sequential(nn.Linear(64, 64, bias=False), nn.ReLU(), nn.Linear(64, 64, bias=False)).half().eval()
    )
    x, per_tensor = torch.randn(8, 64).half(), {"num_bits": 8, "axis": None}
    compiled = build(with_modelopt(model, modelopt_config(per_tensor, per_tensor), x), x)
    assert [kernel.output_types for kernel in compiled.report.kernels] == [["int8"], ["int8"], ["float16"]]


def test_a_convolution_with_channel_scales_writes_16_bits():
    model, x = nn.Sequential(Block(32, 32), Block(32, 32)).half().eval(), torch.randn(2, 32, 8, 8).half()
    graph = quantized(model, x, format="fp8")
    compiled = build(graph, x)
    assert modes(compiled) == ["native"] * 4
    assert [k.output_types for k in compiled.report.kernels if k.kind == "convolution"] == [["float16"]] * 4
    assert_verified(graph, compiled, x)


@pytest.mark.slow_except("bert-INT8_DEFAULT")
@pytest.mark.parametrize("recipe", ["INT8_DEFAULT", "INT8_WEIGHT_ONLY", "INT4_BLOCKWISE_WEIGHT_ONLY"])
@pytest.mark.parametrize("name", ["bert", "tied llama"])
def test_the_tuned_forms_leave_requests_free_to_share_a_batch(name, recipe):
    model = with_modelopt(transformer(name), recipe, token_ids(1, 4))
    assert artifact_of(build(model, varying(4, 32))).main.signature.rows_mix_at is None


@pytest.mark.slow
def test_a_vit_with_a_varying_batch_gets_the_kernels_of_a_fixed_one():
    config = transformers.ViTConfig(
        num_hidden_layers=1, hidden_size=128, num_attention_heads=2, intermediate_size=256, image_size=64
    )
    x = torch.randn(4, 3, 64, 64).half()
    model = with_modelopt(
        transformers.ViTModel(config, add_pooling_layer=False).half().eval(), "FP8_DEFAULT", x
    )
    fixed = build(model, x).report
    compiled = build(
        model, trt_quant.Input(min_shape=(1, 3, 64, 64), opt_shape=x.shape, max_shape=x.shape, dtype=x.dtype)
    )
    assert [kernel.kind for kernel in fixed.kernels[:4]] == ["other", "matmul"] * 2
    assert compiled.report.cost.launches == fixed.cost.launches
    assert compiled.report.cost.bytes_moved == pytest.approx(fixed.cost.bytes_moved, rel=0.02)
    assert_verified(model, compiled, x[:3])


@pytest.mark.slow
def test_a_mask_with_varying_sizes_costs_no_fusion():
    model, ids = transformer("bert"), varying(4, 32)
    plain, masked = (
        [kernel.name for kernel in build(model, *inputs).report.kernels if "Erf" in kernel.name]
        for inputs in ([ids], [ids, ids])
    )
    assert masked == plain
    assert masked[0].startswith("Fc")


def test_a_patch_embedding_goes_to_pytorch_if_convolutions_are_named():
    model = nn.Sequential(nn.Conv2d(3, 32, 4, 4), nn.ReLU()).eval()
    attach_weight(model[0], PackedWeight.quantize(model[0].weight, Format(INT8, PER_TENSOR)))
    x = torch.randn(2, 3, 8, 8)
    assert modes(build(model, x)) == ["weight_only"]
    assert modes(build(model, x, torch_executed_ops={"torch.ops.aten.convolution.default"})) == ["torch"]
