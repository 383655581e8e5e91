"""sentence-transformers checkpoints, against that library."""

import json
import shutil

import pytest
import torch
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules
from transformers import AutoTokenizer

import trt_quant
from tests.helpers.checkpoints import edited_json, tiny
from tests.helpers.language_models import VOCABULARY, tokenizer
from tests.helpers.support import decibels
from tests.helpers.transformers import varying
from trt_quant.checkpoints.pooling import POOLINGS
from trt_quant.checkpoints.sentence_settings import SentenceSettings, read_settings
from trt_quant.checkpoints.sentence_tokens import SentenceTokenizer
from trt_quant.generation.preprocessors import _rebuild, pack_tokenizer

IDS = torch.randint(VOCABULARY, (3, 7), generator=torch.Generator().manual_seed(0))
MASK = torch.tensor([[1] * 7, [1] * 4 + [0] * 3, [0] * 2 + [1] * 5])
FEATURES = {"input_ids": IDS, "attention_mask": MASK}


def save(folder, mode, *later):
    tiny("bert", vocab_size=VOCABULARY).save_pretrained(folder / "source")
    tokenizer().save_pretrained(folder / "source")
    first = modules.Transformer(str(folder / "source"))
    model = SentenceTransformer(modules=[first, modules.Pooling(128, mode), *later], device="cpu").eval()
    model.save(str(folder), create_model_card=False)
    return model


def test_every_pooling_with_a_dense_layer_and_normalization(tmp_path):
    theirs = save(tmp_path, tuple(POOLINGS), modules.Dense(128 * len(POOLINGS), 32), modules.Normalize())
    expected, ours = theirs(dict(FEATURES)), trt_quant.from_pretrained(tmp_path)
    assert type(ours).__name__ == "BertModel"
    torch.testing.assert_close(ours(IDS, MASK).sentence_embedding, expected["sentence_embedding"])
    torch.testing.assert_close(ours(**FEATURES)[0], expected["token_embeddings"])
    specs = dict.fromkeys(FEATURES, varying(2, 7))
    compiled = trt_quant.compile(ours, kwarg_inputs=specs, target="sm89", require_full_compilation=True)
    assert decibels(expected["sentence_embedding"], compiled.simulate(**FEATURES).sentence_embedding) > 80


def test_the_switches_of_older_versions(tmp_path):
    expected = save(tmp_path, ("cls", "mean"))(dict(FEATURES))["sentence_embedding"]
    switches = {
        "pooling_mode_mean_tokens": True,
        "pooling_mode_max_tokens": False,
        "pooling_mode_cls_token": True,
    }
    (tmp_path / "1_Pooling/config.json").write_text(json.dumps(switches))
    torch.testing.assert_close(trt_quant.from_pretrained(tmp_path)(**FEATURES).sentence_embedding, expected)


def test_a_saved_truncation_is_kept(tmp_path):
    theirs = save(tmp_path, "mean", modules.Normalize())
    theirs.truncate_dim, theirs.tokenizer.pad_token = 16, theirs.tokenizer.eos_token
    theirs.save(str(tmp_path), create_model_card=False)
    ours = trt_quant.from_pretrained(tmp_path)(theirs.preprocess(["a"])["input_ids"])
    torch.testing.assert_close(ours.sentence_embedding, theirs.encode(["a"], convert_to_tensor=True))


def test_a_normalization_of_the_tokens_is_not_taken_for_one_of_the_vector(tmp_path):
    save(tmp_path, "mean", modules.Normalize("token_embeddings"))
    with pytest.raises(trt_quant.TrtQuantError, match="module_input_name can't be read"):
        trt_quant.from_pretrained(tmp_path)


