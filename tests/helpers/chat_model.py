"""A tiny random model with the markers of Qwen's chats, and room for a prompt of several chunks."""

import functools
import json

import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from tests.helpers.language_models import build, causal
from tests.helpers.pretrained import SENTENCES

LENGTH, VOCABULARY = 1024, 448
TEMPLATE = """\
{% if tools %}<|im_start|>system
{% for tool in tools %}{{ tool | tojson }}
{% endfor %}<|im_end|>
{% endif %}{% for message in messages %}<|im_start|>{{ message.role }}
{{ message.content }}{% for call in message.tool_calls %}<tool_call>
{{ call.function | tojson }}
</tool_call>{% endfor %}<|im_end|>
{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant
{% if enable_thinking is defined %}<think>
{% if not enable_thinking %}</think>
{% endif %}{% endif %}{% endif %}"""
WEATHER = {
    "type": "function",
    "function": {
        "name": "weather",
        "description": "Forecasts.",
        "parameters": {
            "type": "object",
            "properties": {
                "city": {"$ref": "#/$defs/City"},
                "days": {"type": "integer", "minimum": 1, "maximum": 9},
            },
            "required": ["city", "days"],
            "additionalProperties": False,
            "$defs": {"City": {"enum": ["Oslo", "Bogotá"]}},
        },
    },
}
CLOCK = {"type": "function", "function": {"name": "clock"}}


@functools.cache
def chat_tokenizer():
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(False), decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCABULARY - 8,
        special_tokens=["<|endoftext|>", "<|im_start|>", "<|im_end|>", "<|other|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    backend.train_from_iterator([*SENTENCES, *[json.dumps(WEATHER) + '{"arguments": '] * 9], trainer)
    # As Qwen's, these are not special, and the model has more logits than the tokenizer has tokens.
    backend.add_tokens(["<think>", "</think>", "<tool_call>", "</tool_call>"])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="<|im_end|>", chat_template=TEMPLATE
    )


@functools.cache
def chat_pair():
    """The eager model and its compiled form. Its generation config knows only `<|endoftext|>` as an end."""
    model = causal(
        "qwen3", vocab_size=VOCABULARY, max_position_embeddings=LENGTH, num_key_value_heads=2, head_dim=16
    )
    return model, build(model, tokenizer=chat_tokenizer(), max_length=LENGTH)


def wanting_to_say(*texts):
    """Return a `sequence_bias` with which the model writes the texts after a line's end, where it may."""
    ids = [token for text in ("\n", *texts) for token in chat_tokenizer()(text).input_ids]
    return [[ids[:stop], 50.0 * stop] for stop in range(2, len(ids) + 1)]
