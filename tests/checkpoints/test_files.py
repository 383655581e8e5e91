"""Checkpoints as they arrive: rearranged, re-encoded, damaged or mixed up."""

import json

import pytest
import torch

from tests.helpers.checkpoints import DOWN, edited_json, edited_tensors, output_of, split_into_shards
from trt_quant.checkpoints import from_pretrained, resolve_folder
from trt_quant.checkpoints.config import MAX_JSON_BYTES
from trt_quant.errors import TrtQuantError

INDEX = "model.safetensors.index.json"


def assert_refused(folder, message):
    with pytest.raises(TrtQuantError, match=message) as caught:
        from_pretrained(folder)
    assert caught.value.where
    assert caught.value.remedy


def sharded(folder):
    split_into_shards(folder)
    return folder


def in_a_hub_cache(folder):
    repository = folder.parent / "models--owner--name"
    snapshot, blobs = repository / "snapshots" / "0123abc", repository / "blobs"
    snapshot.mkdir(parents=True)
    blobs.mkdir()
    for number, path in enumerate(list(sharded(folder).iterdir())):
        path.rename(blobs / str(number))
        (snapshot / path.name).symlink_to(f"../../blobs/{number}")
    return snapshot


def with_an_odd_name(folder):
    return str(folder.rename(folder.with_name("modèle [final] 量子化")))


def behind_a_link(folder):
    (folder.parent / "latest").symlink_to(folder)
    return folder.parent / "latest"


def saved_on_windows(encoding):
    def save(folder):
        for path in sharded(folder).glob("*.json"):
            text = json.dumps(json.loads(path.read_text()), indent=2)
            path.write_text(text, encoding=encoding, newline="\r\n")
        return folder

    return save


@pytest.mark.parametrize(
    "deliver",
    [
        sharded,
        in_a_hub_cache,
        with_an_odd_name,
        behind_a_link,
        saved_on_windows("utf-8-sig"),
        saved_on_windows("utf-16"),
    ],
)
def test_the_same_model_however_it_arrives(fp8_folder, deliver):
    expected = output_of(from_pretrained(fp8_folder))
    assert torch.equal(output_of(from_pretrained(deliver(fp8_folder))), expected)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: data[:-10], "the file is truncated.*not fully covered"),
        (lambda data: data[:100], "the file is truncated"),
        (lambda data: b"", "the file is truncated"),
        (lambda data: data + b"extra", ".* damaged.*not fully covered"),
        (lambda data: data[:8] + b"[" + data[9:], ".* damaged.*invalid JSON"),
        (lambda data: (10**8 + 1).to_bytes(8, "little") + data[8:], ".* not safetensors.*header too large"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1\n", "this is a Git LFS pointer"),
    ],
)
def test_a_damaged_shard(fp8_folder, damage, message):
    path = sharded(fp8_folder) / "weights.safetensors"
    path.write_bytes(damage(path.read_bytes()))
    assert_refused(fp8_folder, f"weights.safetensors: {message}")


@pytest.mark.parametrize(
    ("key", "tensor", "message"),
    [
        (f"{DOWN}.weight_scale", None, "is missing"),
        (f"{DOWN}.weight", None, "is missing"),
        ("model.norm.weight", None, "is missing"),
        (f"{DOWN}.weight", torch.ones(256, 128).to(torch.float8_e4m3fn), r"has shape \[256, 128\]"),
        (f"{DOWN}.weight", torch.ones(128, 256, dtype=torch.int8), "is I8, but the config calls for F8_E4M3"),
        (f"{DOWN}.weight_scale", torch.ones(128), r"has shape \[128\]"),
        (f"{DOWN}.weight_scale", torch.tensor(torch.nan), "holds NaN"),
        (f"{DOWN}.input_scale", torch.tensor(0.0), "is 0.0, not positive"),
        ("model.norm.weight", torch.ones(1), r"has shape \[1\], but the config calls for \[128\]"),
        (f"{DOWN}.weight_scale_2", torch.ones(()), "is stored, but nothing"),
        ("lm_head.weight_scale", torch.ones(()), "is stored, but nothing"),
        ("model.layers.7.mlp.up_proj.weight_scale", torch.ones(()), "is stored, but nothing"),
        (f"{DOWN}.bias", torch.ones(128), "is stored, but the Linear there has no use for it"),
        ("norm.weight", torch.ones(128), "appears twice"),
    ],
)
def test_a_tensor_that_doesnt_fit(fp8_folder, key, tensor, message):
    with edited_tensors(fp8_folder) as tensors:
        if tensor is None:
            del tensors[key]
        else:
            tensors[key] = tensor
    assert_refused(fp8_folder, f"model.safetensors: {key} {message}")


