"""Conversations with images, as prompts and as calibration data."""

import base64
import io

import pytest
import torch

import trt_quant
from tests.helpers.vision_language import conversation, inputs_for, picture, vision_language
from trt_quant import TrtQuantError, TrtQuantWarning
from trt_quant.data.calibration import batches_for, with_text_field
from trt_quant.data.conversations import images_of, with_images_opened
from trt_quant.data.image_prompts import process
from trt_quant.data.text import BatchLimits
from trt_quant.generation.prompting import encode_chat

IMAGE = picture(20, 12)


def opened(*parts, spare=()):
    return with_images_opened([{"role": "user", "content": list(parts)}], iter(spare))


def test_each_way_to_name_an_image(tmp_path):
    IMAGE.save(file := tmp_path / "a.png")
    IMAGE.save(content := io.BytesIO(), "png")
    encoded = base64.b64encode(content.getvalue()).decode()
    sources = [{"image": IMAGE}, {"path": file}, {"url": str(file)}, {"base64": encoded}, {}]
    parts = [{"type": "image", **one} for one in sources]
    parts += [{"type": "image_url", "image_url": {"url": f"data:image/png;base64,{encoded}"}}]
    assert [one.tobytes() for one in images_of(opened(*parts, spare=[file]))] == [IMAGE.tobytes()] * 6


@pytest.mark.parametrize(
    ("part", "message"),
    [
        ({"type": "image", "url": "https://example.invalid/a.png"}, "not downloaded"),
        ({"type": "image", "image": ["https://example.invalid/a.png"]}, "is no image"),
        ({"type": "video", "url": "a.mp4"}, "type 'video' can't be read"),
        ({"type": "image"}, "names no image"),
        ({"type": "image", "base64": "AAAA"}, "can't be read as an image"),
        ("words", "no content that can be read"),
    ],
)
def test_what_it_refuses(part, message):
    with pytest.raises(TrtQuantError, match=message):
        opened(part)


@pytest.mark.parametrize("text", ["Bees", "e"])
def test_a_template_that_reads_only_parts_still_gets_the_text(text):
    processor, asked = vision_language("llava")[1], [{"role": "user", "content": text}]
    processor.chat_template = "user: {% for part in messages[0].content %}{{ part.text }}{% endfor %}"
    processor.tokenizer.chat_template = processor.chat_template
    expected = inputs_for(processor, [conversation(text)])["input_ids"]
    assert torch.equal(process(processor, asked)["input_ids"], expected)
    assert encode_chat(processor.tokenizer, asked) == expected[0].tolist()


def test_a_template_that_cuts_reasoning_out_still_gets_texts():
    processor, asked = vision_language("llava")[1], [{"role": "user", "content": "Hm.</think>Bees"}]
    processor.chat_template = "{{ (messages[0].content | string).split('</think>')[-1] }}"
    assert torch.equal(process(processor, asked)["input_ids"], inputs_for(processor, [asked])["input_ids"])


def test_images_and_conversations_become_batches(tmp_path):
    model, processor = vision_language("idefics3")
    for part in (model, processor):
        part.save_pretrained(tmp_path / "model")
    IMAGE.save(tmp_path / "a.png")
    model, asked = trt_quant.from_pretrained(tmp_path / "model"), conversation(IMAGE, "Hi")
    expected = inputs_for(processor, [asked])
    for data in (tmp_path / "a.png", [IMAGE], [{"image": IMAGE, "label": 1}], [{"messages": asked}], [asked]):
        (batch,) = batches_for(model, data, None, BatchLimits())
        assert torch.equal(batch["pixel_values"], expected["pixel_values"])
    assert torch.equal(batch["input_ids"], expected["input_ids"])
    _, batch = batches_for(model, [conversation("Words first"), asked], None, BatchLimits())
    assert torch.equal(batch["pixel_values"], expected["pixel_values"])


def test_a_folder_of_texts_and_images(tmp_path):
    model, processor = vision_language("llava")
    IMAGE.save(tmp_path / "logo.png")
    (tmp_path / "a.jsonl").write_text('{"body": "Bees"}')
    with pytest.warns(TrtQuantWarning, match="its text files are left out"):
        (batch,) = batches_for(model, tmp_path, processor, BatchLimits())
    assert "pixel_values" in batch
    (batch,) = batches_for(model, with_text_field(tmp_path, "body"), processor, BatchLimits())
    assert batch["input_ids"].tolist() == processor.tokenizer(["Bees"]).input_ids


def test_perplexity_leaves_out_the_tokens_of_images():
    model, processor = vision_language("llava")
    inputs = inputs_for(processor, [conversation(IMAGE, "Hi")])
    labels = inputs["input_ids"].masked_fill(inputs["input_ids"] == model.config.image_token_id, -100)
    quality = trt_quant.evaluate(model, model, [dict(inputs)])
    assert quality.perplexity == pytest.approx(float(model(**inputs, labels=labels).loss.exp()), rel=1e-4)
    assert quality.predictions == int((labels != -100).sum())


def test_an_image_with_no_place_in_a_text():
    with pytest.raises(TrtQuantError, match="chat=True"):
        process(vision_language("llava")[1], "Bees", [IMAGE])
