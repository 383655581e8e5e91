"""Checkpoints of timm and DETR, against the libraries that wrote them."""

import json

import pytest
import timm
import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.helpers.pretrained import photographs
from trt_quant import TrtQuantError, from_pretrained, quantize

pytestmark = pytest.mark.filterwarnings("error::trt_quant.errors.TrtQuantWarning")

SWIN = {"embed_dim": 8, "depths": [2, 1], "num_heads": [1, 1], "img_size": 56}


def saved(folder, name, **arguments):
    model = timm.create_model(name, **arguments).eval()
    timm.models.save_for_hf(model, folder, model_args=arguments, safe_serialization=True)
    return model


@pytest.mark.parametrize(
    ("name", "arguments", "output"),
    [
        ("test_resnet", {"num_classes": 5}, "logits"),
        ("test_convnext", {"num_classes": 0}, "pooler_output"),
        # It computes its masks, and does not store them.
        ("swin_tiny_patch4_window7_224", SWIN, "logits"),
        # Its tables are computed on its weights' device.
        ("swinv2_tiny_window8_256", SWIN | {"window_size": 7}, "logits"),
    ],
)
def test_timm(tmp_path, name, arguments, output):
    model, x = saved(tmp_path, name, **arguments), torch.randn(2, 3, 56, 56)
    assert torch.equal(from_pretrained(tmp_path)(x)[output], model(x))


def test_a_quantized_timm_model_saves_and_loads(tmp_path):
    saved(tmp_path, "swin_tiny_patch4_window7_224", **SWIN)
    quantized, x = quantize(from_pretrained(tmp_path), "int8"), torch.randn(1, 3, 56, 56)
    quantized.save_pretrained(tmp_path / "int8")
    assert torch.equal(from_pretrained(tmp_path / "int8")(x).logits, quantized(x).logits)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model_args": {"checkpoint_path": "other.pth"}}, "checkpoint_path would make timm load other"),
        ({"architecture": "local-dir:other"}, "architecture names another checkpoint"),
        ({"architecture": "no_such_net"}, "no_such_net.* is not supported in your version of timm"),
    ],
)
def test_a_timm_config_must_describe_its_own_weights(tmp_path, change, message):
    saved(tmp_path, "test_resnet")
    file = tmp_path / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | change))
    with pytest.raises(TrtQuantError, match=message):
        from_pretrained(tmp_path)


def test_a_frozen_batch_norm_may_have_kept_its_step_counter(tmp_path):
    stem = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8], depths=[1], out_features=["stage1"])
    config = transformers.DetrConfig(backbone_config=stem, d_model=16, encoder_layers=1, decoder_layers=1)
    model, x = transformers.DetrModel(config).eval(), torch.randn(1, 3, 32, 32)
    model.save_pretrained(tmp_path)
    tensors = {key: one.clone() for key, one in load_file(tmp_path / "model.safetensors").items()}
    norms = [key.removesuffix("running_var") for key in tensors if key.endswith("running_var")]
    tensors |= {f"{norm}num_batches_tracked": torch.tensor(7) for norm in norms}
    save_file(tensors, tmp_path / "model.safetensors")
    assert torch.equal(from_pretrained(tmp_path)(x)[0], model(x)[0])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "task"),
    [("facebook/detr-resnet-50", "ObjectDetection"), ("timm/resnet18.a1_in1k", "ImageClassification")],
)
def test_pretrained(name, task):
    theirs, x = getattr(transformers, f"AutoModelFor{task}").from_pretrained(name), photographs()
    with torch.no_grad():
        assert torch.equal(from_pretrained(name)(x).logits, theirs(x).logits)
