"""Data files as people save them."""

import copy
import json

import numpy as np
import pytest
import soundfile
import torch
import transformers
from PIL import Image
from safetensors.torch import save_file

from tests.helpers.checkpoints import tiny
from tests.helpers.language_models import causal, tokenizer
from trt_quant import TrtQuantError, TrtQuantWarning, from_pretrained
from trt_quant.data.calibration import batches_for, with_text_field
from trt_quant.data.files import open_data
from trt_quant.data.text import BatchLimits
from trt_quant.signature.shapes import Range

TEXTS = ("Un café, s'il vous plaît.", "Two\u2028parts.")
RECORDS = [{"id": "a", "Text": text, "label": 1} for text in TEXTS]
CHAT = [{"role": "user", "content": "Why?"}, {"role": "assistant", "content": "So."}]


def batches(model, data, limits=BatchLimits()):  # noqa: B008
    return list(batches_for(model, data, tokenizer(), limits))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.txt", "\r\n \r\n".join(TEXTS)),
        ("a.jsonl", "\r\n\r\n".join(json.dumps(record, ensure_ascii=False) for record in RECORDS)),
        ("a.JSONL", "\n".join(json.dumps({"review": text, "stars": 3}, indent=1) for text in TEXTS)),
        ("a.json", json.dumps([*RECORDS, {"text": None}], indent=2)),
        ("a.ndjson", "\n".join(map(json.dumps, TEXTS))),
    ],
)
def test_texts(tmp_path, name, content, encoding):
    (tmp_path / name).write_bytes(content.encode(encoding))
    assert open_data(tmp_path / name) == TEXTS


def test_chats_and_exchanges(tmp_path):
    records = [{"messages": CHAT}, CHAT, {"completion": "So.", "prompt": "Why?"}]
    (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, records)))
    assert open_data(tmp_path / "a.jsonl") == ("Why?\nSo.",) * 3


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", b"one\ncaf\xe9", "line 2 is not UTF-8"),
        ("a.txt", b" \n", "no text"),
        ("a.txt", b"a\0b", "no text"),
        ("a.txt", None, "can't be read"),
        ("a.jsonl", b'{"text": "a"}\n{"text": "b', "line 2 is not JSON"),
        (
            "a.jsonl",
            b'{"text": "a"}\n\n{"en": "a", "de": "b"}',
            "line 3, there is no field 'text', .*--text-field.*: en, de",
        ),
        ("a.jsonl", b'{"id": "a7"}', "no other field holds one"),
        ("a.jsonl", b'{"text": 5}', "5 is no text"),
        ("a.json", b"[]", "no text"),
        ("a.json", b"[" * 5000, "can't be parsed"),
    ],
)
def test_a_bad_text_file(tmp_path, name, content, message):
    if content is not None:
        (tmp_path / name).write_bytes(content)
    with pytest.raises(TrtQuantError, match=f"{name}: .*{message}"):
        open_data(tmp_path / name)


@pytest.mark.parametrize(
    ("record", "field", "texts"),
    [
        (
            {"version": "1.1", "data": [{"parts": [{"context": "A."}, {"context": "B."}]}]},
            "data.parts.context",
            "AB",
        ),
        ({"model": "gpt-4", "conversations": [{"from": "human", "value": "A."}]}, "conversations.value", "A"),
        (
            {"conversation_id": "ab12", "conversation": [{"role": "user", "content": "A."}]},
            "conversation",
            "A",
        ),
        ({"split": "train", "translation": {"en": "A.", "de": "B."}}, "translation.de", "B"),
        ({"source": "Good day.", "target": "B."}, "target", "B"),
        ({"source": "Hello", "target": "B."}, "target", "B"),
        ({"title": "T", "lines": ["A.", None, "B."]}, "lines", "AB"),
        ({"document": {"title": "T", "body": "A."}}, "document.body", "A"),
    ],
)
def test_a_record_with_several_texts_lists_its_fields_and_gives_the_one_named(tmp_path, record, field, texts):
    (file := tmp_path / "a.jsonl").write_text(json.dumps(record))
    texts = [f"{letter}." for letter in texts]
    assert list(open_data(file, field)) == texts
    for data in (file, tmp_path, [record]):
        with pytest.raises(TrtQuantError, match=f"text_field=.* {field}"):
            batches(causal(), data)
        with pytest.raises(TrtQuantError, match=f"no text in a field 'typo'.* {field}"):
            batches(causal(), with_text_field(data, "typo"))
        (batch,) = batches(causal(), with_text_field(data, field))
        assert tokenizer().decode(batch["input_ids"][0]) == "\n".join(texts)


