"""SmolVLM describes a photograph. Its processor makes one tile here, and 13 by default."""

import pytest
import skimage.data
import torch
import transformers
from PIL import Image

import trt_quant
from tests.helpers.cli import run_json
from tests.helpers.language_models import build
from tests.helpers.vision_language import conversation, inputs_for

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
CAT, QUESTION = Image.fromarray(skimage.data.chelsea()), "What animal is this?"


def load():
    processor = transformers.AutoProcessor.from_pretrained(SMOLVLM, do_image_splitting=False)
    return trt_quant.from_pretrained(SMOLVLM, dtype=torch.float32), processor


@pytest.mark.slow
def test_its_float_tokens_are_transformers_own():
    model, processor = load()
    compiled, asked = (
        build(model, processor=processor, max_batch=1, max_length=128),
        conversation(CAT, QUESTION),
    )
    inputs = inputs_for(processor, [asked])
    tokens = model.generate(**inputs, max_new_tokens=6)[0, inputs["input_ids"].shape[1] :]
    answer = compiled.generate(asked, 6, chat=True, simulate=True)
    assert answer == processor.decode(tokens, skip_special_tokens=True)
    assert "cat" in answer.lower()
    assert (compiled.report.engine_count, compiled.report.fallbacks, compiled.report.left_out) == (3, [], [])


@pytest.mark.exhaustive
def test_int4_with_a_calibrated_tower_from_the_command_line(tmp_path):
    source, photos, quantized, file = (tmp_path / name for name in ("float", "photos", "int4", "m.trtq"))
    for part in load():
        part.save_pretrained(source)
    photos.mkdir()
    for name in ("astronaut", "coffee", "rocket"):
        Image.fromarray(getattr(skimage.data, name)()).save(photos / f"{name}.png")
    CAT.save(cat := tmp_path / "cat.png")
    run_json("quantize", source, "--recipe", "int4", "--calibration", photos, "-o", quantized)
    run_json("compile", quantized, "--length", "128", "--target", "sm120", "--simulator", "-o", file)
    flags = ["--prompt", QUESTION, "--image", cat, "--chat", "--max-new-tokens", "12", "--simulate"]
    assert "cat" in run_json("generate", file, *flags)["completions"][0]["text"].lower()
    layers = trt_quant.load(file).report.layers
    assert {
        one.weight_format.split()[0] for one in layers if ".vision_model." in one.name and ".mlp." in one.name
    } == {"int4"}
    run_json("verify", file, quantized)
