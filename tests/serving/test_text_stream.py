"""Tokens become text as they come, as their tokenizer would decode them at once."""

import pytest
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from tests.helpers.language_models import tokenizer
from trt_quant.serving.text_stream import TextStream


def test_a_stream_never_sends_half_a_character():
    ids, stream = tokenizer()("海 é 🚢!").input_ids, TextStream(tokenizer(), [], ["never"])
    pieces = [stream.add(token, is_last=False) for token in ids]
    assert ("".join(pieces), "" in pieces) == ("海 é 🚢!", True)


@pytest.mark.parametrize("prompt", ["a", "a海海"])
def test_characters_that_a_tokenizer_spells_in_bytes_come_out_whole(prompt):
    """As those of Llama 2, Mistral and Gemma do with rare ones."""
    vocabulary = {f"<0x{byte:02X}>": byte for byte in range(256)} | {"a": 256}
    backend = Tokenizer(models.BPE(vocabulary, [], byte_fallback=True))
    backend.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Fuse()])
    spelling, text = transformers.PreTrainedTokenizerFast(tokenizer_object=backend), "海海海🚢é🚢海éé海a"
    stream = TextStream(spelling, spelling(prompt).input_ids, [])
    assert "".join(stream.add(token, is_last=False) for token in spelling(text).input_ids) == text


@pytest.mark.parametrize("cleans_up", [False, True])
def test_a_stream_cleans_up_spaces_as_its_tokenizer_does(cleans_up):
    backend = Tokenizer(models.Unigram([(word, -1.0) for word in ("?", "▁a", "▁do", "▁n't", "▁.")], 0))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    words = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, clean_up_tokenization_spaces=cleans_up
    )
    stream = TextStream(words, [1], [])
    text = "a" + "".join(stream.add(token, is_last=False) for token in (2, 3, 4))
    assert text == words.decode([1, 2, 3, 4]) == ("a don't." if cleans_up else "a do n't .")


def test_a_stray_or_unfinished_byte_is_one_replacement_character():
    vocabulary = {f"<0x{byte:02X}>": byte for byte in range(256)} | {"a": 256}
    backend = Tokenizer(models.BPE(vocabulary, [], byte_fallback=True))
    backend.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Fuse()])
    stream = TextStream(transformers.PreTrainedTokenizerFast(tokenizer_object=backend), [256], [])
    pieces = [stream.add(token, is_last=False) for token in (*"é".encode(), 0xFF, 256, 256)]
    assert "".join(pieces) + stream.add(0xE6, is_last=True) == "é\ufffdaa\ufffd"


@pytest.mark.parametrize("prompt", ["a\na\ufffd", "\ufffd" * 9, "a\na海"])
@pytest.mark.parametrize("cut", [0, 1])
def test_a_prompt_that_ends_in_a_broken_character_is_not_sent_back(prompt, cut):
    ids = tokenizer()(prompt).input_ids
    stream = TextStream(tokenizer(), ids[: len(ids) - cut], ["\n"])
    answer = tokenizer()(" and so on", add_special_tokens=False).input_ids
    assert "".join(stream.add(token, is_last=False) for token in answer) == " and so on"
