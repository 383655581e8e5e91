"""Quantized mixtures of experts, against the arithmetic of the libraries that wrote them."""

import copy

import pytest
import torch
import transformers
from compressed_tensors.quantization import preset_name_to_scheme
from torch import nn

from tests.helpers import checkpoint_producers as producers
from tests.helpers.checkpoints import (
    IDS,
    assert_matches_producer,
    edited_json,
    edited_tensors,
    output_of,
    packed_weights,
)
from tests.helpers.experts import mixture
from trt_quant import TrtQuantError, compile, from_pretrained, verify
from trt_quant.detection.experts.packed import ExpertInputs
from trt_quant.formats import INT8, NVFP4, Format, InputQuantizer

EXPERTS = "model.layers.0.mlp.experts"


class SeparateExperts(nn.ModuleList):
    """Experts as linear layers, into which LLM Compressor turns them before it quantizes."""

    def __init__(self, stacked):
        super().__init__()
        for gate_up, down in zip(stacked.gate_up_proj, stacked.down_proj, strict=True):
            self.append(nn.ModuleDict())
            for name, weight in zip(("gate", "up", "down"), (*gate_up.chunk(2), down), strict=True):
                self[-1][f"{name}_proj"] = linear = nn.Linear(*weight.shape[::-1], bias=False)
                linear.weight = nn.Parameter(weight.clone())

    def forward(self, tokens, chosen, shares):
        return sum(
            one.down_proj(nn.functional.silu(one.gate_proj(tokens)) * one.up_proj(tokens))
            * (shares * (chosen == number)).sum(1, keepdim=True)
            for number, one in enumerate(self)
        )


def with_compressed_tensors(folder, preset):
    model = mixture("qwen3_moe", hidden_size=128)
    unquantized = output_of(model)
    model.model.layers[0].mlp.experts = SeparateExperts(model.get_submodule(EXPERTS))
    producers.quantize_with_compressed_tensors(
        model, {"experts": preset_name_to_scheme(preset, ["re:.*experts.*proj"])}
    )
    expected = output_of(model)
    producers.save_with_compressed_tensors(model, folder)
    return expected, unquantized


@pytest.mark.parametrize("preset", ["W4A16_ASYM", "FP8", "W8A8", "NVFP4A16"])
def test_compressed_tensors(tmp_path, preset, assert_saves_again):
    expected, unquantized = with_compressed_tensors(tmp_path, preset)
    loaded = from_pretrained(tmp_path)
    assert set(packed_weights(loaded)) == {f"{EXPERTS}.gate_up_proj_packed", f"{EXPERTS}.down_proj_packed"}
    torch.save(loaded, tmp_path / "pickled.pt")
    for model in (loaded, copy.deepcopy(loaded), torch.load(tmp_path / "pickled.pt", weights_only=False)):
        assert_matches_producer(model, expected, unquantized)
    if preset == "W4A16_ASYM":
        assert_saves_again(loaded)
    else:
        with pytest.raises(TrtQuantError, match="can't store scales or input quantizers for each expert"):
            loaded.save_pretrained(tmp_path / "again")


@pytest.mark.slow
@pytest.mark.parametrize("preset", ["W4A16_ASYM", "FP8", "FP8_BLOCK", "NVFP4A16"])
def test_loaded_experts_compile(tmp_path, preset):
    with_compressed_tensors(tmp_path, preset)
    loaded = from_pretrained(tmp_path)
    compiled = compile(loaded, [IDS], target="sm120", require_full_compilation=True)
    modes = [layer.mode for layer in compiled.report.layers if layer.kind == "experts"]
    assert modes == ["weight_only" if "A16" in preset else "emulated"] * 2
    assert verify(loaded, compiled, [IDS]).passed


