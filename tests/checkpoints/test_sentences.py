"""sentence-transformers checkpoints, against that library."""

import json

import pytest
import torch
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules

import trt_quant
from tests.helpers.checkpoints import edited_json, tiny
from tests.helpers.language_models import VOCABULARY, tokenizer
from tests.helpers.support import decibels
from tests.helpers.transformers import varying
from trt_quant.checkpoints.pooling import POOLINGS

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


@pytest.mark.slow
def test_minilm_from_the_hub():
    name, texts = (
        "sentence-transformers/all-MiniLM-L6-v2",
        ["A cat sleeps.", "The train is an hour late today."],
    )
    theirs = SentenceTransformer(name, device="cpu")
    ours = trt_quant.from_pretrained(name)(**theirs.tokenizer(texts, padding=True, return_tensors="pt"))
    torch.testing.assert_close(ours.sentence_embedding, theirs.encode(texts, convert_to_tensor=True))
