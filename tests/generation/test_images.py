"""Models that take images, each compared with transformers' own generation."""

import base64
import functools
import io
import json
import lzma
import pickle
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import openai
import PIL.Image
import pytest
import safetensors.torch
import torch

import trt_quant
from tests.cli.test_compile import HERE
from tests.helpers.cli import run
from tests.helpers.language_models import IDS, build, with_int8_weights
from tests.helpers.serving import client_for, serving
from tests.helpers.support import assert_verified, decibels
from tests.helpers.vision_language import (
    ARCHITECTURES,
    MAX_LENGTH,
    conversation,
    inputs_for,
    picture,
    vision_language,
)
from trt_quant import CompiledModule, TrtQuantError, TrtQuantWarning
from trt_quant.api.compiled import artifact_of
from trt_quant.generation.images.chunks import chunk_edges
from trt_quant.runtime.engine import Engine
from trt_quant.serving.warmup import warm_up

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
    assert [name for name in verification.indirect if ".language_model." not in name] == []
    assert "image_embeddings" in [check.name for check in verification.others if check.kind == "images"]


@pytest.mark.slow
def test_texts_take_their_images_in_order():
    model, processor, compiled = trio("qwen3_vl")
    asked = [conversation(WIDE, "Hi"), conversation(TALL, "Ho"), conversation("Only words")]
    expected = answers(model, processor, asked, 4)
    assert expected[0] != answers(model, processor, [conversation(TALL, "Hi")], 4)[0]
    assert compiled.generate(["Hi", "Ho"], 4, chat=True, images=[WIDE, TALL], simulate=True) == expected[:2]
    texts = processor.apply_chat_template(asked, add_generation_prompt=True)
    assert compiled.generate(texts, 4, images=[WIDE, TALL], simulate=True) == expected


def as_sent(asked):
    """Return the conversation in OpenAI's form."""

    def part(one):
        if one["type"] == "text":
            return one
        one["image"].save(file := io.BytesIO(), "PNG")
        url = f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
        return {"type": "image_url", "image_url": {"url": url}}

    return [{**message, "content": [*map(part, message["content"])]} for message in asked]


@EVERY
def test_the_server_takes_data_urls_and_the_processors_template(architecture):
    model, processor, compiled = trio(architecture)
    # The second has the tokens of the first, which the cache must not take for the same image.
    asked = [conversation(SMALL, "Hi"), conversation(picture(30, 30, 3), "Hi"), across_chunks(processor)]
    asked += [conversation("Bees")] * (not artifact_of(compiled).language_model.needs_images)
    with serving(compiled) as address, ThreadPoolExecutor(2) as clients:
        ask = functools.partial(
            client_for(address).chat.completions.create, model="", max_tokens=4, logprobs=True
        )
        found = list(clients.map(lambda one: ask(messages=as_sent(one)).choices[0], asked))
        for many in ([SMALL] * 17, [PIL.Image.new("1", (9000, 9000))]):
            with pytest.raises(openai.BadRequestError, match="16 images, with 67108864 pixels"):
                ask(messages=as_sent(conversation(*many)))
        if architecture == "gemma3":
            with pytest.raises(openai.BadRequestError, match="image token out of the texts"):
                ask(messages=as_sent(conversation(SMALL, "<soft>")))
    assert [one.message.content for one in found] == answers(model, processor, asked, 4)
    assert found[0].logprobs != found[1].logprobs


@pytest.mark.slow
def test_a_plain_text_needs_no_processor():
    model, processor, compiled = trio("gemma3")
    without = CompiledModule(artifact_of(compiled).attach({"processor/processor_config.json": b""}))
    expected = model.generate(**processor.tokenizer("Bees", return_tensors="pt"), max_new_tokens=3)[0, -3:]
    assert without.generate("Bees", 3, simulate=True) == processor.decode(expected, skip_special_tokens=True)


