"""Default inputs and PIL images, against what the checkpoint's processor makes."""

import numpy as np
import pytest
import timm
import torch
import transformers
from PIL import Image

from tests.helpers.checkpoints import tiny
from tests.helpers.cli import run
from tests.helpers.support import decibels, mlp
from trt_quant import TrtQuantError, TrtQuantWarning, evaluate, from_pretrained, load, quantize
from trt_quant.data.example_inputs import inputs_for
from trt_quant.signature.shapes import Shapes

SMALL = {"hidden_size": 16, "num_attention_heads": 2, "num_hidden_layers": 1}


def loaded(folder, model, processor=None):
    model.save_pretrained(folder)
    if processor is not None:
        processor.save_pretrained(folder)
    return from_pretrained(folder)


def ranges(model, **flags):
    specs = inputs_for(model, Shapes.parse(batch=1, **flags)).kwargs
    return {name: (spec.min_shape[1:], spec.max_shape[1:]) for name, spec in specs.items()}


def dino(folder, **settings):
    model = transformers.Dinov2Model(transformers.Dinov2Config(**SMALL, image_size=70))
    return loaded(folder, model, transformers.BitImageProcessor(**settings))


def wav2vec2(folder, processor):
    convolutions = {"conv_dim": [8], "conv_stride": [5], "conv_kernel": [10]}
    return loaded(
        folder, transformers.Wav2Vec2Model(transformers.Wav2Vec2Config(**SMALL, **convolutions)), processor
    )


def test_the_processors_size_wins_over_the_configs(tmp_path):
    model = dino(tmp_path, crop_size={"height": 28, "width": 42})
    assert ranges(model) == {"pixel_values": ((3, 28, 42),) * 2}
    assert ranges(model, image_size="14..56") == {"pixel_values": ((3, 14, 14), (3, 56, 56))}
    with pytest.raises(TrtQuantError, match="--length does not apply"):
        ranges(model, length=5)


def test_the_config_decides_if_the_processor_does_not(tmp_path):
    model = dino(tmp_path, do_resize=False, do_center_crop=False)
    assert ranges(model) == {"pixel_values": ((3, 70, 70),) * 2}
    (tmp_path / "preprocessor_config.json").write_text("{")
    with pytest.warns(TrtQuantWarning, match="processor can't tell"):
        assert ranges(model) == {"pixel_values": ((3, 70, 70),) * 2}


def test_timms_preprocessing_is_in_its_config(tmp_path):
    timm.models.save_for_hf(timm.create_model("test_resnet", in_chans=1), tmp_path, safe_serialization=True)
    assert ranges(from_pretrained(tmp_path)) == {"pixel_values": ((1, 160, 160),) * 2}


def test_a_processor_that_keeps_proportions_gets_ranges_and_its_mask(tmp_path):
    stem = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8], depths=[1], out_features=["stage1"])
    config = transformers.DetrConfig(backbone_config=stem, d_model=8, encoder_layers=1, decoder_layers=1)
    processor = transformers.DetrImageProcessor(size={"shortest_edge": 60, "longest_edge": 90})
    model = loaded(tmp_path, transformers.DetrModel(config), processor)
    assert ranges(model) == {"pixel_values": ((3, 30, 30), (3, 90, 90)), "pixel_mask": ((30, 30), (90, 90))}
    assert ranges(model, image_size=64) == {"pixel_values": ((3, 64, 64),) * 2, "pixel_mask": ((64, 64),) * 2}


@pytest.mark.parametrize("has_mask", [False, True])
def test_audio_runs_to_half_a_minute(tmp_path, has_mask):
    processor = transformers.Wav2Vec2FeatureExtractor(sampling_rate=8000, return_attention_mask=has_mask)
    model, made = (
        wav2vec2(tmp_path, processor),
        processor(np.ones(900), sampling_rate=8000, return_tensors="pt"),
    )
    assert ranges(model) == dict.fromkeys(made, ((800,), (240_000,)))
    assert ranges(model, length="1000..2000") == dict.fromkeys(made, ((1000,), (2000,)))
    types = {name: spec.dtype for name, spec in inputs_for(model, Shapes()).kwargs.items()}
    assert types == {name: one.dtype for name, one in made.items()}


