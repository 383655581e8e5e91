"""On the checkpoints in data/, which auto-round made."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32, unpack_from_int32
from safetensors.torch import save_file

from tests.helpers.checkpoints import (
    DOWN,
    edited_json,
    edited_tensors,
    output_of,
    packed_weights,
    relative_error,
    tiny,
)
from trt_quant.checkpoints import from_pretrained
from trt_quant.errors import TrtQuantError

DATA = Path(__file__).parent / "data"


@pytest.fixture
def gptq_folder(tmp_path):
    return shutil.copytree(DATA / "gptq-int4-asymmetric", tmp_path / "gptq")


def down_weight(folder):
    return from_pretrained(folder, dtype=torch.float32).get_submodule(DOWN).weight


def to_words(fields):
    """Unsigned 4-bit fields along the last dimension."""
    return pack_to_int32((fields - 8).to(torch.int8), 4)


@pytest.mark.parametrize("name", sorted(path.parent.name for path in DATA.glob("*/logits.json")))
def test_gives_the_producers_logits(name):
    model = from_pretrained(DATA / name, dtype=torch.float32)
    expected = torch.tensor(json.loads((DATA / name / "logits.json").read_text()))
    assert len(packed_weights(model)) == 7
    # The files round each scale to FP16.
    assert relative_error(model(torch.arange(8).unsqueeze(0)).logits[0], expected) < 2e-3


def test_act_order(gptq_folder, assert_saves_again):
    x, shuffle = torch.randn(3, 96), torch.randperm(96)
    expected = x @ down_weight(gptq_folder).T
    with edited_tensors(gptq_folder) as tensors:
        codes = unpack_from_int32(tensors[f"{DOWN}.qweight"].T.contiguous(), 4, torch.Size([64, 96]))
        tensors[f"{DOWN}.qweight"] = pack_to_int32(codes[:, shuffle], 4).T.contiguous()
        tensors[f"{DOWN}.g_idx"] = tensors[f"{DOWN}.g_idx"][shuffle]
    layer = from_pretrained(gptq_folder, dtype=torch.float32).get_submodule(DOWN)
    torch.testing.assert_close(layer(x[:, shuffle]), expected)
    assert_saves_again(from_pretrained(gptq_folder))


@pytest.mark.parametrize(
    ("settings", "store"),
    [
        ({"checkpoint_format": "gptq_v2"}, to_words),
        ({}, lambda zeros: to_words((zeros - 1) % 16)),
        ({"meta": {"quantizer": ["gptqmodel:4.0"]}}, lambda zeros: to_words(zeros) - 0x11111111),
    ],
)
def test_each_way_of_storing_zero_points(gptq_folder, settings, store):
    zeros = torch.arange(3 * 64).reshape(3, 64) % 16
    with edited_tensors(gptq_folder) as tensors:
        tensors[f"{DOWN}.qzeros"] = store(zeros)
        tensors[f"{DOWN}.qweight"].zero_()
        tensors[f"{DOWN}.scales"].fill_(1)
    with edited_json(gptq_folder / "config.json") as config:
        config["quantization_config"].update(settings)
    assert torch.equal(down_weight(gptq_folder), -zeros.T.repeat_interleave(32, 1).float())


def test_autogptqs_own_files(gptq_folder):
    expected = down_weight(gptq_folder)
    with edited_tensors(gptq_folder) as tensors:
        tensors[f"{DOWN}.bias"] = torch.zeros(64)
    with edited_json(gptq_folder / "config.json") as config:
        del config["quantization_config"]
    (gptq_folder / "quantize_config.json").write_text('{"bits": 4, "group_size": 32}')
    (gptq_folder / "model.safetensors").rename(gptq_folder / "gptq_model-4bit-32g.safetensors")
    assert torch.equal(down_weight(gptq_folder), expected)


def test_a_layer_with_its_own_width(gptq_folder):
    with edited_tensors(shutil.copytree(DATA / "gptq-int8", gptq_folder.parent / "int8")) as wide:
        replacements = {key: tensor for key, tensor in wide.items() if key.startswith(DOWN)}
    with edited_tensors(gptq_folder) as tensors:
        tensors.update(replacements)
    with edited_json(gptq_folder / "config.json") as config:
        config["quantization_config"]["dynamic"] = {"+:.*down_proj": {"bits": 8}}
    assert torch.equal(down_weight(gptq_folder), down_weight(DATA / "gptq-int8"))


@torch.no_grad()
def test_conv1d_layers(tmp_path):
    model, name = tiny("gpt2"), "transformer.h.0.attn.c_proj"
    codes = torch.randint(0, 16, (128, 128))
    model.get_submodule(name).weight.copy_((codes.T - 8) / 64)
    tensors = {key: tensor.clone() for key, tensor in model.state_dict().items() if key != f"{name}.weight"}
    tensors[f"{name}.qweight"] = to_words(codes).T.contiguous()
    tensors[f"{name}.qzeros"] = to_words(torch.full((1, 128), 7))
    tensors[f"{name}.scales"] = torch.full((1, 128), 1 / 64)
    model.config.quantization_config = {"quant_method": "gptq", "bits": 4, "group_size": -1}
    model.config.save_pretrained(tmp_path)
    save_file(tensors, tmp_path / "model.safetensors")
    torch.testing.assert_close(output_of(from_pretrained(tmp_path)), output_of(model))


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("gptq-int4", {"checkpoint_format": "marlin"}, "checkpoint_format is 'marlin'"),
        ("gptq-int4", {"bits": 8}, r"model.safetensors: .*qweight has shape"),
        ("gptq-int4", {"bits": "4"}, "bits must be an integer"),
        ("gptq-int4", {"group_size": 0}, "group_size must be positive"),
        ("awq-int4-asymmetric", {"version": "gemv"}, "version is 'gemv'"),
        ("awq-int4-asymmetric", {"group_size": 16}, "qzeros has shape"),
    ],
)
def test_configs_that_cant_be_followed(tmp_path, name, change, message):
    shutil.copytree(DATA / name, tmp_path, dirs_exist_ok=True)
    with edited_json(tmp_path / "config.json") as config:
        config["quantization_config"].update(change)
    with pytest.raises(TrtQuantError, match=message):
        from_pretrained(tmp_path)


def test_uneven_groups(gptq_folder):
    with edited_tensors(gptq_folder) as tensors:
        tensors[f"{DOWN}.g_idx"][0] = 2
    with pytest.raises(TrtQuantError, match=f"{DOWN}.g_idx doesn't split the 96 columns into groups of 32"):
        from_pretrained(gptq_folder)


def test_awq_divides_an_activation_by_its_scales(tmp_path):
    folder = shutil.copytree(DATA / "awq-int4-asymmetric", tmp_path / "awq")
    plain, scales = from_pretrained(folder, dtype=torch.float32), torch.rand(96).add(0.5).half()
    plain.model.layers[0].mlp.act_fn.register_forward_hook(lambda module, args, result: result / scales)
    with edited_tensors(folder) as tensors:
        tensors["model.layers.0.mlp.act_fn.scales"] = scales
    ids = torch.arange(8).unsqueeze(0)
    torch.testing.assert_close(from_pretrained(folder, dtype=torch.float32)(ids).logits, plain(ids).logits)
    with edited_tensors(folder) as tensors:
        tensors["model.layers.0.mlp.act_fn.scales"] = scales[:95].clone()
    with pytest.raises(TrtQuantError, match=r"act_fn\.scales has 95 values"):
        from_pretrained(folder)


@pytest.mark.parametrize(
    "change", [{"data_type": "mx_fp"}, {"act_bits": 8}, {"packing_format": "auto_round:fp8_static"}]
)
def test_auto_round_schemes_that_are_not_integer_weights_are_refused(tmp_path, change):
    folder = shutil.copytree(DATA / "auto-round-mixed", tmp_path / "auto-round")
    with edited_json(folder / "config.json") as config:
        config["quantization_config"] |= change
    with pytest.raises(TrtQuantError, match=f"{next(iter(change))} is .* can't be read"):
        from_pretrained(folder)