@pytest.mark.slow
def test_inputs_may_be_lists_and_arrays():
    model, processor, compiled = trio("gemma3")
    extras = {"return_token_type_ids": True, "return_length": True}
    found = compiled.generate(processor.tokenizer(["Bees"], **extras), 3, simulate=True)
    assert found.equal(model.generate(**processor.tokenizer(["Bees"], return_tensors="pt"), max_new_tokens=3))
    arrays, tensors = (processor([WIDE], ["<boi>Bees"], return_tensors=kind) for kind in ("np", "pt"))
    assert compiled.generate(arrays, 3, simulate=True).equal(model.generate(**tensors, max_new_tokens=3))


@pytest.mark.exhaustive
def test_the_users_tokenizer_keeps_its_template(tmp_path):
    model, processor = vision_language("llava")
    for part in (model, processor):
        part.save_pretrained(tmp_path)
    words, asked = processor.tokenizer, [{"role": "user", "content": "Bees"}]
    words.chat_template = "Q:{{ messages[0].content }} A:"
    with pytest.warns(TrtQuantWarning, match="never reach"):
        build(tmp_path, tokenizer=words, max_length=32).save(tmp_path / "m.trtq", simulator=True)
    expected = model.generate(**words.apply_chat_template(asked, return_tensors="pt"), max_new_tokens=4)
    found = trt_quant.load(tmp_path / "m.trtq").generate(asked, 4, simulate=True)
    assert found == words.decode(expected[0, -4:], skip_special_tokens=True)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("prompts", "options", "message"),
    [
        (["a", "b", "c"], {"images": [WIDE, TALL]}, "0 placeholders for 2 images"),
        (conversation(WIDE), {"images": [TALL]}, "0 placeholders for 1 images"),
        (conversation(*[WIDE] * 20), {}, "the compiled length is 512"),
        ({"input_ids": [[1]], "pixel_values_videos": torch.ones(1)}, {}, "not take `pixel_values_videos`"),
        ([[1, 2]], {"pixel_values": torch.ones(4, 96)}, "fails on the prompt's images"),
    ],
)
def test_what_it_refuses(prompts, options, message):
    with pytest.raises(TrtQuantError, match=message):
        trio("qwen3_vl")[2].generate(prompts, simulate=True, **options)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("images.json", "class", "pipeline"),
        ("processor/processor_config.json", "processor_class", "AutoModel"),
    ],
)
def test_a_file_names_only_models_and_processors(name, key, value):
    artifact = artifact_of(trio("gemma3")[2])
    changed = json.dumps(json.loads(artifact.attachments[name]) | {key: value}).encode()
    with pytest.raises(TrtQuantError, match=f"attachment {name} can't be read"):
        CompiledModule(artifact.attach({name: changed})).generate(conversation(WIDE), simulate=True)


@pytest.mark.slow
def test_verify_finds_a_wrong_weight_on_the_host():
    model, _, compiled = trio("qwen3_vl")
    artifact = artifact_of(compiled)
    weights = safetensors.torch.load(artifact.attachments["images.safetensors"])
    weights["model.visual.pos_embed.weight"] *= -20
    broken = CompiledModule(artifact.attach({"images.safetensors": safetensors.torch.save(weights)}))
    verification = trt_quant.verify(model, broken, kwarg_inputs={"input_ids": IDS})
    assert {check.kind for check in verification.others if not check.passed} == {"images"}


@pytest.mark.slow
def test_without_its_processor_it_is_compiled_for_text():
    model, processor = vision_language("qwen2_vl")
    with pytest.warns(TrtQuantWarning, match="takes no images: it has no processor"):
        compiled = build(model, max_length=16)
    assert torch.equal(compiled.generate(IDS, 4, simulate=True), model.generate(IDS, max_new_tokens=4))
    with pytest.raises(TrtQuantError, match="takes no images: it has no processor"):
        compiled.generate(**inputs_for(processor, [conversation(SMALL)]), simulate=True)


@pytest.mark.parametrize(
    ("ahead", "edges"),
    [
        ([[0, 0, 0, 0, 0, 0]], [0, 4, 6]),
        ([[0, 0, 0, 2, 1, 0]], [0, 3, 6]),
        ([[0, 2, 1, 0, 0, 0], [0, 0, 0, 2, 1, 0]], None),
    ],
)
def test_a_chunk_ends_between_the_tokens_that_see_each_other(ahead, edges):
    assert chunk_edges(6, 4, torch.tensor(ahead)[..., None]) == edges