@pytest.mark.parametrize("config", ["FP8_DEFAULT_CFG", "INT4_BLOCKWISE_WEIGHT_ONLY_CFG"])
def test_modelopt(tmp_path, config):
    model = mixture("mixtral", hidden_size=128, head_dim=32, architectures=["MixtralForCausalLM"])
    unquantized = output_of(model)
    expected = output_of(producers.quantize_with_modelopt(model, config))
    producers.export_with_modelopt(model, tmp_path)
    loaded = from_pretrained(tmp_path)
    assert f"{EXPERTS}.down_proj_packed" in packed_weights(loaded)
    assert_matches_producer(loaded, expected, unquantized)


@pytest.fixture
def mxfp4_folder(tmp_path):
    mixture("gpt_oss", num_hidden_layers=1, layer_types=["full_attention"]).bfloat16().save_pretrained(
        tmp_path
    )
    with edited_tensors(tmp_path) as tensors:
        for key in [key for key in tensors if key.endswith("_proj") and "experts" in key]:
            experts, inputs, outputs = tensors.pop(key).shape
            blocks = experts, outputs, inputs // 32
            tensors[f"{key}_blocks"] = torch.randint(256, (*blocks, 16), dtype=torch.uint8)
            tensors[f"{key}_scales"] = torch.randint(119, 124, blocks, dtype=torch.uint8)
    with edited_json(tmp_path / "config.json") as config:
        config["quantization_config"] = {"quant_method": "mxfp4"}
    return tmp_path


@pytest.mark.slow
def test_mxfp4_experts_stay_packed(mxfp4_folder):
    loaded = from_pretrained(mxfp4_folder)
    compiled = compile(loaded, [IDS], target="sm120", require_native=True, require_full_compilation=True)
    assert sum("fp4" in kernel.weight_types for kernel in compiled.report.kernels) >= 1
    assert verify(loaded, compiled, [IDS]).passed


def test_mxfp4_is_what_transformers_dequantizes(mxfp4_folder):
    settings = transformers.Mxfp4Config(dequantize=True)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(mxfp4_folder, quantization_config=settings)
    ours = from_pretrained(mxfp4_folder)
    assert {weight.format.family for weight in packed_weights(ours).values()} == {"mxfp4"}
    assert torch.equal(output_of(ours), output_of(theirs))


def test_experts_that_are_quantized_unalike_are_refused(tmp_path):
    with_compressed_tensors(tmp_path, "FP8")
    with edited_tensors(tmp_path) as tensors:
        tensors[f"{EXPERTS}.3.up_proj.input_scale"] *= 2
    with pytest.raises(TrtQuantError, match=r"3\.up_proj\.weight quantizes its input otherwise"):
        from_pretrained(tmp_path)
    with edited_tensors(tmp_path) as tensors:
        for part in ("weight", "weight_scale", "input_scale"):
            del tensors[f"{EXPERTS}.1.gate_proj.{part}"]
    with pytest.raises(TrtQuantError, match=r"1\.gate_proj\.weight is in float or missing"):
        from_pretrained(tmp_path)


@pytest.mark.parametrize(
    "quantizer",
    [
        lambda: InputQuantizer(order=torch.randperm(32)),
        lambda: InputQuantizer(Format(INT8), scale=torch.rand(()) / 30, pre_scale=torch.rand(32)),
        lambda: InputQuantizer(
            Format(INT8, asymmetric=True), scale=torch.rand(()), zero_point=torch.randint(9, ())
        ),
        lambda: InputQuantizer(NVFP4, scale=torch.rand(()) / 300),
    ],
)
def test_each_expert_gets_the_input_of_its_own_quantizer(quantizer):
    quantizers, rows, chosen = (
        [quantizer() for _ in range(4)],
        torch.randn(5, 1, 32),
        torch.randint(4, (5, 2)),
    )
    expected = [
        torch.cat([quantizers[expert](row) for expert in own]) for row, own in zip(rows, chosen, strict=True)
    ]
    torch.testing.assert_close(ExpertInputs(quantizers)(rows, chosen), torch.stack(expected))
