"""The quantization state that a compiled model keeps, with which `verify` takes the float model."""

import copy
import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import trt_quant
from tests.helpers.support import assert_verified, build, decibels, mlp
from trt_quant import CompiledModule, TrtQuantError
from trt_quant.api.compiled import artifact_of
from trt_quant.formats.smoothing import smoothing_scales_of

FIXTURES = Path(__file__).parent / "fixtures" / "state-3"


def with_attachments(compiled, attachments):
    return CompiledModule(artifact_of(compiled).attach(attachments))


def test_calibrated_codes_verify_against_their_own_source_only(tmp_path):
    shared, x = nn.Linear(128, 128), torch.randn(256, 8) @ torch.randn(8, 128)
    model = nn.Sequential(nn.LayerNorm(128), shared, nn.Tanh(), shared, nn.Linear(128, 32))
    build(trt_quant.quantize(model, "int4", [x]), x[:4]).save(tmp_path / "m.trtq", simulator=True)
    compiled, tuned = trt_quant.load(tmp_path / "m.trtq"), copy.deepcopy(model)
    assert_verified(model, compiled, x[:4])
    tuned[4].weight.data[0] += 0.05
    assert [
        check.name for check in trt_quant.verify(tuned, compiled, [x[:4]]).layers if not check.passed
    ] == ["4"]
    with pytest.raises(TrtQuantError, match=r"m\.trtq: the model has no weight '1\.weight'"):
        trt_quant.verify(mlp(128, 32), compiled, [x[:4]])
    for attachments in (
        {"simulator/quantization.safetensors": b"cut"},
        {"quantization.json": b'{"version": 4}'},
    ):
        with pytest.raises(TrtQuantError, match=r"quantization\.json can't be read"):
            trt_quant.verify(model, with_attachments(compiled, attachments), [x[:4]])


def test_a_record_of_auto_without_codes_stands_for_plain_rounding(tmp_path):
    model, x = mlp(64, 32), torch.randn(4, 64)
    choice = {"trt_quant_choice": 1, "formats": {"0.weight": "int4/32"}}
    (tmp_path / "choice.json").write_text(json.dumps(choice))
    compiled = build(trt_quant.autoquant(model, choice=tmp_path / "choice.json"), x)
    record = json.dumps({"format": "auto", "choice": choice}).encode()
    assert_verified(model, with_attachments(compiled, {"quantization.json": record}), x)


def test_codes_are_copied_only_when_saving_and_a_later_change_is_noticed(tmp_path):
    model, x = mlp(128, 128), torch.randn(4, 128)
    quantized = trt_quant.quantize(model, "int8")
    compiled = build(quantized, x)
    assert sum(map(len, artifact_of(compiled).attachments.values())) < 128 * 128
    # Replacing the model's tensors or modules does not reach what was compiled.
    payload = quantized[0].weight_packed.payload
    quantized.half()[0].weight_packed.payload = torch.zeros_like(payload)
    compiled.save(tmp_path / "m.trtq", simulator=True)
    assert_verified(model, trt_quant.load(tmp_path / "m.trtq"), x)
    payload.data[0] ^= 1
    with pytest.warns(trt_quant.TrtQuantWarning, match="overwritten after it was compiled"):
        compiled.save(tmp_path / "other.trtq", simulator=True)
    assert torch.equal(*(trt_quant.load(tmp_path / name).simulate(x) for name in ("m.trtq", "other.trtq")))
    for engine in (compiled, trt_quant.load(tmp_path / "other.trtq")):
        with pytest.raises(TrtQuantError, match="overwritten after it was compiled"):
            trt_quant.verify(model, engine, [x])
    compiled.save(tmp_path / "other.trtq")
    with pytest.raises(TrtQuantError, match="saved without its network"):
        trt_quant.verify(model, trt_quant.load(tmp_path / "other.trtq"), [x])


def test_files_of_version_3_still_open():
    """If this fails, mend the reader and leave the files alone."""
    expected = load_file(FIXTURES / "expected.safetensors")
    model, loaded = (trt_quant.from_pretrained(FIXTURES / name) for name in ("float", "quantized"))
    assert loaded.dtype == torch.float16
    assert decibels(expected["logits"], loaded.float()(expected["ids"]).logits) > 50
    assert loaded.lm_head.weight_packed is loaded.model.embed_tokens.weight_packed
    norms = [one.model.layers[0].post_attention_layernorm.weight.float() for one in (model, loaded)]
    scales, _ = smoothing_scales_of(loaded.model.layers[0].mlp.up_proj)
    torch.testing.assert_close(scales, norms[1] / norms[0], rtol=1e-3, atol=0)
    assert_verified(model, trt_quant.load(FIXTURES / "model.trtq"), expected["ids"])
