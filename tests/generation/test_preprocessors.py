"""The tokenizer that a file gives back, against the one that it was given."""

import json

import pytest
import tokenizers
import transformers
from transformers.cli.serving.utils import get_response_template

from trt_quant import TrtQuantWarning
from trt_quant.generation.preprocessors import _rebuild, pack_tokenizer

CHAT = [{"role": "user", "content": "a b"}]
TOOL = {"type": "function", "function": {"name": "c", "parameters": {}}}
TURNS = "{% for m in messages %}{{ turn_token }} {{ m.content }} {{ closer }} {% endfor %}"


def make_tokenizer(kind=transformers.PreTrainedTokenizerFast, **settings):
    words = ["<unk>", "</s>", "<turn>", "<end>", "<x>", "a", "b", "c", "ab"]
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel({w: n for n, w in enumerate(words)}, "<unk>"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return kind(tokenizer_object=backend, unk_token="<unk>", eos_token="</s>", **settings)


def make_model(model_type):
    config = transformers.AutoConfig.for_model(model_type, vocab_size=9, hidden_size=64, num_hidden_layers=0)
    return transformers.AutoModelForCausalLM.from_config(config)


@pytest.mark.parametrize("tools", [None, [TOOL]])
def test_chats_have_named_tokens_and_named_templates(tools):
    original = make_tokenizer(
        extra_special_tokens={"turn_token": "<turn>", "closer": "<end>"},
        chat_template={"default": TURNS, "tool_use": "{{ tools[0].function.name }} {{ eos_token }} " + TURNS},
    )
    rebuilt = _rebuild(pack_tokenizer(original))
    assert rebuilt.apply_chat_template(CHAT, tools) == original.apply_chat_template(CHAT, tools)
    assert rebuilt.turn_token_id == original.turn_token_id


def test_settings_and_unnamed_tokens_are_kept_but_not_the_folder():
    original = make_tokenizer(
        extra_special_tokens=["<x>"],
        pad_token="</s>",
        padding_side="left",
        truncation_side="left",
        model_max_length=2,
        model_input_names=["input_ids", "token_type_ids", "attention_mask"],
        chat_control_tokens=["<x>"],
        name_or_path="/home/someone",
    )
    packed = pack_tokenizer(original)
    rebuilt, texts = _rebuild(packed), ["a", "a b c"]
    assert rebuilt(texts, padding=True, truncation=True) == original(texts, padding=True, truncation=True)
    assert rebuilt.all_special_tokens == original.all_special_tokens
    assert rebuilt.chat_control_tokens == original.chat_control_tokens
    assert b"someone" not in packed["tokenizer_settings.json"]


def test_a_plain_word_with_a_role_stays_a_plain_word():
    original = make_tokenizer()
    original.pad_token = "b"
    rebuilt = _rebuild(pack_tokenizer(original))
    assert (rebuilt("ab"), rebuilt.pad_token_id) == (original("ab"), original.pad_token_id)


def test_the_response_template_is_the_tokenizers_or_else_that_of_transformers_server():
    bare, qwen = make_tokenizer(), make_model("qwen3")
    usual = get_response_template(bare, qwen)
    rebuilt = _rebuild(pack_tokenizer(bare, qwen))
    assert rebuilt.response_template == usual
    assert rebuilt.get_response_parser(prefix="")
    assert bare.response_template is None
    own = usual | {"start_anchor": "<turn>"}
    assert _rebuild(pack_tokenizer(make_tokenizer(response_template=own), qwen)).response_template == own
    assert _rebuild(pack_tokenizer(bare, make_model("llama"))).response_template is None


def test_a_class_that_renders_chats_itself_is_warned_of():
    class Own(transformers.PreTrainedTokenizerFast):
        def apply_chat_template(self, *args, **kwargs):
            return [5]

    with pytest.warns(TrtQuantWarning, match="Own renders chats with Python code"):
        assert pack_tokenizer(make_tokenizer(Own))


def test_earlier_settings_open_and_a_file_names_no_other_file():
    original = make_tokenizer(chat_template="{{ messages[0].content }} {{ eos_token }}")
    earlier = {"eos_token": "</s>", "pad_token": None, "chat_template": original.chat_template}
    paths = {"vocab_file": "words.txt", "name_or_path": "folder"}
    settings = {"tokenizer_settings.json": json.dumps(earlier | paths).encode()}
    rebuilt = _rebuild(pack_tokenizer(original) | settings)
    assert rebuilt.apply_chat_template(CHAT) == original.apply_chat_template(CHAT)
    assert not paths.keys() & rebuilt.init_kwargs.keys()
