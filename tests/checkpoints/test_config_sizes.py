"""A config's sizes are checked before they cost memory, and its files may have a byte order mark."""

import json
import pickle
import shutil
from pathlib import Path

import pytest
import torch
import transformers

import trt_quant
from trt_quant.checkpoints.preprocessors import find_tokenizer

GPTQ = Path(__file__).parent / "data" / "gptq-int4"
LLAMA = Path(__file__).parents[1] / "end_to_end" / "released" / "fixtures" / "llama"


def with_config(folder, **changes):
    file = folder / "config.json"
    file.write_text(json.dumps({**json.loads(file.read_text()), **changes}))
    return folder


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("head_dim", 2**40, "but the config calls for"),
        ("vocab_size", 2**40, "but the config calls for"),
        ("num_hidden_layers", 10**4, "num_hidden_layers is 10000, but only"),
        ("num_hidden_layers", 10**12, "num_hidden_layers is 1000000000000, but only"),
        ("num_labels", 10**12, "num_labels is 1000000000000, but only"),
    ],
)
def test_a_huge_size_is_refused(tmp_path, key, value, message):
    with pytest.raises(trt_quant.TrtQuantError, match=message):
        trt_quant.from_pretrained(with_config(shutil.copytree(GPTQ, tmp_path / "m"), **{key: value}))


def test_a_huge_computed_buffer_is_refused(tmp_path):
    config = transformers.GPTJConfig(vocab_size=16, n_embd=16, n_layer=1, n_head=2, rotary_dim=4)
    transformers.GPTJModel(config).save_pretrained(tmp_path)
    with pytest.raises(trt_quant.TrtQuantError, match="far beyond the stored tensors"):
        trt_quant.from_pretrained(with_config(tmp_path, n_positions=2**40))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_every_json_file_may_have_a_byte_order_mark(tmp_path, encoding):
    folder = shutil.copytree(LLAMA, tmp_path / "m")
    words = {"<unk>": 0, "é": 1, "b": 2, "éb": 3}
    transformers.GPT2Tokenizer(vocab=words, merges=[("é", "b")], unk_token="<unk>").save_pretrained(folder)
    expected = transformers.AutoTokenizer.from_pretrained(folder)("bbb").input_ids
    for file in folder.glob("*.json"):
        file.write_bytes(file.read_text("utf-8").encode(encoding))
    tokenizer = find_tokenizer(trt_quant.from_pretrained(folder))
    assert tokenizer("bbb").input_ids == expected
    assert tokenizer.convert_tokens_to_ids("éb") == 3


def test_a_loaded_model_can_be_pickled():
    model, ids = trt_quant.from_pretrained(GPTQ), torch.tensor([[1, 2, 3]])
    assert torch.equal(pickle.loads(pickle.dumps(model))(ids).logits, model(ids).logits)


def test_a_tokenizer_that_fails_only_when_it_is_used_is_left_out(tmp_path):
    folder = shutil.copytree(LLAMA, tmp_path / "m")
    transformers.GPT2Tokenizer(vocab={"a": 0}, merges=[], model_max_length="512").save_pretrained(folder)
    with pytest.warns(trt_quant.TrtQuantWarning, match="its tokenizer can't be loaded"):
        assert find_tokenizer(trt_quant.from_pretrained(folder)) is None