def test_what_cannot_be_read_is_named(tmp_path):
    save(tmp_path, "mean", modules.LayerNorm(128))
    with pytest.warns(trt_quant.TrtQuantWarning, match="lists Pooling, LayerNorm, which are left out"):
        assert "sentence_embedding" not in trt_quant.from_pretrained(tmp_path)(IDS)
    with edited_json(tmp_path / "modules.json") as listed:
        listed[1:] = [listed[1] | {"path": "../elsewhere"}]
    with pytest.raises(trt_quant.TrtQuantError, match="leaves the checkpoint's folder"):
        trt_quant.from_pretrained(tmp_path)


def test_a_quantized_copy_saves_its_pooling(tmp_path):
    save(tmp_path / "float", "mean", modules.Dense(128, 32), modules.Normalize())
    model = trt_quant.quantize(trt_quant.from_pretrained(tmp_path / "float"), "int8")
    model.save_pretrained(tmp_path / "int8")
    loaded = trt_quant.from_pretrained(tmp_path / "int8")
    assert torch.equal(loaded(**FEATURES).sentence_embedding, model(**FEATURES).sentence_embedding)


def test_the_settings_and_the_modules_that_we_skip_are_saved_too(tmp_path):
    save(tmp_path / "float", "mean", modules.LayerNorm(128))
    (tmp_path / "float" / "sentence_bert_config.json").write_text('{"max_seq_length": 8}')
    with pytest.warns(trt_quant.TrtQuantWarning, match="left out"):
        model = trt_quant.from_pretrained(tmp_path / "float")
    trt_quant.quantize(model, "int8").save_pretrained(tmp_path / "int8")
    theirs = SentenceTransformer(str(tmp_path / "int8"), device="cpu")
    assert (theirs.max_seq_length, type(theirs[2])) == (8, modules.LayerNorm)


def test_a_head_is_never_lost_in_silence(tmp_path):
    save(tmp_path / "float", "mean")
    with pytest.raises(trt_quant.TrtQuantError, match="leave out the head of BertForMaskedLM"):
        trt_quant.quantize(tiny("bert"), "int8").save_pretrained(tmp_path / "float")
    small = trt_quant.quantize(trt_quant.from_pretrained(tmp_path / "float"), "int8")
    (tmp_path / "float").rename(tmp_path / "moved")
    with pytest.raises(trt_quant.TrtQuantError, match=r"modules\.json, which is gone"):
        small.save_pretrained(tmp_path / "int8")


def test_a_quantized_sentence_transformer_saves_itself(tmp_path):
    save(tmp_path / "float", "mean", modules.Dense(128, 32))
    small = trt_quant.quantize(SentenceTransformer(str(tmp_path / "float"), device="cpu"), "int8")
    small.save_pretrained(str(tmp_path / "int8"), create_model_card=False)
    small.save(str(tmp_path / "int8"), create_model_card=False)
    expected = small(dict(FEATURES))["sentence_embedding"]
    theirs = SentenceTransformer(str(tmp_path / "int8"), device="cpu")(dict(FEATURES))["sentence_embedding"]
    for found in (theirs, trt_quant.from_pretrained(tmp_path / "int8")(**FEATURES).sentence_embedding):
        torch.testing.assert_close(found, expected.to(found.dtype))


FORWARD = {"method": "forward", "method_output_name": "last_hidden_state"}
TEMPLATE = (
    "{% for m in messages %}{{ m.role }}: {{ m.content if m.content is string else m.content[0].text + '!' }}"
    "{{ eos_token }}{% endfor %}{% if add_generation_prompt %}{{ closing }}{% endif %}"
)
TEXTS = ["Bees", "  The FERRY leaves é 海 ", "Prices rose in spring, and fell. " * 200, "a" * 3000]


def as_messages(form, **chat):
    return {
        "max_seq_length": 40,
        "modality_config": {"text": FORWARD, "message": FORWARD | {"format": form}},
        "module_output_name": "token_embeddings",
        "processing_kwargs": {"chat_template": chat},
    }