@pytest.mark.exhaustive
def test_rows_whose_images_overlap_for_longer_than_a_chunk():
    model, processor, compiled = trio("gemma3")
    inputs = inputs_for(processor, [conversation("#" * count, *[SMALL] * 15, "?") for count in (1, 12)])
    expected = model.generate(**inputs, max_new_tokens=3)
    assert torch.equal(compiled.generate(**inputs, max_new_tokens=3, simulate=True), expected)


def test_a_llava_of_format_2_still_generates_and_is_verified(tmp_path):
    folder = Path(__file__).parent / "fixtures/llava-format-2"
    (file := tmp_path / "m.trtq").write_bytes(lzma.decompress((folder / "model.trtq.xz").read_bytes()))
    model, compiled = trt_quant.from_pretrained(folder), trt_quant.load(file)
    processor = vision_language("llava")[1]
    inputs = processor([WIDE], "<image>Bees", return_tensors="pt")
    expected = model.generate(**inputs, max_new_tokens=4)
    assert torch.equal(compiled.generate(**inputs, max_new_tokens=4, simulate=True), expected)
    text = processor.decode(expected[0, -4:], skip_special_tokens=True)
    assert compiled.generate("<image>Bees", 4, images=WIDE, simulate=True) == text
    assert_verified(model, compiled, **inputs)


@pytest.mark.parametrize(
    ("architecture", "recipe"),
    [
        pytest.param("idefics3", "int4", marks=pytest.mark.slow),
        *(
            pytest.param(*case, marks=pytest.mark.exhaustive)
            for case in [
                ("qwen3_vl", "w8a8"),
                ("mistral3", "w8a8"),
                ("qwen2_5_vl", "int4"),
                ("gemma3", "fp8"),
                ("llava_next", "torchao"),
            ]
        ),
    ],
)
def test_a_quantized_tower_is_in_the_engines(architecture, recipe):
    model, processor = vision_language(architecture)
    options = {"processor": processor, "max_length": 160}
    if recipe == "torchao":
        compiled = build(with_int8_weights(model), **options)
    else:
        compiled = build(model, recipe, calibration=[WIDE, TALL, SMALL], **options)
    of_tower = [one for one in compiled.report.layers if one.kind == "linear" and ".vis" in one.name]
    assert len(of_tower) >= 6
    on_host = safetensors.torch.load(artifact_of(compiled).attachments["images.safetensors"])
    assert not on_host.keys() & {f"{one.name}.weight" for one in compiled.report.layers}
    assert {one.mode for one in of_tower}.isdisjoint({"float", "torch"})
    inputs = inputs_for(processor, [conversation(WIDE, "Hi")])
    assert_verified(model, compiled, **inputs)
    assert isinstance(compiled.generate(conversation(TALL, "Hi"), 2, simulate=True), str)


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("architecture", "dtype"), [("idefics3", torch.bfloat16), ("qwen2_5_vl", torch.half)]
)
def test_in_16_bits(architecture, dtype):
    model, processor = vision_language(architecture)
    compiled = build(model.to(dtype), processor=processor)
    inputs = inputs_for(processor, [conversation(WIDE, "Hi")])
    assert decibels(model(**inputs.to(dtype)).logits.float(), compiled.simulate(**inputs).logits.float()) > 20
    assert_verified(model, compiled, **inputs)
    warm_up(compiled, torch.device("cpu"), run_plan=Engine.simulate)


@pytest.mark.slow
def test_no_images_leaves_the_tower_out(tmp_path):
    model, processor = vision_language("llava")
    for part in (model, processor):
        part.save_pretrained(tmp_path / "source")
    file = tmp_path / "m.trtq"
    assert run("compile", tmp_path / "source", "--no-images", "--simulator", "-o", file, *HERE).code == 0
    compiled, ids = trt_quant.load(file), inputs_for(processor, [conversation("Hi")])["input_ids"]
    assert len(compiled.engines) == 1
    assert torch.equal(compiled.generate(ids, 3, simulate=True), model.generate(ids, max_new_tokens=3))
    with pytest.raises(TrtQuantError, match="takes no images"):
        compiled.generate("Hi", images=[WIDE], simulate=True)
