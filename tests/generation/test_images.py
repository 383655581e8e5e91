"""Models that take images, each compared with transformers' own generation."""

import functools
import pickle

import pytest
import torch

import trt_quant
from tests.helpers.language_models import build
from tests.helpers.support import assert_verified, decibels
from tests.helpers.vision_language import (
    ARCHITECTURES,
    MAX_LENGTH,
    conversation,
    inputs_for,
    picture,
    vision_language,
)

# Between them they have several axes of positions, features for later layers, and attention within an image.
_OFTEN = ("qwen3_vl", "gemma3")
EVERY = pytest.mark.parametrize(
    "architecture",
    [
        pytest.param(one, marks=pytest.mark.slow if one in _OFTEN else pytest.mark.exhaustive)
        for one in ARCHITECTURES
    ],
)
WIDE, TALL, SMALL = picture(90, 40), picture(35, 100, 1), picture(30, 30, 2)


@functools.cache
def trio(architecture):
    model, processor = vision_language(architecture)
    return model, processor, build(model, processor=processor, max_length=MAX_LENGTH)


def across_chunks(processor):
    """A conversation whose image has tokens on both sides of the 256th."""
    token = processor.tokenizer.convert_tokens_to_ids
    for count in range(200, 256):
        asked = conversation("#" * count, TALL, "And this?")
        ids = inputs_for(processor, [asked])["input_ids"][0]
        rest = ids[ids != token("#")]
        if len(ids) > 257 and ids[255] == ids[256] == rest.mode().values:
            return asked
    return asked  # PaliGemma's images always come first.


def answers(model, processor, conversations, count, **options):
    found = []
    for one in conversations:
        inputs = inputs_for(processor, [one])
        tokens = model.generate(**inputs, max_new_tokens=count, **options)[0, inputs["input_ids"].shape[1] :]
        found.append(processor.decode(tokens, skip_special_tokens=True))
    return found


@EVERY
def test_a_batch_gives_transformers_tokens(architecture):
    model, processor, compiled = trio(architecture)
    asked = [
        conversation(WIDE, "Which of", SMALL, "is larger?"),
        across_chunks(processor),
        conversation(SMALL, "Hi"),
    ]
    inputs = inputs_for(processor, asked)
    inputs.pop("labels", None)
    expected = model.generate(**inputs, max_new_tokens=6)
    assert torch.equal(compiled.generate(**inputs, max_new_tokens=6, simulate=True), expected)
    alone = inputs_for(processor, asked[1:2])
    alone.pop("labels", None)
    assert decibels(model(**alone).logits, compiled.simulate(**alone).logits) > 70
    assert compiled.report.fallbacks == []


@EVERY
def test_a_saved_file_takes_conversations_with_beams(architecture, tmp_path):
    model, processor, compiled = trio(architecture)
    compiled.save(tmp_path / "m.trtq", simulator=True)
    loaded = trt_quant.load(tmp_path / "m.trtq")
    asked = [conversation(TALL, "What is this?"), conversation("Look:", WIDE)]
    expected = answers(model, processor, asked, 5, num_beams=2)
    assert loaded.generate(asked, 5, chat=True, num_beams=2, simulate=True) == expected
    assert (
        pickle.loads(pickle.dumps(loaded)).generate(asked[0], 5, chat=True, num_beams=2, simulate=True)
        == expected[0]
    )


@EVERY
def test_verify_covers_the_tower(architecture):
    model, processor, compiled = trio(architecture)
    inputs = inputs_for(processor, [conversation(WIDE, "Hi")])
    inputs.pop("labels", None)
    verification = assert_verified(model, compiled, **inputs)
    assert not verification.indirect
    assert "image_embeddings" in [check.name for check in verification.others if check.kind == "images"]