def test_a_chat_may_have_parts_and_a_named_path_may_lead_into_it(tmp_path):
    chat = [
        {"role": "user", "content": [{"type": "image", "url": "a.png"}, {"type": "text", "text": "Why?"}]}
    ]
    (file := tmp_path / "a.json").write_text(json.dumps([{"messages": chat}]))
    assert open_data(file) == ("Why?",)
    file.write_text(json.dumps([{"messages": chat}, {"messages": []}]))
    assert open_data(file, "messages.content.text") == ("Why?",)


def test_a_record_with_one_text_needs_no_name(tmp_path):
    records = [{"id": "7", "source": "wiki", "body": "Why?\nSo.", "scores": {"a": [1]}}, {"dialogue": CHAT}]
    (tmp_path / "a.json").write_text(json.dumps(records))
    assert open_data(tmp_path / "a.json") == ("Why?\nSo.",) * 2
    with pytest.raises(TrtQuantError, match=r"a\.txt: a text field applies to JSON records only"):
        open_data(tmp_path / "a.txt", "body")


@pytest.mark.parametrize(
    "line", ["the night train was late " * 6000, "x" * 150_000], ids=["words", "no space"]
)
def test_a_long_line_is_tokenized_in_pieces(line):
    lengths = []

    class Watched(type(tokenizer())):
        def __call__(self, text, **options):
            lengths.extend(map(len, [text] if isinstance(text, str) else text))
            return super().__call__(text, **options)

    watched = copy.copy(tokenizer())
    watched.__class__, limits = Watched, BatchLimits()
    found = [batch["input_ids"].flatten() for batch in batches_for(causal(), [line], watched, limits)]
    assert torch.cat(found).tolist() == tokenizer()(line).input_ids
    (batch,) = batches_for(tiny("bert", max_position_embeddings=64), [line], watched, limits)
    assert batch["input_ids"][0].tolist() == tokenizer()(line).input_ids[:64]
    assert max(lengths) < len(line) / 2


