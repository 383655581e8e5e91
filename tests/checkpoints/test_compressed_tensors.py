import pytest
import torch
from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32, unpack_from_int32

from tests.helpers.checkpoint_producers import quantize_with_compressed_tensors, save_with_compressed_tensors
from tests.helpers.checkpoints import (
    DOWN,
    assert_matches_producer,
    edited_json,
    edited_tensors,
    output_of,
    packed_weights,
    tiny,
)
from trt_quant.checkpoints import from_pretrained
from trt_quant.errors import TrtQuantError, TrtQuantWarning

PRESETS = ["W8A8", "W8A16", "W4A16", "W4A16_ASYM", "W4A8", "FP8", "FP8_DYNAMIC", "FP8_BLOCK"]
PRESETS += ["NVFP4", "NVFP4A16", "MXFP4", "MXFP8"]
CHANNELS = {"num_bits": 8, "strategy": "channel"}
CUSTOM = {
    "int3": {"weights": {"num_bits": 3, "strategy": "group", "group_size": 32}},
    "int6-asymmetric": {"weights": {**CHANNELS, "num_bits": 6, "symmetric": False}},
    "static": {"weights": CHANNELS, "input_activations": {"strategy": "tensor"}},
    "static-asymmetric": {
        "weights": CHANNELS,
        "input_activations": {"strategy": "tensor", "symmetric": False},
    },
    "dynamic-asymmetric": {
        "weights": CHANNELS,
        "input_activations": {"strategy": "token", "dynamic": True, "symmetric": False},
    },
    "outputs": {"weights": CHANNELS, "output_activations": {"strategy": "token", "dynamic": True}},
}


def save(folder, groups, architecture="llama", compress=True, **options):
    """Returns the producer's logits and the float model's."""
    model = tiny(architecture)
    unquantized = output_of(model)
    expected = output_of(quantize_with_compressed_tensors(model, groups, **options))
    save_with_compressed_tensors(model, folder, compress)
    return expected, unquantized


@pytest.mark.parametrize("scheme", [*PRESETS, *CUSTOM])
def test_gives_the_librarys_logits(tmp_path, scheme, assert_saves_again):
    targets = ["re:.*mlp.*_proj"]
    logits = save(tmp_path, {scheme: {"targets": targets, **CUSTOM[scheme]} if scheme in CUSTOM else targets})
    loaded = from_pretrained(tmp_path)
    assert len(packed_weights(loaded)) == 3
    assert_matches_producer(loaded, *logits)
    if scheme == "outputs":
        with pytest.raises(TrtQuantError, match="gate_proj: save_pretrained can't store a quantizer on"):
            loaded.save_pretrained(tmp_path / "again")
    else:
        assert_saves_again(loaded)


@pytest.mark.parametrize("scheme", ["W4A16_ASYM", "FP8", "NVFP4A16"])
def test_saved_without_compression(tmp_path, scheme):
    logits = save(tmp_path, {scheme: ["Linear"]}, compress=False)
    assert_matches_producer(from_pretrained(tmp_path), *logits)


@pytest.mark.parametrize(("architecture", "ignore"), [("bert", "re:cls.*"), ("vit", "classifier")])
def test_other_architectures(tmp_path, architecture, ignore):
    logits = save(tmp_path, {"W4A16": ["Linear"]}, architecture, ignore=[ignore])
    assert_matches_producer(from_pretrained(tmp_path), *logits)


def test_a_name_counts_before_a_pattern_and_a_pattern_before_a_class(tmp_path):
    groups = {"W8A16": ["Linear", "Embedding"], "FP8_DYNAMIC": ["re:.*mlp.*_proj"], "W4A16": [DOWN]}
    logits = save(tmp_path, groups)
    loaded = from_pretrained(tmp_path)
    families = [packed.format.family for packed in packed_weights(loaded).values()]
    assert families == ["int8"] * 5 + ["fp8", "fp8", "int4"]
    assert_matches_producer(loaded, *logits)


def test_a_group_index_reorders_the_input(tmp_path):
    """Earlier versions wrote weight_g_idx for actorder="group"."""
    save(tmp_path, {"W4A16": ["Linear"]})
    x, shuffle = torch.randn(3, 256), torch.randperm(256)
    expected = from_pretrained(tmp_path).get_submodule(DOWN)(x)
    with edited_tensors(tmp_path) as tensors:
        codes = unpack_from_int32(tensors[f"{DOWN}.weight_packed"], 4, torch.Size([128, 256]))
        tensors[f"{DOWN}.weight_packed"] = pack_to_int32(codes[:, shuffle], 4)
        tensors[f"{DOWN}.weight_g_idx"] = (shuffle // 128).int()
    torch.testing.assert_close(from_pretrained(tmp_path).get_submodule(DOWN)(x[:, shuffle]), expected)


def test_kv_cache_scales_are_reported(tmp_path):
    logits = save(tmp_path, {"FP8": ["Linear"]})
    with edited_tensors(tmp_path) as tensors:
        tensors.update({f"model.layers.0.self_attn.{name}_scale": torch.ones(1) for name in "kv"})
    with pytest.warns(TrtQuantWarning, match="KV cache.*float"):
        assert_matches_producer(from_pretrained(tmp_path), *logits)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format": "marlin-24"}, "config.json: quantization_config.format is 'marlin-24'"),
        ({"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparsity_config.format"),
        ({"transform_config": {"config_groups": {"u": {"apply": [{"location": "input"}]}}}}, "u rotates"),
        ({"ignore": [DOWN]}, f"model.safetensors: {DOWN}.weight_scale is stored, but config.json leaves"),
        ({"ignore": ["re:("]}, "ignore has the invalid pattern"),
        (
            {"config_groups": {"g": {"targets": ["Linear"], "input_activations": {"num_bits": 8}}}},
            "g.weights",
        ),
        (
            {"config_groups": {"g": {"targets": ["Linear"], "weights": {"num_bits": 4, "group_size": 64}}}},
            r"weight_scale has shape \[128, \d\], but the config calls for",
        ),
    ],
)
def test_configs_that_cant_be_followed(tmp_path, change, message):
    save(tmp_path, {"W4A16": ["Linear"]})
    with edited_json(tmp_path / "config.json") as config:
        config["quantization_config"].update(change)
    with pytest.raises(TrtQuantError, match=message):
        from_pretrained(tmp_path)