def test_codes_without_a_config_are_not_cast_to_float(fp8_folder):
    (fp8_folder / "hf_quant_config.json").unlink()
    with edited_json(fp8_folder / "config.json") as config:
        del config["quantization_config"]
    assert_refused(fp8_folder, r"model\.safetensors: \S+\.weight holds F8_E4M3 codes")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"quantization_config": {"quant_method": "bitsandbytes"}}, "quant_method is 'bitsandbytes'.*gptq"),
        ({"quantization_config": {"bits": 4}}, "quant_method is missing"),
        ({"quantization_config": {"quant_algo": "NVFP4_SVD"}}, "quant_algo is 'NVFP4_SVD'"),
        ({"quantization_config": "fp8"}, "quantization_config must be an object"),
        ({"model_type": "homemade"}, "model_type is 'homemade'"),
        ({"architectures": ["pipeline"]}, "architectures names 'pipeline'"),
        ({"hidden_size": "wide"}, "transformers can't build LlamaForCausalLM"),
    ],
)
def test_a_config_that_cant_be_followed(fp8_folder, change, message):
    (fp8_folder / "hf_quant_config.json").unlink()
    with edited_json(fp8_folder / "config.json") as config:
        config.update(change)
    assert_refused(fp8_folder, f"config.json: .*{message}")


@pytest.mark.parametrize("name", ["config.json", "hf_quant_config.json", "generation_config.json"])
@pytest.mark.parametrize(
    ("text", "message"),
    [("{", "invalid JSON"), ("[]", "expected a JSON object"), ('{"a": 1, "a": 2}', "a appears twice")],
)
def test_invalid_json(fp8_folder, name, text, message):
    (fp8_folder / name).write_text(text)
    assert_refused(fp8_folder, f"{name}: {message}")


def test_a_config_over_the_limit(fp8_folder):
    with (fp8_folder / "config.json").open("r+b") as file:
        file.truncate(MAX_JSON_BYTES + 1)
    assert_refused(fp8_folder, "config.json: this file is over the limit of 64 MiB")


def test_an_index_that_doesnt_match_the_shards(fp8_folder):
    with edited_json(sharded(fp8_folder) / INDEX) as index:
        index["weight_map"]["lm_head.bias"] = "scales.safetensors"
    assert_refused(fp8_folder, "scales.safetensors: lm_head.bias is missing")
    (fp8_folder / "scales.safetensors").unlink()
    assert_refused(fp8_folder, "scales.safetensors: this file is missing")


@pytest.mark.parametrize("name", ["../scales.safetensors", "{outside}", "..\\scales.safetensors", "link"])
def test_no_shard_leaves_the_folder(fp8_folder, name):
    outside = (sharded(fp8_folder) / "scales.safetensors").rename(fp8_folder.parent / "scales.safetensors")
    (fp8_folder / "link").symlink_to(outside)
    with edited_json(fp8_folder / INDEX) as index:
        index["weight_map"].update(
            {key: name.format(outside=outside) for key in index["weight_map"] if "scale" in key}
        )
    assert_refused(fp8_folder, "leaves the checkpoint's folder")


def test_a_pickle_is_not_loaded(fp8_folder):
    (fp8_folder / "model.safetensors").unlink()
    torch.save({}, fp8_folder / "pytorch_model.bin")
    assert_refused(fp8_folder, "pytorch_model.bin: this is a pickle")


def test_a_checkpoints_own_code_is_not_run(fp8_folder):
    (fp8_folder / "custom.py").write_text("raise SystemExit('ran')")
    with edited_json(fp8_folder / "config.json") as config:
        config["auto_map"] = {"AutoConfig": "custom.Config", "AutoModelForCausalLM": "custom.Model"}
        config["attn_implementation"] = "flash_attention_2"
    model = from_pretrained(fp8_folder)
    assert (type(model).__name__, model.config._attn_implementation) == ("LlamaForCausalLM", "sdpa")


def test_what_is_no_checkpoint_folder(fp8_folder):
    assert resolve_folder(str(fp8_folder)) == fp8_folder
    assert_refused(str(fp8_folder / "absent"), "absent: no such folder")
    assert_refused(fp8_folder / "config.json", "this is a file")
    assert_refused(fp8_folder.parent, f"there is no config.json. Pass {fp8_folder}")
    with pytest.raises(TrtQuantError, match="a local folder has no revisions"):
        from_pretrained(fp8_folder, revision="main")
    with pytest.raises(TrtQuantError, match="expected a folder"):
        from_pretrained(None)