def test_audio_without_a_feature_extractor_must_be_described(tmp_path):
    with pytest.raises(TrtQuantError, match=r"no feature extractor.*--input"):
        ranges(wav2vec2(tmp_path, None))


def test_pil_images_give_what_their_tensors_give(tmp_path):
    model = dino(tmp_path, crop_size={"height": 28, "width": 28}, size={"shortest_edge": 32})
    noise = np.random.default_rng(0).integers(256, size=(3, 40, 50, 3), dtype=np.uint8)
    images = [
        Image.fromarray(one).convert(mode) for one, mode in zip(noise, ("RGB", "L", "RGBA"), strict=True)
    ]
    batch = dict(transformers.AutoImageProcessor.from_pretrained(tmp_path)(images, return_tensors="pt"))
    quantized = quantize(model, "int8", images)
    assert torch.equal(quantized(**batch)[0], quantize(model, "int8", [batch])(**batch)[0])
    worst = min(map(decibels, model(**batch).values(), quantized(**batch).values()))
    # As they are, as torchvision's datasets give them, and as Hugging Face's do.
    for data in (iter(images), [(one, 1) for one in images], [{"image": one, "label": 1} for one in images]):
        assert evaluate(quantized, model, data).sqnr_db == pytest.approx(worst, abs=0.01)
    for data, message in (([images[0], "a cat"], "image 1: it is a str"), ([images], "holds 3 images")):
        with pytest.raises(TrtQuantError, match=message):
            evaluate(quantized, model, data)
    for other, message in ((tiny("bert"), "takes text, not images"), (mlp(8, 8), "no processor")):
        with pytest.raises(TrtQuantError, match=message):
            evaluate(other, other, images)


@pytest.mark.slow
def test_a_model_that_exports_for_one_size_only_gets_that_size(tmp_path):
    backbone = transformers.Dinov2Config(**SMALL, image_size=70, out_indices=[1], reshape_hidden_states=False)
    neck = {
        "reassemble_hidden_size": 16,
        "reassemble_factors": [1],
        "neck_hidden_sizes": [8],
        "fusion_hidden_size": 8,
    }
    model = transformers.DepthAnythingForDepthEstimation(
        transformers.DepthAnythingConfig(backbone_config=backbone, **neck)
    )
    size = {"height": 70, "width": 70}
    processor = transformers.DPTImageProcessor(size=size, keep_aspect_ratio=True, ensure_multiple_of=14)
    model, file = loaded(tmp_path, model, processor), tmp_path / "m.trtq"
    result = run("compile", tmp_path, "-o", file, "--target", "sm89", "--simulator")
    assert "takes 70 x 98 pixels only" in result.err
    batch = processor(Image.effect_noise((640, 480), 40).convert("RGB"), return_tensors="pt")
    assert decibels(model(**batch)[0], load(file).simulate(**batch)[0]) > 80


def test_images_of_a_generator_that_closes_them_and_of_mixed_proportions(tmp_path):
    model = dino(tmp_path, size={"shortest_edge": 28}, do_center_crop=False)
    for name, size in (("wide", (80, 40)), ("tall", (40, 80))):
        Image.effect_noise(size, 40).save(tmp_path / f"{name}.png")

    def images():
        for file in tmp_path.glob("*.png"):
            with Image.open(file) as image:
                yield image

    assert len(evaluate(model, model, images()).samples) == 2
    with pytest.raises(TrtQuantError, match="can't be read as an image"):
        evaluate(model, model, list(images()))


@pytest.mark.slow_except("3")
@pytest.mark.parametrize("channels", [3, 4])
def test_the_config_decides_if_the_model_cannot_take_its_processors_images(tmp_path, channels):
    model = transformers.ViTModel(transformers.ViTConfig(**SMALL, image_size=32, num_channels=channels))
    loaded(tmp_path, model, transformers.ViTImageProcessor())
    run("compile", tmp_path, "-o", tmp_path / "m.trtq", "--target", "sm89")
    assert load(tmp_path / "m.trtq").engines[0].inputs[0].max_shape == (8, channels, 32, 32)