def test_linked_folders_count_once_and_what_is_left_out_is_named(tmp_path):
    for name in ("data/cat/a.png", "data/cat/b.heic", "elsewhere/c.png", "beside/d.png"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    links = {"data/dog": "elsewhere", "elsewhere/back": "data", "data/up": ".", "data/twin": "elsewhere"}
    for link, target in links.items():
        (tmp_path / link).symlink_to(tmp_path / target)
    with pytest.warns(TrtQuantWarning, match=r"not read: b\.heic"):
        files = open_data(tmp_path / "data").of_kind("images")
    assert files == [tmp_path / "data/cat/a.png", tmp_path / "data/dog/c.png"]
    (tmp_path / "data/bird").symlink_to(tmp_path / "unmounted")
    with pytest.warns(TrtQuantWarning, match="bird can't be opened"):
        open_data(tmp_path / "data")


@pytest.mark.parametrize("dtype", ["float32", "int32"])
def test_an_image_with_no_known_white_is_refused(vit, tmp_path, dtype):
    Image.fromarray(np.ones((16, 16), dtype)).save(tmp_path / "a.tif")
    with pytest.raises(TrtQuantError, match=rf"a\.tif: its pixels are {dtype}"):
        batches(vit, tmp_path)


def test_a_large_file_is_cut_with_a_warning(tmp_path, monkeypatch):
    monkeypatch.setattr("trt_quant.data.files._LARGEST_TEXT", 40)
    (tmp_path / "a.jsonl").write_text('{"text": "seven"}\n' * 5)
    with pytest.warns(TrtQuantWarning, match="only its first"):
        assert open_data(tmp_path / "a.jsonl") == ("seven",) * 2
    (tmp_path / "a.json").write_text(json.dumps(["seven"] * 9))
    with pytest.raises(TrtQuantError, match="one JSON value of more than"):
        open_data(tmp_path / "a.json")


def test_a_causal_models_texts_are_one_stream_however_they_come(tmp_path):
    (tmp_path / "texts.txt").write_text("\n".join(TEXTS * 2))
    records = [{"text": text, "label": 0} for text in TEXTS * 2]
    for data in (TEXTS * 2, records, torch.utils.data.DataLoader(records, 3), tmp_path):
        rows = [row for batch in batches(causal(), data) for row in batch["input_ids"]]
        assert tokenizer().decode(torch.cat(rows)) == "\n".join(TEXTS * 2)
        assert max(map(len, rows)) == 32


def test_batches_fit_an_engine_of_fixed_shape():
    limits = BatchLimits(Range.fixed(2), Range.fixed(8), ("input_ids",))
    with pytest.warns(TrtQuantWarning, match="1 samples are left out"):
        (batch,) = batches(causal(), ["x" * 30], limits)
    assert {name: tensor.shape for name, tensor in batch.items()} == {"input_ids": (2, 8)}
    with pytest.raises(TrtQuantError, match="does not fill one batch of 2 x 8"):
        batches(causal(), ["x"], limits)


@pytest.fixture(scope="module")
def vit(tmp_path_factory):
    folder = tmp_path_factory.mktemp("vit")
    tiny("vit").save_pretrained(folder)
    transformers.ViTImageProcessor(size={"height": 16, "width": 16}).save_pretrained(folder)
    return from_pretrained(folder)


def test_images_as_cameras_and_editors_save_them(vit, tmp_path):
    grey = np.arange(256, dtype=np.uint8).reshape(16, 16)
    (tmp_path / "cats").mkdir()
    Image.fromarray(grey).convert("RGB").save(tmp_path / "a.png")
    Image.fromarray(grey).convert("RGBA").save(tmp_path / "cats" / "b.PNG")
    Image.fromarray(grey).convert("CMYK").save(tmp_path / "c.tif")
    Image.fromarray(grey.astype(np.uint16) * 257).save(tmp_path / "d.png")
    upright = Image.Exif()
    upright[274] = 6
    Image.fromarray(np.rot90(grey)).save(tmp_path / "e.png", exif=upright)
    for junk in ("._a.png", "labels.csv", "Thumbs.db"):
        (tmp_path / junk).write_text("junk")
    (batch,) = batches(vit, tmp_path)
    torch.testing.assert_close(batch["pixel_values"], (torch.tensor(grey) / 127.5 - 1).expand(5, 3, 16, 16))
    (tmp_path / "f.jpg").write_text("junk")
    with pytest.raises(TrtQuantError, match=r"f\.jpg: it can't be read as an image"):
        batches(vit, tmp_path)


def test_audio_is_mixed_and_resampled_for_the_processor(tmp_path):
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 16}
    config = transformers.Wav2Vec2Config(**sizes, conv_dim=[8] * 7, name_or_path=str(tmp_path))
    transformers.Wav2Vec2FeatureExtractor(do_normalize=False).save_pretrained(tmp_path)

    def tone(rate):
        return np.sin(np.arange(rate // 2) * 2 * np.pi * 440 / rate) / 2

    soundfile.write(tmp_path / "a.wav", np.stack([tone(44100) * 1.5, tone(44100) * 0.5], 1), 44100, "PCM_24")
    soundfile.write(tmp_path / "b.flac", tone(16000), 16000)
    found = torch.cat(
        [batch["input_values"] for batch in batches(transformers.Wav2Vec2Model(config), tmp_path)]
    )
    np.testing.assert_allclose(found[:, 100:-100], [tone(16000)[100:-100]] * 2, atol=2e-3)


def test_an_encoder_decoder_gets_its_own_answer_as_the_decoders_input():
    sizes = {"vocab_size": 320, "d_model": 16, "d_ff": 16, "num_layers": 1, "decoder_start_token_id": 0}
    model = transformers.T5ForConditionalGeneration(transformers.T5Config(**sizes)).eval()
    (batch,) = batches(model, TEXTS[:1])
    assert torch.equal(batch["decoder_input_ids"], model.generate(batch["input_ids"], max_new_tokens=32))


def test_a_tensor_file_is_cut_into_batches(vit, tmp_path):
    save_file({"pixel_values": (pixels := torch.randn(10, 3, 16, 16))}, tmp_path / "a.safetensors")
    first, second = batches(vit, tmp_path / "a.safetensors")
    assert torch.equal(torch.cat([first["pixel_values"], second["pixel_values"]]), pixels)
    save_file({"images": pixels}, tmp_path / "a.safetensors")
    with pytest.raises(TrtQuantError, match=r"a\.safetensors: .* has no input 'images'.*pixel_values"):
        batches(vit, tmp_path / "a.safetensors")


def test_data_of_the_wrong_kind(vit, tmp_path):
    with pytest.raises(TrtQuantError, match="this folder is empty"):
        open_data(tmp_path)
    Image.new("RGB", (4, 4)).save(tmp_path / "a.png")
    for model, data, message in [
        (vit, TEXTS, "takes images, not text"),
        (causal(), tmp_path, "takes text, and there is no such file"),
        (tiny("vit"), tmp_path, "no preprocessor_config.json"),
        (causal(), ["", " "], "the data is empty"),
    ]:
        with pytest.raises(TrtQuantError, match=message):
            batches(model, data)