PREPARATIONS = {
    "the model's positions": {},
    "lower case": {"max_seq_length": 12, "do_lower_case": True},
    "the tokenizer's arguments": {
        "max_seq_length": 12,
        "tokenizer_args": {"model_max_length": 9, "truncation_side": "left"},
    },
    "the call's arguments": {
        "processing_kwargs": {
            "text": {"max_length": 5, "add_special_tokens": False},
            "common": {"max_length": 7},
        }
    },
    "no truncation": {"max_seq_length": 12, "processing_kwargs": {"text": {"truncation": False}}},
    "flat messages": as_messages("flat", add_generation_prompt=True, closing="Vector:"),
    "structured messages": as_messages("structured", max_length=30),
    "a lost suffix": as_messages("flat", restore_suffix=False),
}


@pytest.fixture(scope="module")
def prompted(tmp_path_factory):
    """It has a default prompt, which its pooling skips, and a tokenizer that ends each text."""
    folder = tmp_path_factory.mktemp("prompted")
    model = save(folder, tuple(POOLINGS))
    model.prompts, model.default_prompt_name = {"query": "Find it: "}, "query"
    model.tokenizer.pad_token, model.tokenizer.add_eos_token = model.tokenizer.eos_token, True
    model.tokenizer.chat_template = TEMPLATE
    model.set_pooling_include_prompt(False)
    model.save(str(folder), create_model_card=False)
    (folder / "sentence_bert_config.json").write_text("{}")
    return folder


@pytest.mark.parametrize("case", PREPARATIONS)
def test_texts_get_the_tokens_of_encode(prompted, tmp_path, case):
    folder = shutil.copytree(prompted, tmp_path / "model")
    (folder / "sentence_bert_config.json").write_text(json.dumps(PREPARATIONS[case]))
    theirs, original = SentenceTransformer(str(folder), device="cpu"), AutoTokenizer.from_pretrained(folder)
    settings = SentenceSettings.unpack(read_settings(folder, theirs[0].config, original).pack())
    ours = SentenceTokenizer(_rebuild(pack_tokenizer(original)), settings, 10_000)
    assert not settings.ignored
    for text in TEXTS:
        expected = theirs.preprocess([text], prompt="Find it: ")
        assert ours(text).ids == expected["input_ids"][0].tolist()
        assert ours.prompt_length() == expected.get("prompt_length", 0)


def test_a_pooling_skips_the_default_prompt(prompted):
    theirs = SentenceTransformer(str(prompted), device="cpu")
    with pytest.warns(
        trt_quant.TrtQuantWarning, match="start each text with the default prompt, 'Find it: '"
    ):
        ours = trt_quant.from_pretrained(prompted)
    tokens = theirs.tokenizer([f"Find it: {text}" for text in TEXTS[:2]], padding=True, return_tensors="pt")
    expected = theirs.encode(TEXTS[:2], convert_to_tensor=True)
    torch.testing.assert_close(ours(**tokens).sentence_embedding, expected)


def test_keys_that_we_do_not_know_are_named(prompted, tmp_path):
    folder = shutil.copytree(prompted, tmp_path / "model")
    module = {"new": 1, "unset": None, "processing_kwargs": {"text": {"padding": "max_length"}}}
    (folder / "sentence_bert_config.json").write_text(json.dumps(module))
    ignored = read_settings(folder, None, tokenizer()).ignored
    assert ignored == ["new", "processing_kwargs.text.padding"]
    with edited_json(folder / "1_Pooling/config.json") as pooling:
        pooling |= {"include_prompt": True, "whiten": True}
    with pytest.warns(trt_quant.TrtQuantWarning, match="does not apply whiten of 1_Pooling"):
        trt_quant.from_pretrained(folder)


@pytest.mark.slow
def test_minilm_from_the_hub():
    name, texts = (
        "sentence-transformers/all-MiniLM-L6-v2",
        ["A cat sleeps.", "The train is an hour late today."],
    )
    theirs = SentenceTransformer(name, device="cpu")
    ours = trt_quant.from_pretrained(name)(**theirs.tokenizer(texts, padding=True, return_tensors="pt"))
    torch.testing.assert_close(ours.sentence_embedding, theirs.encode(texts, convert_to_tensor=True))
